"""Counts quotas and usage in the store without a visit to it for every request.

A change that is under a hundredth of what a counter has left is counted here, and written a moment
later. So the nearer a limit is, the more exactly it is held. While the store is down, every change
is counted here, and written when it is back. Counters that no other process sees never leave here.
"""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress, count

from tokenway.config.keys import Key
from tokenway.core import metrics
from tokenway.core.errors import SetupError, StoreFailed, StoreReadOnly, TokenwayError
from tokenway.store.base import (
    END_OF_TIME,
    HOLD_SECONDS,
    Change,
    Collection,
    Counted,
    Counter,
    DatedUsage,
    Increment,
    Reading,
    Records,
    Store,
    Totals,
    UsageRows,
    apply,
)
from tokenway.store.holders import Holders

logger = logging.getLogger(__name__)

_WRITE_SECONDS = 0.1
_FRESH_SECONDS = 0.25
_RETRY_SECONDS = 1
_PROBE_SECONDS = 1.5
_SHARE = 100
_UPKEEP_SECONDS = HOLD_SECONDS / 6


@dataclass(slots=True)
class _Copy(Counter):
    """A counter as it was last read, with what this process has added since."""

    sent: int = 0
    """The part of its value that the store has, or is getting."""
    held_sent: int = 0
    waiting: int = 0
    """What the changes that wait for the store would add or hold."""
    fresh_until: float = 0

    def restart(self, end: float) -> None:
        self.value, self.sent, self.end = 0, 0, end

    def update(self, reading: Reading, now: float) -> None:
        """What belongs to a minute or a day that is over no longer counts."""
        unsent = self.value - self.sent if now < self.end else 0
        self.value, self.sent = reading.value + unsent, reading.value
        self.end, self.held_elsewhere = now + reading.seconds_left, reading.held_elsewhere
        self.fresh_until = min(self.end, now + _FRESH_SECONDS)


@dataclass
class _UsageBatch:
    second: int
    rows: dict[tuple[str, str], Totals] = field(default_factory=dict)
    is_sent: bool = False
    """If so, the store may have it already, so nothing more may join it."""


@dataclass
class _FailedVisit:
    """A store that stalls may still do what it was asked."""

    changes: Sequence[Change]
    has_usage: bool
    at: float


class Ledger:
    _loop: asyncio.AbstractEventLoop
    """Kept, since asking for it is a system call."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.holders = Holders()
        self._counters: defaultdict[str, _Copy] = defaultdict(_Copy)
        self._changed: set[str] = set()
        self._holds: dict[str, int] = {}
        self._failed: _FailedVisit | None = None
        self._endless: list[Collection] = []
        self._waiting: list[tuple[Change, asyncio.Future[Counted]]] = []
        self._usage: deque[_UsageBatch] = deque()
        self._is_usage_due = False
        self._is_up: bool | None = None
        self._is_reachable = False
        self._is_due = asyncio.Event()
        self._is_writing = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._probe: asyncio.Task[None] | None = None
        self._probed_at = 0.0

    @property
    def records(self) -> Records:
        return self._store.records

    @property
    def is_on_disk(self) -> bool:
        return self._store.is_on_disk

    @property
    def is_store_up(self) -> bool:
        return bool(self._is_up)

    @property
    def is_store_readable(self) -> bool:
        return self._is_reachable and not self.holders.is_due

    async def open(self) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            await self._store.open()
            await self._set_up()
            self._note_state(None)
        except StoreFailed as error:
            self._note_state(error)
        self._tasks = [*map(asyncio.create_task, (self._write_when_due(), self._keep_up()))]

    async def close(self) -> None:
        if self._tasks:
            await self._write()
        for task in filter(None, [*self._tasks, self._probe]):
            task.cancel()
        if self._timer:
            self._timer.cancel()
        if lost := sum(totals.requests for batch in self._usage for totals in batch.rows.values()):
            logger.error("the usage of %d requests is lost, since the store is down", lost)
        await self._store.close()

    async def probe(self) -> bool:
        """Whether the store takes a write just now. An idle process would not notice otherwise."""
        now = time.monotonic()
        if self._probe is None or (self._probe.done() and now > self._probed_at + _RETRY_SECONDS):
            self._probed_at = now
            self._probe = asyncio.create_task(self._write(with_usage=False, is_probe=True))
        done, _ = await asyncio.wait([self._probe], timeout=_PROBE_SECONDS)
        return bool(done) and self.is_store_up

    async def take_keys(self, keys: Sequence[Key]) -> None:
        """Await it before they are served. A store that is down learns of them on its return."""
        self.holders.expect(keys)
        if self._is_up:
            await self._write()

    def keep_for_ever(self, collection: Collection) -> None:
        """Also those of its records that were written with an end."""
        self._endless.append(collection)

    def count(self, change: Change) -> asyncio.Future[Counted]:
        """The change is made whether or not the result is awaited."""
        result: asyncio.Future[Counted] = self._loop.create_future()
        now = time.monotonic()
        if not (self._is_up and self._store.is_shared) or self._can_tell(change, now):
            result.set_result(self._count_here(change, now))
        else:
            self._waiting.append((change, result))
            for name, amount, _, _, held in change.increments:
                self._counters[name].waiting += amount + held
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
                self._note_state(error)  # It has the store's address, so it is for the log.
            raise StoreFailed("The store cannot be reached, so usage cannot be read.") from None
        rows = {pair: t.plus(before.get(pair, Totals()), -1) for pair, t in sorted(rows.items())}
        return {pair: totals for pair, totals in rows.items() if totals.requests > 0}

    def _can_tell(self, change: Change, now: float) -> bool:
        """Whether the store would give the same answer, short of a very sudden burst elsewhere."""
        is_small, is_spent = True, False
        for name, amount, limit, _, held in change.increments:
            counter = self._counters[name]
            if now >= counter.fresh_until:
                return False
            left, waiting = limit - counter.value, counter.waiting
            free = left - counter.held - counter.held_elsewhere - max(0, waiting)
            unsent = abs(amount + counter.value - counter.sent)
            if (unsent + abs(held + counter.held - counter.held_sent)) * _SHARE > free:
                is_small = False
                is_spent |= left <= min(0, waiting)
        return is_small or (is_spent and change.is_conditional)

    def _count_here(self, change: Change, now: float) -> Counted:
        counted = apply(change, self._counters, now)
        if counted.is_added and self._store.is_shared:
            for increment in change.increments:
                self._changed.add(increment.counter)
                self._note_hold(increment.counter)
            self._write_soon()
        return counted

    def _note_hold(self, name: str) -> None:
        if held := self._counters[name].held:
            self._holds[name] = held
        else:
            self._holds.pop(name, None)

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

    async def _keep_up(self) -> None:
        """Renews what running requests hold, and removes the records that have expired."""
        for tick in count(1):
            await asyncio.sleep(_UPKEEP_SECONDS)
            if self._holds:
                self._changed.update(self._holds)
                self._write_soon()
            with suppress(StoreFailed, SetupError):
                while tick % 6 == 0 and self._is_up and await self.records.sweep():
                    pass

    async def _write(self, *, with_usage: bool = True, is_probe: bool = False) -> None:
        async with self._is_writing:
            try:
                if not self._is_up:  # So that what is counted while this waits is written too.
                    await self._store.open()
                    await self._settle_failed_visit()
                await self._set_up()
                batches = list(self._usage) if with_usage else []
                for batch in batches:
                    batch.is_sent = True
                    await self._visit_store(DatedUsage(batch.rows, batch.second))
                    self._usage.popleft()
                if not batches:
                    await self._visit_store(None, is_probe=is_probe)
            except (StoreFailed, SetupError) as error:
                self._note_state(error)
            except Exception as error:  # Requests would wait for ever if this task ended.
                self._note_state(StoreFailed(f"The store failed: {type(error).__name__}."))
            else:
                self._note_state(None)

    async def _set_up(self) -> None:
        await self.holders.settle(self._store)
        while self._endless:
            if not await self.records.lift_ends(self._endless[-1]):
                self._endless.pop()

    async def _settle_failed_visit(self) -> None:
        """All of it has since been counted here, so what the store did add is not sent again."""
        if not (failed := self._failed):
            return
        added, self._failed = await self._store.outcome_of_failure(), None
        if added is None:
            return
        if failed.has_usage:
            self._usage.popleft()
        for change in compress(failed.changes, added):
            for name, amount, _, seconds, _ in change.increments:
                counter = self._counters[name]
                if time.monotonic() < min(failed.at + seconds, counter.end):
                    counter.sent += amount
                self._changed.add(name)

    async def _visit_store(self, usage: DatedUsage | None, *, is_probe: bool = False) -> None:
        now, waiting = time.monotonic(), list(self._waiting)
        counters = {name: self._counters[name] for name in self._changed}
        self._changed.clear()
        if not (waiting or counters or usage or is_probe):
            return
        earlier = [
            Increment(name, counter.value - counter.sent, 0, counter.end - now)
            for name, counter in counters.items()
            if now < counter.end
        ]
        for counter in counters.values():
            counter.sent, counter.held_sent = counter.value, counter.held
        changes = [Change(earlier), *(change for change, _ in waiting)]
        try:
            results = await self._store.count(changes, usage, dict(self._holds))
        except Exception:
            self._failed = _FailedVisit(changes, usage is not None, now)
            self._changed.update(counters)
            for name, amount, _, seconds, _ in earlier:
                if time.monotonic() < now + seconds:
                    counters[name].sent -= amount
            raise
        self._take_waiting(len(waiting))
        now = time.monotonic()
        for change, counted in zip(changes, results, strict=True):
            for increment, reading in zip(change.increments, counted.readings, strict=True):
                counter = self._counters[increment.counter]
                counter.update(reading, now)
                if counted.is_added and increment.held:
                    counter.held += increment.held
                    counter.held_sent += increment.held
                    self._note_hold(increment.counter)
        for (_, result), counted in zip(waiting, results[1:], strict=True):
            _resolve(result, counted)

    def _take_waiting(self, count: int) -> list[tuple[Change, asyncio.Future[Counted]]]:
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        for change, _ in taken:
            for name, amount, _, _, held in change.increments:
                self._counters[name].waiting -= amount + held
        return taken

    def _note_state(self, failure: TokenwayError | None) -> None:
        was_up, self._is_up = self._is_up, failure is None
        self._is_reachable = self._is_up or isinstance(failure, StoreReadOnly)
        if self._is_up != was_up:
            metrics.STORE_UP.labels(self._store.kind).set(self._is_up)
            if failure:
                logger.error("the store is down, so quotas apply per process. %s", failure.message)
            elif was_up is False:
                logger.info("the store is back")
        if failure:
            for counter in self._counters.values():  # Nobody would tell when those requests end.
                counter.held_elsewhere = 0
            for change, result in self._take_waiting(len(self._waiting)):
                _resolve(result, self._count_here(change, time.monotonic()))
            self._write_soon()


def _resolve(result: asyncio.Future[Counted], counted: Counted) -> None:
    with suppress(asyncio.InvalidStateError):  # Its request was cancelled.
        result.set_result(counted)
