"""Reply limits, the ends of each range, and vLLM's own fields."""

import json

import pytest

from tests.support import models, vision
from tests.support.gateway import events_of
from tests.support.histories import PIXEL
from tests.support.requests import THINK, assistant, schema_format, user

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SAID = {CHAT: {"messages": [user("Hi")]}, COMPLETIONS: {"prompt": "One, two, three"}}
LIMITS = [
    (CHAT, SAID[CHAT], "max_completion_tokens"),
    (COMPLETIONS, SAID[COMPLETIONS], "max_tokens"),
    ("/v1/messages", SAID[CHAT], "max_tokens"),
    ("/v1/responses", {"input": "Hi"}, "max_output_tokens"),
]


def adjusted(response):
    assert response.status_code == 200, response.text
    return response.headers.get("x-tokenway-adjusted")


@pytest.mark.parametrize("truncation", ["disabled", "auto"])
@pytest.mark.parametrize("limit", [2**40, 599, -1])
@pytest.mark.parametrize(("path", "body", "field"), LIMITS)
def test_a_reply_gets_the_room_that_there_is(gateway, path, body, field, limit, truncation):
    client = gateway("qwen", max_model_len=600)
    if (path, limit, truncation) == (COMPLETIONS, 599, "auto"):
        limit = 600  # A raw prompt can be truncated to one token.
    header = None if limit == -1 else field
    assert adjusted(client.post(path, **body, **{field: limit}, truncation=truncation)) == header
    (request,) = client.engine.requests
    assert len(request.prompt) > 4
    assert request.sampling.max_tokens == 600 - len(request.prompt)


@pytest.mark.parametrize(("path", "body", "field"), LIMITS)
def test_a_strict_model_refuses_a_limit_over_the_room(gateway, path, body, field):
    client = gateway("qwen", max_model_len=50, strict=True)
    assert client.post(path, **body, **{field: 50}).status_code == 400


def test_only_a_prompt_that_fills_the_context_is_an_overflow(gateway):
    client = gateway("qwen", max_model_len=600)
    assert adjusted(client.post(COMPLETIONS, prompt=[100] * 599, max_tokens=9)) == "max_tokens"
    error = client.post(COMPLETIONS, prompt=[100] * 600, max_tokens=9).json()["error"]
    assert error["code"] == "context_length_exceeded"


def test_truncation_leaves_a_quarter_for_a_limit_that_it_cannot_make_room_for(gateway):
    client = gateway("qwen", max_model_len=600)
    client.chat(messages=[user("word " * 900)], max_tokens=32_000, truncation="middle")
    assert client.engine.requests[0].sampling.max_tokens == 150


@pytest.mark.parametrize(
    ("fields", "sampling", "header"),
    [
        ({"top_p": 0, "temperature": 2}, {"top_p": 0, "temperature": 2}, None),
        ({"seed": 9223372036854776000}, {"seed": -9223372036854775616}, None),
        ({"seed": 2**63 - 1}, {"seed": 2**63 - 1}, None),
        ({"top_logprobs": 2}, {"logprobs": 2}, None),
        ({"top_logprobs": 2, "logprobs": False}, {"logprobs": None}, "top_logprobs"),
        ({"max_tokens": 0}, {"min_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, {"min_tokens": 2}, "min_tokens"),
        (
            dict.fromkeys(("n", "stop", "seed", "logprobs", "audio", "bad_words")),
            {"seed": None},
            None,
        ),
        ({"thinking_token_budget": -1, "verbosity": "medium", "modalities": ["text"]}, {}, None),
        ({"verbosity": "low", "typical_p": 0.5}, {}, "typical_p,verbosity"),
        ({"replay": "append_only"}, {}, "replay"),
        ({"bad_words": [" a b", "a b", ""]}, {"bad_words": ("a b",)}, None),
        ({"allowed_token_ids": [7, 7, 9]}, {"allowed_token_ids": (7, 9)}, None),
        ({"n_predict": 3, "max_tokens": 4}, {"max_tokens": 4}, "n_predict"),
        ({"n_predict": -1, "max_tokens": 4, "best_of": 1}, {"max_tokens": 4}, None),
        ({"guided_regex": "a", "stream": True, **schema_format({})}, {}, None),
    ],
)
def test_a_value_is_served_or_adjusted(gateway, fields, sampling, header):
    client = gateway("qwen")
    assert adjusted(client.try_chat(**fields)) == header
    (request,) = client.engine.requests
    assert {name: getattr(request.sampling, name) for name in sampling} == sampling
    assert request.sampling.max_tokens
    assert gateway("qwen", strict=True).try_chat(**fields).status_code == (400 if header else 200)


@pytest.mark.parametrize(("path", "body", "_"), LIMITS)
@pytest.mark.parametrize(
    "fields",
    [
        {"suffix": "return x"},
        {"best_of": 3},
        {"use_beam_search": True},
        {"logprob_token_ids": [7]},
        {"modalities": ["text", "audio"]},
        {"moderation": {"model": "any"}},
        {"vllm_xargs": {"ban": 7}},
        {"bad_words": ["\n"]},
        {"guided_choice": ["a"], "guided_regex": "b"},
        {"extra_body": {"suffix": "."}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_parameter_that_would_be_missed_is_refused_with_advice(gateway, path, body, _, fields):
    client = gateway("qwen")
    response = client.post(path, **body, **fields, max_tokens=9)
    name, *_ = fields.get("extra_body", fields)
    cause, advice = response.json()["error"]["message"].split(". ", 1)
    assert (response.status_code, f"`{name}`" in cause, client.engine.requests) == (400, True, [])
    assert advice


@pytest.mark.parametrize(("path", "body", "_"), LIMITS[2:])
@pytest.mark.parametrize("fields", [{"n": 2}, {"echo": True}, {"prompt_logprobs": 0}], ids=str)
def test_what_a_reply_has_no_place_for_is_refused(gateway, path, body, _, fields):
    response = gateway("qwen").post(path, **body, **fields, max_tokens=9)
    assert (response.status_code, CHAT in response.text) == (400, True)
    assert adjusted(gateway("qwen").post(path, **body, n=1, echo=False, max_tokens=9)) is None


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"prompt": "a", "tools": [{"name": "f"}]}, "tools"),
        (CHAT, {**SAID[CHAT], "continue_final_message": True}, "continue_final_message"),
        ("/v1/responses", {"input": "Hi", "messages": [user("Ho")]}, "input"),
    ],
)
def test_no_part_of_a_prompt_is_dropped_or_replaced(gateway, path, fields, param):
    assert gateway("qwen").post(path, **fields).json()["error"]["param"] == param


def test_the_best_of_as_many_as_are_asked_for_are_all_of_them(gateway):
    assert len(gateway("qwen", strict=True).chat(n=2, best_of=2)["choices"]) == 2


@pytest.mark.parametrize("path", SAID)
@pytest.mark.parametrize(
    ("kind", "value", "others"),
    [
        ("json", {"type": "null"}, ["guided_json", "json_schema"]),
        ("json", json.dumps({"type": "null"}), ["guided_json"]),
        ("regex", "a+", ["guided_regex", "regex"]),
        ("choice", ["a", "b"], ["guided_choice"]),
        ("grammar", 'root ::= "a"', ["guided_grammar", "grammar", "ebnf"]),
        ("json_object", True, []),
    ],
)
def test_every_spelling_gives_the_same_grammar_and_leaves_the_prompt(
    gateway, path, kind, value, others
):
    client = gateway("v32")
    for fields in [{}, {"structured_outputs": {kind: value}}, *({name: value} for name in others)]:
        assert adjusted(client.post(path, **SAID[path], **fields, stream=True)) is None
    free, first, *rest = client.engine.requests
    assert (free.grammar, first.prompt) == (None, free.prompt)
    assert first.grammar is not None
    assert [request.grammar for request in rest] == [first.grammar] * len(others)


def test_allowed_ids_beside_a_grammar_are_refused(gateway):
    error = gateway("qwen").try_chat(allowed_token_ids=[7], guided_regex="a").json()["error"]
    assert (error["param"], "could allow no token" in error["message"]) == (
        "allowed_token_ids",
        True,
    )


def test_allowed_ids_bind_after_a_thought_that_the_prompt_opened(gateway):
    client, allowed = gateway("v32", "Hm.</think>Maybe", "Yes"), models.encode("v32", "Yes")
    message = client.chat(allowed_token_ids=allowed, **THINK)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Hm.", "Yes")
    thought, answer = client.engine.requests
    assert (thought.sampling.allowed_token_ids, answer.sampling.allowed_token_ids) == (
        None,
        (*allowed,),
    )
    assert answer.prompt.tolist() == [*thought.prompt, *models.encode("v32", "Hm.</think>")]


def test_lists_that_leave_no_token_are_refused(gateway):
    client, yes = gateway("qwen"), models.encode("qwen", "Yes")
    for fields in (
        {"allowed_token_ids": yes, "bad_words": ["Yes"]},
        {"allowed_token_ids": [*models.model("qwen").stop_ids], "min_tokens": 1},
        {"allowed_token_ids": [10**6]},
    ):
        assert client.try_chat(**fields).json()["error"]["param"] == "allowed_token_ids"


@pytest.mark.parametrize(
    ("path", "more"), [(CHAT, {}), (CHAT, {"thinking_token_budget": 0, **THINK}), (COMPLETIONS, {})]
)
def test_prompt_logprobs_have_vllms_shape_buffered_and_streamed(gateway, path, more):
    client, body = gateway("v32"), {**SAID[path], **more, "prompt_logprobs": 2}
    reply = client.ok(path, **body)
    first = next(
        e for e in events_of(client.post(path, **body, stream=True)) if "prompt_logprobs" in str(e)
    )
    rows, streamed = (
        (r if path == CHAT else r["choices"][0])["prompt_logprobs"] for r in (reply, first)
    )
    prompt = client.engine.requests[0].prompt[: reply["usage"]["prompt_tokens"]]
    assert (rows, rows[0]) == (streamed, None)
    assert [[*row] for row in rows[1:]] == [[str(id), str(id + 1)] for id in prompt[1:]]
    text = models.model("v32").vocabulary.decode(prompt[1:2])
    assert rows[1][str(prompt[1])] == {
        "logprob": -prompt[1] / 1000,
        "rank": 1,
        "decoded_token": text,
    }


def test_echo_puts_the_assistants_last_message_before_the_content(gateway):
    client = gateway("llama", " two")
    body = {"messages": [user("Count"), assistant("One,")], "continue_final_message": True}
    assert client.chat(**body, echo=True)["choices"][0]["message"]["content"] == "One, two"
    deltas = [
        choice["delta"] for chunk in client.chunks(**body, echo=True) for choice in chunk["choices"]
    ]
    assert "".join(delta.get("content", "") for delta in deltas) == "One, two"
    assert "Hi" not in client.chat(echo=True)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("path", SAID)
def test_a_prompt_is_cut_to_so_many_tokens_and_keeps_its_bos(gateway, path):
    client = gateway("llama", max_model_len=600)
    for fields in ({"truncate_prompt_tokens": 9000}, {}, {"truncation_side": "right"}):
        response = client.post(path, **SAID[path], **{"truncate_prompt_tokens": 3, **fields})
    whole, left, right = (request.prompt.tolist() for request in client.engine.requests)
    assert (left, right) == ([models.model("llama").bos.value, *whole[-2:]], whole[:3])
    assert response.headers["x-tokenway-truncated-tokens"] == str(len(whole) - 3)


def test_minus_one_cuts_a_prompt_to_the_room_that_the_reply_leaves(gateway):
    client = gateway("llama", max_model_len=600)
    client.ok(COMPLETIONS, prompt=[100] * 900, truncate_prompt_tokens=-1, max_tokens=20)
    assert len(client.engine.requests[0].prompt) == 580


def test_tokens_can_be_named_by_their_ids(gateway):
    client, wanted = gateway("qwen", "Yes"), {"logprobs": 1, "return_tokens_as_token_ids": True}
    label = f"token_id:{models.encode('qwen', 'Yes')[0]}"
    assert client.chat(**wanted)["choices"][0]["logprobs"]["content"][0]["token"] == label
    assert (
        client.ok(COMPLETIONS, prompt="a", **wanted)["choices"][0]["logprobs"]["tokens"][0] == label
    )


def test_a_prompt_with_an_image_is_neither_cut_nor_scored(gateway):
    client = gateway(vision.folder())
    image = {"type": "image_url", "image_url": f"data:image/png;base64,{PIXEL}"}
    refusal = client.try_chat(messages=[user([image])], prompt_logprobs=1).json()["error"]
    assert refusal["param"] == "prompt_logprobs"
    response = client.try_chat(messages=[user([image])], truncate_prompt_tokens=2)
    assert adjusted(response) == "truncate_prompt_tokens"
    assert vision.PLACEHOLDER in client.engine.prompts[-1]
