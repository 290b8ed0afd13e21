import json
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support import models
from tests.support.gateway import NAME, wait_for
from tests.support.page import MARKUP, prompts
from tests.support.requests import WEATHER, assistant, call, hermes, result, system, user
from tests.support.vision import data_url, image, picture, text
from tokenway.core.errors import Unavailable

pytestmark = pytest.mark.browser
THOUGHT = "<think>\nI should look it up.\n</think>\n\n"
PARIS = hermes("get_weather", city="Paris")


def test_a_tool_loop_shows_its_parts_apart_and_sends_the_typed_results(gateway, visit):
    calls = hermes("get_weather", city="Paris") + "\n" + hermes("get_weather", city="Rome")
    client = gateway("qwen", f"{THOUGHT}One moment.\n{calls}", "Both are sunny.")
    tab = visit(client)
    tab.sees("Try a model")
    tab.role("textbox", "System prompt").fill("Be brief.")
    tab.set_json("Tools", [WEATHER])
    reply = tab.chat("Weather?")
    expect(reply.locator(".thinking .said")).to_have_text("I should look it up.")
    expect(reply.locator(".answer")).to_have_text("One moment.")
    expect(reply.locator(".call .said")).to_have_text(['{"city": "Paris"}', '{"city": "Rome"}'])

    tab.role("textbox", "Result of get_weather").first.fill("21 C")
    tab.role("textbox", "Result of get_weather").last.fill("25 C")
    tab.click("Send the results")
    tab.sees("Both are sunny.")
    made = [call("get_weather", {"city": city}, city) for city in ("Paris", "Rome")]
    history = [
        system("Be brief."),
        user("Weather?"),
        assistant("One moment.", *made, reasoning_content="I should look it up."),
        result("21 C", "Paris"),
        result("25 C", "Rome"),
    ]
    assert prompts(client)[1] == client.render(messages=history, tools=[WEATHER])["token_ids"]


def test_a_tool_loop_needs_only_the_keyboard(gateway, visit):
    client = gateway("qwen", PARIS, "Sunny.", "Again.")
    tab = visit(client)
    tab.set_json("Tools", [WEATHER])
    tab.chat("Weather?")
    expect(tab.role("textbox", "Result of get_weather")).to_be_focused()
    tab.page.keyboard.type("21 C")
    tab.page.keyboard.press("Control+Enter")
    tab.sees("Sunny.")
    assert "tool\n21 C<|im_end|>" in client.ok("/detokenize", tokens=prompts(client)[1])["prompt"]
    expect(tab.role("textbox", "Message")).to_be_focused()
    tab.shown(".turn.assistant").last.get_by_role("button", name="Regenerate").press("Enter")
    tab.sees("Again.")
    expect(tab.role("textbox", "Message")).to_be_focused()


def test_settings_reach_the_engine_exactly_and_outlast_a_reload(gateway, visit):
    client = gateway("qwen", '{"a": 1}')
    tab = visit(client)
    numbers = {"Temperature": ".5", "Top p": "0.9", "Max tokens": "3", "Seed": str(2**63 - 1)}
    for label, value in numbers.items():
        tab.role("textbox", label).fill(value)
    tab.role("combobox", "Thinking").select_option("Off")
    tab.set_json("Schema", {"type": "object"})
    tab.set_json("Other fields", {"min_p": 0.25, "typical_p": 0.5})
    tab.page.reload()
    reply = tab.chat("Hi")
    expect(reply).to_contain_text("Cut off at the token limit")
    expect(reply).to_contain_text("Adjusted: typical_p is not supported.")
    (request,) = client.engine.requests
    wanted = {"temperature": 0.5, "top_p": 0.9, "max_tokens": 3, "seed": 2**63 - 1, "min_p": 0.25}
    assert {name: getattr(request.sampling, name) for name in wanted} == wanted
    assert request.grammar is not None
    assert prompts(client) == [client.render(enable_thinking=False)["token_ids"]]


@pytest.mark.parametrize("how", ["button", "key"])
def test_a_reply_streams_and_can_be_stopped(gateway, visit, how):
    client = gateway("qwen", ["So far", 60.0, " and the rest"], "Next.")
    tab = visit(client)
    tab.say("Hi")
    tab.sees("So far")
    tab.click("Stop") if how == "button" else tab.page.keyboard.press("Escape")
    tab.sees("Stopped")
    wait_for(lambda: client.engine.aborted == 1)
    tab.chat("Go on")
    history = [user("Hi"), assistant("So far"), user("Go on")]
    assert prompts(client)[1] == client.render(messages=history)["token_ids"]


def test_failures_name_their_cause_and_lose_nothing(gateway, visit):
    client = gateway("qwen", ["Half", Unavailable("The engine fell over.")], "Whole.")
    tab = visit(client)
    tab.set_json("Tools", "[{")
    tab.say("Hi")
    expect(tab.role("alert")).to_contain_text("The list of tools is not valid JSON.")
    expect(tab.role("textbox", "Message")).to_have_value("Hi")

    tab.set_json("Tools", "")
    tab.role("textbox", "Temperature").fill("9")
    tab.click("Send")
    expect(tab.role("alert")).to_contain_text("temperature")

    tab.role("textbox", "Temperature").fill("")
    tab.click("Retry")
    expect(tab.role("alert")).to_contain_text("The engine fell over.")
    tab.sees("Half")
    tab.click("Retry")
    expect(tab.shown(".answer")).to_have_text(["Whole."])
    assert prompts(client) == [client.render()["token_ids"]] * 2


def test_markup_from_the_user_and_the_model_stays_text(gateway, visit):
    script = f"<think>\n{MARKUP}\n</think>\n\n{MARKUP}\n{hermes('<b>', city=MARKUP)}"
    tab = visit(gateway("qwen", script))
    tab.set_json("Tools", [WEATHER])
    tab.chat(MARKUP)
    expect(tab.shown(".said")).to_have_text([MARKUP] * 3 + [json.dumps({"city": MARKUP})])
    assert tab.copied("Copy") == MARKUP
    tab.click("Get the code")
    assert tab.has_no_markup()


def test_the_copied_curl_and_python_send_the_same_request(gateway, visit, tmp_path):
    client = gateway("qwen", api_key=("sk-secret",))
    tab = visit(client)
    tab.give_key("sk-secret")
    # JSON.parse would write 1.0 as 1 and put "2" first, and the prompt would differ.
    parameters = '{"properties": {"b": {"default": 1.0}, "2": {"enum": [true, null, "true"]}}}'
    tools = f'[{{"type": "function", "function": {{"name": "f", "parameters": {parameters}}}}}]'
    typed = 'it\'s $HOME `id` \\ "🦉"\nJSON\n'
    tab.set_json("Tools", tools)
    tab.role("textbox", "Top k").fill("7")
    tab.chat(typed)
    environment = {"PATH": os.environ["PATH"], "TOKENWAY_KEY": "sk-secret"}
    python = ("Python", [sys.executable])
    runs = [("curl", ["sh"], False), (*python, False), (*python, True)]
    for language, command, stream in runs:
        tab.set_json("Other fields", {"stream": stream})
        tab.click("Get the code")
        tab.sees("Set TOKENWAY_KEY to your key")
        code = tab.copied(f"Copy as {language}")
        tab.click("Close")
        assert "sk-secret" not in code
        (script := tmp_path / "script").write_text(code, encoding="utf-8")
        assert b"Hello" in subprocess.check_output([*command, script], env=environment)
    expected = client.render(messages=[user(typed)], tools=json.loads(tools))["token_ids"]
    assert prompts(client) == [expected] * 4
    assert [request.sampling.top_k for request in client.engine.requests] == [7] * 4


def test_a_reply_opens_as_the_tokens_that_were_sampled_replayed_and_forced(gateway, visit):
    client = gateway("qwen", ["sun", "set"], THOUGHT, "Done.", replay=True)
    tab = visit(client)
    tab.set_json("Other fields", {"replay": "append_only", "top_logprobs": 1})
    tab.chat("Hi")
    tab.role("textbox", "Thinking budget").fill("2")
    tab.chat("More")
    tab.click("Show tokens")
    tab.sees(NAME)
    assert tab.tokens("replayed") == ["sun", "set", "<|im_end|>"]
    assert "</think>" in tab.tokens("forced")
    assert "</think>" not in tab.tokens("sampled")
    ids = prompts(client)[2] + models.encode("qwen", "Done.<|im_end|>")
    assert json.loads(tab.copied("Copy ids")) == ids
    tab.go("Playground")
    expect(tab.shown(".answer")).to_have_text(["sunset", "Done."])


def test_a_forced_call_leads_to_an_answer(gateway, visit):
    named = {"type": "function", "function": {"name": "get_weather"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    client = gateway("qwen", *[PARIS, "Sunny."] * 3)
    tab = visit(client)
    tab.set_json("Tools", [WEATHER])
    tab.role("combobox", "Tool choice").select_option("Required")
    for fields in ({}, {"tool_choice": named}, {"tool_choice": allowed}):
        tab.set_json("Other fields", fields)
        tab.chat("Weather?")
        tab.click("Send the result")
        expect(tab.shown(".turn.assistant").last).to_contain_text("Regenerate")
    assert [r.grammar is not None for r in client.engine.requests] == [True, False] * 3


def test_a_schema_binds_in_any_wrapper_or_the_page_says_why_not(gateway, visit):
    client = gateway("qwen", '{"a": "text"}')
    tab = visit(client)
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    named = {"name": "n", "schema": schema}
    for pasted in (schema, named, {"type": "json_schema", "json_schema": named}):
        tab.set_json("Schema", pasted)
        expect(tab.chat("Hi")).to_contain_text("does not fit")
    tab.set_json("Schema", {"a": "integer"})
    expect(tab.chat("Hi")).to_contain_text("No keyword of JSON Schema binds the answer")
    tab.set_json("Schema", {"type": "int"})
    expect(tab.chat("Hi").get_by_role("alert")).to_contain_text("type at #")


def test_neither_a_refused_message_nor_half_a_call_is_sent_again(gateway, visit):
    half = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Ro'
    client = gateway("qwen", [f"{PARIS}\n{half}", 60.0], "Fine.", max_model_len=1000)
    tab = visit(client)
    tab.set_json("Tools", [WEATHER])
    refused = tab.chat("word " * 1000)
    expect(refused).to_contain_text("maximum context length")
    expect(refused).to_contain_text("Later requests leave out")
    tab.say("Weather?")
    tab.sees('{"city": "Ro')
    tab.click("Stop")
    tab.sees("The last call did not reach its end")
    tab.role("textbox", "Result of get_weather").fill("21 C")
    tab.click("Send the result")
    tab.sees("Fine.")
    paris = call("get_weather", {"city": "Paris"})
    history = [user("Weather?"), assistant("", paris), result("21 C")]
    assert prompts(client)[1] == client.render(messages=history, tools=[WEATHER])["token_ids"]


def test_a_double_click_does_one_thing(gateway, visit):
    client = gateway("qwen", ["So far", 60.0])
    tab = visit(client)
    message = tab.role("textbox", "Message")
    message.fill("Hi")
    tab.role("button", "Send").dblclick()
    tab.sees("So far")
    message.fill("A draft")
    tab.role("button", "Stop").dblclick()
    tab.sees("Stopped")
    expect(message).to_have_value("A draft")
    tab.role("button", "Regenerate").dblclick()
    tab.sees("So far")
    tab.click("Stop")
    tab.sees("2 of 2")
    assert len(client.engine.requests) == 2


def code_messages(tab):
    tab.click("Get the code")
    body = tab.copied("Copy as curl").partition("<<'JSON'\n")[2].removesuffix("JSON\n")
    tab.click("Close")
    return json.loads(body)["messages"]


def test_the_code_and_the_next_request_have_a_result_that_is_only_typed(gateway, visit):
    client = gateway("qwen", PARIS, "Sunny.")
    tab = visit(client)
    tab.set_json("Tools", [WEATHER])
    tab.click("Get the code")
    tab.sees("Write a message first")
    tab.chat("Weather?")
    assert code_messages(tab) == [user("Weather?")]
    tab.role("textbox", "Result of get_weather").fill("21 C")
    assert [m["content"] for m in code_messages(tab)] == ["Weather?", "", "21 C"]
    tab.role("textbox", "Message").fill("In brief")
    promised = code_messages(tab)
    assert [m["content"] for m in promised] == ["Weather?", "", "21 C", "In brief"]
    tab.chat("In brief")
    assert prompts(client)[1] == client.render(messages=promised, tools=[WEATHER])["token_ids"]


def test_images_are_picked_pasted_and_dropped(gateway, visit):
    client = gateway(models.SMOL_VLM)
    tab, files = visit(client), [picture(colour) for colour in ("red", "green", "blue", "black")]
    tab.attach("notes.txt", b"text", "text/plain")
    expect(tab.role("alert")).to_have_text("notes.txt is not an image.")
    tab.attach("0.png", files[0])
    tab.attach("1.png", files[1])
    for place, event in ((2, "paste"), (3, "drop")):
        tab.role("textbox", "Message").evaluate(
            """(input, [type, name, bytes]) => {
              const data = new DataTransfer();
              data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
              const options = { bubbles: true, clipboardData: data, dataTransfer: data };
              const Kind = type === "drop" ? DragEvent : ClipboardEvent;
              input.dispatchEvent(new Kind(type, options));
            }""",
            [event, f"{place}.png", list(files[place])],
        )
        expect(tab.role("img", f"{place}.png")).to_have_js_property("naturalWidth", 8)
    tab.click("Remove 1.png")
    del files[1]
    tab.page.reload()
    tab.chat("Which?")
    (request,) = client.engine.requests
    assert [each.url for each in request.images] == list(map(data_url, files))
    asked = [user([*map(image, files), text("Which?")])]
    assert prompts(client) == [client.render(messages=asked)["token_ids"]]


def test_it_asks_for_no_more_alternatives_than_the_server_allows(gateway, visit):
    client = gateway("qwen", max_logprobs=2)
    expect(visit(client).chat("Hi")).to_contain_text("Hello.")
    assert client.engine.requests[0].sampling.logprobs == 2
