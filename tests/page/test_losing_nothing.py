"""What a user typed or got has a way back: after an edit, an example or a reload."""

import json
import random

import pytest
from playwright.sync_api import expect

from tests.support import models
from tests.support.page import prompts
from tests.support.requests import WEATHER, assistant, hermes, user
from tests.support.vision import picture

pytestmark = pytest.mark.browser


def said(tab):
    return tab.shown(".said")


def test_an_edit_keeps_the_later_turns_until_it_is_sent_and_can_be_undone(gateway, visit):
    client = gateway("qwen", "One.", "Two.", "Three.", "Four.")
    tab = visit(client)
    tab.chat("First")
    tab.chat("Second")
    before = ["First", "One.", "Second", "Two."]
    tab.role("textbox", "Message").fill("A draft")
    tab.role("button", "Edit").first.click()
    tab.page.keyboard.type(" again")
    expect(said(tab)).to_have_text(before[1:])
    tab.click("Cancel")
    expect(said(tab)).to_have_text(before)
    tab.click("Resume the edit")
    tab.page.reload()
    tab.click("Send the edit")
    expect(said(tab)).to_have_text(["First again", "Three."])
    assert prompts(client)[2] == client.render(messages=[user("First again")])["token_ids"]

    tab.click("Undo")
    expect(said(tab)).to_have_text(before)
    tab.role("button", "Regenerate").first.click()
    expect(said(tab)).to_have_text(["First", "Four."])
    assert prompts(client)[3] == prompts(client)[0]
    tab.page.reload()
    tab.click("Previous version")
    expect(said(tab)).to_have_text(before)
    tab.role("button", "Next version").first.press("Enter")
    expect(said(tab)).to_have_text(["First again", "Three."])
    expect(tab.role("button", "Previous version")).to_be_focused()
    expect(tab.role("textbox", "Message")).to_have_value("A draft")


def test_a_chat_stays_until_it_is_deleted(gateway, visit):
    client = gateway("qwen", "Of cats.", "Of dogs.")
    tab = visit(client)
    tab.chat("Cats")
    tab.click("New chat")
    tab.chat("Hi")
    assert prompts(client)[1] == client.render()["token_ids"]
    tab.page.reload()
    tab.role("combobox", "Chat").select_option("Cats")
    expect(said(tab)).to_have_text(["Cats", "Of cats."])
    tab.click("Delete chat")
    tab.click("Delete it")
    tab.sees("Try a model")
    tab.page.reload()
    expect(tab.role("combobox", "Chat").locator("option")).to_have_text(["Hi", "New chat"])
    assert "Of cats." not in tab.stored()
    assert tab.stored().count("playground.tokens.") == 1


def test_a_reload_keeps_results_tokens_and_half_a_reply(gateway, visit):
    call = hermes("get_weather", city="Paris")
    client = gateway("qwen", call, ["So far", 60.0], "Warm.")
    tab = visit(client)
    tab.set_json("Tools", [WEATHER])
    tab.chat("Weather?")
    tab.role("textbox", "Result of get_weather").fill("21 C")
    tab.page.reload()
    tab.click("Send the result")
    tab.sees("So far")
    tab.page.reload()
    tab.sees("Stopped by a reload")
    expect(said(tab)).to_have_text(["Weather?", '{"city": "Paris"}', "21 C", "So far"])

    tab.click("Edit")
    tab.role("textbox", "Result of get_weather").fill("30 C")
    tab.click("Send the result")
    tab.sees("Warm.")
    assert "tool\n30 C<|im_end|>" in client.engine.prompts[2]
    tab.click("Previous version")
    tab.set_json("Tools", "")
    tab.click("Show tokens")
    ids = prompts(client)[1] + models.encode("qwen", "So far")
    assert json.loads(tab.copied("Copy ids")) == ids
    request = json.loads(tab.role("textbox", "Request").input_value())
    assert client.render(**request)["token_ids"] == prompts(client)[1]


def test_typed_json_comes_back_after_an_example_or_a_replys_request(gateway, visit):
    tab = visit(gateway("qwen"), "tokens")
    request, tools = tab.role("textbox", "Request"), tab.role("textbox", "Tools")
    request.fill("{half a request")
    tab.go("Playground")
    tab.set_json("Tools", "[half a tool")
    tab.role("button", "Example").first.click()
    tab.chat("Hi")
    tools.fill("[another")
    tab.page.reload()
    for typed in ("[half a tool", "[another"):
        tab.click("Undo")
        expect(tools).to_have_value(typed)
    for _ in range(2):
        tab.go("Playground")
        tab.click("Show tokens")
        tab.sees("in the reply")
    tab.click("Undo")
    expect(request).to_have_value("{half a request")
    tab.sees("This is the result of another request.")


def test_a_reply_in_tokens_stays_until_it_is_discarded(gateway, visit):
    tab = visit(gateway("qwen", "Yes", "No"), "tokens")
    first = {"messages": [user("A"), assistant("B"), user("C")]}
    tab.paste(first, "Generate a reply")
    tab.paste({"prompt": "Second"}, "Generate a reply")
    tab.paste("{broken")
    tab.page.reload()
    assert tab.tokens("sampled") == ["No", "<|im_end|>"]
    tab.click("Previous result")
    assert tab.tokens("sampled") == ["Yes", "<|im_end|>"]
    tab.click("Bring that back")
    expect(tab.role("textbox", "Request")).to_have_value(json.dumps(first))
    tab.click("Discard")
    tab.click("Discard it")
    tab.sees("Text completions")
    expect(tab.shown(".result-bar .pager")).to_have_count(0)


def test_what_finds_no_room_is_named_first_and_costs_nothing_else(gateway, visit):
    client = gateway(models.SMOL_VLM)
    tab, questions = visit(client), []
    tab.page.on("dialog", lambda dialog: (questions.append(dialog.type), dialog.accept()))
    tab.attach("large.png", picture() + random.Random(0).randbytes(4 << 20))
    tab.attach("small.png", picture())
    expect(tab.role("img", "small.png")).to_be_visible()
    tab.chat("Look")
    tab.click("Not all is saved")
    expect(tab.role("dialog").get_by_role("listitem")).to_have_text(["An attached image"])
    tab.page.reload()
    assert questions == ["beforeunload"]
    expect(said(tab)).to_have_text(["Look", "Hello."])
    tab.sees("large.png was too large to outlast the reload")
    tab.chat("Again")
    assert [len(request.images) for request in client.engine.requests] == [2, 1]
    tab.page.reload()
    assert len(questions) == 1
