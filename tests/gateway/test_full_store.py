"""When there is no room the new thing is refused, and all that was acknowledged stays."""

import sqlite3
from contextlib import contextmanager
from itertools import takewhile

import pytest

from tests.support.gateway import Client, in_thread, wait_for
from tests.support.requests import user
from tests.support.responses import PATH
from tests.support.sessions import Episode
from tests.support.valkey import PASSWORD, ValkeyServer
from tokenway.core.errors import SetupError


@contextmanager
def two_keys(store, **options):
    with in_thread("qwen", store=store, api_key=["one", "two"], **options) as client:
        other = Client(client.port, "two")
        other.engine = client.engine
        yield client, other


def rewarded(client, **fields):
    """An episode of one call, or None if that was refused."""
    if (episode := Episode(client, **fields)).post().status_code != 200:
        return None
    client.http.patch(f"/sessions/{episode.id}", json={"reward": 1}).raise_for_status()
    return episode


def fill(make):
    made = list(takewhile(bool, (make() for _ in range(200))))
    assert 3 < len(made) < 200
    return made


def test_a_full_share_refuses_a_new_session_and_loses_none(url):
    series = 'tokenway_store_refusals_total{kind="session"}'
    with two_keys(url, record="sessions", record_bytes=200_000) as (client, other):
        running, before = Episode(client).ask("One"), client.metric(series)
        episodes = fill(lambda: rewarded(client))
        client.engine.play()
        refusal = Episode(client).post()
        assert (refusal.status_code, refusal.headers["x-should-retry"]) == (507, "false")
        assert (refusal.json()["error"]["code"], client.engine.requests) == ("store_full", [])
        assert "--record-bytes" in refusal.text
        assert client.metric(series) == before + 2
        assert client.http.patch("/sessions/new", json={"group": "g"}).status_code == 507
        assert client.metric(series) == before + 3
        assert running.ask("Two").chains() == [[0, 1]]
        assert client.http.patch(running.prefix, json={"reward": 1}).status_code == 200
        assert running.patch(closed=True)["closed"]
        assert rewarded(other)
        assert [episode.get()["reward"] for episode in episodes] == [1] * len(episodes)
        for episode in episodes[:5]:
            client.http.delete(episode.prefix)
        assert rewarded(client)


def test_a_call_that_has_no_room_is_refused_and_its_session_stays_whole(url):
    with in_thread("qwen", store=url, record="sessions", record_bytes=10_000) as client:
        episode = Episode(client).ask("One")
        assert episode.post(messages=[user("word " * 1900)]).status_code == 507
        assert episode.ask("Two").chains() == [[0, 1]]


def test_only_what_was_logged_unasked_and_has_no_reward_rolls_over(url):
    with in_thread("qwen", store=url, record="all", record_bytes=30_000) as client:
        before = client.metric("tokenway_rolled_over_sessions_total")
        kept = [Episode(client).ask("One"), rewarded(client, is_named=False)]
        logged = [Episode(client, is_named=False).ask("One") for _ in range(30)]
        kept.append(Episode(client).ask("One"))
        is_there = [client.status(f"/sessions/{episode.id}") == 200 for episode in logged]
        assert is_there == sorted(is_there) and 5 < sum(is_there) < 30
        assert client.metric("tokenway_rolled_over_sessions_total") == before + is_there.count(
            False
        )
        assert [episode.get()["call_count"] for episode in kept] == [1, 1, 1]


def stored(client):
    response = client.ok(PATH, input="word " * 500)
    return response["store"] and response


def test_a_full_share_stores_no_further_response_and_loses_none(url):
    series = 'tokenway_store_refusals_total{kind="response"}'
    with two_keys(url, stored_responses_bytes=60_000) as (client, other):
        before, responses = client.metric(series), fill(lambda: stored(client))
        error = client.ok(PATH, input="word " * 500)["store_error"]
        assert (error["code"], "--stored-responses-bytes" in error["message"]) == (
            "store_full",
            True,
        )
        assert client.metric(series) == before + 2
        assert stored(other)
        assert [client.http.get(f"{PATH}/{each['id']}").json() for each in responses] == responses


def test_a_full_disk_refuses_what_is_new_and_serves_what_is_there(tmp_path, monkeypatch):
    connect = sqlite3.connect

    def on_a_small_disk(*arguments, **options):
        (connection := connect(*arguments, **options)).execute("PRAGMA max_page_count = 60")
        return connection

    monkeypatch.setattr(sqlite3, "connect", on_a_small_disk)
    with in_thread("qwen", store=f"sqlite:///{tmp_path}/store.db") as client:
        responses = fill(lambda: stored(client))
        assert client.ok(PATH, input="word " * 500)["store_error"]["code"] == "store_full"
        assert client.http.get(f"{PATH}/{responses[0]['id']}").json() == responses[0]


@pytest.mark.slow
def test_a_session_outlasts_the_time_that_the_operator_no_longer_sets(url):
    with in_thread("qwen", store=url, record="sessions", record_ttl=3) as client:
        episode = Episode(client).ask("One")
        with in_thread("qwen", store=url, record="sessions"):
            later = Episode(client).ask("One")
        wait_for(lambda: client.status(later.prefix) == 404)
        assert episode.chains() == [[0]]


@pytest.mark.deploy
@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru"])
def test_a_valkey_at_its_maxmemory_loses_nothing_and_can_be_read_and_emptied(tmp_path, policy):
    keys = "keys: [{name: spent, key: spent, tokens_per_day: 1}, {name: ann, key: ann}]"
    (config := tmp_path / "keys.yaml").write_text(keys)
    with ValkeyServer("--maxmemory-policy", policy) as valkey:
        options = {"store": valkey.start().url, "record": "sessions"}
        with in_thread("qwen", config, **options) as server:
            ann = Client(server.port, "ann")
            assert Client(server.port, "spent").try_chat().status_code == 200
            (episode := Episode(ann)).post()
            responses = [stored(ann) for _ in range(5)]
            valkey.client.config_set("maxmemory", valkey.client.info("memory")["used_memory"] // 2)
            assert ann.ok(PATH, input="Hi")["store_error"]["code"] == "store_full"
            assert Episode(ann).post().status_code == 507
            assert ann.http.patch(episode.prefix, json={"reward": 1}).status_code == 200
        with in_thread("qwen", config, **options) as server:
            ann = Client(server.port, "ann")
            assert Client(server.port, "spent").try_chat().status_code == 429
            assert [ann.http.get(f"{PATH}/{r['id']}").json() for r in responses] == responses
            assert ann.http.delete(f"{PATH}/{responses[0]['id']}").status_code == 200
            assert ann.http.get(episode.prefix).json()["reward"] == 1


@pytest.mark.deploy
def test_a_valkey_that_may_evict_any_key_is_refused(connect):
    with ValkeyServer("--maxmemory-policy", "allkeys-lru") as valkey:
        connect(valkey.start().url)
        valkey.client.config_set("maxmemory", "100mb")
        with pytest.raises(SetupError, match="maxmemory-policy to noeviction"):
            connect(valkey.url)


@pytest.mark.deploy
def test_a_demoted_valkey_is_still_read_and_its_address_leads_on_to_the_new_primary():
    with (
        ValkeyServer("--primaryauth", PASSWORD) as old,
        ValkeyServer("--primaryauth", PASSWORD) as new,
    ):
        new.start().client.replicaof("127.0.0.1", old.start().port)
        old.client.config_set("repl-diskless-sync-delay", 0)
        with old.behind_an_address() as address, in_thread("qwen", store=address.url) as client:
            first = stored(client)
            wait_for(lambda: new.client.keys("*responses:record:*"), 30)
            new.client.replicaof("no", "one")
            new.client.config_set("repl-diskless-sync-delay", 600)
            old.client.replicaof("127.0.0.1", new.port)
            reply = client.ok(PATH, input="On", previous_response_id=first["id"])
            assert "read-only" in reply["store_error"]["message"]
            wait_for(lambda: not client.http.get("/status").json()["store_up"])
            assert client.http.get(f"{PATH}/{first['id']}").json() == first
            address.port = new.port  # Connections that are open stay with the old one.
            wait_for(lambda: stored(client))
            assert client.http.delete(f"{PATH}/{first['id']}").status_code == 200
