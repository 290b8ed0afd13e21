"""`POST /explain`: a request of any protocol, and what would become of it."""

import pytest

from tests.support import models
from tests.support.requests import WEATHER, assistant, schema_format, system, user
from tests.support.vision import image, picture

ROUTES = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "completions": "/v1/completions",
}
PREFILL = [user("Hi"), assistant("Well")]
CACHED = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
ANTHROPICS_TOOL = {"name": "f", "input_schema": {"type": "object"}}
LONG = {"messages": [user("word " * 2000)]}


@pytest.mark.parametrize(
    ("body", "protocol", "is_doubtful"),
    [
        ({"messages": [user("Hi")], "max_tokens": 9}, "chat", False),
        ({"messages": [user("Hi")], "input": None, "prompt": None}, "chat", False),
        ({"input": "Hi"}, "responses", False),
        ({"extra_body": {"input": "Hi"}}, "responses", False),
        ({"prompt": [5, 6]}, "completions", False),
        ({"messages": PREFILL, "max_tokens": 9}, "messages", True),
        ({"messages": PREFILL}, "chat", True),
        ({"messages": PREFILL, "max_tokens": 9, "system": "S", "n": 1}, "chat", True),
        ({"messages": PREFILL, "system": "S"}, "messages", False),
        ({"messages": PREFILL, "tools": [ANTHROPICS_TOOL]}, "messages", False),
        ({"messages": [user(CACHED), assistant("Well")]}, "messages", False),
        ({"messages": [system("S"), *PREFILL], "max_tokens": 9}, "chat", False),
        ({"messages": PREFILL, "max_tokens": 9, "tools": [WEATHER]}, "chat", False),
        ({"messages": PREFILL, "max_tokens": 9, "continue_final_message": True}, "chat", False),
    ],
)
def test_a_body_is_rendered_as_its_own_protocol_does(gateway, body, protocol, is_doubtful):
    client = gateway("qwen")
    explained = client.ok("/explain", **body)
    assert (explained["protocol"], explained["doubt"] is not None) == (protocol, is_doubtful)
    assert client.ok(f"{ROUTES[protocol]}/render?explain=true", **body).items() <= explained.items()
    assert client.engine.requests == []


def test_a_named_protocol_wins(gateway):
    client, body = gateway("qwen"), {"messages": PREFILL, "max_tokens": 9}
    explained = client.ok("/explain?protocol=chat", **body)
    assert (explained["token_ids"], explained["doubt"]) == (
        client.render(**body)["token_ids"],
        None,
    )


@pytest.mark.parametrize(
    ("query", "body", "cause"),
    [
        ("?protocol=grpc", {"prompt": "Hi"}, "`protocol` is one of"),
        ("", {"text": "Hi"}, "needs `messages`, `input` or `prompt`"),
        ("", [], "JSON object"),
        ("", {"messages": 5, "tools": 5}, "`messages`"),
        ("", {"messages": [{"role": [], "content": [{"type": {}}]}]}, "`messages[0]"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(gateway, query, body, cause):
    response = gateway("qwen").http.post(f"/explain{query}", json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_prompt_that_is_too_long_is_given_whole_with_its_refusal(gateway):
    client = gateway("qwen", max_model_len=1000)
    explained = client.ok("/explain", **LONG, typical_p=0.5)
    assert explained["token_ids"] == client.ok("/tokenize", **LONG)["tokens"]
    assert explained["overflow"] == client.try_chat(**LONG).json()["error"]["message"]
    assert [each["field"] for each in explained["adjustments"]] == ["typical_p"]


@pytest.mark.parametrize(
    ("flags", "fields", "cause"),
    [
        ({}, {"truncation": "middle"}, "context of 1,000 tokens. The request allows that."),
        ({"truncation": "middle"}, {}, "The server's --truncation allows that."),
        ({}, {"truncate_prompt_tokens": 50}, "as `truncate_prompt_tokens` asks."),
    ],
)
def test_a_cut_has_its_size_and_its_cause(gateway, flags, fields, cause):
    client = gateway("qwen", max_model_len=1000, **flags)
    (warning,) = client.ok("/explain", **LONG, **fields)["warnings"]
    cut = client.chat(**LONG, **fields)["usage"]["prompt_tokens_details"]["truncated_tokens"]
    assert warning.startswith(f"{cut:,} tokens are cut")
    assert warning.endswith(cause)


@pytest.mark.parametrize(("schema", "warnings"), [({"type": "object"}, 0), ({"a": "string"}, 1)])
def test_a_schema_that_binds_nothing_gets_a_warning(gateway, schema, warnings):
    body = {"messages": [user("Hi")], **schema_format(schema)}
    assert len(gateway("qwen").ok("/explain", **body)["warnings"]) == warnings


def test_images_are_counted(gateway):
    messages = [user([image(picture()), image(picture("blue"))])]
    assert gateway(models.SMOL_VLM).ok("/explain", messages=messages)["images"] == 2
