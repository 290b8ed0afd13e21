"""POST /v1/responses, through the OpenAI SDK and against its types."""

import json
from itertools import groupby

import openai
import pytest
from pydantic import BaseModel

from tests.support import models
from tests.support.gateway import NAME, events_of, wait_for
from tests.support.requests import WEATHER, dsml, hermes, user
from tests.support.responses import (
    CITY,
    FILES,
    GRAMMAR,
    PATCH,
    PATH,
    THINK,
    TOOL,
    folded,
    prompt,
    refusal,
    respond,
    stream,
    text_of,
)
from tokenway.core.errors import ContextOverflow, GenerationFailed, Overloaded, Unavailable


def test_a_response_holds_the_thought_the_text_and_the_usage(gateway):
    client = gateway("v32", "Say hello.</think>Grüße 🦉")
    response = respond(client, instructions="Be brief.", metadata={"run": "7"}, **THINK)
    thought, message = response.output
    assert thought.content[0].text == "Say hello."
    assert (message.status, response.output_text) == ("completed", "Grüße 🦉")
    assert (response.status, response.metadata) == ("completed", {"run": "7"})
    assert prompt(client).endswith("Be brief.<｜User｜>Hi<｜Assistant｜><think>")
    usage = response.usage
    assert usage.input_tokens == len(client.engine.requests[-1].prompt)
    assert usage.output_tokens == len(models.encode("v32", "Say hello.</think>Grüße 🦉")) + 1
    assert usage.output_tokens_details.reasoning_tokens == len(models.encode("v32", "Say hello."))
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_the_events_come_in_the_protocols_order(gateway):
    client = gateway("v32", "I must look.</think>One moment." + dsml("get_weather", city="Oslo"))
    kinds = [event["type"] for event in stream(client, tools=[TOOL], **THINK)]
    assert [kind.removeprefix("response.") for kind, _ in groupby(kinds)] == (
        """
        created in_progress
        output_item.added content_part.added reasoning_text.delta reasoning_text.done
        content_part.done output_item.done
        output_item.added content_part.added output_text.delta output_text.done
        content_part.done output_item.done
        output_item.added function_call_arguments.delta function_call_arguments.done
        output_item.done
        completed
        """.split()
    )


@pytest.mark.parametrize("chunks", [None, [3, 7, 1, 20], [1000]])
@pytest.mark.parametrize(
    ("family", "script", "kinds"),
    [
        ("qwen", "", []),
        ("qwen", "<think>So maybe", ["reasoning"]),
        (
            "qwen",
            f"<think>Two.</think>{hermes('get_weather', city='A')}\n{hermes('get_weather')}Done.",
            ["reasoning", "function_call", "function_call", "message"],
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>final<|message|>Sunny.",
            ["message", "reasoning", "message"],
        ),
    ],
)
def test_items_follow_the_output_however_it_is_chunked(gateway, family, script, kinds, chunks):
    client = gateway(family)
    client.engine.play(script, chunks=chunks)
    output = respond(client, tools=[TOOL]).output
    assert [item.type for item in output] == kinds
    assert len({item.id for item in output}) == len(kinds)


def test_the_stream_helpers_output_can_be_sent_back_as_it_is(gateway):
    client = gateway("v32", "Look.</think>Wait." + dsml("get_weather", city="Oslo"), "</think>Wet.")
    history = [user("Weather?")]
    with client.openai.responses.stream(model=NAME, input=history, tools=[TOOL], **THINK) as events:
        history += events.get_final_response().output
    history.append({"type": "function_call_output", "call_id": history[-1].call_id, "output": "9°"})
    response = client.openai.responses.create(model=NAME, input=history, tools=[TOOL], **THINK)
    assert response.output_text == "Wet."
    assert "<think>Look.</think>Wait." + dsml("get_weather", city="Oslo") in prompt(client)
    assert "<result>9°</result>" in prompt(client)


def test_a_thought_comes_back_from_its_encrypted_content_alone(gateway):
    client = gateway("v32", "Größe 🦉</think>" + dsml("get_weather", city="Oslo"))
    body = {"tools": [TOOL], **THINK}
    assert respond(client, **body).output[0].encrypted_content is None
    thought, call = respond(client, include=["reasoning.encrypted_content"], **body).output
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "9°"}
    summary = [{"type": "summary_text", "text": "In short."}]
    for packed, shown in {thought.encrypted_content: "Größe 🦉", "foreign": "In short."}.items():
        item = {"type": "reasoning", "summary": summary, "encrypted_content": packed}
        respond(client, input=[user("Go"), item, call.to_dict(), output], **body)
        assert f"<｜Assistant｜><think>{shown}</think>" in prompt(client)


@pytest.mark.parametrize(
    ("tools", "shown", "namespace"), [([PATCH], "patch", None), ([FILES], "fs__patch", "fs")]
)
def test_a_custom_tool_gets_its_raw_input_and_takes_it_back(gateway, tools, shown, namespace):
    text = 'BEGIN\n\t+ say("é\\n")  \n'
    client = gateway("v32", dsml(shown, input=text))
    [call] = respond(client, tools=tools).output
    assert (call.type, call.input) == ("custom_tool_call", text)
    assert (call.name, call.namespace) == ("patch", namespace)
    assert json.dumps(GRAMMAR["definition"])[1:-1] in prompt(client)
    assert client.engine.requests[-1].grammar is None

    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Applied."}
    respond(client, tools=tools, input=[user("Go"), call.to_dict(), output])
    assert dsml(shown, input=text) in prompt(client)
    assert "<result>Applied.</result>" in prompt(client)


def test_a_namespace_comes_back_apart_from_the_name(gateway):
    client = gateway("qwen", hermes("fs__stat", path="a") + hermes("stat"))
    tools = [FILES, {"type": "function", "name": "stat"}]
    calls = respond(client, tools=tools).output
    assert [(call.namespace, call.name) for call in calls] == [("fs", "stat"), (None, "stat")]
    assert "The file system." in prompt(client)

    respond(client, tools=tools, input=[user("Go"), *(call.to_dict() for call in calls)])
    assert hermes("fs__stat", path="a") + "\n" + hermes("stat") in prompt(client)


def test_hosted_tools_are_left_out_of_the_prompt_and_of_the_response(gateway):
    client = gateway("v32")
    respond(client, tools=[TOOL])
    expected = prompt(client)
    hosted = [{"type": "web_search"}, {"type": "file_search", "vector_store_ids": ["a"]}]
    response = respond(client, tools=[*hosted, TOOL])
    assert prompt(client) == expected
    assert [tool.to_dict() for tool in response.tools] == [TOOL | {"strict": None}]


def test_codexs_request_is_served_with_its_developer_messages_in_place(gateway):
    def message(role, *texts):
        content = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": "msg_1", "role": role, "content": content}

    client = gateway("v32", "</think>Done.")
    response = respond(
        client,
        input=[message("developer", "A", "B"), message("user", "C"), message("developer", "D")],
        tools=[TOOL, {"type": "web_search", "external_web_access": False}],
        reasoning={"effort": "high", "summary": "auto"},
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="thread",
        client_metadata={"turn_id": "1"},
    )
    assert response.output_text == "Done."
    assert prompt(client).endswith("<｜User｜>C\n\nD<｜Assistant｜><think>")
    assert "A\nB" in prompt(client)
    assert client.engine.requests[-1].affinity[:2] == (b"thread", True)


@pytest.mark.parametrize(
    ("ours", "chats"),
    [
        ({"tool_choice": "required"}, {"tool_choice": "required"}),
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tool_choice": {"type": "function", "name": "get_weather"}},
            {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}},
        ),
        (
            {"tools": [{**TOOL, "strict": True}]},
            {"tools": [{"function": {**WEATHER["function"], "strict": True}}]},
        ),
        (
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": CITY}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
        ),
    ],
)
def test_constraints_reach_the_engine_as_they_do_from_chat(gateway, ours, chats):
    client = gateway("v32", dsml("get_weather", city="Oslo"))
    respond(client, **{"tools": [TOOL], **ours})
    client.chat(**{"tools": [WEATHER], **chats})
    *_, request, expected = client.engine.requests
    assert expected.grammar is not None
    assert (repr(request.grammar), request.prompt) == (repr(expected.grammar), expected.prompt)


def test_a_choice_can_name_a_tool_in_a_namespace(gateway):
    client = gateway("qwen", hermes("fs__patch", input="x"))
    choice = {"type": "custom", "name": "patch", "namespace": "fs"}
    respond(client, tools=[FILES], tool_choice=choice)
    grammar = repr(client.engine.requests[-1].grammar)
    assert "fs__patch" in grammar
    assert "fs__stat" not in grammar


def test_no_call_is_made_when_the_choice_is_none(gateway):
    client = gateway("qwen", hermes("get_weather", city="Oslo"))
    assert [i.type for i in respond(client, tools=[TOOL], tool_choice="none").output] == ["message"]


def test_the_sdk_parses_a_structured_answer_after_a_thought(gateway):
    class Place(BaseModel):
        city: str

    client = gateway("v32", 'North.</think>{"city": "Oslo"}')
    response = client.openai.responses.parse(model=NAME, input="Hi", text_format=Place, **THINK)
    assert response.output_parsed == Place(city="Oslo")


@pytest.mark.parametrize(
    ("family", "effort", "text"),
    [
        ("v32", "none", "<｜Assistant｜></think>"),
        ("v32", "low", "<｜Assistant｜><think>"),
        ("harmony", "low", "Reasoning: low"),
        ("harmony", "high", "Reasoning: high"),
    ],
)
def test_effort_reaches_the_prompt(gateway, family, effort, text):
    client = gateway(family)
    assert respond(client, reasoning={"effort": effort}).reasoning.effort == effort
    assert text in prompt(client)


def test_sampling_parameters_reach_the_engine(gateway):
    client = gateway("qwen")
    respond(client, seed=41, temperature=0.25, top_p=0.5, max_output_tokens=77)
    got = client.engine.requests[-1].sampling
    assert (got.seed, got.temperature, got.top_p, got.max_tokens) == (41, 0.25, 0.5, 77)


def test_the_token_limit_makes_a_response_incomplete(gateway):
    response = respond(gateway("qwen", "one two three four"), max_output_tokens=2)
    assert response.status == response.output[0].status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.output_text == "one two"


@pytest.mark.parametrize("by_limit", [True, False])
@pytest.mark.parametrize("name", ["get_weather", "patch"])
def test_a_call_that_stops_at_any_token_is_whole_or_cannot_be_run(gateway, name, by_limit):
    client, statuses = gateway("v32"), set()
    key = "city" if name == "get_weather" else "input"
    ids = models.encode("v32", dsml(name, **{key: "rm -r build/tmp"}))
    for length in range(1, len(ids) + 1):
        client.engine.play(ids[:length])
        limit = {"max_output_tokens": length} if by_limit else {}
        events = stream(client, tools=[TOOL, PATCH], **limit)
        for call in (item for item in folded(events) if "call_id" in item):
            statuses.add(call["status"])
            if call["status"] == "completed":
                assert text_of(call) in ('{"city": "rm -r build/tmp"}', "rm -r build/tmp")
            else:
                assert text_of(call).startswith("{")
                with pytest.raises(json.JSONDecodeError):
                    json.loads(text_of(call))
    assert statuses == {"completed", "incomplete"}


def test_a_conversation_goes_on_after_a_cut_off_call(gateway):
    client = gateway("qwen", '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Os')
    [call] = respond(client, tools=[TOOL]).output
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "Bad JSON."}
    respond(client, tools=[TOOL], input=[user("Go"), call.to_dict(), output])
    assert json.dumps('{"city": "Os') in prompt(client)


@pytest.mark.parametrize("streamed", [False, True])
def test_an_overflow_has_the_code_that_clients_look_for(gateway, streamed):
    error = refusal(gateway("qwen", max_model_len=64), input="word " * 100, stream=streamed)
    assert error.code == "context_length_exceeded"
    assert "This model's maximum context length is 64 tokens" in error.message


def test_truncation_drops_old_turns_and_says_so(gateway):
    client = gateway("qwen", max_model_len=64)
    history = [user("word " * 100), {"role": "assistant", "content": "Yes."}, user("Next")]
    response = respond(client, input=history, truncation="auto")
    assert response.usage.input_tokens_details.truncated_tokens > 100
    assert "word" not in prompt(client)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_failure_before_any_output_is_a_status(gateway, streamed):
    client = gateway("qwen", [Unavailable("The engine is gone.")])
    with pytest.raises(openai.InternalServerError, match="The engine is gone") as caught:
        client.openai.responses.create(model=NAME, input="Hi", stream=streamed)
    assert (caught.value.status_code, caught.value.code) == (503, "engine_unavailable")


def test_a_failure_in_mid_stream_is_never_a_clean_end(gateway):
    client = gateway("qwen", ["Half a", GenerationFailed("The engine gave up.")])
    *earlier, failed, error = stream(client)
    assert earlier[-1]["type"] == "response.output_text.delta"
    assert (failed["type"], error["type"]) == ("response.failed", "error")
    assert failed["response"]["error"] == {"code": "server_error", "message": "The engine gave up."}
    with (
        pytest.raises(openai.APIError, match="The engine gave up"),
        client.openai.responses.stream(model=NAME, input="Hi") as events,
    ):
        events.until_done()


@pytest.mark.parametrize("error", [Overloaded("Busy."), ContextOverflow(10, 20)])
def test_a_failure_after_a_heartbeat_keeps_a_code_that_clients_act_on(gateway, error):
    client = gateway("qwen", [0.5, error], heartbeat_interval=0.05)
    *_, failed, _ = events_of(client.post(PATH, input="Hi", stream=True))
    assert failed["response"]["error"]["code"] == error.code


def test_silence_is_filled_with_events_that_the_sdk_delivers(gateway):
    client = gateway("qwen", [0.5, "One", 0.5, " two"], heartbeat_interval=0.05)
    with client.openai.responses.stream(model=NAME, input="Hi") as events:
        kinds = [event.type for event in events]
        assert events.get_final_response().output_text == "One two"
    first_text = kinds.index("response.output_text.delta")
    assert kinds[:first_text].count("response.in_progress") > 2
    assert kinds[first_text:].count("response.in_progress") > 1


def test_leaving_a_stream_aborts_the_generation(gateway):
    client = gateway("qwen", ["One", 30.0])
    with client.openai.responses.create(model=NAME, input="Hi", stream=True) as events:
        next(events)
    wait_for(lambda: client.engine.aborted)
