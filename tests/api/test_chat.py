import gc
import json

import httpx
import openai
import pytest

from tests.support import models
from tests.support.gateway import NAME, events_of, wait_for
from tests.support.replies import answer
from tests.support.requests import THINK, WEATHER, assistant, dsml, hermes, tool, user
from tokenway.core.errors import Unavailable

ENDLESS = "word " * 5000


def test_the_sdk_gets_reasoning_and_calls_from_its_stream_helper(gateway):
    client = gateway("qwen", f"<think>Two.</think>On it.\n{hermes('ls')}\n{hermes('ls', x=1)}")
    client.engine.chunks = [999]
    with client.openai.chat.completions.stream(
        model=NAME, messages=[user("Go")], tools=[tool("ls", strict=True)], n=2
    ) as stream:
        choices = stream.get_final_completion().choices
    for choice in choices:
        message = choice.message
        assert (message.role, message.reasoning_content, message.content) == (
            "assistant",
            "Two.",
            "On it.",
        )
        assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == [
            ("ls", "{}"),
            ("ls", '{"x": 1}'),
        ]
        assert choice.finish_reason == "tool_calls"
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 4


def test_every_sampling_value_reaches_the_engine(gateway):
    client = gateway("qwen")
    values = {
        "temperature": 0.2,
        "top_p": 0.5,
        "top_k": 7,
        "min_p": 0.1,
        "presence_penalty": 0.3,
        "frequency_penalty": 0.4,
        "repetition_penalty": 1.1,
        "min_tokens": 1,
        "seed": 5,
    }
    client.chat(
        **values,
        logit_bias={"30": -1},
        stop_token_ids=[99],
        n=2,
        max_tokens=3,
        max_completion_tokens=9,
        cache_salt="s",
        priority=2,
    )
    first, second = client.engine.requests
    assert {name: getattr(first.sampling, name) for name in values} == values
    assert (first.sampling.logit_bias, first.sampling.max_tokens) == ({30: -1}, 9)
    assert (first.cache_salt, first.priority, second.sampling.seed) == ("s", 2, 6)
    assert first.sampling.stop_token_ids == (0, 2, 99)
    assert first.prompt.tolist() == client.render()["token_ids"]


def test_unset_values_come_from_the_generation_config_and_the_context(gateway):
    client = gateway("qwen")
    reply = client.chat(temperature=None, n=None, stop=None)
    sampling = client.engine.requests[0].sampling
    assert (sampling.temperature, sampling.top_p) == (0.6, 0.95)
    assert sampling.max_tokens == 32768 - reply["usage"]["prompt_tokens"]


def test_ignore_eos_runs_to_the_limit(gateway):
    got = answer(gateway("qwen", "Hi"), ignore_eos=True, max_tokens=6)
    assert (got["content"], got["finish_reason"], got["usage"]["completion_tokens"]) == (
        "Hi",
        "length",
        6,
    )


def test_ids_logprobs_and_usage_line_up(gateway):
    client, output = gateway("v32", "a b c</think>Six"), "a b c</think>Six<｜end▁of▁sentence｜>"
    got = answer(client, logprobs=True, top_logprobs=2, return_token_ids=True, **THINK)
    entries = got["logprobs"]["content"]
    assert got["token_ids"] == models.encode("v32", output)
    assert [entry["logprob"] for entry in entries] == [-id / 1000 for id in got["token_ids"]]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == output
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}
    assert got["usage"]["completion_tokens"] == len(entries)
    assert got["usage"]["completion_tokens_details"] == {"reasoning_tokens": 3}
    assert client.chat(return_token_ids=True)["prompt_token_ids"] == client.render()["token_ids"]


def test_stop_strings_apply_to_the_answer_and_abort_the_engine(gateway):
    client = gateway("r1", "a\n\nb</think>\n\nFour\n\nQ:" + ENDLESS)
    got = answer(client, stop=["\n\n"])
    assert (got["reasoning"], got["content"]) == ("a\n\nb", "Four")
    assert (got["finish_reason"], got["stop_reason"], client.engine.aborted) == ("stop", "\n\n", 2)


@pytest.mark.parametrize(
    ("output", "fields", "content"),
    [
        ("x <", {"tools": [WEATHER]}, "x <"),
        ("half ST", {"stop": "STOP"}, "half ST"),
        ("aaab c", {"stop": ["aab", "c"]}, "a"),
        ("one. two. three", {"stop": ".", "min_tokens": 2}, "one. two"),
        ("one. two", {"stop": ".", "include_stop_str_in_output": True}, "one."),
        ("one<|im_start|>two", {"stop": "<|im_start|>"}, "one"),
        ("one<|im_start|>two", {}, "onetwo"),
        ("one<|im_start|>two", {"skip_special_tokens": False}, "one<|im_start|>two"),
    ],
)
def test_held_text_is_flushed_and_stops_follow_their_options(gateway, output, fields, content):
    assert answer(gateway("v32", output), **fields)["content"] == content


def test_characters_split_over_tokens_arrive_whole(gateway):
    text = "🦉鱻\ufffd"
    client = gateway("v32", f"{text}</think>{text}" + dsml("get_weather", city=text))
    got = answer(client, tools=[WEATHER], **THINK)
    assert (got["reasoning"], got["content"], json.loads(got["calls"][0][1])) == (
        text,
        text,
        {"city": text},
    )
    assert answer(client, max_tokens=1, **THINK)["reasoning"] == "\ufffd"


@pytest.mark.parametrize(
    ("family", "script"),
    [
        ("v32", dsml("get_weather", city="long text " * 200)),
        ("qwen", hermes("get_weather", city="long text " * 200)),
        ("coder", "<tool_call>\n<function=get_weather>\n<parameter=city>\n" + "long text " * 200),
        (
            "harmony",
            '<|channel|>commentary to=functions.get_weather<|message|>{"city": "'
            + "long text " * 200,
        ),
    ],
    ids=lambda value: value[:8],
)
def test_arguments_stream_as_they_are_generated(gateway, family, script):
    chunks = gateway(family, script).chunks(tools=[WEATHER])
    assert (
        sum("tool_calls" in choice["delta"] for chunk in chunks for choice in chunk["choices"])
        >= 400
    )


@pytest.mark.parametrize(
    ("switch", "thinks"),
    [
        ({}, False),
        (THINK, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"thinking": {"type": "enabled"}}, True),
        ({"thinking": {"type": "disabled"}}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "none"}, False),
    ],
)
def test_every_thinking_switch_moves_prompt_and_parser_together(gateway, switch, thinks):
    client = gateway("v32", "hm</think>Six")
    assert client.render(**switch)["prompt"].endswith("<think>" if thinks else "</think>")
    assert answer(client, **switch)["reasoning"] == ("hm" if thinks else None)


@pytest.mark.parametrize(
    ("family", "body", "param"),
    [
        ("qwen", {"messages": []}, "messages"),
        ("qwen", {"messages": "Hi"}, "messages"),
        ("qwen", {"messages": None}, "messages"),
        ("qwen", {"messages": [user("a"), {"role": "robot", "content": "b"}]}, "messages[1].role"),
        ("qwen", {"messages": [{"role": "user"}]}, "messages[0].content"),
        ("qwen", {"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text"),
        ("qwen", {"messages": [user([{"type": "input_audio"}])]}, "messages[0].content"),
        ("qwen", {"messages": [user("a"), user("b\ud800")]}, "messages"),
        (
            "qwen",
            {"messages": [assistant("a", reasoning="b", reasoning_content="c")]},
            "messages[0].reasoning_content",
        ),
        ("qwen", {"temperature": -1}, "temperature"),
        ("qwen", {"max_tokens": -2}, "max_tokens"),
        ("qwen", {"logit_bias": {"999999": 1}}, "logit_bias"),
        ("qwen", {"stop_token_ids": [2**40]}, "stop_token_ids"),
        ("qwen", {"top_logprobs": 21}, "top_logprobs"),
        ("qwen", {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ("qwen", {"tools": [WEATHER, WEATHER]}, "tools"),
        ("qwen", {"tool_choice": "required"}, "tool_choice"),
        (
            "qwen",
            {"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
        ),
        ("qwen", {"continue_final_message": True}, "continue_final_message"),
        ("qwen", {"chat_template": "{{ 1 }}"}, "chat_template"),
        ("qwen", {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ("qwen", {"guided_regex": "a("}, "guided_regex"),
        ("qwen", {**THINK, "reasoning_effort": "none"}, "reasoning_effort"),
        ("r1", {"chat_template_kwargs": {"thinking": False}}, "chat_template_kwargs.thinking"),
        ("llama", {"reasoning_effort": "high"}, "reasoning_effort"),
        ("llama", {"thinking_token_budget": 5}, "thinking_token_budget"),
        (models.SMOL, {"tools": [WEATHER]}, "tools"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_input_is_a_400_that_names_the_field(gateway, family, body, param, stream):
    client = gateway(family, strict=True)
    content = json.dumps({"messages": [user("Hi")], "stream": stream, **body})
    response = client.http.post("/v1/chat/completions", content=content)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (
        400,
        "invalid_request_error",
        param,
    )
    assert client.engine.requests == []


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff", b'{"temperature": NaN}'])
def test_a_body_that_is_no_json_object_is_a_400(gateway, content):
    assert gateway("qwen").http.post("/v1/chat/completions", content=content).status_code == 400


def test_fields_that_change_nothing_are_accepted(gateway):
    harmless = {"user": "u", "store": False, "metadata": {}, "best_of": 1, "use_beam_search": False}
    assert (
        answer(gateway("qwen", "Hi"), **harmless, response_format={"type": "text"})["content"]
        == "Hi"
    )


def test_an_overflow_gives_both_numbers(gateway):
    client = gateway("qwen", max_model_len=50, strict=True)
    size = len(client.render()["token_ids"])
    assert client.try_chat(max_tokens=50 - size).status_code == 200
    error = client.try_chat(max_tokens=51 - size).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert (
        f"maximum context length is 50 tokens. However, the prompt has {size} tokens"
        in error["message"]
    )
    assert (
        "at least" in client.try_chat(messages=[user("ab " * 1_000_000)]).json()["error"]["message"]
    )


def test_models_are_listed_and_unknown_ones_are_404(gateway):
    client = gateway("qwen")
    assert [model.id for model in client.openai.models.list()] == [NAME]
    assert client.openai.models.retrieve(NAME).max_model_len == 32768
    with pytest.raises(openai.NotFoundError, match="org/other"):
        client.openai.models.retrieve("org/other")
    assert client.try_chat(model="other").json()["error"]["code"] == "model_not_found"
    assert client.http.get("/nowhere").json()["error"]["code"] == "not_found"
    assert client.status("/v1/completions") == 405


def test_a_dead_engine_fails_requests_and_both_probes(gateway):
    client = gateway("qwen")
    assert (client.status("/health"), client.status("/live")) == (200, 200)
    client.engine.failure = "It died."
    assert (client.try_chat().status_code, client.status("/health"), client.status("/live")) == (
        503,
        503,
        503,
    )


@pytest.mark.parametrize("n", [1, 3])
def test_a_failure_uses_the_status_until_the_first_token_and_an_event_after(gateway, n):
    assert gateway("qwen", [Unavailable("Gone.")]).try_chat(stream=True, n=n).status_code == 503
    client = gateway("qwen", ["Hi", 0.05, Unavailable("Gone.")])
    *chunks, last = events_of(client.try_chat(stream=True, n=n))
    assert last["error"]["message"] == "Gone."
    assert not any(choice["finish_reason"] for chunk in chunks for choice in chunk["choices"])
    assert client.engine.running == 0


def test_a_bug_is_a_500_that_reveals_nothing(gateway):
    response = gateway("qwen", [RuntimeError("secret")]).try_chat()
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "secret" not in response.text


@pytest.mark.parametrize(
    "script", [[60.0], ["Hi", 60.0]], ids=["before the first token", "after it"]
)
@pytest.mark.parametrize("body", [{}, {"stream": True}, {"stream": True, "n": 3}])
def test_a_client_that_leaves_aborts_its_generation_and_frees_its_slot(gateway, script, body):
    client = gateway("qwen", script, api_key=["k"])
    gc.disable()  # The abort must not depend on a collection.
    try:
        with pytest.raises(httpx.ReadTimeout):
            client.http.post(
                "/v1/chat/completions", json={"messages": [user("Hi")], **body}, timeout=0.3
            )
        wait_for(lambda: client.engine.aborted == body.get("n", 1))
    finally:
        gc.enable()
    wait_for(lambda: client.metric("tokenway_requests_in_flight") == 0)


def test_a_silent_stream_gets_chunks_that_change_nothing(gateway):
    client = gateway("qwen", [0.5, "Hi", 0.5], heartbeat_interval=0.1)
    with client.openai.chat.completions.stream(model=NAME, messages=[user("Go")]) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        message = stream.get_final_completion().choices[0].message
    first = [delta.content for delta in deltas].index("Hi")
    assert (message.role, message.content) == ("assistant", "Hi")
    assert first >= 2
    assert len(deltas) - first >= 3
