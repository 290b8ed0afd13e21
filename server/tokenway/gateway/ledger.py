"""Counts quotas and usage in the store without a visit to it for every request.

A change that is under a hundredth of what a counter has left is counted here, and written a moment
later. So the nearer a limit is, the more exactly it is held. While the store is down, every change
is counted here, and written when it is back. Counters that no other process sees never leave here.
"""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, field

from tokenway.core import metrics
from tokenway.core.errors import SetupError, StoreFailed
from tokenway.gateway.store.base import (
    END_OF_TIME,
    Change,
    Counted,
    Counter,
    DatedUsage,
    Increment,
    Reading,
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


@dataclass(slots=True)
class _Copy(Counter):
    """A counter as it was last read, with what this process has added since."""

    sent: int = 0
    """The part of its value that the store has, or is getting."""
    waiting: int = 0
    """What the changes that wait for the store would add."""
    fresh_until: float = 0

    def restart(self, end: float) -> None:
        self.value, self.sent, self.end = 0, 0, end

    def update(self, reading: Reading, now: float) -> None:
        """What belongs to a minute or a day that is over no longer counts."""
        unsent = self.value - self.sent if now < self.end else 0
        self.value, self.sent = reading.value + unsent, reading.value
        self.end = now + reading.seconds_left
        self.fresh_until = min(self.end, now + _FRESH_SECONDS)


@dataclass
class _UsageBatch:
    second: int
    rows: dict[tuple[str, str], Totals] = field(default_factory=dict)
    is_sent: bool = False
    """If so, the store may have it already, and knows it again only while it is unchanged."""


class Ledger:
    _loop: asyncio.AbstractEventLoop
    """Kept, since asking for it is a system call."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._counters: defaultdict[str, _Copy] = defaultdict(_Copy)
        self._changed: set[str] = set()
        self._waiting: list[tuple[Change, asyncio.Future[Counted]]] = []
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
        self._loop = asyncio.get_running_loop()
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
        result: asyncio.Future[Counted] = self._loop.create_future()
        now = time.monotonic()
        if not (self._is_up and self._store.is_shared) or self._can_tell(change, now):
            result.set_result(self._count_here(change, now))
        else:
            self._waiting.append((change, result))
            for name, amount, _, _ in change.increments:
                self._counters[name].waiting += amount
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

    def _can_tell(self, change: Change, now: float) -> bool:
        """Whether the store would give the same answer, short of a very sudden burst elsewhere."""
        is_small, is_spent = True, False
        for name, amount, limit, _ in change.increments:
            counter = self._counters[name]
            if now >= counter.fresh_until:
                return False
            left, waiting = limit - counter.value, counter.waiting
            if abs(amount + counter.value - counter.sent) * _SHARE > left - max(0, waiting):
                is_small = False
                is_spent |= left <= min(0, waiting)
        return is_small or (is_spent and change.is_conditional)

    def _count_here(self, change: Change, now: float) -> Counted:
        counted = apply(change, self._counters, now)
        if counted.is_added and self._store.is_shared:
            for increment in change.increments:
                self._changed.add(increment.counter)
            self._write_soon()
        return counted

    def _write_soon(self) -> None:
        if self._timer is None:
            seconds = _WRITE_SECONDS if self._is_up else _RETRY_SECONDS
            self._timer = self._loop.call_later(seconds, self._on_timer)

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
                batches = list(self._usage) if with_usage else []
                for batch in batches:
                    batch.is_sent = True
                    await self._visit_store(DatedUsage(batch.rows, batch.second))
                    self._usage.popleft()
                if not batches:
                    await self._visit_store(None)
            except (StoreFailed, SetupError) as error:
                self._note_state(error.message)
            except Exception as error:  # Requests would wait for ever if this task ended.
                self._note_state(f"The store failed: {type(error).__name__}.")
            else:
                self._note_state(None)

    async def _visit_store(self, usage: DatedUsage | None) -> None:
        now, waiting = time.monotonic(), list(self._waiting)
        counters = {name: self._counters[name] for name in self._changed}
        self._changed.clear()
        earlier = [
            Increment(name, counter.value - counter.sent, 0, counter.end - now)
            for name, counter in counters.items()
            if now < counter.end
        ]
        if not (waiting or earlier or usage):
            return
        for counter in counters.values():
            counter.sent = counter.value
        changes = [Change(earlier), *(change for change, _ in waiting)]
        try:
            results = await self._store.count(changes, usage)
        except Exception:
            for name, amount, _, seconds in earlier:
                if time.monotonic() < now + seconds:
                    counters[name].sent -= amount
                    self._changed.add(name)
            raise
        self._take_waiting(len(waiting))
        now = time.monotonic()
        for change, counted in zip(changes, results, strict=True):
            for increment, reading in zip(change.increments, counted.readings, strict=True):
                self._counters[increment.counter].update(reading, now)
        for (_, result), counted in zip(waiting, results[1:], strict=True):
            _resolve(result, counted)

    def _take_waiting(self, count: int) -> list[tuple[Change, asyncio.Future[Counted]]]:
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        for change, _ in taken:
            for name, amount, _, _ in change.increments:
                self._counters[name].waiting -= amount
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
                _resolve(result, self._count_here(change, time.monotonic()))
            self._write_soon()


def _resolve(result: asyncio.Future[Counted], counted: Counted) -> None:
    with suppress(asyncio.InvalidStateError):  # Its request was cancelled.
        result.set_result(counted)
