"""POST /v1/messages and its token count, through the Anthropic SDK and against its types."""

import json
from dataclasses import replace
from itertools import groupby

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support import models
from tests.support.gateway import NAME, events_of
from tests.support.requests import WEATHER, assistant, dsml, hermes, schema_format, system, user
from tokenway.core.errors import GenerationFailed, Overloaded, Unavailable

PATH = "/v1/messages"
EVENT = TypeAdapter(RawMessageStreamEvent)
HELLO = {"model": NAME, "max_tokens": 500, "messages": [user("Hi")]}
THINK = {"thinking": {"type": "enabled", "budget_tokens": 100}}
CITY = WEATHER["function"]["parameters"]
TOOL = {"name": "get_weather", "description": "Get the weather.", "input_schema": CITY}
USE = {"type": "tool_use", "id": "toolu_1", "name": "get_weather", "input": {"city": "Oslo"}}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def tool_result(content, id="toolu_1", **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **fields}


def stream(client, **body):
    """The events, after checking what holds for every stream."""
    response = client.post(PATH, stream=True, **HELLO | body)
    events = events_of(response)
    names = [line[7:] for line in response.text.split("\n") if line.startswith("event: ")]
    assert names == [event["type"] for event in events]
    for event in events:
        if event != {"type": "ping"}:
            (TypeAdapter(ErrorResponse) if "error" in event else EVENT).validate_python(event)
    return events


def essence(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.to_dict()


def create(client, **body):
    """The buffered message, after checking that the SDK's stream helper builds the same."""
    scripts, messages = list(client.engine.scripts), client.anthropic.messages
    with messages.stream(**HELLO, extra_body=body) as events:
        streamed = events.get_final_message()
    client.engine.scripts = scripts
    whole = Message.model_validate(messages.create(**HELLO, extra_body=body).to_dict())
    assert essence(streamed) == essence(whole)
    return whole


def prompt(client):
    return client.engine.model_format.vocabulary.decode(client.engine.requests[-1].prompt)


def failure(client, status, **body):
    with pytest.raises(anthropic.APIStatusError) as caught:
        client.anthropic.messages.create(**HELLO, extra_body=body)
    assert caught.value.status_code == status
    assert caught.value.body["type"] == "error"
    return caught.value.body["error"]


def test_a_message_holds_the_thought_the_text_and_the_usage(gateway):
    client = gateway("v32", "Say hello.</think>Grüße 🦉")
    message = create(client, system="Be brief.", **THINK)
    thought, answer = message.content
    assert (thought.thinking, answer.text) == ("Say hello.", "Grüße 🦉")
    assert thought.signature
    assert message.stop_reason == "end_turn"
    assert prompt(client).endswith("Be brief.<｜User｜>Hi<｜Assistant｜><think>")
    usage = message.usage
    assert usage.input_tokens == len(client.engine.requests[-1].prompt)
    assert usage.output_tokens == len(models.encode("v32", "Say hello.</think>Grüße 🦉")) + 1
    assert usage.output_tokens_details.thinking_tokens == len(models.encode("v32", "Say hello."))


def test_cached_tokens_are_counted_apart_from_the_input(gateway, monkeypatch):
    client = gateway("qwen")
    generate = client.engine.generate

    async def with_a_cache(request):
        async for step in generate(request):
            yield replace(step, cached_tokens=4)

    monkeypatch.setattr(client.engine, "generate", with_a_cache)
    usage = create(client).usage
    assert (usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (4, 0)
    assert usage.input_tokens == len(client.engine.requests[-1].prompt) - 4


def test_the_events_come_in_the_protocols_order(gateway):
    client = gateway("v32", "I must look.</think>One moment." + dsml("get_weather", city="Oslo"))
    events = stream(client, tools=[TOOL], **THINK)
    steps = [f"{e.get('delta', {}).get('type', e['type'])}{e.get('index', '')}" for e in events]
    assert [step for step, _ in groupby(steps)] == (
        """
        message_start ping
        content_block_start0 thinking_delta0 signature_delta0 content_block_stop0
        content_block_start1 text_delta1 content_block_stop1
        content_block_start2 input_json_delta2 content_block_stop2
        message_delta message_stop
        """.split()
    )
    assert events[0]["message"]["content"] == []
    assert events[-2]["delta"]["stop_reason"] == "tool_use"


@pytest.mark.parametrize("chunks", [None, [3, 7, 1, 20], [1000]])
@pytest.mark.parametrize(
    ("script", "kinds"),
    [
        ("", []),
        ("<think>So maybe", ["thinking"]),
        (
            f"<think>Two.</think>{hermes('get_weather', n=10**20)}\n{hermes('get_weather')}Done.",
            ["thinking", "tool_use", "tool_use", "text"],
        ),
    ],
)
def test_blocks_follow_the_output_however_it_is_chunked(gateway, script, kinds, chunks):
    client = gateway("qwen")
    client.engine.play(script, chunks=chunks)
    assert [block.type for block in create(client, tools=[TOOL]).content] == kinds


def test_a_reply_can_be_sent_back_as_it_is(gateway):
    client = gateway("v32", "Look.</think>Wait." + dsml("get_weather", city="Oslo"))
    blocks = create(client, tools=[TOOL], **THINK).to_dict()["content"]
    assert blocks[-1]["input"] == {"city": "Oslo"}
    history = [user("Hi"), assistant(blocks), user([tool_result([text("9°")], blocks[-1]["id"])])]
    create(client, messages=history, tools=[TOOL], **THINK)
    assert "<think>Look.</think>Wait." + dsml("get_weather", city="Oslo") in prompt(client)
    assert prompt(client).endswith("<result>9°</result>\n</function_results>\n\n<think>")


@pytest.mark.parametrize(
    ("content", "shown"),
    [("No such city.", "Error: No such city."), ([], "Error: "), ("Error 7", "Error 7")],
)
def test_the_model_is_told_that_a_result_is_an_error(gateway, content, shown):
    client = gateway("v32")
    history = [user("Hi"), assistant([USE]), user([tool_result(content, is_error=True)])]
    create(client, messages=history, tools=[TOOL])
    assert f"<result>{shown}</result>" in prompt(client)


def test_the_model_sees_a_tools_examples(gateway):
    client = gateway("v32")
    create(client, tools=[{**TOOL, "input_examples": [{"city": "Tromsø"}]}])
    assert "Tromsø" in prompt(client)


def test_anthropics_own_tools_are_left_out(gateway):
    client = gateway("v32")
    create(client, tools=[TOOL])
    expected = prompt(client)
    create(client, tools=[{"type": "web_search_20250305", "name": "web_search"}, TOOL])
    assert prompt(client) == expected


@pytest.mark.parametrize(
    ("body", "reason", "sequence", "answer"),
    [
        ({}, "end_turn", None, "one two END three"),
        ({"max_tokens": 2}, "max_tokens", None, "one two"),
        ({"stop_sequences": ["never", " END"]}, "stop_sequence", " END", "one two"),
    ],
)
def test_the_stop_reason_says_what_ended_the_turn(gateway, body, reason, sequence, answer):
    message = create(gateway("qwen", "one two END three"), **body)
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)
    assert message.content[0].text == answer


def test_max_tokens_may_exceed_the_context_which_then_ends_the_turn(gateway):
    message = create(gateway("qwen", "word " * 100, max_model_len=64), max_tokens=32000)
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.input_tokens + message.usage.output_tokens == 64


@pytest.mark.parametrize("by_limit", [True, False])
def test_a_call_that_stops_at_any_token_is_whole_or_cannot_be_run(gateway, by_limit):
    client, wanted, seen = gateway("v32"), {"path": "build", "dry": True}, set()
    ids = models.encode("v32", dsml("get_weather", **wanted))
    messages = client.anthropic.messages
    for length in range(1, len(ids) + 1):
        client.engine.play(ids[:length])
        body = HELLO | {"tools": [TOOL], "max_tokens": length if by_limit else 500}
        with messages.stream(**body) as events:
            message = events.get_final_message()
        assert essence(message) == essence(messages.create(**body))
        assert (message.stop_reason == "max_tokens") == by_limit
        for call in (block for block in message.content if block.type == "tool_use"):
            assert call.input == wanted or list(call.input) == ["INVALID_JSON"]
            seen.add(call.input == wanted)
    assert seen == {True, False}


def test_arguments_that_are_not_json_arrive_wrapped(gateway):
    script = '<tool_call>\n{"name": "get_weather", "arguments": {"city": Oslo}}\n</tool_call>'
    [call] = create(gateway("qwen", script), tools=[TOOL]).content
    # From where it cannot be read, the rest of the call is passed on as it is.
    assert call.input == {"INVALID_JSON": '{"city": Oslo}}\n'}


def test_a_tool_can_ask_for_its_input_as_it_is_written(gateway):
    client = gateway("v32", dsml("get_weather", city="a long way off"))
    events = stream(client, tools=[{**TOOL, "eager_input_streaming": True}])
    pieces = [e["delta"]["partial_json"] for e in events if e["type"] == "content_block_delta"]
    assert len(pieces) > 4
    assert json.loads("".join(pieces)) == {"city": "a long way off"}


def test_a_thought_is_closed_at_its_budget_and_an_answer_follows(gateway):
    client = gateway("v32", " on" * 100, "Four.")
    message = create(client, thinking={"type": "enabled", "budget_tokens": 8})
    thought, answer = message.content
    assert (thought.thinking.split(), answer.text) == (["on"] * 8, "Four.")
    assert message.usage.output_tokens_details.thinking_tokens == 8


@pytest.mark.parametrize(
    ("family", "body", "shown"),
    [
        ("v32", {"thinking": {"type": "adaptive"}}, "<｜Assistant｜><think>"),
        ("v4", {"thinking": {"type": "disabled"}}, "<｜Assistant｜></think>"),
        (
            "v32",
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
            "<｜Assistant｜></think>",
        ),
        ("harmony", {"output_config": {"effort": "low"}}, "Reasoning: low"),
        (
            "harmony",
            {
                "output_config": {"effort": "low"},
                "messages": [user("Hi"), {"role": "system", "output_config": {"effort": "high"}}],
            },
            "Reasoning: high",
        ),
        ("llama", {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, "Hi"),
    ],
)
def test_thinking_and_effort_reach_the_prompt(gateway, family, body, shown):
    client = gateway(family)
    create(client, **body)
    assert shown in prompt(client)


def test_a_late_system_message_stays_in_place_before_the_opener(gateway):
    client = gateway("v32")
    create(client, system="Be brief.", messages=[user("Go"), system([text("Use metric")])], **THINK)
    assert prompt(client).endswith("Be brief.<｜User｜>Go\n\nUse metric<｜Assistant｜><think>")


def test_a_system_message_can_last_until_the_next_user_message(gateway):
    client = gateway("v32")
    history = [user("Go"), {**system("Use metric"), "clear_at": "next_user_message"}]
    create(client, messages=history)
    assert "Use metric" in prompt(client)
    create(client, messages=[*history, assistant("Gone."), user("Again")])
    assert "Use metric" not in prompt(client)


def test_a_final_assistant_message_is_continued(gateway):
    client = gateway("v32", " four.")
    message = create(client, messages=[user("2 + 2?"), assistant("It is")])
    assert prompt(client).endswith("</think>It is")
    assert message.content[0].text == " four."


def test_claude_codes_requests_are_served_and_share_their_prefix(gateway):
    client = gateway("v32", "Hm.</think>Done.", api_key=["secret"])
    cached = {"cache_control": {"type": "ephemeral"}}
    for build in ("1a", "2b"):
        with client.anthropic.beta.messages.stream(
            model=NAME,
            max_tokens=64000,
            betas=["claude-code-20250219", "interleaved-thinking-2025-05-14"],
            system=[text(f"x-anthropic-billing-header: cch={build};"), text("Code.", **cached)],
            messages=[
                user([text("<system-reminder>A</system-reminder>"), text("Go", **cached)]),
                assistant([{"type": "redacted_thinking", "data": "opaque"}, USE]),
                user([tool_result([{"type": "tool_reference", "tool_name": "Read"}], **cached)]),
                system("Plan first."),
            ],
            tools=[{**TOOL, "defer_loading": True}],
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": build},
            extra_query={"beta": "true"},
            extra_headers={"x-claude-code-session-id": build},
            extra_body={"field_of_a_later_release": True},
        ) as events:
            assert events.get_final_text() == "Done."
    first, second = client.engine.requests
    assert (first.prompt, first.affinity) == (second.prompt, second.affinity)
    assert "billing" not in prompt(client)
    assert prompt(client).endswith("Read</result>\n</function_results>\n\nPlan first.\n\n<think>")


@pytest.mark.parametrize(
    ("ours", "chats"),
    [
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tool_choice": {"type": "tool", "name": "get_weather"}},
            {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}},
        ),
        (
            {"tools": [{**TOOL, "strict": True}]},
            {"tools": [{"function": {**WEATHER["function"], "strict": True}}]},
        ),
        ({"output_format": {"type": "json_schema", "schema": CITY}}, schema_format(CITY)),
    ],
)
def test_constraints_reach_the_engine_as_they_do_from_chat(gateway, ours, chats):
    client = gateway("v32", dsml("get_weather", city="Oslo"))
    create(client, **{"tools": [TOOL], **ours})
    client.chat(**{"tools": [WEATHER], **chats})
    *_, request, expected = client.engine.requests
    assert expected.grammar is not None
    assert (repr(request.grammar), request.prompt) == (repr(expected.grammar), expected.prompt)


def test_no_call_is_made_when_the_choice_is_none(gateway):
    client = gateway("qwen", hermes("get_weather", city="Oslo"))
    assert create(client, tools=[TOOL], tool_choice={"type": "none"}).stop_reason == "end_turn"


def test_the_sdk_parses_a_structured_answer_after_a_thought(gateway):
    class Place(BaseModel):
        city: str

    client = gateway("v32", 'North.</think>{"city": "Oslo"}')
    message = client.anthropic.messages.parse(**HELLO, **THINK, output_format=Place)
    assert message.parsed_output == Place(city="Oslo")
    assert client.engine.requests[-1].grammar is not None


def test_sampling_parameters_reach_the_engine(gateway):
    client = gateway("qwen")
    create(client, seed=41, temperature=0.25, top_p=0.5, top_k=3, max_tokens=77)
    got = client.engine.requests[-1].sampling
    assert (got.seed, got.temperature, got.top_p) == (41, 0.25, 0.5)
    assert (got.top_k, got.max_tokens) == (3, 77)


def test_the_count_is_the_prompts_length_and_starts_no_generation(gateway):
    client = gateway("v32")
    body = {"messages": [user("Hi")], "system": "Be brief.", "tools": [TOOL], **THINK}
    count = client.anthropic.messages.count_tokens(model=NAME, **body)
    assert not client.engine.requests
    assert count.input_tokens == create(client, **body).usage.input_tokens


@pytest.mark.parametrize("streamed", [False, True])
def test_an_overflow_has_the_words_that_clients_look_for_and_can_be_counted(gateway, streamed):
    client, history = gateway("qwen", max_model_len=64), [user("word " * 100)]
    count = client.anthropic.messages.count_tokens(model=NAME, messages=history).input_tokens
    assert failure(client, 400, messages=history, stream=streamed) == {
        "type": "invalid_request_error",
        "message": f"prompt is too long: {count} tokens > 64 maximum",
    }


@pytest.mark.parametrize(
    ("param", "body"),
    [
        ("max_tokens", {"max_tokens": None}),
        ("messages", {"messages": []}),
        ("messages[0].content", {"messages": [{"role": "user"}, user("Hi")]}),
        ("messages[0].content", {"messages": [user([USE])]}),
        ("messages[0].content[0]", {"messages": [user([{"type": "document", "source": {}}])]}),
        ("tool_choice.name", {"tools": [TOOL], "tool_choice": {"type": "tool"}}),
        ("thinking.type", {"thinking": {"type": "sometimes"}}),
        ("mcp_servers", {"mcp_servers": [{"type": "url", "name": "a"}]}),
        ("container", {"container": "container_1"}),
        ("compaction", {"compaction": {"type": "summarize"}}),
        ("thread", {"thread": {"type": "create"}}),
        ("context_management", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
        ("output_config.task_budget", {"output_config": {"task_budget": {"total": 9}}}),
        ("max_output_tokens", {"max_output_tokens": 3}),
        ("n", {"n": 2}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(gateway, param, body):
    error = failure(gateway("qwen", strict=True), 400, **body)
    assert error["type"] == "invalid_request_error"
    assert error["message"].startswith(f"`{param}")


def test_a_history_with_nothing_to_show_is_refused(gateway):
    history = [{"role": "system", "output_config": {"effort": "low"}}]
    assert failure(gateway("qwen"), 400, messages=history)["type"] == "invalid_request_error"


@pytest.mark.parametrize("path", [PATH, f"{PATH}/count_tokens"])
def test_errors_from_outside_the_route_have_anthropics_shape(gateway, path):
    http = gateway("v32", api_key=["secret"]).http
    responses = {
        "authentication_error": http.post(path, json=HELLO, headers={"Authorization": "Bearer x"}),
        "not_found_error": http.post(path, json=HELLO | {"model": "another"}),
        "invalid_request_error": http.post(path, content=b"{"),
    }
    for kind, response in responses.items():
        assert ErrorResponse.model_validate(response.json()).error.type == kind
        assert response.headers["request-id"]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (Overloaded("Busy."), "rate_limit_error"),
        (GenerationFailed("It gave up."), "api_error"),
        (Unavailable("It is gone."), "overloaded_error"),
    ],
)
def test_a_failure_before_any_output_is_a_status(gateway, error, kind, streamed):
    got = failure(gateway("qwen", [error]), error.status, stream=streamed)
    assert got == {"type": kind, "message": error.message}


def test_a_failure_in_mid_stream_is_never_a_clean_end(gateway):
    client = gateway("qwen", ["Half a", GenerationFailed("The engine gave up.")])
    *_, last_text, error = stream(client)
    assert last_text["type"] == "content_block_delta"
    assert error["error"] == {"type": "api_error", "message": "The engine gave up."}
    with (
        pytest.raises(anthropic.APIStatusError, match="The engine gave up"),
        client.anthropic.messages.stream(**HELLO) as events,
    ):
        events.until_done()


def test_silence_is_filled_with_pings(gateway):
    client = gateway("qwen", [0.5, "One", 0.5, " two"], heartbeat_interval=0.05)
    kinds = [event["type"] for event in stream(client)]
    first_text = kinds.index("content_block_delta")
    assert kinds[0] == "message_start"
    assert kinds[:first_text].count("ping") > 2
    assert kinds[first_text:].count("ping") > 1


def test_a_long_call_shows_activity_while_its_input_is_held(gateway):
    client, city = gateway("qwen", heartbeat_interval=0.05), "far " * 50
    client.engine.play(hermes("get_weather", city=city), delay=0.01)
    with client.anthropic.messages.stream(**HELLO, tools=[TOOL]) as events:
        assert sum(event.type == "content_block_delta" for event in events) > 2
        assert events.get_final_message().content[0].input == {"city": city}
