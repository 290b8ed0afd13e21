import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import httpx
import pytest

from tests.support.gateway import serve, wait_for
from tests.support.replica import FakeReplica
from tests.support.replies import joined
from tests.support.requests import user
from tokenway.config.sources import Sources
from tokenway.http import workers

TEXT = "One two three four five six seven eight nine ten"


@pytest.mark.slow
def test_workers_share_the_load_and_the_metrics_and_drain_together():
    with (
        FakeReplica("qwen", TEXT) as replica,
        serve("qwen", "--upstream", replica.url, "--workers", 2) as process,
    ):
        client = process.wait().client
        wait_for(lambda: len(process.listeners()) == 2, 60)
        for _ in range(20):  # A new connection each time, which either worker may get.
            httpx.post(
                f"{client.url}/v1/chat/completions", json={"messages": [user("Hi")]}
            ).raise_for_status()
        wait_for(
            lambda: client.metric('tokenway_requests_total{route="/v1/chat/completions"') == 20
        )
        previous = None
        for _ in range(8):  # A turn finds the one before it, whichever worker made that.
            body = {"input": "Hi", "previous_response_id": previous}
            response = httpx.post(f"{client.url}/v1/responses", json=body, timeout=60)
            previous = response.raise_for_status().json()["id"]

        replica.delay = 0.3
        with ThreadPoolExecutor(24) as pool:
            streams = [pool.submit(client.chunks) for _ in range(24)]
            wait_for(lambda: len(replica.requests) == 52)
            for worker in process.listeners():
                assert sum(c.laddr.port == client.port for c in worker.net_connections()) > 1
            process.popen.terminate()
            assert {joined(stream.result())["choices"][0]["content"] for stream in streams} == {
                TEXT
            }
        assert process.popen.wait(20) == 0
        assert all(
            json.loads(line)["level"] in ("info", "warning") for line in process.log.splitlines()
        )


@pytest.mark.slow
def test_workers_do_not_outlive_their_supervisor():
    with serve("qwen", "--engine", "none", "--workers", 2) as process:
        process.wait()
        wait_for(lambda: len(process.listeners()) == 2, 60)
        process.popen.kill()
        wait_for(lambda: process.client.status("/live") is None)


def test_listening_beyond_loopback_without_a_key_is_warned_of(monkeypatch, caplog):
    # The socket is only pretended, so that nothing listens beyond loopback in a test.
    listener = MagicMock()
    listener.__enter__().getsockname.return_value = ("0.0.0.0", 8000)
    monkeypatch.setattr(workers, "listening", lambda settings: listener)
    monkeypatch.setattr(workers, "run", lambda *_: None)
    closed, open_to_all = Sources({"model": "m", "api_key": ["k"]}), Sources({"model": "m"})
    workers.serve(closed, closed.load())
    assert "without an API key" not in caplog.text
    workers.serve(open_to_all, open_to_all.load())
    assert "without an API key" in caplog.text
