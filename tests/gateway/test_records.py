"""Bounded records, which behave alike in SQLite and in Valkey."""

import asyncio
import random
import sqlite3
from contextlib import closing
from itertools import count

import pytest
from valkey import Valkey

from tests.support.gateway import wait_for
from tokenway.core.errors import SetupError
from tokenway.store import ledger
from tokenway.store.base import OVERHEAD, Amendment, Collection, Query, Record, Scan
from tokenway.store.choose import create_store

UNIT = 1000
TEN = Collection("notes", 10 * UNIT, 600)


def record(name, units=1, parent=""):
    return Record(name, {"text": bytes(units * UNIT - OVERHEAD)}, parent)


@pytest.fixture
def records(url, connect):
    return connect(url).records


@pytest.fixture
def put(run, records):
    def put(owner, record, collection=TEN, **options):
        return run(records.amend(collection, owner, Amendment(record, **options))).outcome == "done"

    return put


@pytest.fixture
def names(run, records):
    def names(owner, wanted, collection=TEN, max_bytes=10**9, **options):
        query = Query(list(wanted), ["text"], max_bytes, **options)
        return "".join(found.name for found in run(records.read(collection, owner, query)))

    return names


def test_a_record_is_found_by_its_owner_in_its_collection_from_any_process(
    url, run, connect, records, put, names
):
    parts = {"text": "é\0".encode() + b"\xff", "empty": b"", "other": b"unread"}
    assert put("ann", Record("a", parts, "before"))
    query = Query(["a", "b"], ["text", "empty", "absent"], 1)
    found = run(connect(url).records.read(TEN, "ann", query))
    assert found == [Record("a", {"text": parts["text"], "empty": b""}, "before")]
    assert names("bob", "a") == names("ann", "a", TEN._replace(name="other")) == ""
    assert [run(records.delete(TEN, who, "a")) for who in ("bob", "ann", "ann")] == [0, 1, 0]


def test_ancestors_are_read_up_to_a_gap_or_the_limit(run, records, put, names):
    for parent, name in zip(["", *"abc"], "abcd", strict=True):
        put("ann", record(name, parent=parent))
    assert names("ann", "d", follows_parents=True) == "dcba"
    assert names("ann", "d", max_bytes=2 * UNIT, follows_parents=True) == "dc"
    run(records.delete(TEN, "ann", "b"))
    assert names("ann", "d", follows_parents=True) == "dc"


def test_nothing_that_is_kept_makes_way(run, records, put, names):
    assert [put("ann", record(name, 3)) for name in "abcd"] == [True, True, True, False]
    assert (put("bob", record("a", 2)), put("bob", record("a"))) == (False, True)
    assert not put("ann", record("a", 4))
    assert (names("ann", "abcd"), run(records.room(TEN, "ann"))) == ("abc", 0)


def test_each_owner_leaves_room_for_the_next(run, records, put):
    shared = TEN._replace(share=0.5)
    assert [sum(put(who, record(name), shared) for name in "abcdef") for who in "xyz"] == [5, 2, 1]
    assert run(records.room(shared, "w")) == UNIT
    assert run(records.delete(shared, "x", "a"))
    assert put("x", record("b"), shared)  # It is over its share by now, but does not grow.


def test_a_renewed_spare_chain_outlasts_others_and_loses_its_start_first(put, names):
    for parent, name in ("", "a"), ("a", "b"), ("", "c"):
        put("ann", record(name, 3, parent), is_spare=True)
    names("ann", "b", follows_parents=True, renews=True)
    for name, left in ("d", "abd"), ("e", "bde"):
        put("ann", record(name, 3), is_spare=True)
        assert names("ann", "abcde") == left


def test_the_owner_with_most_spare_records_makes_the_room(put, names):
    for owner, own in ("ann", "abcdefgh"), ("bob", "abcdefghijklmnop"):
        assert all(put(owner, record(name), is_spare=True) for name in own)
    kept = [names(owner, "abcdefghijklmnop") for owner in ("ann", "bob")]
    assert kept == ["defgh", "lmnop"]
    assert not put("eve", record("a", 11), is_spare=True)
    assert [names(owner, "abcdefghijklmnop") for owner in ("ann", "bob")] == kept


def test_a_record_is_spare_only_until_an_amendment_is_not(run, records, put, names):
    for name in "abc":
        put("ann", record(name, 3), is_spare=True)
    put("ann", Record("a", {"reward": b""}))
    put("ann", record("a", 3), is_spare=True)
    assert run(records.amend(TEN, "bob", Amendment(record("a", 7)))) == ("done", 2)
    assert names("ann", "abc") == "a"


def test_the_bound_holds_and_nothing_kept_is_lost_through_any_writes(run, records, put):
    chance, owners, letters, kept = random.Random(7), ("ann", "bob", "eve"), list("abcdef"), set()

    def held():
        query = Query(letters, ["text"], 10**9)
        return {(o, r.name): r.size for o in owners for r in run(records.read(TEN, o, query))}

    for _ in range(150):
        owner, name, is_spare = chance.choice(owners), chance.choice(letters), chance.random() < 0.6
        if chance.random() < 0.3:
            run(records.delete(TEN, owner, name))
            kept.discard((owner, name))
        elif put(owner, record(name, chance.randint(1, 4)), is_spare=is_spare) and not is_spare:
            kept.add((owner, name))
        sizes = held()
        assert (kept <= sizes.keys(), sum(sizes.values()) <= TEN.max_bytes) == (True, True)
        assert run(records.room(TEN, "ann")) == TEN.max_bytes - sum(map(sizes.get, kept))


def test_an_expired_record_is_gone_and_leaves_its_room(put, names):
    put("bob", record("a", 6))
    put("ann", record("a", 4), TEN._replace(seconds=0.05))
    wait_for(lambda: not names("ann", "a"))
    assert put("eve", record("a", 4))
    assert names("bob", "a") == "a"


def test_a_sweep_removes_what_has_expired_unless_its_end_was_lifted(url, run, records, put, names):
    brief, other = TEN._replace(seconds=1), TEN._replace(name="other", seconds=1)
    put("ann", record("a"), brief)
    put("ann", Record("a", {"text": b"secret"}), other)
    assert [run(records.lift_ends(brief)) for _ in range(2)] == [True, False]
    wait_for(lambda: run(records.sweep()))
    assert (run(records.sweep()), names("ann", "a")) == (False, "a")
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
            assert database.execute("SELECT count(*) FROM record_parts").fetchone() == (1,)
    else:
        assert Valkey.from_url(url).keys("*other:record:*") == []


def test_a_ledger_sweeps_without_a_write(url, run, records, put, monkeypatch):
    monkeypatch.setattr(ledger, "_UPKEEP_SECONDS", 0.001)
    put("ann", record("a"), TEN._replace(seconds=0.05))
    run((sweeper := ledger.Ledger(create_store(url))).open())
    wait_for(lambda: run(asyncio.sleep(0.02)) or not run(records.scan(TEN, Scan(None, [], 9))))
    run(sweeper.close())


def test_the_files_are_private(tmp_path, connect):
    connect(f"sqlite:///{tmp_path}/store.db")
    assert [file.stat().st_mode & 0o077 for file in tmp_path.iterdir()] == [0] * 4


@pytest.mark.deploy
def test_records_in_another_format_are_left_alone(valkey, run, connect):
    records = connect(valkey.url).records
    valkey.client.set("tokenway:version", 99)
    with pytest.raises(SetupError, match="has the format 99"):
        run(records.amend(TEN, "ann", Amendment(record("a"))))
    assert valkey.client.keys() == ["tokenway:version"]


def test_an_amendment_keeps_other_parts_and_holds_only_if_they_are_as_expected(run, records):
    def amend(parts, **expected):
        amendment = Amendment(Record("a", parts), expected, 2 * UNIT)
        return run(records.amend(TEN, "ann", amendment)).outcome

    assert amend({"one": b"1"}, one=b"0") == "conflict"
    assert amend({"one": b"1"}, one=b"") == amend({"two": b"\xff"}, one=b"1") == "done"
    assert amend({"one": b"2"}, two=b"") == "conflict"
    assert amend({"one": bytes(2 * UNIT)}) == "full"
    found = run(records.read(TEN, "ann", Query(["a"], None, 1)))
    assert found == [Record("a", {"one": b"1", "two": b"\xff"})]


def test_a_record_that_grows_makes_room_and_is_listed_in_its_first_place(run, records):
    def grow(owner, name, units):
        return run(records.amend(TEN, owner, Amendment(record(name, units), is_spare=True))).outcome

    def listed(owner=None, **options):
        return run(records.scan(TEN, Scan(owner, [], 9, **options)))

    for owner, name in ("ann", "a"), ("ann", "b"), ("bob", "a"), ("ann", "c"):
        grow(owner, name, 2)
    assert grow("ann", "a", 5) == "done"
    assert grow("bob", "a", 11) == "full"
    assert [each.record.name for each in listed()] == ["c", "a", "a"]
    assert [each.record.name for each in listed("ann", before=listed()[0].place)] == ["a"]
    assert sorted(run(records.owners(TEN, "a"))) == ["ann", "bob"]
    assert grow("bob", "a", 3) == "done"
    assert len(listed()) == 3


def test_closed_records_are_listed_once_each_and_no_place_is_given_twice(run, records, put):
    def closed(after, owner=None):
        found = run(records.scan(TEN, Scan(owner, [], 9, closed_after=after)))
        return "".join(each.record.name for each in found), found[-1].place if found else after

    for owner, name in ("ann", "a"), ("ann", "b"), ("bob", "c"), ("ann", "d"):
        put(owner, record(name))
    for owner, name in ("ann", "b"), ("bob", "c"), ("ann", "a"), ("ann", "b"):
        put(owner, record(name), closes=True)
    assert not put("ann", record("d", 99), closes=True)
    (names, cursor), own = closed(0), closed(0, "ann")[0]
    assert (names, own, closed(cursor)[0]) == ("bca", "ba", "")
    for name in "ad":
        run(records.delete(TEN, "ann", name))
    put("ann", record("a"))
    assert closed(0)[0] == "bc"
    put("ann", record("a"), closes=True)
    assert closed(cursor, "ann")[0] == "a"


@pytest.mark.deploy
def test_valkeys_places_of_closed_records_grow_though_its_clock_is_behind(valkey, run, connect):
    records, ahead = connect(valkey.url).records, 2**52
    valkey.client.set("tokenway:records:notes:last-closed", ahead)
    for name in "ab":
        run(records.amend(TEN, "ann", Amendment(record(name), closes=True)))
    found = run(records.scan(TEN, Scan("ann", [], 9, closed_after=ahead)))
    assert [each.place for each in found] == [ahead + 1, ahead + 2]


@pytest.mark.parametrize("owner", ["ann", None])
def test_ten_times_the_records_add_no_work_to_listing_the_newly_closed(
    url, run, connect, monkeypatch, owner
):
    """Work is SQLite's instructions, or the commands that Valkey's script runs."""
    steps, plain = [], sqlite3.connect

    def counting(*arguments, **options):
        connection = plain(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    def work_so_far():
        if url.startswith("sqlite"):
            return len(steps)
        with Valkey.from_url(url) as client:
            stats = client.info("commandstats")
        return sum(each["calls"] for name, each in stats.items() if name[8] in "zh")

    monkeypatch.setattr(sqlite3, "connect", counting)
    records, large = connect("memory" if url.startswith("sqlite") else url).records, 10**9
    collection, numbers = TEN._replace(max_bytes=large), count()

    async def add(owner, times, closes):
        for _ in range(times):
            amendment = Amendment(Record(str(next(numbers)), {}), closes=closes)
            await records.amend(collection, owner, amendment)

    def work_with(more):
        run(add("ann", more, True))
        cursor = run(records.scan(collection, Scan(None, [], large, closed_after=0)))[-1].place
        run(add("bob", more, owner is not None))
        run(add("ann", more, False))
        run(add("ann", 3, True))
        before = work_so_far()
        assert len(run(records.scan(collection, Scan(owner, [], 9, closed_after=cursor)))) == 3
        return work_so_far() - before

    assert 0 < work_with(10) == work_with(100)
