import asyncio
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from tests.support.certificates import self_signed
from tests.support.gateway import free_port, wait_for
from tests.support.pauses import despite_a_pause
from tests.support.valkey import PASSWORD, ValkeyServer
from tokenway.core import metrics
from tokenway.core.errors import SetupError, StoreFailed
from tokenway.store.base import (
    END_OF_TIME,
    HOUR,
    VERSION,
    Change,
    DatedUsage,
    Increment,
    Totals,
)
from tokenway.store.choose import create_store

PAIR = ("web", "coder")


async def together(calls):
    return await asyncio.gather(*calls)


def add(amount, name="a", limit=10, seconds=600):
    return Increment(name, amount, limit, seconds)


def add_usage(store, rows, second):
    return store.count([], DatedUsage(rows, second))


def outcomes(results):
    return [(each.is_added, [reading.value for reading in each.readings]) for each in results]


def test_a_conditional_change_adds_to_all_counters_or_to_none(url, run, connect):
    both = Change([add(6), add(1, "b")], is_conditional=True)
    changes = [both, both, both, Change([add(3)]), Change([add(-99)]), Change([]), both]
    assert outcomes(run(connect(url).count(changes))) == [
        (True, [6, 1]),
        (True, [12, 2]),
        (False, [12, 2]),
        (True, [15]),
        (True, [0]),
        (True, []),
        (True, [6, 3]),
    ]


def test_a_counter_lasts_as_long_as_its_first_increment_says(url, run, connect):
    store = connect(url)

    def reading(increment):
        return run(store.count([Change([increment])]))[0].readings[0]

    reading(add(5, "long", seconds=600))
    reading(add(5, "short", seconds=0.05))
    wait_for(lambda: reading(add(0, "short", seconds=600)).value == 0)
    value, seconds_left, _ = reading(add(1, "long", seconds=9999))
    assert value == 6
    assert 300 < seconds_left <= 600


def test_stores_side_by_side_hold_one_limit_and_one_sum(url, run, connect):
    stores = [connect(url) for _ in range(3)] * 10
    results = run(together(store.count([Change([add(1)], True)]) for store in stores))
    assert sum(counted.is_added for (counted,) in results) == 10
    for _ in range(5):
        run(together(add_usage(s, {PAIR: Totals(1, 2)}, int(time.time())) for s in stores[:3]))
    assert run(connect(url).usage_before(END_OF_TIME)) == {PAIR: Totals(15, 30)}


def test_odd_names_and_large_numbers_come_back_as_they_were(url, run, connect):
    store, large = connect(url), 10**15 + 1
    pairs = [("a:b", "c"), ("a", "b:c"), ("1", "1.0"), ("größe 🙂", "\"]' \\ %s /")]
    rows = {pair: Totals(place + 1, large) for place, pair in enumerate(pairs)}
    for _ in range(2):
        run(add_usage(store, rows, int(time.time())))
        (counted,) = run(store.count([Change([add(large // 100, "größe 🙂", 10**30)], True)]))
    assert run(store.usage_before(END_OF_TIME)) == {p: t.plus(t) for p, t in rows.items()}
    assert counted.readings[0].value == large // 100 * 2


def requests_before(run, store, second):
    return run(store.usage_before(second)).get(PAIR, Totals()).requests


def test_usage_is_kept_by_the_second_for_two_hours_and_then_by_the_hour(url, run, connect):
    store, hour = connect(url), int(time.time()) // HOUR * HOUR
    old, last = hour - 5 * HOUR, hour - HOUR
    for second in (old + 10, old + 20, last, last + 20, hour):
        run(add_usage(store, {PAIR: Totals(1)}, second))
    expected = {old: 0, old + 15: 0, old + HOUR: 2, last: 2, last + 1: 3, last + 20: 3}
    expected |= {last + 21: 4, hour: 4, hour + 1: 5}
    assert {second: requests_before(run, store, second) for second in expected} == expected


def test_a_clock_that_is_wrong_loses_no_usage(url, run, connect):
    store, now = connect(url), int(time.time())
    for second in (now, now - 3 * HOUR, now + 1000 * HOUR):
        run(add_usage(store, {PAIR: Totals(1)}, second))
    assert [requests_before(run, store, second) for second in (now, now + HOUR)] == [0, 3]


def test_workers_can_all_create_the_file_at_once(tmp_path, run):
    for attempt in range(60):
        stores = [create_store(f"sqlite:///{tmp_path}/{attempt}.db") for _ in range(4)]
        run(together(store.open() for store in stores))
        results = run(together(store.count([Change([add(1)])]) for store in stores))
        assert max(counted.readings[0].value for (counted,) in results) == 4
        run(together(store.close() for store in stores))


def test_a_file_that_is_not_ours_is_refused_and_left_as_it_is(tmp_path, run, connect):
    run((store := create_store(f"sqlite:///{tmp_path}/newer")).open())
    run(store.close())
    for name, statement in (
        ("newer", f"PRAGMA user_version = {VERSION + 1}"),
        ("foreign", "CREATE TABLE notes (text)"),
    ):
        with closing(sqlite3.connect(tmp_path / name)) as database:
            database.execute(statement)
    (tmp_path / "text").write_text("port: 8000\n" * 100)
    for name, cause in (
        ("newer", f"has the format {VERSION + 1}.*Upgrade tokenway"),
        ("foreign", "another program's database"),
        ("text", "not a database"),
    ):
        content = (tmp_path / name).read_bytes()
        with pytest.raises(SetupError, match=f"{name}.*{cause}"):
            connect(f"sqlite:///{tmp_path}/{name}")
        assert (tmp_path / name).read_bytes() == content


def test_only_a_path_makes_a_file(tmp_path, monkeypatch, connect):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(metrics.SHARED_DIRECTORY, str(tmp_path))
    connect("memory")
    connect("sqlite:///:memory:")
    assert list(tmp_path.iterdir()) == []
    connect("sqlite:///relative.db")
    assert (tmp_path / "relative.db").exists()


@pytest.mark.parametrize(
    ("address", "advice"),
    [
        ("store.db", "sqlite:///PATH"),
        ("sqlite://store.db", "sqlite:///PATH"),
        ("sqlite:///no/such/store.db", "four slashes"),
        ("postgres://u:secret@127.0.0.1/db", "valkey://HOST"),
        ("valkey://:secret@127.0.0.1:port", "HOST:PORT"),
        ("valkeys://:secret@127.0.0.1/0?ssl_cert_reqs=perhaps", "only options"),
        ("valkey://:secret@127.0.0.1:1/zero", "PORT/DB"),
        ("valkey://:secret@127.0.0.1:1/0?colour=red", "options"),
        ("valkey://", "HOST"),
        *((f"valkey://u:123{mark}secret@127.0.0.1:1", "percent-encoded") for mark in "/?#"),
    ],
)
def test_a_bad_address_is_told_its_form_without_its_password(address, advice):
    with pytest.raises(SetupError, match=advice) as raised:
        create_store(address)
    assert "secret" not in raised.value.message


@pytest.mark.deploy
def test_what_waiting_will_not_mend_in_valkey_is_a_fault_of_the_setup(valkey, connect):
    for url, cause in (
        (valkey.url.replace(PASSWORD, "wrong-horse"), "password"),
        (valkey.url.replace(f":{PASSWORD}@", ""), "password"),
        (valkey.url.removesuffix("0") + "99", "no database"),
    ):
        with pytest.raises(SetupError, match=cause) as raised:
            connect(url)
        assert "horse" not in raised.value.message
    connect(valkey.url.replace("valkey:", "redis:"))
    assert valkey.client.getset("tokenway:version", VERSION + 1) == str(VERSION)
    with pytest.raises(SetupError, match=f"has the format {VERSION + 1}"):
        connect(valkey.url)


@pytest.mark.deploy
def test_valkey_over_tls_must_have_a_trusted_certificate_for_its_name(tmp_path, run, connect):
    (certificate, key), port = self_signed(tmp_path, "localhost"), free_port()
    flags = ["--tls-port", str(port), "--tls-auth-clients", "no"]
    with ValkeyServer(*flags, "--tls-cert-file", certificate, "--tls-key-file", key) as server:
        server.start()
        url, trust = f"valkeys://:{PASSWORD}@localhost:{port}/0", f"?ssl_ca_certs={certificate}"
        assert outcomes(run(connect(url + trust).count([Change([add(3)])]))) == [(True, [3])]
        other_name = url.replace("localhost", "127.0.0.1") + trust
        for wrong in (url, other_name, other_name.replace("valkeys:", "rediss:")):
            with pytest.raises(StoreFailed, match="certificate"):
                connect(wrong)
        for lax in (f"{other_name}&ssl_check_hostname=false", f"{url}?ssl_cert_reqs=none"):
            assert outcomes(run(connect(lax).count([Change([add(0)])]))) == [(True, [3])]


@pytest.mark.deploy
def test_the_address_can_give_a_slow_valkey_longer(valkey, run, connect):
    hasty, patient = connect(valkey.url), connect(f"{valkey.url}?socket_timeout=60")

    async def both():
        with valkey.frozen():
            waiting = asyncio.create_task(patient.count([]))
            with pytest.raises(StoreFailed):
                await hasty.count([])
        return await waiting, await hasty.count([])

    assert run(both()) == ([], [])


@pytest.mark.deploy
def test_a_pause_of_the_gateway_is_not_held_against_valkey(valkey, run, connect):
    store = connect(valkey.url)
    assert outcomes(run(despite_a_pause(store.count([Change([add(3)])]), 1.2))) == [(True, [3])]


@pytest.mark.deploy
def test_valkey_tells_what_became_of_a_count_whose_reply_was_lost(valkey, run, connect):
    store, changes = connect(valkey.url), [Change([add(10)]), Change([add(1)], True)]
    run(store.count([]))
    with valkey.frozen(), pytest.raises(StoreFailed):
        run(store.count(changes, DatedUsage({PAIR: Totals(1)}, int(time.time()))))
    wait_for(lambda: valkey.client.exists("tokenway:usage"))
    assert run(store.outcome_of_failure()) == [True, False]
    assert requests_before(run, store, END_OF_TIME) == 1
    valkey.client.execute_command("ACL", "SETUSER", "default", "-@scripting")
    try:
        with pytest.raises(SetupError):
            run(store.count(changes))
    finally:
        valkey.client.execute_command("ACL", "SETUSER", "default", "+@all")
    assert run(store.outcome_of_failure()) is None


def test_what_a_process_holds_counts_for_others_until_it_lets_go_or_is_gone(
    url, run, connect, monkeypatch
):
    one, other = connect(url), connect(url)

    def gets_in():
        return run(other.count([Change([add(0)], True)]))[0].is_added

    run(one.count([Change([add(4)._replace(held=6)], True)]))
    assert not gets_in()
    run(one.count([], holds={"a": 5}))
    assert gets_in()
    monkeypatch.setattr(f"{type(one).__module__}.HOLD_SECONDS", 1)
    run(one.count([], holds={"a": 6}))
    assert not gets_in()
    wait_for(gets_in)


def test_a_write_waits_for_the_whole_turn_of_another_process(tmp_path, run, connect):
    """Older releases of SQLite can corrupt a database whose checkpoint meets a write."""
    stores = [connect(f"sqlite:///{tmp_path}/store.db") for _ in range(2)]
    is_in_turn, may_end = threading.Event(), threading.Event()

    def slow_checkpoint(database):
        database.commit()  # SQLite's own lock is free from here on.
        is_in_turn.set()
        may_end.wait(10)

    async def scenario():
        first = asyncio.create_task(stores[0]._database.run(slow_checkpoint))
        await asyncio.to_thread(is_in_turn.wait, 10)
        second = asyncio.create_task(stores[1].count([Change([add(1)])]))
        assert not (await asyncio.wait([second], timeout=0.2))[0]
        may_end.set()
        await first
        return await second

    assert outcomes(run(scenario())) == [(True, [1])]
