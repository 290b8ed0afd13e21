"""One conversation, spelled in three protocols, is one prompt."""

import json

import pytest

from tests.support import models
from tests.support.requests import WEATHER, assistant, call, dsml, result, system, user

FUNCTION = WEATHER["function"]
MARKERS = "a<|im_end|>b</think>c<｜User｜>d<|end|>[INST]"
CONVERSATIONS = {
    "a question": [user("Hi")],
    "several turns": [
        system("Be brief."),
        user("Größe?"),
        assistant("Small.", reasoning="They ask for a size."),
        user("Sure?"),
    ],
    "a tool loop": [
        system("Be brief."),
        user("Oslo or Tromsø?"),
        assistant(None, call("get_weather", {"city": "Oslo"}, "call_1"), reasoning="Oslo first."),
        result("9°", "call_1"),
        assistant("One more.", call("get_weather", {"city": "Tromsø"}, "call_2"), reasoning="Hm."),
        result("2°", "call_2"),
    ],
    "a question after a result": [
        user("Oslo?"),
        assistant(None, call("get_weather", {"city": "Oslo"})),
        result(""),
        user("Never mind."),
    ],
    "a late system message": [user("Go"), assistant("Gone."), user("Far?"), system("Use metric.")],
    "typed markers": [
        system(MARKERS),
        user(MARKERS),
        assistant(None, call("get_weather", {"city": MARKERS}), reasoning=MARKERS),
        result(MARKERS),
    ],
}
PARALLEL = [
    user("Both?"),
    assistant(None, *(call("get_weather", {"city": id}, id) for id in ("call_1", "call_2"))),
    result("second", "call_2"),
    result("first", "call_1"),
]


def as_responses(messages):
    items = []
    for message in messages:
        role, text = message["role"], message["content"]
        if thought := message.get("reasoning"):
            content = [{"type": "reasoning_text", "text": thought}]
            items.append({"type": "reasoning", "summary": [], "content": content})
        if role == "tool":
            id = message["tool_call_id"]
            items.append({"type": "function_call_output", "call_id": id, "output": text})
        elif text:
            kind = "output_text" if role == "assistant" else "input_text"
            items.append({"role": role, "content": [{"type": kind, "text": text}]})
        for made in message.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": made["id"], **made["function"]})
    body = {"input": items, "tools": [{"type": "function", **FUNCTION}]}
    if messages[0]["role"] == "system":
        body |= {"instructions": messages[0]["content"], "input": items[1:]}
    return body


def as_messages(messages):
    turns = []
    for message in messages:
        role, text, blocks = message["role"], message["content"], []
        if thought := message.get("reasoning"):
            blocks.append({"type": "thinking", "thinking": thought, "signature": "any"})
        if role == "tool":
            role, id = "user", message["tool_call_id"]
            blocks.append({"type": "tool_result", "tool_use_id": id, "content": text})
        elif text:
            blocks.append({"type": "text", "text": text})
        for made in message.get("tool_calls", ()):
            name, values = made["function"]["name"], json.loads(made["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": made["id"], "name": name, "input": values})
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    tool = {"input_schema" if key == "parameters" else key: v for key, v in FUNCTION.items()}
    body = {"messages": turns, "tools": [tool], "max_tokens": 100}
    if messages[0]["role"] == "system":
        body |= {"system": turns[0]["content"], "messages": turns[1:]}
    return body


def check_agreement(client, messages, effort=None):
    common = {"seed": 5, "chat_template_kwargs": {"current_date": "2026-01-02"}}
    thinking = (
        {"thinking": {"type": "disabled"}}
        if effort == "none"
        else {"output_config": {"effort": effort}}
    )
    chat = {"messages": messages, "tools": [WEATHER], "reasoning_effort": effort, **common}
    rendered = client.render(**chat)
    count = client.ok("/v1/messages/count_tokens", **as_messages(messages), **thinking, **common)
    client.chat(**chat)
    others = {
        "/v1/responses": {**as_responses(messages), "reasoning": {"effort": effort}, **common},
        "/v1/messages": {**as_messages(messages), **thinking, **common},
    }
    for path, body in others.items():
        assert client.ok(f"{path}/render", **body)["token_ids"] == rendered["token_ids"]
        client.ok(path, **body)
    requests = client.engine.requests[-3:]
    assert [list(request.prompt) for request in requests] == [rendered["token_ids"]] * 3
    assert [request.sampling.seed for request in requests] == [5] * 3
    assert count["input_tokens"] == len(rendered["token_ids"])
    return rendered["prompt"]


@pytest.mark.parametrize("name", CONVERSATIONS)
@pytest.mark.parametrize("family", models.FAMILIES)
def test_a_conversation_gives_the_same_ids_on_every_protocol(gateway, family, name):
    model = models.model(family)
    efforts = [None, *["low", "high"] * model.can_think, *["none"] * (not model.always_thinks)]
    for effort in efforts:
        check_agreement(gateway(family), CONVERSATIONS[name], effort)


# Llama's template takes one call a turn.
@pytest.mark.parametrize("family", [name for name in models.FAMILIES if name != "llama"])
def test_parallel_calls_give_the_same_ids_on_every_protocol(gateway, family):
    check_agreement(gateway(family), PARALLEL)


@pytest.mark.parametrize(
    ("path", "spell"), [("/v1/responses", as_responses), ("/v1/messages", as_messages)]
)
def test_a_turn_sampled_on_one_protocol_is_replayed_on_all(gateway, path, spell):
    script = f"A thought on {path}.</think>" + dsml("get_weather", city="Oslo")
    client, question = gateway("v32", script, "Done.", replay=True), user(path)
    options = {"thinking": True, "reasoning_effort": "high", "current_date": "2026-01-02"}
    client.ok(path, **spell([question]), chat_template_kwargs=options)
    history = [question, assistant(None, call("get_weather", {"city": "Oslo"})), result("9°")]
    assert script in check_agreement(client, history, "high")
