"""A model that thinks and calls tools, with its real weights, under vLLM's own scheduler.

It downloads 6 GB, and takes about ten minutes on a CPU.
"""

import json

import pytest

from tests.support import models
from tests.support.replies import summary
from tests.support.requests import WEATHER, result, schema_format, system, user
from tests.support.vllm import Weights, gateway_with_vllm

pytestmark = [pytest.mark.external, pytest.mark.timeout(1800)]

BRIEF = system("Be brief.")  # In place of the template's long default, which a CPU is slow to read.
OFF = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def client():
    flags = ("--", "--max-model-len", "4096")
    with gateway_with_vllm(models.SMOL3, Weights("bfloat16"), *flags) as gateway:
        gateway.wait(seconds=1200).client.http.timeout = 1200
        yield gateway.client


def ask(client, question, **fields):
    reply = client.chat(messages=[BRIEF, user(question)], temperature=0, **fields)
    return summary(reply)["choices"][0] | reply["usage"]["completion_tokens_details"]


def test_thinking_can_be_switched_on_and_off(client):
    off = ask(client, "What is the capital of France?", max_tokens=30, **OFF)
    assert (off["reasoning"], "Paris" in off["content"]) == (None, True)
    on = ask(client, "What is 17 times 23?", max_tokens=12, reasoning_effort="high")
    assert (bool(on["reasoning"]), on["content"], on["finish_reason"]) == (True, None, "length")
    assert "think>" not in on["reasoning"]


def test_a_budget_ends_the_thought_and_an_answer_follows(client):
    choice = ask(client, "What is the capital of Italy?", thinking_token_budget=10, max_tokens=50)
    assert (choice["reasoning_tokens"], bool(choice["forced_token_indices"])) == (10, True)
    assert "Rome" in choice["content"]


def test_a_schema_binds_after_the_thought(client):
    properties = {"city": {"type": "string"}, "is_in_europe": {"type": "boolean"}}
    wanted = schema_format({"type": "object", "properties": properties, "required": [*properties]})
    choice = ask(
        client, "Name the capital of Spain.", thinking_token_budget=10, max_tokens=60, **wanted
    )
    assert choice["reasoning"]
    assert json.loads(choice["content"]) == {"city": "Madrid", "is_in_europe": True}


def test_a_tool_loop(client):
    request = {"tools": [WEATHER], "temperature": 0, "max_tokens": 60, **OFF}
    messages = [BRIEF, user("What is the weather in Paris? Use the tool.")]
    message = client.chat(messages=messages, **request)["choices"][0]["message"]
    (call,) = message["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}
    messages += [message, result('{"celsius": 23, "sky": "clear"}', call["id"])]
    assert "23" in client.chat(messages=messages, **request)["choices"][0]["message"]["content"]


def test_a_required_call_follows_a_thought_that_the_budget_ended(client):
    fields = {"tools": [WEATHER], "tool_choice": "required", "thinking_token_budget": 25}
    choice = ask(client, "What is the weather in Paris?", max_tokens=100, **fields)
    assert (choice["reasoning_tokens"], choice["finish_reason"]) == (25, "tool_calls")
    assert [(name, json.loads(text)) for name, text in choice["calls"]] == [
        ("get_weather", {"city": "Paris"})
    ]
