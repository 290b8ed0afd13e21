"""No value that breaks its schema is a success, whatever the engine has let through."""

import json

import anthropic
import openai
import pytest

from tests.support.gateway import NAME, events_of
from tests.support.requests import assistant, hermes, schema_format, tool, user

SHORT = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 3}}}
GOOD, BAD = '{"a": "<\\"\\n"}', '{"a": "four"}'
SAVE = tool("save", strict=True, n={"type": "number", "minimum": 0})
LOOSE = tool("save", n={"type": "number", "minimum": 0})
ROUTES = {
    "/v1/chat/completions": {"messages": [user("Hi")], **schema_format(SHORT)},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 50, **schema_format(SHORT)},
    "/v1/responses": {
        "input": "Hi",
        "text": {"format": {"type": "json_schema", "name": "a", "schema": SHORT}},
    },
    "/v1/messages": {
        "messages": [user("Hi")],
        "max_tokens": 50,
        "output_config": {"format": {"type": "json_schema", "schema": SHORT}},
    },
}


def fault(response):
    assert response.status_code == 422, response.text
    return response.json()["error"]["message"]


def content(reply, index=0):
    return reply["choices"][index]["message"]["content"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_buffered_reply_is_sampled_again_twice_at_most(gateway, route):
    client = gateway("qwen", BAD, BAD, GOOD)
    text = client.post(route, **ROUTES[route]).text
    assert (json.dumps(GOOD) in text, "four" in text) == (True, False)
    client = gateway("qwen", BAD, BAD, BAD, GOOD)
    assert "`maxLength` fails at #/a" in fault(client.post(route, **ROUTES[route]))
    assert len(client.engine.requests) == 3


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_ends_with_the_error_and_no_finish(gateway, route):
    client = gateway("qwen", BAD)
    text = client.post(route, **ROUTES[route], stream=True).text
    assert "`maxLength` fails at #/a" in text
    ends = ('"finish_reason":"stop"', "response.completed", "item.done", "message_stop")
    assert [end for end in ends if end in text] == []
    assert len(client.engine.requests) == 1


@pytest.mark.parametrize(
    ("route", "field"), [("/v1/responses", "text.format"), ("/v1/messages", "output_config.format")]
)
def test_the_error_has_the_requests_own_name_for_the_schema(gateway, route, field):
    assert f"does not fit `{field}`" in fault(gateway("qwen", BAD).post(route, **ROUTES[route]))


def test_the_sdks_raise_it(gateway):
    client = gateway("qwen", BAD)
    with pytest.raises(openai.UnprocessableEntityError) as raised:
        client.openai.chat.completions.create(model=NAME, **ROUTES["/v1/chat/completions"])
    assert (raised.value.code, raised.value.param) == ("invalid_output", "response_format")
    with pytest.raises(anthropic.APIStatusError, match="maxLength"):
        list(client.anthropic.messages.create(model=NAME, stream=True, **ROUTES["/v1/messages"]))


def test_only_the_wrong_choice_is_sampled_again_and_with_a_seed_of_its_own(gateway):
    client = gateway("qwen", GOOD, BAD, "{}")
    reply = client.chat(n=2, seed=10, logprobs=True, **schema_format(SHORT))
    assert [content(reply, 0), content(reply, 1)] == [GOOD, "{}"]
    assert [request.sampling.seed for request in client.engine.requests] == [10, 11, 13]
    tokens = [entry["token"] for entry in reply["choices"][1]["logprobs"]["content"]]
    assert "".join(tokens) == "{}<|im_end|>"


def test_the_logprobs_of_a_responses_text_are_those_of_the_last_sample(gateway):
    asked = {"include": ["message.output_text.logprobs"], **ROUTES["/v1/responses"]}
    (text,) = gateway("qwen", BAD, GOOD).ok("/v1/responses", **asked)["output"][0]["content"]
    assert "".join(entry["token"] for entry in text["logprobs"]) == text["text"] == GOOD


def test_every_sample_is_counted_and_recorded_but_only_the_last_is_trained_on(gateway):
    client, counter = gateway("qwen", BAD, GOOD, record="sessions"), "tokenway_output_tokens_total"
    before = client.metric(counter)
    reply = client.ok("/sessions/again/v1/chat/completions", **ROUTES["/v1/chat/completions"])
    first, last = client.http.get("/sessions/again").json()["calls"]
    assert (first["aborted"], last["aborted"], last["invalid"]) == (True, False, None)
    assert "`maxLength`" in first["invalid"]
    assert reply["usage"]["completion_tokens"] == last["output_tokens"]
    assert client.metric(counter) - before == first["output_tokens"] + last["output_tokens"]
    rows = client.http.get("/sessions/again/trajectories").json()["data"]
    assert [sum(row["loss_mask"]) for row in rows] == [0, last["output_tokens"]]


def test_a_wrong_call_is_caught_before_a_client_learns_that_it_is_whole(gateway):
    client = gateway("qwen", hermes("save", n=-1) + "\n" + hermes("save", n=1))
    tools = [{"type": "function", **SAVE["function"]}]
    events = events_of(client.post("/v1/responses", input="Hi", tools=tools, stream=True))
    assert [event["type"] for event in events if event["type"].endswith(".done")] == []
    assert "`minimum` fails at #/n" in json.dumps(events[-1])


@pytest.mark.parametrize(
    ("level", "fields", "has_grammar", "status"),
    [
        ("auto", {"tools": [LOOSE]}, False, 200),
        ("auto", {"tools": [SAVE]}, True, 422),
        ("auto", {"tools": [LOOSE], "tool_choice": "required"}, True, 422),
        ("auto", {"tools": [LOOSE, tool("other", strict=True)]}, True, 200),
        ("function", {"tools": [LOOSE]}, True, 200),
        ("function", {"tools": [SAVE]}, True, 422),
        ("parameter", {"tools": [LOOSE]}, True, 422),
        ("parameter", {"tools": [LOOSE], "tool_choice": "none"}, False, 200),
    ],
)
def test_a_call_is_checked_where_its_schema_is_to_be_enforced(
    gateway, level, fields, has_grammar, status
):
    options = {} if level == "auto" else {"tool_strict_level": level}
    client = gateway("qwen", hermes("save", n=-1), **options)
    assert client.try_chat(**fields).status_code == status
    assert (client.engine.requests[0].grammar is not None) == has_grammar


def test_a_demanded_call_that_a_stop_string_prevents_is_no_success(gateway):
    response = gateway("qwen", "\n\n" + hermes("save", n=1)).try_chat(
        tools=[SAVE], tool_choice="required", stop_token_ids=[198]
    )
    assert "made no call" in fault(response)


def test_what_runs_out_of_tokens_says_so_and_is_not_sampled_again(gateway):
    client = gateway("qwen", BAD)
    reply = client.chat(max_tokens=3, **schema_format(SHORT))
    assert (reply["choices"][0]["finish_reason"], len(client.engine.requests)) == ("length", 1)


def test_a_stop_token_that_is_asked_for_in_the_text_is_no_part_of_the_value(gateway):
    asked = {"include_stop_str_in_output": True, "skip_special_tokens": False}
    reply = gateway("qwen", GOOD).chat(**asked, **schema_format(SHORT))
    assert content(reply) == GOOD + "<|im_end|>"


def test_a_half_written_answer_is_checked_with_its_start(gateway):
    begun = {"messages": [user("Go"), assistant('{"a": "ab')], "continue_final_message": True}
    client = gateway("qwen", 'cd"}', 'c"}')
    response = client.try_chat(**begun, **schema_format(SHORT))
    assert (content(response.json()), response.headers.get("x-tokenway-adjusted")) == ('c"}', None)
    assert [request.grammar for request in client.engine.requests] == [None, None]


def test_an_answer_has_to_fit_both_fields_that_bind_it(gateway):
    client = gateway("qwen", BAD, GOOD)
    assert content(client.chat(guided_choice=[BAD, GOOD], **schema_format(SHORT))) == GOOD


def test_a_regex_holds_to_its_lookaheads_and_keeps_its_line_breaks(gateway):
    reply = gateway("qwen", "01\n", "10\n").chat(guided_regex=r"(?!0)\d{2}\n")
    assert content(reply) == "10\n"


def test_a_model_that_is_stuck_in_whitespace_is_stopped(gateway):
    client = gateway("qwen", ['{"a":', *["\n"] * 5000])
    assert "only whitespace" in fault(client.try_chat(**schema_format(SHORT)))
    assert client.engine.aborted + client.engine.running == 3


CHECKED = {
    "uniqueItems": ({"uniqueItems": True}, [4, 9], [4, 4]),
    "oneOf": ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"a": 1}, {"a": 1, "b": 2}),
    "format": ({"format": "email"}, "a@b.org", "a..b@c.org"),
    "additionalProperties": ({"additionalProperties": False}, {}, {"a": 1}),
    "not": ({"not": {"const": 3}}, 2, 3),
    "multipleOf": ({"multipleOf": 0.01}, 0.07, 0.075),
    "maximum": ({"maximum": 2**64 - 1}, 2**64 - 1, 2**64),
    "exclusiveMinimum": ({"minimum": 1, "exclusiveMinimum": True}, 1.5, 1),
    "type": ({"items": [{}], "additionalItems": {"type": "null"}}, [1, None], [None, 1]),
    "dependentRequired": ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
    "maxLength": ({"anyOf": [{"type": "string", "maxLength": 1}, {"type": "null"}]}, "😀", "ab"),
    "pattern": ({"pattern": r"^(?!-)[\w-.]+\p{L}$"}, "a-é", "-aé"),
    "unevaluatedProperties": (
        {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
        {"a": 1},
        {"b": 1},
    ),
    "maxItems": ({"$id": "tree", "maxItems": 1, "items": {"$ref": "tree"}}, [[[]]], [[1, 2]]),
}


@pytest.mark.parametrize("keyword", CHECKED)
def test_the_error_names_the_keyword(gateway, keyword):
    schema, good, bad = CHECKED[keyword]
    fields = schema_format({"properties": {"x": schema}})
    assert gateway("qwen", json.dumps({"x": good})).try_chat(**fields).status_code == 200
    message = fault(gateway("qwen", json.dumps({"x": bad})).try_chat(**fields))
    assert f"`{keyword}` fails at #/x" in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": "x", "a": "y"}', "a key twice"),
        ('{"b": 1e999}', "not finite"),
        ('{"a": "\\ud83d"}', "half a character"),
        ('{"b": ' + "[" * 3000, "not JSON"),
    ],
    ids=range(4),
)
def test_what_clients_would_read_differently_is_no_success(gateway, text, cause):
    assert cause in fault(gateway("qwen", text).try_chat(**schema_format(SHORT)))


@pytest.mark.slow
def test_a_check_without_end_is_given_up_while_others_are_served(gateway):
    twice = {
        "anyOf": [{"type": "array", "minItems": n, "items": {"$ref": "#/$defs/x"}} for n in (0, 1)]
    }
    twice = {"$ref": "#/$defs/x", "$defs": {"x": twice}}
    client = gateway("qwen", "[" * 90 + "1" + "]" * 90)
    with client.http.stream(
        "POST",
        "/v1/chat/completions",
        json={"messages": [user("Hi")], "stream": True} | schema_format(twice),
    ) as response:
        assert client.chat()["choices"][0]["finish_reason"] == "stop"
        assert "could not be checked" in response.read().decode()
