"""The page on real weights, with the transformers engine."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.gateway import serve
from tests.support.models import GRANITE, SMOL_VLM
from tests.support.vision import picture

pytestmark = [pytest.mark.browser, pytest.mark.external]
PATIENCE_MS = 240_000


def last_reply(tab, count):
    replies = tab.shown(".turn.assistant")
    expect(replies.nth(count - 1)).to_have_attribute("aria-busy", "false", timeout=PATIENCE_MS)
    return replies.last


def test_granite_makes_a_forced_call_and_then_answers_from_its_result(visit):
    with serve(GRANITE, "--engine", "transformers") as process:
        tab = visit(process.wait().client)
        tab.set_json("Tools", "")
        tab.role("button", "Example").first.click()
        tab.role("combobox", "Tool choice").select_option("Required")
        tab.role("textbox", "Temperature").fill("0")
        tab.say("What is the weather in Lisbon?")
        call = last_reply(tab, 1).locator(".call .said")
        assert json.loads(call.text_content()) == {"city": "Lisbon"}
        tab.role("textbox", "Result of get_weather").fill('{"celsius": 23, "sky": "sunny"}')
        tab.click("Send the result")
        expect(last_reply(tab, 2).locator(".answer")).to_contain_text("23")
        tab.click("Show tokens")
        assert "23" in "".join(tab.tokens("scored"))
        assert "get_weather" in "".join(tab.tokens("cached"))


def test_smolvlm_sees_an_attached_image_and_its_tokens_are_counted(visit):
    flags = ["--engine", "transformers", "--mm-processor-kwargs", '{"do_image_splitting": false}']
    with serve(SMOL_VLM, *flags) as process:
        tab = visit(process.wait().client)
        tab.role("textbox", "Temperature").fill("0")
        tab.attach("red.png", picture("red"))
        expect(tab.role("img", "red.png")).to_be_visible()
        tab.say("What colour is this picture? Answer in one word.")
        expect(last_reply(tab, 1).locator(".answer")).to_contain_text("red", ignore_case=True)
        tab.click("Show tokens")
        assert tab.tokens("control").count("<image>") == 64
        expect(tab.shown(".notes")).to_have_count(0)
        tab.click("Show the prompt")
        tab.sees("At least")
        assert tab.tokens("control").count("<image>") == 1
