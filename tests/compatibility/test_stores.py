"""A store that commit 6e4b77f wrote opens whole, also after a kill in its migration."""

import asyncio
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.compatibility.stores import team
from tests.support.gateway import NAME
from tests.support.requests import WEATHER
from tests.support.sessions import Episode, Trainer
from tests.support.valkey import ValkeyServer
from tokenway.core.errors import StoreFailed
from tokenway.store import valkey as valkey_store
from tokenway.store.base import Change, Increment
from tokenway.store.choose import create_store
from tokenway.store.valkey import Scripts

RELEASE = Path(__file__).parent / "6e4b77f"
SAID = json.loads((RELEASE / "stores.json").read_text())
ON_VALKEY = pytest.param("valkey", marks=pytest.mark.deploy)


class Old(NamedTuple):
    url: str
    said: dict
    valkey: ValkeyServer | None = None


@pytest.fixture(params=["sqlite", ON_VALKEY])
def old(request, tmp_path):
    if request.param == "sqlite":
        yield Old(f"sqlite:///{shutil.copy(RELEASE / 'store.db', tmp_path)}", SAID["sqlite"])
        return
    shutil.copy(RELEASE / "dump.rdb", tmp_path)
    with ValkeyServer("--dir", str(tmp_path)) as valkey:
        yield Old(valkey.start().url, SAID["valkey"], valkey)


def as_far_as(now, then):
    """A reply without the fields that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: as_far_as(now.get(name), value) for name, value in then.items()}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_far_as, now, then))
    return now


def assert_is_whole(old):
    with team(old.url, record="all") as clients:
        for name, replies in old.said["replies"].items():
            for path, then in replies.items():
                assert as_far_as(clients[name].http.get(path).json(), then) == then, (name, path)


def test_all_that_it_said_is_said_again(old):
    assert_is_whole(old)


def test_its_rewards_are_summed_up_under_no_version(old):
    with team(old.url, record="all") as clients:
        Episode(clients["ann"], "run-1").patch("/calls/0", reward=2)
        series = clients["ann"].http.get("/rewards").json()["rewards"]
    points = [(point["version"], point["mean"]) for each in series for point in each["by_version"]]
    assert points == [(None, 0.5), (None, 2)]


def test_its_conversations_go_on(old):
    histories = old.said["histories"]
    with team(old.url) as clients:
        assert clients["ann"].render(messages=histories["replayed"])["replayed_tokens"] > 0
        assert clients["ann"].ok(
            "/v1/responses", input="On", previous_response_id=old.said["response"]
        )
        assert "My name is Ann." in clients["ann"].engine.prompts[-1]
    with team(old.url, record="all") as clients:
        loop = Episode(clients["ann"], "run-1", tools=[WEATHER])
        loop.post(messages=histories["loop"])
        *calls, last = loop.get()["calls"]
        assert (last["parent"], last["diverged_at"]) == (1, None)
        assert [call["spelled_by"] for call in calls] == [NAME] * 2
        rows = loop.get("/trajectories")["data"]
        assert [(len(row["calls"]), row["reward"]) for row in rows] == [(2, 0.5), (1, None)]
        assert {span["version"] for span in rows[0]["weight_versions"]} == {None}
        logged = clients["bob"].try_chat(messages=histories["logged"])
        assert logged.headers["x-tokenway-session"] == old.said["logged"]


@pytest.mark.parametrize("format", [1, 2])
def test_its_sessions_can_be_closed_and_fetched(old, format):
    if format == 2:
        to_format_2(old)
        assert_is_whole(old)
    with team(old.url, record="all") as clients:
        trainer, loop = Trainer(clients["ann"]), Episode(clients["ann"], "run-1")
        assert trainer.fetch() == []
        loop.patch(closed=True)
        assert trainer.fetch() == ["run-1"]
        assert [row["reward"] for row in loop.trajectories()] == [0.5]


def to_format_2(old):
    """That is today's, without the order of closed records."""
    with team(old.url):
        pass
    if old.valkey:
        old.valkey.client.set("tokenway:version", 2)
        return
    with closing(sqlite3.connect(old.url.removeprefix("sqlite:///"))) as database:
        database.executescript(
            "DROP TRIGGER closed_record_removed; DROP TABLE closings; PRAGMA user_version = 2"
        )


def test_only_its_unasked_session_without_a_reward_can_roll_over(old):
    with team(old.url, record="all", record_bytes=30_000) as clients:
        for _ in range(20):
            Episode(clients["bob"], is_named=False).ask("One")
        then = old.said["replies"]["ops"]["/sessions"]["data"]
        paths = {each["id"]: f"/sessions/{each['id']}?key={each['key']}" for each in then}
        gone = [id for id, path in paths.items() if clients["ops"].status(path) == 404]
        assert gone == [old.said["logged"]]


def test_a_key_that_was_removed_before_the_upgrade_leaves_nothing_to_its_name(old, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tests.compatibility.stores.NAMES", ("ops",))
        with team(old.url):
            pass
    with team(old.url, record="all") as clients:
        assert clients["bob"].http.get("/sessions").json()["data"] == []


def test_a_spent_quota_stays_spent(old):
    """The release's own would have ended with its day, so this one is written as it did."""
    if old.valkey:
        old.valkey.client.set("tokenway:counter:tokens_per_day:ann", 77, px=600_000)
    else:
        with closing(sqlite3.connect(old.url.removeprefix("sqlite:///"))) as database, database:
            database.execute(
                "INSERT INTO counters VALUES ('tokens_per_day:ann', 77, unixepoch() + 600)"
            )

    async def read():
        await (store := create_store(old.url)).open()
        (counted,) = await store.count([Change([Increment("tokens_per_day:ann", 0, 99, 5)])])
        await store.close()
        return counted.readings[0]

    value, seconds_left, _ = asyncio.run(read())
    assert (value, seconds_left) == (77, pytest.approx(600, abs=60))


KILLED_AT = """
import asyncio, os, sqlite3, sys
from tokenway.store.choose import create_store

def connect(*arguments, real=sqlite3.connect, **options):
    connection = real(*arguments, **options)
    connection.execute("PRAGMA cache_size = 1")  # So that its pages reach the disk meanwhile.
    connection.set_trace_callback(lambda sql: sys.argv[2] in sql and os.kill(os.getpid(), 9))
    return connection

sqlite3.connect = connect
asyncio.run(create_store(sys.argv[1]).open())
"""


@pytest.mark.slow
@pytest.mark.parametrize("old", ["sqlite"], indirect=True)
def test_a_kill_at_any_step_of_sqlites_migration_loses_nothing(old):
    for statement in ("ALTER TABLE", "INSERT INTO sizes", "COMMIT"):
        assert (
            subprocess.run([sys.executable, "-c", KILLED_AT, old.url, statement]).returncode == -9
        )
        with closing(sqlite3.connect(old.url.removeprefix("sqlite:///"))) as database:
            assert database.execute("PRAGMA user_version").fetchone() == (1,)
    assert_is_whole(old)


@pytest.mark.parametrize("old", [ON_VALKEY], indirect=True)
def test_a_gateway_goes_on_where_another_was_lost_in_valkeys_migration(old, monkeypatch):
    """Each step is a transaction, so between two is the only place where a kill can fall."""
    run = Scripts.run

    async def lost_after_one_step(*arguments):
        await run(*arguments)
        raise StoreFailed("It was killed.")

    async def open_once():
        store = create_store(old.url)
        with pytest.raises(StoreFailed, match="killed"):
            await store.open()
        await store.close()

    with monkeypatch.context() as patch:
        patch.setattr(valkey_store, "_KEYS_PER_STEP", 4)
        patch.setattr(Scripts, "run", lost_after_one_step)
        for _ in range(3):
            asyncio.run(open_once())
    assert old.valkey.client.exists("tokenway:migration")
    assert_is_whole(old)
    assert not old.valkey.client.exists("tokenway:migration")
    with_a_time = [key for key in old.valkey.client.scan_iter() if old.valkey.client.ttl(key) > 0]
    assert {key.split(":")[1] for key in with_a_time} <= {"process", "writer"}
