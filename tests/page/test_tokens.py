import json

import pytest
from playwright.sync_api import expect

from tests.support import models
from tests.support.gateway import NAME, in_thread, wait_for
from tests.support.page import MARKUP, prompts
from tests.support.replica import FakeReplica
from tests.support.requests import assistant, user
from tests.support.vision import image, picture, text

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
    tab.paste({"messages": [user(f"{MARKUP} a<|im_end|>b 鱻\u202e\xa0")]})
    assert tab.tokens("control") == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
    assert "".join(tab.tokens("typed")) == "<|im_end|>"
    shown = tab.shown(".token-text").text_content()
    assert f"{MARKUP} a<|im_end|>b 鱻‹U+202E›‹U+00A0›" in shown.replace("◦", "")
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
        ["", "control", "typed", "replayed", "cached", "sampled", "forced", "diverged", "updated"],
    )
    assert len(set(looks)) == len(looks)


def test_adjustments_come_with_their_causes_and_errors_with_theirs(gateway, visit):
    tab = visit(gateway("qwen"), "tokens")
    tab.paste({"input": "Hi", "background": True, "max_output_tokens": 10**9})
    items = tab.role("list", "Adjustments").get_by_role("listitem")
    expect(items).to_contain_text(["background", "max_output_tokens"])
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
    search.fill("4321 SAYS")
    search.press("Enter")
    expect(selected).to_have_text("4")
    expect(selected).to_be_in_viewport()
    tab.role("group", "Tokens").press("End")
    expect(tab.fact("Position")).to_have_text(f"{len(ids) - 1:,}")
    expect(selected).to_be_in_viewport()
    assert tab.page.locator(".token").count() < 10_000
    assert all(line in tab.shown(".token-text").text_content() for line in lines[::1000])


def test_a_prefill_is_recognised_and_the_doubt_is_told(gateway, visit):
    client, body = gateway("qwen"), {"messages": [user("Hi"), assistant("Well")], "max_tokens": 9}
    tab = visit(client, "tokens")
    tab.paste(body)
    assert (
        json.loads(tab.copied("Copy ids")) == client.ok("/v1/messages/render", **body)["token_ids"]
    )
    tab.sees("The request could be for chat completions or for Messages.")
    tab.role("combobox", "Protocol").select_option("Chat completions")
    tab.sees("This is the result of another request.")
    tab.paste(body)
    assert json.loads(tab.copied("Copy ids")) == client.render(**body)["token_ids"]
    expect(tab.shown(".stale-note, .notes")).to_have_count(0)


def test_generating_keeps_the_requests_fields_or_names_those_that_it_changes(gateway, visit):
    client = gateway("qwen")
    tab = visit(client, "tokens")
    tab.paste({"prompt": "Once upon a", "echo": True, "logprobs": 2}, "Generate a reply")
    sampling = client.engine.requests[-1].sampling
    assert (sampling.logprobs, sampling.prompt_logprobs) == (2, 2)
    assert tab.tokens("scored") == [" upon", " a", "Hello", ".", "<|im_end|>"]
    tab.shown(".token-text .sampled").first.click()
    expect(tab.fact("Logprob")).to_have_text(f"{-models.encode('qwen', 'Hello')[0] / 1000:.4f}")
    expect(tab.shown(".notes")).to_have_count(0)
    tab.paste({"prompt": "Once", "echo": True, "n": 3, "max_tokens": 1}, "Generate a reply")
    tab.sees('the page sent "n": 1, "echo": false in place of')
    tab.sees("Cut off at the token limit")


def test_a_prompt_that_is_cut_or_too_long_says_so(gateway, visit):
    client = gateway(models.SMOL_VLM, max_model_len=1000)
    body = {"messages": [user([image(picture()), text("word " * 2000)])], "top_logprobs": 0}
    whole = client.ok("/tokenize", **body)["tokens"]
    tab = visit(client, "tokens")
    tab.paste(body, "Generate a reply")
    tab.sees("The server would refuse this request. This model's maximum context length is 1000")
    tab.sees(f"At least {len(whole):,} tokens in the prompt")
    tab.sees("The image may stand as one placeholder")
    assert json.loads(tab.copied("Copy ids")) == whole
    tab.paste(body | {"truncation": "middle"}, "Generate a reply")
    (sent,) = prompts(client)
    tab.sees(f"{len(whole) - len(sent):,} tokens are cut from the prompt, so that it and the reply")
    expect(tab.page.get_by_text("Not adjusted")).to_have_count(0)


LOOKS = """(tokens) => tokens.map((token) => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  function luminance(...layers) {
    for (canvas.fillStyle of layers) canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
      .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  }
  const { color, backgroundColor, backgroundSize } = getComputedStyle(token);
  const surface = getComputedStyle(token.closest(".card")).backgroundColor;
  const ratio = luminance(color) / luminance(surface, backgroundColor);
  const bar = parseFloat(backgroundSize.split(" ").at(-1));
  return { colour: backgroundColor, contrast: Math.max(ratio, 1 / ratio), bar };
})"""
IDS = [1_000, 17_000, 3_600, 3_600, 10_800, 300, 6_000]
"""The scripted engine gives each the logprob -id / 1000: 3,600 is 2.7%, and 10,800 is 0.002%."""


def test_a_tokens_look_follows_its_logprob_alone_and_stays_readable(gateway, visit):
    tab = visit(gateway("qwen", IDS), "tokens")
    tab.paste({"prompt": "Hi", "max_tokens": len(IDS)}, "Generate a reply")
    assert len(tab.tokens("scored")) == len(IDS)
    for scheme in ("light", "dark"):
        tab.page.emulate_media(color_scheme=scheme)
        looks = tab.shown(".token-text .scored").evaluate_all(LOOKS)
        assert looks[2] == looks[3]
        assert len({look["colour"] for look in looks}) == len(set(IDS))
        assert [look["bar"] for look in looks] == [0, 5, 1, 1, 4, 0, 2]
        assert min(look["contrast"] for look in looks) >= 4.5


def test_a_reader_steps_through_the_least_likely_tokens(gateway, visit):
    tab = visit(gateway("qwen", IDS), "tokens")
    tab.paste({"prompt": "Hi", "max_tokens": len(IDS)}, "Generate a reply")
    tab.shown(".token-text .sampled").last.hover()
    for id in sorted(IDS, reverse=True):
        tab.role("group", "Tokens").press("n")
        expect(tab.fact("Id")).to_have_text(str(id))
    tab.click("Previous unlikely token")
    tab.sees("6 of 7")
    tab.click("Previous unlikely token")
    tab.role("group", "Least likely").get_by_role("listitem").nth(1).click()
    expect(tab.fact("Probability")).to_have_text("0.002%")
    tab.shown(".token-text .sampled").first.hover()
    expect(tab.shown(".token-text .sampled").first).to_have_attribute("title", "id 1000 · 36.8%")
    expect(tab.fact("Id")).to_have_text("10800")


def test_a_replys_alternatives_are_in_view_in_a_small_window(gateway, visit):
    tab = visit(gateway("qwen"))
    tab.chat("word " * 500)
    for width, height in ((390, 844), (1024, 768)):
        tab.go("Playground")
        tab.page.set_viewport_size({"width": width, "height": height})
        tab.click("Show tokens")
        expect(tab.shown(".alternatives li").nth(4)).to_be_in_viewport(ratio=0.95)
        expect(tab.shown(".token.selected")).to_be_in_viewport()


def test_each_token_has_its_weight_version(gateway, visit):
    tab = visit(gateway("qwen"), "tokens")
    tab.sees("See what the model sees")
    spans = [("a", 1, 2), ("a", 3, 4), ("b", 4, 5), ("c", 6, 7)]
    tab.page.evaluate(
        """async ([ids, weight_versions]) => {
          const { loadSequence } = await import("./ui/tokens/sequence.js");
          const { tokenViewer } = await import("./ui/tokens/viewer.js");
          const sequence = await loadSequence({ model: null, ids, spans: {}, weight_versions });
          document.querySelector(".outcome").replaceChildren(tokenViewer(sequence, 0));
        }""",
        [list(range(7)), [dict(zip(("version", "start", "end"), s, strict=True)) for s in spans]],
    )
    assert tab.tokens("updated") == ["‹4›", "‹6›"]
    for version in (None, "a", None, "a", "b", None, "c"):
        expect(tab.fact("Weight version")).to_have_text([version] if version else [])
        tab.role("group", "Tokens").press("ArrowRight")
