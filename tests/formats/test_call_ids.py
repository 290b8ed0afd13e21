"""A model that writes its own call ids finds them in the results, whatever the client does."""

import re

import pytest

from tests.support import formats
from tests.support.byte_models import byte_model
from tests.support.gateway import in_thread
from tests.support.protocols import as_messages, as_responses
from tests.support.requests import WEATHER, assistant, call, result, user

TEMPLATE = """
{%- for message in messages %}
    {{- message.role + ':' + (message.tool_call_id + '=' if message.role == 'tool' else '') }}
    {{- message.content + ('<|tool_calls_section_begin|>' if message.tool_calls else '') }}
    {%- for call in message.tool_calls %}
        {{- '<|tool_call_begin|>' + call.id + '<|tool_call_argument_begin|>' }}
        {{- call.function.arguments | tojson + '<|tool_call_end|>' }}
    {%- endfor %}
    {{- ('<|tool_calls_section_end|>' if message.tool_calls else '') + eos_token }}
{%- endfor %}
{{- 'assistant:' if add_generation_prompt }}"""
PROTOCOLS = {
    "/v1/chat/completions": (
        lambda messages: {"messages": messages, "tools": [WEATHER]},
        lambda reply: reply["choices"][0]["message"]["tool_calls"][0]["id"],
    ),
    "/v1/responses": (as_responses, lambda reply: reply["output"][0]["call_id"]),
    "/v1/messages": (as_messages, lambda reply: reply["content"][0]["id"]),
}


@pytest.fixture(scope="module", params=[False, True], ids=["rendered afresh", "replayed"])
def served(request):
    model = byte_model(formats.SAMPLES["kimi_k2"].controls, TEMPLATE)
    with in_thread(model, replay=request.param) as client:
        yield client, request.param


@pytest.mark.parametrize("rewrite", [str, lambda id: "toolu_" + id[-6:]], ids=["kept", "rewritten"])
@pytest.mark.parametrize("path", PROTOCOLS)
def test_a_call_and_its_result_have_one_id_in_the_next_prompt(served, path, rewrite):
    (client, replays), (spell, id_of) = served, PROTOCOLS[path]
    history, ids = [user(f"{path} {rewrite}")], []
    # The model's own count need not be the conversation's.
    for number in (0, 7, 7):
        client.engine.play(
            f"<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:{number}"
            "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>"
        )
        ids.append(id_of(client.ok(path, **spell(history))))
        sent = rewrite(ids[-1])
        history += [assistant(None, call("get_weather", {}, sent)), result("ok", sent)]
    assert len(set(ids)) == 3
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,40}", id) for id in ids)
    prompt = client.engine.model_format.vocabulary.decode(client.engine.requests[-1].prompt)
    second = "7" if replays else "1"
    assert re.findall(r"functions\.get_weather:(\d)", prompt) == ["0", "0", second, second]
