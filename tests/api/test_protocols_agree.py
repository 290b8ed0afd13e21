"""One conversation, spelled in three protocols, is one prompt."""

import pytest

from tests.support import models
from tests.support.gateway import events_of
from tests.support.protocols import as_messages, as_responses
from tests.support.requests import WEATHER, assistant, call, dsml, result, system, user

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


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "holder"),
    [
        ("/v1/chat/completions", lambda event: event["choices"][0]),
        ("/v1/responses", lambda event: event.get("response", event)),
        ("/v1/messages", lambda event: event.get("delta", event)),
    ],
)
@pytest.mark.parametrize(
    ("output", "malformed"), [("<think>\nHm.", [["unclosed_reasoning"]]), ("Hello.", [])]
)
def test_every_protocol_says_what_was_malformed(gateway, path, holder, stream, output, malformed):
    client = gateway("qwen", output)
    response = client.post(path, messages=[user("Hi")], max_tokens=99, stream=stream)
    holders = map(holder, events_of(response) if stream else [response.json()])
    assert [each["malformed"] for each in holders if "malformed" in each] == malformed
