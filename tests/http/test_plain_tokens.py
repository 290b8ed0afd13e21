"""A plain token goes to the socket without a step or a delta, which must change no byte."""

import re
from itertools import cycle
from random import Random

import pytest

from tests.support.requests import WEATHER, user
from tokenway.core.errors import GenerationFailed
from tokenway.http.reply import _Shortcut

CHAT = {"messages": [user("Hi")], "enable_thinking": True}
REQUESTS = {
    "chat": ("/v1/chat/completions", CHAT | {"stream_options": {"include_usage": True}}),
    "chat with tools": ("/v1/chat/completions", CHAT | {"tools": [WEATHER], "stop": ["END"]}),
    "text": ("/v1/completions", {"prompt": "Hi", "max_tokens": 99}),
    "messages": ("/v1/messages", CHAT | {"max_tokens": 99}),
    "responses": ("/v1/responses", {"input": "Hi", "reasoning": {"summary": "auto"}}),
}
WITH_DELTAS = [
    {"logprobs": True},
    {"return_token_ids": True},
    {"include_reasoning": False},
    {"thinking_token_budget": 5},
]
CALL = '\n<tool_call>\n{"name": "get_weather", "arguments": {"city": "Bern"}}\n</tool_call>'
PIECES = [" It", " is", ' "so"', " größe", "\\", " EN", ".", "\n", " 🦉", " <b>", " {", "\u2028"]
VARYING = re.compile(r'[0-9a-f]{16,}|"(created|created_at|completed_at)":\d+')


def both_ways(client, monkeypatch, path, body, script):
    """The stream with and without the short way, and how many tokens took that."""
    taken, take = [], _Shortcut.take

    def stream(receive):
        monkeypatch.setattr(_Shortcut, "take", receive)
        client.engine.play(script)
        response = client.post(path, stream=True, **body)
        assert response.status_code == 200, response.text
        return VARYING.sub("", response.text)

    def counting(self, token_id):
        taken.append(take(self, token_id))
        return taken[-1]

    streams = stream(counting), stream(lambda self, token_id: False)
    monkeypatch.undo()
    return *streams, sum(taken)


def scripts(seed):
    random = Random(seed)
    for ending in cycle(["", CALL, " END"]):
        thought, answer = ("".join(random.choices(PIECES, k=14)) for _ in range(2))
        yield f"<think>\n{thought}\n</think>\n\n{answer}{ending}"


@pytest.mark.parametrize("name", REQUESTS)
def test_the_stream_is_the_same_byte_for_byte(gateway, monkeypatch, name):
    total = 0
    for _, script in zip(range(6), scripts(name), strict=False):
        quick, slow, taken = both_ways(gateway("qwen"), monkeypatch, *REQUESTS[name], script)
        assert quick == slow
        total += taken
    assert total > 30


@pytest.mark.parametrize("fields", WITH_DELTAS, ids=repr)
def test_a_request_that_needs_more_than_text_gets_it(gateway, monkeypatch, fields):
    path, body = REQUESTS["chat"]
    script = next(scripts(0))
    quick, slow, _ = both_ways(gateway("qwen"), monkeypatch, path, body | fields, script)
    assert quick == slow


def test_heartbeats_come_in_a_pause_and_not_between_plain_tokens(gateway):
    client = gateway("qwen", heartbeat_interval=0.6)
    client.engine.play([" word" * 100, 1.5, " more" * 3], delay=0.015)
    changes = [chunk["choices"][0]["delta"] for chunk in client.chunks() if chunk["choices"]]
    kinds = "".join("t" if change.get("content") else "-" for change in changes[1:-1])
    assert re.fullmatch("t{100}-+t{3}", kinds)


def test_an_error_follows_the_tokens_before_it_and_leaves_the_connection_usable(gateway):
    client = gateway("qwen")
    for _ in range(2):
        client.engine.play([" word" * 5, GenerationFailed("It broke.")])
        *chunks, last = client.chunks()
        assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == " word" * 5
        assert last["error"]["message"] == "It broke."
