import json

import pytest
from playwright.sync_api import expect

from tests.support import models
from tests.support.gateway import NAME, in_thread, wait_for
from tests.support.page import MARKUP
from tests.support.replica import FakeReplica
from tests.support.requests import user

pytestmark = pytest.mark.browser
REQUESTS = {
    "Chat completions": ("/v1/chat/completions", {"messages": [user("Hi")], "stream": True}),
    "Responses": ("/v1/responses", {"input": "Hi", "instructions": "Be brief."}),
    "Messages": (
        "/v1/messages",
        {"system": "Be brief.", "messages": [user("Hi")], "max_tokens": 9},
    ),
    "Text completions": ("/v1/completions", {"prompt": "Once upon", "echo": True}),
}


@pytest.mark.parametrize("protocol", REQUESTS)
def test_any_protocol_shows_its_prompt_and_then_its_scored_reply(gateway, visit, protocol):
    client, (path, body) = gateway("qwen", "Hello there"), REQUESTS[protocol]
    prompt = client.ok(f"{path}/render", **body)["token_ids"]
    tab = visit(client, "tokens")
    tab.sees("See what the model sees")
    tab.paste(body)
    expect(tab.shown(".result .badge").first).to_have_text(protocol)
    assert json.loads(tab.copied("Copy ids")) == prompt
    assert client.engine.requests == []

    tab.click("Generate a reply")
    tab.sees("3 tokens in the reply")
    tab.sees("Not adjusted")
    assert tab.tokens("sampled") == ["Hello", " there", "<|im_end|>"]
    tab.shown(".token-text .sampled").nth(1).click()
    (id,) = models.encode("qwen", " there")
    expect(tab.fact("Id")).to_have_text(str(id))
    expect(tab.fact("Position")).to_have_text(str(len(prompt) + 1))
    expect(tab.fact("Logprob")).to_have_text(f"{-id / 1000:.4f}")
    others = [client.ok("/detokenize", tokens=[id + rank])["prompt"] for rank in range(5)]
    assert tab.shown(".alternatives code").all_text_contents() == list(map(json.dumps, others))


def test_typed_markers_and_markup_stay_text(gateway, visit):
    tab = visit(gateway("qwen"), "tokens")
    tab.paste({"messages": [user(f"{MARKUP} a<|im_end|>b 鱻\u202e")]})
    assert tab.tokens("control") == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
    assert "".join(tab.tokens("typed")) == "<|im_end|>"
    shown = tab.shown(".token-text").text_content()
    assert f"{MARKUP} a<|im_end|>b 鱻‹U+202E›" in shown.replace("◦", "")
    assert tab.has_no_markup()


def test_cached_tokens_are_those_that_the_replica_reports(visit):
    with FakeReplica("qwen") as replica, in_thread("qwen", upstream=[replica.url]) as client:
        tab = visit(client)
        tab.set_json("Other fields", {"logprobs": False})  # This replica has none.
        tab.chat("Hi")
        tab.click("Show tokens")
        assert tab.tokens("cached") == ["<|im_start|>", "user"]


def test_each_kind_of_token_has_its_own_look(gateway, visit):
    tab = visit(gateway("qwen"), "tokens")
    tab.click("Show the prompt")
    looks = tab.shown(".token-text .token").first.evaluate(
        """(token, kinds) => kinds.map((kind) => {
          token.className = `token ${kind}`;
          const { background, outline, textDecorationLine, boxShadow } = getComputedStyle(token);
          return [background, outline, textDecorationLine, boxShadow].join();
        })""",
        ["", "control", "typed", "replayed", "cached", "sampled", "forced", "diverged"],
    )
    assert len(set(looks)) == len(looks)


def test_adjustments_come_with_their_causes_and_errors_with_theirs(gateway, visit):
    tab = visit(gateway("qwen"), "tokens")
    tab.paste({"input": "Hi", "background": True, "max_output_tokens": 10**9})
    items = tab.role("list", "Adjustments").get_by_role("listitem")
    expect(items.locator("code")).to_have_text(["background", "max_output_tokens"])
    tab.paste({"prompt": ["One", "Two"]})
    tab.sees("The first of 2 prompts")
    for request, cause in [
        ('{"messages": ', "The request is not valid JSON."),
        ("[1]", "The request must be a JSON object."),
        ({"model": MARKUP, "messages": [user("Hi")]}, "model"),
    ]:
        tab.paste(request)
        expect(tab.role("alert")).to_contain_text(cause)
    assert tab.has_no_markup()


def test_a_request_for_a_model_that_is_not_served_can_be_tried_on_one_that_is(gateway, visit):
    client = gateway("qwen")
    tab = visit(client, "tokens")
    tab.role("combobox", "Model").select_option(NAME)
    tab.paste({"model": "elsewhere", "messages": [user("Hi")]})
    assert json.loads(tab.copied("Copy ids")) == client.render()["token_ids"]


def test_a_prompt_is_scored_if_the_request_asks(gateway, visit):
    tab = visit(gateway("qwen"), "tokens")
    tab.paste({"prompt": "Once upon a", "prompt_logprobs": 2}, "Generate a reply")
    tab.shown(".token-text .token").nth(1).click()
    expect(tab.fact("Logprob")).to_have_text(f"{-models.encode('qwen', ' upon')[0] / 1000:.4f}")
    expect(tab.shown(".alternatives li")).to_have_count(2)


def test_a_slow_reply_can_be_stopped(gateway, visit):
    client = gateway("qwen", [60.0])
    tab = visit(client, "tokens")
    tab.click("Generate a reply")
    tab.sees("Generating…")
    wait_for(lambda: client.engine.running)
    tab.click("Stop")
    wait_for(lambda: client.engine.aborted)
    tab.sees("See what the model sees")


def test_the_keyboard_moves_through_the_tokens(gateway, visit):
    tab = visit(gateway("qwen"), "tokens")
    tab.role("textbox", "Request").fill(json.dumps({"prompt": "a b\nc d\n<|im_end|>e"}))
    tab.page.keyboard.press("Control+Enter")
    tab.role("group", "Tokens").focus()
    moves = {"ArrowLeft": "a", "ArrowRight": " b", "ArrowDown": "c", "End": "e"}
    for key, token in (moves | {"ArrowUp": "<|im_end|>", "Home": "a"}).items():
        tab.page.keyboard.press(key)
        expect(tab.shown(".spelling")).to_have_text(json.dumps(token))
    tab.shown(".legend button").press("Enter")
    expect(tab.shown(".spelling")).to_have_text('"<|im_end|>"')


@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_prompt_of_100k_tokens_draws_only_what_is_near(gateway, visit, separator):
    client = gateway("qwen", max_model_len=200_000)
    lines = [f"Line {number} says the quick brown fox jumps." for number in range(8000)]
    body = {"model": NAME, "messages": [user(separator.join(lines))]}
    ids = client.render(**body)["token_ids"]
    assert len(ids) > 100_000
    tab = visit(client, "tokens")
    tab.paste(body)
    search, selected = tab.role("searchbox"), tab.shown(".token.selected")

    search.fill("#99,999")
    search.press("Enter")
    expect(tab.fact("Id")).to_have_text(str(ids[99_999]))
    expect(selected).to_be_in_viewport()
    search.fill("4321 says")
    search.press("Enter")
    expect(selected).to_have_text("4")
    expect(selected).to_be_in_viewport()
    tab.role("group", "Tokens").press("End")
    expect(tab.fact("Position")).to_have_text(f"{len(ids) - 1:,}")
    expect(selected).to_be_in_viewport()
    assert tab.page.locator(".token").count() < 10_000
    assert all(line in tab.shown(".token-text").text_content() for line in lines[::1000])
