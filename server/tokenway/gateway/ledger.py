"""Counts quotas and usage in the store without a visit to it for every request.

A change that is under a hundredth of what a counter has left is counted here, and written a moment
later. So the nearer a limit is, the more exactly it is held. While the store is down, every change
is counted here, and written when it is back.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, field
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
from tokenway.gateway.store.records import Records

logger = logging.getLogger(__name__)

_WRITE_SECONDS = 0.1
_FRESH_SECONDS = 0.25
_RETRY_SECONDS = 1
_SHARE = 100


class _Unwritten(NamedTuple):
    amount: int
    end: float


@dataclass
class _UsageBatch:
    second: int
    rows: dict[tuple[str, str], Totals] = field(default_factory=dict)
    is_sent: bool = False
    """If so, the store may have it already, and knows it again only while it is unchanged."""


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._counters: dict[str, tuple[int, float]] = {}
        """Each one's value and end, as last read and with what this process has added since."""
        self._read_at: dict[str, float] = {}
        self._unwritten: dict[str, _Unwritten] = {}
        self._waiting: list[tuple[Change, asyncio.Future[Counted]]] = []
        self._waiting_amounts: Counter[str] = Counter()
        self._usage: deque[_UsageBatch] = deque()
        self._is_usage_due = False
        self._is_up: bool | None = None
        self._is_due = asyncio.Event()
        self._is_writing = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._writer: asyncio.Task[None] | None = None

    @property
    def records(self) -> Records:
        return self._store.records

    @property
    def is_store_up(self) -> bool:
        return bool(self._is_up)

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
        if lost := sum(totals.requests for batch in self._usage for totals in batch.rows.values()):
            logger.error("the usage of %d requests is lost, since the store is down", lost)
        await self._store.close()

    def count(self, change: Change) -> Awaitable[Counted]:
        """The change is made whether or not the result is awaited."""
        result: asyncio.Future[Counted] = asyncio.get_running_loop().create_future()
        if not self._is_up or self._can_tell(change):
            result.set_result(self._count_here(change))
        else:
            self._waiting.append((change, result))
            for name, amount, _, _ in change.increments:
                self._waiting_amounts[name] += amount
            self._is_due.set()
        return result

    def add_usage(self, key: str, model: str, totals: Totals) -> None:
        """While the store is down, the seconds are not kept apart, so that memory is bounded."""
        second, batch = int(time.time()), self._usage[-1] if self._usage else None
        if batch is None or batch.is_sent or (self._is_up and batch.second != second):
            self._usage.append(batch := _UsageBatch(second))
        batch.second = second
        batch.rows[key, model] = totals.plus(batch.rows.get((key, model), Totals()))
        self._write_soon()

    async def usage(self, since: int = 0, until: int = END_OF_TIME) -> UsageRows:
        if self._store.is_shared:  # The other processes write what they have in this time.
            await asyncio.sleep(_FRESH_SECONDS)
        await self._write()
        try:
            before, rows = [await self._store.usage_before(second) for second in (since, until)]
        except (StoreFailed, SetupError) as error:
            async with self._is_writing:
                self._note_state(error.message)  # It has the store's address, so it is for the log.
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
            waiting = self._waiting_amounts[name]
            is_small &= abs(amount) * _SHARE <= limit - value - max(0, waiting)
            is_spent |= value + min(0, waiting) >= limit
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
        self._timer, self._is_usage_due = None, True
        self._is_due.set()

    async def _write_when_due(self) -> None:
        while await self._is_due.wait():
            self._is_due.clear()
            with_usage, self._is_usage_due = self._is_usage_due, False
            await self._write(with_usage=with_usage)

    async def _write(self, *, with_usage: bool = True) -> None:
        async with self._is_writing:
            try:
                if not self._is_up:  # So that what is counted while this waits is written too.
                    await self._store.count([])
                await self._write_counts()
                if with_usage:
                    await self._write_usage()
            except (StoreFailed, SetupError) as error:
                self._note_state(error.message)
            except Exception as error:  # Requests would wait for ever if this task ended.
                self._note_state(f"The store failed: {type(error).__name__}.")
            else:
                self._note_state(None)

    async def _write_usage(self) -> None:
        for batch in list(self._usage):
            batch.is_sent = True
            await self._store.add_usage(batch.rows, batch.second)
            self._usage.popleft()

    async def _write_counts(self) -> None:
        now, waiting = time.monotonic(), list(self._waiting)
        unwritten = {name: part for name, part in self._unwritten.items() if now < part.end}
        self._unwritten = {}
        if not (waiting or unwritten):
            return
        earlier = [
            Increment(name, part.amount, 0, part.end - now) for name, part in unwritten.items()
        ]
        changes = [Change(earlier), *(change for change, _ in waiting)]
        try:
            results = await self._store.count(changes)
        except Exception:
            for name, part in unwritten.items():
                self._defer(name, part, now)
            raise
        self._take_waiting(len(waiting))
        now = time.monotonic()
        for change, counted in zip(changes, results, strict=True):
            for (name, *_), reading in zip(change.increments, counted.readings, strict=True):
                since = self._unwritten[name].amount if name in self._unwritten else 0
                self._counters[name] = (reading.value + since, now + reading.seconds_left)
                self._read_at[name] = now
        for (_, result), counted in zip(waiting, results[1:], strict=True):
            _resolve(result, counted)

    def _take_waiting(self, count: int) -> list[tuple[Change, asyncio.Future[Counted]]]:
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        for change, _ in taken:
            for name, amount, _, _ in change.increments:
                self._waiting_amounts[name] -= amount
        return taken

    def _note_state(self, failure: str | None) -> None:
        was_up, self._is_up = self._is_up, failure is None
        if self._is_up != was_up:
            metrics.STORE_UP.labels(self._store.kind).set(self._is_up)
            if failure:
                logger.error("the store is down, so quotas apply per process. %s", failure)
            elif was_up is False:
                logger.info("the store is back")
        if failure:
            for change, result in self._take_waiting(len(self._waiting)):
                _resolve(result, self._count_here(change))
            self._write_soon()


def _resolve(result: asyncio.Future[Counted], counted: Counted) -> None:
    with suppress(asyncio.InvalidStateError):  # Its request was cancelled.
        result.set_result(counted)
