"""Two real replicas behind a gateway, with 200 streams running when something is taken away."""

import asyncio
import json

import aiohttp
import pytest

from tests.support import models
from tests.support.gateway import serve, wait_for
from tests.support.replies import joined
from tests.support.requests import THINK, user
from tests.support.vllm import Script, vllm_server

pytestmark = pytest.mark.vllm

MODEL, STREAMS = "deepseek-v3.2", 200
THOUGHT = "Count:" + "".join(f" {number}" for number in range(30))
ANSWER = "Then:" + "".join(f" {number}🦉" for number in range(30, 45))
SCRIPT = f"{THOUGHT}</think>{ANSWER}"


@pytest.fixture(scope="module")
def replicas():
    scripts = [Script(), Script()]
    for script in scripts:
        script.play({1: SCRIPT}, resume=True, steps_per_second=12)
    flags = ("--max-num-seqs", "256")
    with (
        vllm_server(MODEL, scripts[0], *flags, rust=True) as one,
        vllm_server(MODEL, scripts[1], *flags) as two,
    ):
        yield [one.wait(), two.wait()]


@pytest.fixture
def gateway(replicas):
    with serve(
        MODEL, *(word for r in replicas for word in ("--upstream", r.client.url))
    ) as process:
        wait_for(lambda: process.wait().client.metric("tokenway_replica_healthy") == 2, 30)
        yield process


def assert_streams_survive(client, fault):
    expected = [*models.encode(MODEL, SCRIPT), 1]
    streams = [[] for _ in range(STREAMS)]

    async def read(http, number):
        body = {
            "messages": [user(f"Question {number}")],
            "seed": 1,
            "return_token_ids": True,
            **THINK,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with http.post(f"{client.url}/v1/chat/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    streams[number].append(json.loads(line[6:]))

    def half_way():
        wait_for(lambda: all(streams) and max(map(len, streams)) > len(expected) // 3, 60)
        assert not any("usage" in stream[-1] for stream in streams)
        fault()

    async def run():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            await asyncio.gather(
                asyncio.to_thread(half_way), *(read(http, n) for n in range(STREAMS))
            )

    asyncio.run(run())
    for stream in streams:
        reply = joined(stream)
        (choice,) = reply["choices"]
        assert (choice["token_ids"], choice["reasoning"], choice["content"]) == (
            expected,
            THOUGHT,
            ANSWER,
        )
        assert reply["usage"]["completion_tokens"] == len(expected)
        assert reply["usage"]["prompt_tokens"] == len(stream[0]["prompt_token_ids"])


def test_draining_the_gateway_loses_no_token(gateway):
    def drain():
        gateway.popen.terminate()
        wait_for(lambda: gateway.client.status("/health") == 503, 2)

    assert_streams_survive(gateway.client, drain)
    assert gateway.popen.wait(20) == 0


def test_killing_a_replica_loses_and_repeats_no_token(gateway, replicas):
    assert_streams_survive(gateway.client, replicas[0].kill)
    assert gateway.client.metric("tokenway_failovers_total") > STREAMS / 4
    assert gateway.client.metric("tokenway_replica_healthy") == 1
