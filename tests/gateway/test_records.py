"""Bounded records, which behave alike in SQLite and in Valkey."""

import asyncio
import random
import sqlite3
from contextlib import closing

import pytest

from tests.support.gateway import wait_for
from tokenway.core.errors import SetupError
from tokenway.gateway.store import sqlite_records
from tokenway.gateway.store.records import OVERHEAD, Amendment, Collection, Query, Record, Scan

UNIT = 1000
TEN = Collection("notes", 10 * UNIT, 600)


def record(name, units=1, parent=""):
    return Record(name, {"text": bytes(units * UNIT - OVERHEAD)}, parent)


@pytest.fixture
def records(url, connect):
    return connect(url).records


@pytest.fixture
def names(run, records):
    def names(owner, wanted, collection=TEN, max_bytes=10**9, **options):
        query = Query(list(wanted), ["text"], max_bytes, **options)
        return "".join(found.name for found in run(records.read(collection, owner, query)))

    return names


def test_a_record_is_found_by_its_owner_in_its_collection_from_any_process(
    url, run, connect, records, names
):
    parts = {"text": "é\0".encode() + b"\xff", "empty": b"", "other": b"unread"}
    assert run(records.put(TEN, "ann", Record("a", parts, "before")))
    query = Query(["a", "b"], ["text", "empty", "absent"], 1)
    found = run(connect(url).records.read(TEN, "ann", query))
    assert found == [Record("a", {"text": parts["text"], "empty": b""}, "before")]
    assert names("bob", "a") == names("ann", "a", TEN._replace(name="other")) == ""
    assert [run(records.delete(TEN, who, "a")) for who in ("bob", "ann", "ann")] == [0, 1, 0]


def test_ancestors_are_read_up_to_a_gap_or_the_limit(run, records, names):
    for parent, name in zip(["", *"abc"], "abcd", strict=True):
        run(records.put(TEN, "ann", record(name, parent=parent)))
    assert names("ann", "d", follows_parents=True) == "dcba"
    assert names("ann", "d", max_bytes=2 * UNIT, follows_parents=True) == "dc"
    run(records.delete(TEN, "ann", "b"))
    assert names("ann", "d", follows_parents=True) == "dc"


def test_a_renewed_chain_outlasts_other_records_and_loses_its_start_first(run, records, names):
    for parent, name in ("", "a"), ("a", "b"), ("", "c"):
        run(records.put(TEN, "ann", record(name, 3, parent)))
    names("ann", "b", follows_parents=True, renews=True)
    for name, left in ("d", "abd"), ("e", "bde"):
        run(records.put(TEN, "ann", record(name, 3)))
        assert names("ann", "abcde") == left


def test_the_owner_who_holds_most_makes_the_room(run, records, names):
    for owner, own in ("ann", "abcdefgh"), ("bob", "abcdefghijklmnop"):
        assert all(run(records.put(TEN, owner, record(name))) for name in own)
    kept = [names(owner, "abcdefghijklmnop") for owner in ("ann", "bob")]
    assert kept == ["defgh", "lmnop"]
    assert not run(records.put(TEN, "eve", record("a", 6)))
    assert not run(records.put(TEN, "eve", record("a", 11)))
    assert [names(owner, "abcdefghijklmnop") for owner in ("ann", "bob")] == kept


def test_the_bound_holds_and_is_used_through_any_writes_and_deletions(run, records):
    chance, owners, letters = random.Random(7), ("ann", "bob", "eve"), list("abcdef")

    def held():
        query = Query(letters, ["text"], 10**9)
        return sum(r.size for owner in owners for r in run(records.read(TEN, owner, query)))

    for _ in range(60):
        owner, name = chance.choice(owners), chance.choice(letters)
        if chance.random() < 0.3:
            run(records.delete(TEN, owner, name))
        else:
            run(records.put(TEN, owner, record(name, chance.randint(1, 4))))
        assert held() <= TEN.max_bytes
    for owner in owners:
        for name in letters:
            run(records.delete(TEN, owner, name))
    assert run(records.put(TEN, "ann", record("a", 10)))


def test_an_expired_record_is_gone_and_leaves_its_room(run, records, names):
    run(records.put(TEN, "bob", record("a", 6)))
    run(records.put(TEN._replace(seconds=0.05), "ann", record("a", 4)))
    wait_for(lambda: not names("ann", "a"))
    assert run(records.put(TEN, "eve", record("a", 4)))
    assert names("bob", "a") == "a"


def test_sqlite_removes_what_has_expired_without_a_write(tmp_path, run, connect, monkeypatch):
    monkeypatch.setattr(sqlite_records, "_SWEEP_SECONDS", 0.01)
    records = connect(f"sqlite:///{tmp_path}/store.db").records
    assert run(records.put(TEN._replace(seconds=0.05), "ann", record("a")))

    def is_empty():
        run(asyncio.sleep(0.02))
        with closing(sqlite3.connect(tmp_path / "store.db")) as database:
            return not database.execute("SELECT 1 FROM record_parts").fetchall()

    wait_for(is_empty)


def test_a_file_is_private_and_gains_the_tables_that_it_lacks(tmp_path, run, connect):
    connect(url := f"sqlite:///{tmp_path}/store.db")
    assert (tmp_path / "store.db").stat().st_mode & 0o077 == 0
    with closing(sqlite3.connect(tmp_path / "store.db")) as database:
        for table in "records", "record_parts", "owners", "collections":
            database.execute(f"DROP TABLE {table}")
    assert run(connect(url).records.put(TEN, "ann", record("a")))


@pytest.mark.deploy
def test_records_in_another_format_are_left_alone(valkey, run, connect):
    records = connect(valkey.url).records
    valkey.client.set("tokenway:version", 99)
    with pytest.raises(SetupError, match="has the format 99"):
        run(records.put(TEN, "ann", record("a")))
    assert valkey.client.keys() == ["tokenway:version"]


def test_an_amendment_keeps_other_parts_and_holds_only_if_they_are_as_expected(run, records):
    def amend(parts, **expected):
        return run(records.amend(TEN, "ann", Amendment(Record("a", parts), expected, 2 * UNIT)))

    assert amend({"one": b"1"}, one=b"0") == "conflict"
    assert amend({"one": b"1"}, one=b"") == amend({"two": b"\xff"}, one=b"1") == "done"
    assert amend({"one": b"2"}, two=b"") == "conflict"
    assert amend({"one": bytes(2 * UNIT)}) == "full"
    found = run(records.read(TEN, "ann", Query(["a"], None, 1)))
    assert found == [Record("a", {"one": b"1", "two": b"\xff"})]


def test_a_record_that_grows_makes_room_and_is_listed_in_its_first_place(run, records):
    def grow(owner, name, units):
        return run(records.amend(TEN, owner, Amendment(record(name, units))))

    def listed(owner=None, **options):
        return run(records.scan(TEN, Scan(owner, [], 9, **options)))

    for owner, name in ("ann", "a"), ("ann", "b"), ("bob", "a"), ("ann", "c"):
        grow(owner, name, 2)
    assert grow("ann", "a", 5) == "done"
    assert grow("bob", "a", 9) == "full"
    assert [each.record.name for each in listed()] == ["c", "a", "a"]
    assert [each.record.name for each in listed("ann", before=listed()[0].place)] == ["a"]
    assert sorted(run(records.owners(TEN, "a"))) == ["ann", "bob"]
    assert grow("bob", "a", 3) == "done"
    assert len(listed()) == 3
