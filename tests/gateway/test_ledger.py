"""The ledger on a store whose answers a test holds back, so that each order of events is sure."""

import asyncio
import time
from itertools import compress
from random import Random

import pytest

from tokenway.core.errors import StoreFailed
from tokenway.store import ledger as ledger_module
from tokenway.store.base import END_OF_TIME, Change, Increment, Totals
from tokenway.store.ledger import Ledger
from tokenway.store.sqlite import SqliteStore

PAIR = ("web", "coder")


class HeldStore(SqliteStore):
    def __init__(self, path):
        super().__init__(path)
        self.answers = asyncio.Event()
        self.answers.set()
        self.error, self.visits, self.loses_replies = None, 0, False
        self._is_open, self._unheard = False, None

    async def _answer(self):
        self.visits += self._is_open
        await self.answers.wait()
        if self.error:
            raise self.error

    async def open(self):
        await self._answer()
        await super().open()
        self._is_open = True

    async def count(self, *arguments):
        await self._answer()
        results = await super().count(*arguments)
        if self.loses_replies:
            self._unheard = [each.is_added for each in results]
            raise StoreFailed("It has stalled.")
        return results

    async def outcome_of_failure(self):
        added, self._unheard = self._unheard, None
        return added


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs `scenario(ledger, store)`. What the ledger has read never grows stale."""
    monkeypatch.setattr(ledger_module, "_FRESH_SECONDS", 600)
    monkeypatch.setattr(ledger_module, "_RETRY_SECONDS", 0.01)

    async def around(scenario, is_shared):
        ledger = Ledger(store := HeldStore(tmp_path / "store.db" if is_shared else None))
        await ledger.open()
        try:
            async with asyncio.timeout(30):
                await scenario(ledger, store)
        finally:
            store.answers.set()
            await ledger.close()

    return lambda scenario, is_shared=True: asyncio.run(around(scenario, is_shared))


def take(amount, limit=1000, seconds=600):
    return Change([Increment("a", amount, limit, seconds)], is_conditional=amount > 0)


async def stored_usage(store, until=END_OF_TIME):
    return (await store.usage_before(until)).get(PAIR, Totals()).requests


def test_small_changes_share_a_visit_to_the_store_and_none_is_lost(run):
    async def scenario(ledger, store):
        for _ in range(500):
            await ledger.count(take(1, 10**6))
        assert store.visits == 1
        assert (await ledger.count(take(10**5, 10**6))).readings[0].value == 10**5 + 500

    run(scenario)


def test_counts_and_usage_go_to_the_store_together(run):
    async def scenario(ledger, store):
        await ledger.count(take(1))
        await ledger.count(take(2))
        ledger.add_usage(*PAIR, Totals(1))
        while not await stored_usage(store):
            await asyncio.sleep(0.01)
        assert store.visits == 2
        assert (await store.count([take(0)]))[0].readings[0].value == 3

    run(scenario)


def test_a_store_that_nobody_shares_is_not_asked_about_quotas(run):
    async def scenario(ledger, store):
        results = [await ledger.count(take(amount, 3)) for amount in (2, 2, 1, -3, 1)]
        assert [each.is_added for each in results] == [True, True, False, True, True]
        assert results[-1].readings[0].value == 2
        await ledger.usage()
        assert store.visits == 0

    run(scenario, is_shared=False)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_spent_quota_starts_afresh_when_its_time_is_over(run, is_shared):
    async def scenario(ledger, store):
        await ledger.count(take(3, 3, seconds=0.05))
        while not (counted := await ledger.count(take(1, 3))).is_added:
            await asyncio.sleep(0.01)
        assert counted.readings[0].value == 1

    run(scenario, is_shared)


def test_what_an_outage_held_back_is_not_charged_to_the_next_minute(run):
    async def scenario(ledger, store):
        store.error = StoreFailed("It is down.")
        await ledger.count(take(7, seconds=0.05))
        while (await ledger.count(take(0))).readings[0].value:
            await asyncio.sleep(0.01)
        await ledger.count(take(2))
        ledger.add_usage(*PAIR, Totals(1))
        store.error = None
        while not await stored_usage(store):
            await asyncio.sleep(0.01)
        assert (await store.count([take(0)]))[0].readings[0].value == 2

    run(scenario)


def test_a_small_change_does_not_overtake_those_that_spend_the_rest(run):
    async def scenario(ledger, store):
        await ledger.count(take(1))
        store.answers.clear()
        large = ledger.count(take(999))
        while store.visits < 2:
            await asyncio.sleep(0)
        small = ledger.count(take(1))
        store.answers.set()
        assert [(await each).is_added for each in (large, small)] == [True, False]

    run(scenario)


def test_a_refund_on_its_way_makes_room(run):
    async def scenario(ledger, store):
        await ledger.count(take(1000))
        ledger.count(take(-1000))
        assert (await ledger.count(take(1))).is_added

    run(scenario)


@pytest.mark.parametrize("error", [StoreFailed("It is down."), RuntimeError("Unforeseen")])
def test_whatever_the_store_raises_limits_hold_and_are_written_later(run, error):
    async def scenario(ledger, store):
        await ledger.count(take(1, 3))
        store.error = error
        assert [(await ledger.count(take(1, 3))).is_added for _ in range(3)] == [True, True, False]
        ledger.add_usage(*PAIR, Totals(1))
        store.error = None
        while not await stored_usage(store):
            await asyncio.sleep(0.01)
        assert (await store.count([take(0)]))[0].readings[0].value == 3

    run(scenario)


def test_nobody_waits_for_a_store_that_is_down_and_it_gets_all_counts_on_its_return(run):
    async def scenario(ledger, store):
        store.error = StoreFailed("It is down.")
        await ledger.count(take(500))
        store.answers.clear()
        visits = store.visits
        while store.visits == visits:  # Until the next try hangs.
            await asyncio.sleep(0.01)
        assert (await ledger.count(take(500))).readings[0].value == 1000
        ledger.add_usage(*PAIR, Totals(1))
        store.error = None
        store.answers.set()
        while not await stored_usage(store):
            await asyncio.sleep(0)
        assert (await store.count([take(0)]))[0].readings[0].value == 1000

    run(scenario)


@pytest.mark.parametrize("seed", range(3))
def test_two_ledgers_lose_and_repeat_nothing_through_outages(run, tmp_path, seed):
    async def scenario(*_):
        random, (store, other_store) = Random(seed), map(HeldStore, [tmp_path / "store.db"] * 2)
        await (ledger := Ledger(store)).open()
        await (other := Ledger(other_store)).open()
        amounts, results = [random.choice([1, 3, 20_000]) for _ in range(300)], []
        for amount in amounts:
            if random.random() < 0.1:
                error = random.choice([None, None, StoreFailed("It is down.")])
                random.choice([store, other_store]).error = error
                random.choice([store, other_store]).loses_replies = random.random() < 0.3
            (each := random.choice([ledger, other])).add_usage(*PAIR, Totals(1))
            results.append(each.count(take(amount, 10**6)))
            await asyncio.sleep(random.choice([0, 0, 0.003]))
        is_added = [(await result).is_added for result in results]
        store.error = other_store.error = None
        store.loses_replies = other_store.loses_replies = False
        await other.close()
        await ledger.close()
        await (store := SqliteStore(tmp_path / "store.db")).open()
        assert await stored_usage(store) == len(amounts)
        assert not all(is_added)
        total = (await store.count([take(0)]))[0].readings[0].value
        assert total == sum(compress(amounts, is_added))
        await store.close()

    run(scenario)


def test_what_is_held_is_renewed_while_it_runs_and_let_go_after_an_outage(
    run, tmp_path, monkeypatch
):
    monkeypatch.setattr(ledger_module, "_UPKEEP_SECONDS", 0.02)

    def hold(amount):
        return Change([Increment("a", 0, 1000, 600, amount)], is_conditional=amount > 0)

    async def scenario(ledger, store):
        await (other := SqliteStore(tmp_path / "store.db")).open()

        async def held():
            return (await other.count([take(0)]))[0].readings[0].held_elsewhere

        assert [(await ledger.count(hold(600))).is_added for _ in range(3)] == [True, True, False]
        assert await held() == 1200
        visits = store.visits
        while store.visits == visits:
            await asyncio.sleep(0.01)
        store.error = StoreFailed("It is down.")
        await ledger.count(hold(-600))
        store.error = None
        while await held() != 600:
            await asyncio.sleep(0.01)
        await other.close()

    run(scenario)


def test_usage_is_written_under_a_load_that_never_lets_up(run):
    async def scenario(ledger, store):
        async def load():
            while True:
                ledger.add_usage(*PAIR, Totals(1))
                await asyncio.sleep(0)

        task = asyncio.create_task(load())
        while not await stored_usage(store):
            await asyncio.sleep(0.01)
        assert task.cancel()

    run(scenario)


def test_usage_is_dated_by_its_end_and_written_at_the_close(run, tmp_path, monkeypatch):
    second = int(time.time()) - 10

    async def write(ledger, store):
        with monkeypatch.context() as patch:
            for moment in (second + 0.99, second + 1):
                patch.setattr(time, "time", lambda moment=moment: moment)
                ledger.add_usage(*PAIR, Totals(1))

    async def read(ledger, store):
        assert [await stored_usage(store, second + more) for more in range(3)] == [0, 1, 2]

    run(write)
    run(read)
