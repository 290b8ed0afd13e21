"""Counts quotas and usage in the store without a visit to it for every request.

A change that is under a hundredth of what a counter has left is counted here, and written a moment
later. So the nearer a limit is, the more exactly it is held. While the store is down, every change
is counted here, and written when it is back.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import NamedTuple

from tokenway.core import metrics
from tokenway.core.errors import SetupError, StoreFailed
from tokenway.gateway.store.base import (
    END_OF_TIME,
    Change,
    Counted,
    Increment,
    Store,
    Totals,
    UsageRows,
    apply,
)

logger = logging.getLogger(__name__)

_WRITE_SECONDS = 0.1
_FRESH_SECONDS = 0.25
_RETRY_SECONDS = 1
_SHARE = 100


class _Unwritten(NamedTuple):
    amount: int
    end: float


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._counters: dict[str, tuple[int, float]] = {}
        """Each one's value and end, as last read and with what this process has added since."""
        self._read_at: dict[str, float] = {}
        self._unwritten: dict[str, _Unwritten] = {}
        self._waiting: list[tuple[Change, asyncio.Future[Counted]]] = []
        self._usage: dict[tuple[str, str], Totals] = {}
        self._usage_on_its_way: UsageRows = {}
        self._is_up: bool | None = None
        self._is_due = asyncio.Event()
        self._is_writing = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._writer: asyncio.Task[None] | None = None

    async def open(self) -> None:
        try:
            await self._store.open()
            self._note_state(None)
        except StoreFailed as error:
            self._note_state(error.message)
        self._writer = asyncio.create_task(self._write_when_due())

    async def close(self) -> None:
        if self._writer:
            await self._write()
            self._writer.cancel()
        if self._timer:
            self._timer.cancel()
        if lost := sum(
            t.requests for t in (*self._usage.values(), *self._usage_on_its_way.values())
        ):
            logger.error("the usage of %d requests is lost, since the store is down", lost)
        await self._store.close()

    def count(self, change: Change) -> Awaitable[Counted]:
        """The change is made whether or not the result is awaited."""
        result: asyncio.Future[Counted] = asyncio.get_running_loop().create_future()
        if not self._is_up or self._can_tell(change):
            result.set_result(self._count_here(change))
        else:
            self._waiting.append((change, result))
            self._is_due.set()
        return result

    def add_usage(self, key: str, model: str, totals: Totals) -> None:
        self._usage[key, model] = totals.plus(self._usage.get((key, model), Totals()))
        self._write_soon()

    async def usage(self, since: int = 0, until: int = END_OF_TIME) -> UsageRows:
        if self._store.is_shared:  # The other processes write what they have in this time.
            await asyncio.sleep(_FRESH_SECONDS)
        await self._write()
        try:
            before, rows = [await self._store.usage_before(second) for second in (since, until)]
        except (StoreFailed, SetupError):  # Its message has the store's address.
            raise StoreFailed("The store cannot be reached, so usage cannot be read.") from None
        rows = {pair: t.plus(before.get(pair, Totals()), -1) for pair, t in sorted(rows.items())}
        return {pair: totals for pair, totals in rows.items() if totals.requests > 0}

    def _can_tell(self, change: Change) -> bool:
        """Whether the store would give the same answer, short of a very sudden burst elsewhere."""
        now, is_small, is_spent = time.monotonic(), True, False
        for name, amount, limit, _ in change.increments:
            value, end = self._counters.get(name, (0, 0))
            if now >= min(end, self._read_at.get(name, 0) + _FRESH_SECONDS):
                return False
            amount += self._unwritten[name].amount if name in self._unwritten else 0
            is_small &= abs(amount) * _SHARE <= limit - value
            is_spent |= value >= limit
        return is_small or (is_spent and change.is_conditional)

    def _count_here(self, change: Change) -> Counted:
        now = time.monotonic()
        counted = apply(change, self._counters, now)
        if counted.is_added and change.increments:
            for name, amount, _, _ in change.increments:
                self._defer(name, _Unwritten(amount, self._counters[name][1]), now)
            self._write_soon()
        return counted

    def _defer(self, name: str, more: _Unwritten, now: float) -> None:
        """What belongs to a minute or a day that is over no longer counts."""
        parts = [part for part in (self._unwritten.get(name), more) if part and now < part.end]
        if parts:
            self._unwritten[name] = _Unwritten(sum(part.amount for part in parts), parts[0].end)

    def _write_soon(self) -> None:
        if self._timer is None:
            seconds = _WRITE_SECONDS if self._is_up else _RETRY_SECONDS
            self._timer = asyncio.get_running_loop().call_later(seconds, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._is_due.set()

    async def _write_when_due(self) -> None:
        while await self._is_due.wait():
            self._is_due.clear()
            await self._write(with_usage=self._timer is None)

    async def _write(self, *, with_usage: bool = True) -> None:
        async with self._is_writing:
            try:
                await self._write_counts()
                while with_usage and (self._usage_on_its_way or self._usage):
                    is_latest = not self._usage_on_its_way
                    if is_latest:
                        self._usage_on_its_way, self._usage = self._usage, {}
                    await self._store.add_usage(self._usage_on_its_way)
                    self._usage_on_its_way, with_usage = {}, not is_latest
            except (StoreFailed, SetupError) as error:
                self._note_state(error.message)
            else:
                self._note_state(None)

    async def _write_counts(self) -> None:
        now, waiting = time.monotonic(), list(self._waiting)
        unwritten = {name: part for name, part in self._unwritten.items() if now < part.end}
        self._unwritten = {}
        if not (waiting or unwritten) and self._is_up:
            return
        earlier = [
            Increment(name, part.amount, 0, part.end - now) for name, part in unwritten.items()
        ]
        changes = [Change(earlier), *(change for change, _ in waiting)]
        try:
            results = await self._store.count(changes)
        except (StoreFailed, SetupError):
            for name, part in unwritten.items():
                self._defer(name, part, now)
            raise
        del self._waiting[: len(waiting)]
        now = time.monotonic()
        for change, counted in zip(changes, results, strict=True):
            for (name, *_), reading in zip(change.increments, counted.readings, strict=True):
                since = self._unwritten[name].amount if name in self._unwritten else 0
                self._counters[name] = (reading.value + since, now + reading.seconds_left)
                self._read_at[name] = now
        for (_, result), counted in zip(waiting, results[1:], strict=True):
            _resolve(result, counted)

    def _note_state(self, failure: str | None) -> None:
        was_up, self._is_up = self._is_up, failure is None
        if self._is_up != was_up:
            metrics.STORE_UP.labels(self._store.kind).set(self._is_up)
            if failure:
                logger.error("the store is down, so quotas apply per process. %s", failure)
            elif was_up is False:
                logger.info("the store is back")
        if failure:
            waiting, self._waiting = self._waiting, []
            for change, result in waiting:
                _resolve(result, self._count_here(change))
            self._write_soon()


def _resolve(result: asyncio.Future[Counted], counted: Counted) -> None:
    with suppress(asyncio.InvalidStateError):  # Its request was cancelled.
        result.set_result(counted)
