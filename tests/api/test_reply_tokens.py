"""`return_token_ids` and logprobs on Responses and Messages."""

import pytest

from tests.support import models
from tests.support.gateway import NAME, events_of
from tests.support.requests import WEATHER, hermes, user
from tests.support.responses import PATH, TOOL, adjusted, respond, stream

MESSAGES = "/v1/messages"
ASKED = {"return_token_ids": True, "top_logprobs": 2}
INCLUDE = {"include": ["message.output_text.logprobs"]}
SAID = {PATH: {"input": "Hi"}, MESSAGES: {"messages": [user("Hi")], "max_tokens": 5000}}
FIELDS = ("prompt_token_ids", "token_ids", "logprobs", "forced_token_indices")
THOUGHT = "<think>\nHello there, I think.\n</think>\n\n"
CALL = hermes("get_weather", city="Hello")


def token_fields(*holders):
    return {name: h[name] for h in holders for name in FIELDS if h.get(name) is not None}


def spelled(logprobs):
    return b"".join(bytes(entry["bytes"]) for entry in logprobs).decode(errors="replace")


@pytest.mark.parametrize("path", SAID)
@pytest.mark.parametrize(
    ("scripts", "body"),
    [
        ([THOUGHT + "Größe 鱻."], {}),
        ([THOUGHT + "Hello."], {"include_reasoning": False}),
        ([THOUGHT, "Hello."], {"thinking_token_budget": 2}),
        (["many words " * 300], {}),
        ([THOUGHT + "Hello."], {"return_tokens_as_token_ids": True}),
    ],
)
def test_every_token_is_returned_as_on_chat_buffered_and_streamed(gateway, path, scripts, body):
    chat = gateway("qwen", *scripts).chat(**ASKED, **body)
    expected = token_fields(chat, chat["choices"][0])
    assert len(expected["token_ids"]) == len(expected["logprobs"]["content"]) > 5
    assert ("forced_token_indices" in expected) == ("thinking_token_budget" in body)

    body = {**SAID[path], **ASKED, **body}
    response = gateway("qwen", *scripts).post(path, **body)
    assert adjusted(response) == []
    assert token_fields(response.json()) == expected
    events = events_of(gateway("qwen", *scripts).post(path, **body, stream=True))
    ends = [events[-1]["response"]] if path == PATH else [events[0]["message"], events[-2]["delta"]]
    assert token_fields(*ends) == expected


@pytest.mark.parametrize("path", SAID)
@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ({}, set()),
        ({"return_token_ids": True}, {"prompt_token_ids", "token_ids"}),
        ({"logprobs": True}, {"logprobs"}),
        ({"logprobs": False, "top_logprobs": 2}, set()),
    ],
)
def test_only_what_is_asked_for_is_returned(gateway, path, body, fields):
    response = gateway("qwen").post(path, **SAID[path], **body)
    assert token_fields(response.json()).keys() == fields
    assert adjusted(response) == (["top_logprobs"] if "top_logprobs" in body else [])


@pytest.mark.parametrize("chunks", [None, [3] * 99, [999]])
@pytest.mark.parametrize(
    ("family", "script", "body", "texts"),
    [
        ("qwen", THOUGHT + "Hello there 鱻🦉", {}, ["Hello there 鱻🦉"]),
        ("qwen", THOUGHT + "Hello there", {"include_reasoning": False}, ["Hello there"]),
        ("qwen", f"One\n\nmoment.{CALL}Hello", {"tools": [TOOL]}, ["One\n\nmoment.", "Hello"]),
        ("qwen", "a b a b a c d", {"stop": [" a c"]}, ["a b a b"]),
        ("qwen", "a b a b a", {"stop": [" a c"]}, ["a b a b a"]),
        ("qwen", ["one", 1, " two"], {}, ["one two"]),
        (
            "harmony",
            "<|channel|>analysis<|message|>final<|end|>"
            "<|start|>assistant<|channel|>final<|message|>final a",
            {},
            ["final a"],
        ),
    ],
)
def test_a_text_has_the_logprobs_of_its_own_tokens(gateway, family, script, body, texts, chunks):
    client = gateway(family)
    client.engine.play(script, chunks=chunks)
    response = respond(client, **INCLUDE, **body).model_dump()
    parts = [item["content"][0] for item in response["output"] if item["type"] == "message"]
    assert [part["text"] for part in parts] == [spelled(part["logprobs"]) for part in parts]
    assert [part["text"] for part in parts] == texts

    events, entries = stream(client, **INCLUDE, **body), [e for p in parts for e in p["logprobs"]]
    for kind in ("response.output_text.delta", "response.output_text.done"):
        assert [
            e for event in events if event["type"] == kind for e in event["logprobs"]
        ] == entries


def test_half_a_character_keeps_its_logprob(gateway):
    half = models.encode("qwen", "鱻")[0]
    part = respond(gateway("qwen", ["a", half, "b"]), **INCLUDE).output[0].content[0]
    assert part.text == spelled(entry.model_dump() for entry in part.logprobs) == "a\ufffdb"


def test_a_stored_response_keeps_no_tokens_and_says_so(gateway):
    client = gateway("qwen")
    made = client.ok(PATH, input="Hi", **ASKED)
    assert made["top_logprobs"] == 2
    stored = client.http.get(f"{PATH}/{made['id']}", params=INCLUDE)
    assert adjusted(stored) == ["include"]
    assert token_fields(stored.json()) == {}
    assert client.post(PATH, input=[*made["output"], user("More")]).status_code == 200


def test_the_anthropic_sdk_reads_a_message_with_tokens(gateway):
    client = gateway("qwen", "One moment." + CALL)
    tool = {"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}
    body = {"model": NAME, **SAID[MESSAGES], "tools": [tool], "extra_body": ASKED}
    message = client.anthropic.messages.create(**body)
    assert message.prompt_token_ids == client.engine.requests[0].prompt.tolist()
    assert message.token_ids == models.encode("qwen", f"One moment.{CALL}<|im_end|>")
    with client.anthropic.messages.stream(**body) as events:
        (last,) = (event for event in events if event.type == "message_delta")
        assert events.get_final_message().content[1].input == {"city": "Hello"}
    assert last.delta.token_ids == message.token_ids


@pytest.mark.parametrize("path", SAID)
def test_a_stream_keeps_no_more_logprobs_than_a_reply_may_have(gateway, path):
    client = gateway("qwen", "word " * 200, max_reply_bytes=20_000)
    events = events_of(client.post(path, **SAID[path], top_logprobs=5, stream=True))
    assert "--max-reply-bytes" in events[-1]["error"]["message"]
