"""Routed experts and sampling masks are in every protocol's reply, if the engine tells them."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from tests.support.gateway import events_of
from tests.support.replica import experts_for, unpacked
from tests.support.requests import assistant, hermes, tool, user
from tokenway.protocols.writer import Writer

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
SAID = {
    CHAT: {"messages": [user("Hi")], "tools": [tool("look")]},
    "/v1/completions": {"prompt": "Hi there, you"},
    "/v1/messages": {"messages": [user("Hi")]},
    RESPONSES: {"input": "Hi"},
    "/inference/v1/generate": {"token_ids": [5, 6, 7]},
}
FIELDS = ("routed_experts", "routed_experts_prompt_start", "sampling_mask")
SCRIPT = "<think>\nHm, so.\n</think>\n\nOne, two, three." + hermes("look")


@pytest.fixture
def telling(gateway, monkeypatch):
    """Gives a client whose engine sends a mask with each token, and the experts at the end."""

    def start(*, layers=1, **options):
        client = gateway("qwen", SCRIPT, **options)
        plain = client.engine.generate

        async def generate(request):
            client.ids = ids = list(request.prompt)
            async for step in plain(replace(request, find_shortcut=lambda: None)):
                ids += step.token_ids
                step.sampling_masks, step.routed_experts = [[id, 0] for id in step.token_ids], ()
                if step.finish:
                    rows = experts_for(ids)[request.sampling.routed_experts_prompt_start :]
                    step.routed_experts = [np.repeat(rows, layers, axis=1)]
                yield step

        monkeypatch.setattr(client.engine, "generate", generate)
        return client

    return start


def told(client, path, *, stream, prefix="", **body):
    """The fields wherever they stand in the reply, with a stream's masks joined."""
    response = client.post(prefix + path, **SAID[path] | body, max_tokens=99, stream=stream)
    assert response.status_code == 200, response.text
    found = {}
    for event in events_of(response) if stream else [response.json()]:
        for holder in (event, event.get("response"), event.get("delta"), *event.get("choices", ())):
            for name in filter(holder.get, FIELDS) if isinstance(holder, dict) else ():
                found[name] = found[name] + holder[name] if name in found else holder[name]
    return found


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("start", [None, 2])
@pytest.mark.parametrize("path", SAID)
def test_each_token_has_its_mask_and_each_position_its_experts(telling, path, start, stream):
    client = telling()
    fields = told(client, path, stream=stream, routed_experts_prompt_start=start)
    output = client.ids[len(client.engine.requests[-1].prompt) :]
    assert fields.pop("sampling_mask") == [[id, 0] for id in output]
    rows = unpacked(fields.pop("routed_experts"))
    assert (rows.dtype, rows.tolist()) == (np.uint8, experts_for(client.ids)[start:].tolist())
    assert fields == {}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", SAID)
def test_an_engine_that_tells_neither_adds_nothing(gateway, path, stream):
    assert told(gateway("qwen", SCRIPT), path, stream=stream) == {}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/v1/messages", RESPONSES])
def test_a_sessions_further_turn_says_where_its_rows_start(telling, path, stream):
    client, session = telling(record="sessions"), f"/sessions/{path[4:7]}-{stream}"
    client.engine.play("Ho.")
    field = "input" if path == RESPONSES else "messages"
    told(client, path, stream=stream, prefix=session)
    seen, further = len(client.ids) - 1, {field: [user("Hi"), assistant("Ho."), user("On")]}
    fields = told(client, path, stream=stream, prefix=session, **further)
    assert seen - 1 <= (start := fields["routed_experts_prompt_start"]) <= seen
    assert unpacked(fields["routed_experts"]).tolist() == experts_for(client.ids)[start:].tolist()

    further["routed_experts_prompt_start"] = 0
    fields = told(client, path, stream=stream, prefix=session, **further)
    assert "routed_experts_prompt_start" not in fields
    assert unpacked(fields["routed_experts"]).tolist() == experts_for(client.ids).tolist()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", SAID)
def test_many_experts_are_written_off_the_event_loop(telling, monkeypatch, path, stream):
    threads, write = [], Writer.policy_fields

    def spy(writer, delta):
        if delta.routed_experts is not None:
            threads.append(threading.current_thread().name)
        return write(writer, delta)

    monkeypatch.setattr(Writer, "policy_fields", spy)
    told(telling(layers=2000), path, stream=stream)
    assert [name.partition("_")[0] for name in threads] == ["by-size"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_keeps_neither(telling, stream):
    client = telling()
    response = client.post(RESPONSES, input="Hi", stream=stream)
    sent = events_of(response)[-1]["response"] if stream else response.json()
    stored = client.http.get(f"{RESPONSES}/{sent['id']}").json()
    assert sent.keys() - stored.keys() == {"routed_experts", "sampling_mask"}
