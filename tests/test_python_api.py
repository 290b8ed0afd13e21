"""The Python API gives what the server gives, and needs none of it."""

import subprocess
import sys
from typing import get_args, get_type_hints

import pytest

import tokenway
from tests.support import models
from tests.support.requests import WEATHER, hermes, user
from tokenway import plugins
from tokenway.gateway.prepare import prepare_now

THOUGHT = "<think>\nHm.\n</think>\n\n"
CALL = hermes("get_weather", city="Oslo")


def reply_of(chat, request, ids):
    reply = chat.parse(request, ids)
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return reply.reasoning, reply.content, calls, reply.finish_reason


@pytest.mark.parametrize(
    ("fields", "output", "expected"),
    [
        ({}, f"{THOUGHT}Yes.", ("Hm.", "Yes.", [], "stop")),
        ({"include_reasoning": False}, f"{THOUGHT}Yes.", (None, "Yes.", [], "stop")),
        ({"stop": "<|im_start|>"}, f"{THOUGHT}Yes.<|im_start|>No.", ("Hm.", "Yes.", [], "stop")),
        ({"stop": "</think>"}, f"{THOUGHT}Yes.", ("Hm.", "Yes.", [], "stop")),
        (
            {"tools": [WEATHER]},
            THOUGHT + CALL,
            ("Hm.", None, [("get_weather", '{"city": "Oslo"}')], "tool_calls"),
        ),
    ],
)
def test_parse_reads_the_sampled_ids_as_the_server_does(gateway, fields, output, expected):
    request = {"messages": [user("Hi")], **fields}
    (choice,) = gateway("qwen", output).chat(**request)["choices"]
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(function["name"], function["arguments"]) for function in functions]
    served = message.get("reasoning"), message["content"], calls, choice["finish_reason"]
    ids = models.encode("qwen", f"{output}<|im_end|>")
    assert reply_of(models.chat_format("qwen"), request, ids) == served == expected


def test_a_demanded_call_from_a_model_with_no_call_format_is_refused_as_by_the_server(gateway):
    request = {"messages": [user("Hi")], "tools": [WEATHER], "tool_choice": "required"}
    response = gateway("qwen", tool_call_parser="none").try_chat(**request)
    with pytest.raises(tokenway.InvalidRequest) as refusal:
        models.chat_format("qwen", tool_call_parser="none").parse(request, [1])
    assert response.status_code == 400
    assert refusal.value.message == response.json()["error"]["message"]


@pytest.mark.parametrize("id", [-100, 10**6, 2**64])
def test_an_id_outside_the_vocabulary_is_an_invalid_request(id):
    with pytest.raises(tokenway.InvalidRequest) as refusal:
        models.chat_format("qwen").parse({"messages": [user("Hi")]}, [1, id])
    assert refusal.value.param == "token_ids"


def test_strict_refuses_what_is_otherwise_adjusted_and_named(monkeypatch):
    def prepare_with_an_adjustment(*arguments):
        prepared = prepare_now(*arguments)
        prepared.adjustments.add("seed", "It is unlucky.")
        return prepared

    monkeypatch.setattr("tokenway.offline.prepare_now", prepare_with_an_adjustment)
    request, lenient = {"messages": [user("Hi")]}, models.chat_format("qwen")
    assert lenient.render(request).adjusted == lenient.parse(request, []).adjusted == ["seed"]
    with pytest.raises(tokenway.InvalidRequest, match="This model is strict"):
        tokenway.load(models.folder("qwen"), strict=True).render(request)


def test_the_types_in_block_grammars_signature_are_exported():
    hints = get_type_hints(plugins.ToolParser.block_grammar)
    signature, _ = get_args(get_type_hints(hints["constraint"])["tools"])
    exported = [getattr(plugins, name) for name in plugins.__all__]
    assert [kind for kind in (*hints.values(), signature) if kind not in exported] == []


def test_using_it_loads_neither_torch_nor_a_server_and_registers_no_metric():
    program = f"""
import sys, tokenway, tokenway.plugins
chat = tokenway.load({models.folder("qwen")!r})
request = {{"messages": [{user("Hi")!r}]}}
assert chat.parse(request, chat.render(request).token_ids[1:2]).content
heavy = "torch vllm transformers fastapi starlette uvicorn uvloop aiohttp prometheus_client"
print(sorted(set(heavy.split()) & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
