"""What `/status` says is so now, also on a gateway that has had no request since."""

import asyncio
import fcntl
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.gateway import in_thread, wait_for
from tests.support.replica import FakeReplica
from tests.support.sessions import Episode
from tokenway.gateway import condition
from tokenway.store import ledger, sqlite_database


def status_of(client):
    return client.http.get("/status").raise_for_status().json()


def once_it_is(client, state):
    return wait_for(lambda: (status := status_of(client))["state"] == state and status, 30)


@pytest.fixture
def outage(url, request, monkeypatch):
    monkeypatch.setattr(ledger, "_RETRY_SECONDS", 0.05)
    if url.startswith("valkey"):
        return request.getfixturevalue("valkey").frozen
    monkeypatch.setattr(sqlite_database, "_BUSY_SECONDS", 0.1)

    @contextmanager
    def locked():
        with Path(f"{url.removeprefix('sqlite:///')}-lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    return locked


@pytest.mark.parametrize(
    ("record", "state", "chat"), [("all", "failing", 503), ("sessions", "degraded", 200)]
)
def test_an_idle_gateway_tells_what_fails_without_its_store(url, outage, record, state, chat):
    with in_thread("qwen", record=record, store=url) as client:
        assert status_of(client)["store_problem"] is None
        with outage():
            status = once_it_is(client, state)
            assert (status["store_up"], "fails" in status["store_problem"]) == (False, True)
            assert (client.try_chat().status_code, Episode(client).post().status_code) == (
                chat,
                503,
            )
        assert once_it_is(client, "serving")["store_up"]
        assert Episode(client).ask().chains() == [[0]]


def test_it_tells_a_key_that_its_share_takes_no_new_session():
    with in_thread("qwen", record="sessions", record_bytes=40_000) as client:
        while (state := status_of(client)["state"]) == "serving":
            assert Episode(client).post().status_code == 200
        assert (state, Episode(client).post().status_code) == ("degraded", 507)
        assert "--record-bytes" in status_of(client)["store_problem"]


def test_a_replica_says_why_it_is_out_or_that_it_is_paused():
    with FakeReplica("qwen") as first, FakeReplica("qwen") as second:
        first.weight_version = second.weight_version = "1"
        options = {"upstream": [first.url, second.url], "engine_control": True}
        with in_thread("qwen", health_interval=0.05, health_timeout=2, **options) as client:

            def replicas(state):
                (model,) = once_it_is(client, state)["models"]
                by_url = {each.pop("url"): each for each in model["replicas"]}
                return by_url[first.url], by_url[second.url]

            well = {"healthy": True, "problem": None, "paused": False, "running": 0}
            well["weight_version"] = "1"
            assert replicas("serving") == (well, well)
            first.pause = "abort"
            assert replicas("degraded") == (well | {"paused": True}, well)
            second.is_dead = True
            assert "cannot be reached" in replicas("paused")[1]["problem"]
            first.is_dead = True
            assert [each["paused"] for each in replicas("failing")] == [False, False]


def test_an_engine_that_is_silent_delays_it_only_a_little_and_is_asked_once(monkeypatch):
    async def silent():
        questions.append(None)
        await asyncio.sleep(60)

    questions = []
    monkeypatch.setattr(condition, "_SECONDS", 0.05)
    with in_thread("qwen") as client:
        client.engine.holds_requests = silent
        assert [status_of(client)["models"][0]["paused"] for _ in range(3)] == [None] * 3
    assert len(questions) == 1
