"""Sessions in the store. Each is one record, so it goes only as a whole.

Its calls are parts that never change. A writer adds the next ones only if the summary is still the
one that it read, so calls that end side by side on two gateways are both kept, in one order.
Closing changes the summary too, so a call is either in the closed session or refused.
"""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence, Set
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from math import inf
from typing import Any, NamedTuple
from urllib.parse import unquote

from cachetools import TTLCache
from pydantic import TypeAdapter

from tokenway.config.server_settings import RecordingSettings
from tokenway.config.values import MIB
from tokenway.core import metrics
from tokenway.core.conversation import Json
from tokenway.core.errors import NotFound, StoreFailed, StoreFull
from tokenway.core.threads import Workload, compute, run_by_size, workload
from tokenway.sessions.calls import Call
from tokenway.sessions.conversations import Conversations
from tokenway.sessions.notes import changed_call_rewards, changed_notes
from tokenway.sessions.session import Name, Sampled, Session, SessionClosed, Summary
from tokenway.store.access import StoreAccess, share_is_full
from tokenway.store.base import Amendment, Collection, Listed, Query, Record, Scan
from tokenway.store.holders import Holders
from tokenway.store.ledger import Ledger

logger = logging.getLogger(__name__)

SUMMARY, NOTES, CALL_REWARDS = "summary", "notes", "call rewards"
_SUMMARY = TypeAdapter(Summary)
read_summary = _SUMMARY.validate_json
_Parts = Mapping[str, bytes]

_CALLS_PER_READ = 256
_REWARD_BYTES_PER_READ = 4 * MIB
_CACHE_BYTES, _CACHE_SECONDS = 128 << 20, 600
_CALL_OVERHEAD = 4096
"""About what a call's objects take in memory, beyond its bytes in the store."""
_FRESH_SECONDS = 10
"""Renewing is a write, and does next to nothing for a session that was written so lately."""
_MOST_TRIES = 100
_CONTENDED = "Too many gateways write to this session at once."
_FOR_NEW_SESSIONS, _FOR_CALLS = 0.85, 0.95
"""Of a key's share. The rest lets the sessions that are running finish, and get their rewards."""
_SMALL_CHANGE = 1024
_RETRY_SECONDS = 0.5
_CLOSING_SECONDS = 2
"""How long closing waits for the writes that this process has begun."""


class RecordingOff(NotFound):
    code = "recording_off"


def sessions_collection(ledger: Ledger, settings: RecordingSettings) -> Collection:
    usual = 32_768 * MIB if ledger.is_on_disk else 1024 * MIB
    return Collection("sessions", settings.record_bytes or usual, settings.record_ttl)


def _no_room() -> StoreFull:
    return share_is_full("session", "--record-bytes")


class Addition(NamedTuple):
    summary: Summary
    calls: Sequence[Call]
    data: Sequence[bytes]
    """The calls as the store gets them."""


@dataclass
class _Copy:
    """What this process has read of a session, so that a further call reads only what is new."""

    session: Session = field(default_factory=Session)
    stamp: bytes = b""
    """The summary as the store had it."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_whole(self) -> bool:
        """False after a catching up that was cut short."""
        summary = self.session.summary
        return summary is not None and summary.last_call == self.session.last_call

    def size(self) -> int:
        return _CALL_OVERHEAD * (1 + len(self.session.calls)) + self.session.size


class StoredSessions:
    def __init__(self, ledger: Ledger, settings: RecordingSettings) -> None:
        self.settings = settings
        self._access = StoreAccess(ledger, "session")
        self._records = self._access.records
        self._collection = sessions_collection(ledger, settings)
        self.conversations = Conversations(self._access, settings)
        self._writes: dict[asyncio.Task[None], Name] = {}
        self._is_stopping = False
        self._copies: TTLCache[Name, _Copy] = TTLCache(
            _CACHE_BYTES, _CACHE_SECONDS, getsizeof=_Copy.size
        )

    @property
    def holders(self) -> Holders:
        return self._access.holders

    def check_is_on(self) -> None:
        if self.settings.record == "off":
            raise RecordingOff("This server records no sessions. Start it with --record sessions.")

    def start_write(self, name: Name, write: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """It outlasts its request, so that a client that leaves does not cut it short."""
        context = copy_context()
        context.run(workload.set, Workload())  # The request's own may be over.
        task = asyncio.create_task(write, context=context)
        self._writes[task] = name
        task.add_done_callback(self._writes.pop)
        return task

    async def finish_writes(self) -> None:
        self._is_stopping = True
        await asyncio.gather(*self._writes, return_exceptions=True)

    async def check_room(self, name: Name) -> None:
        """For a new session, before an engine works for it."""
        async with self._records() as records:
            room = await records.room(self._within(_FOR_NEW_SESSIONS), name.owner)
        if room <= 0:
            raise _no_room()

    async def load(self, name: Name, *, renews: bool = False) -> Session:
        """One that does not exist has no summary."""
        copy = self._copies.setdefault(name, _Copy())
        async with copy.lock:
            age = time.time() - (summary.updated_at if (summary := copy.session.summary) else 0)
            is_fresh = age < min(_FRESH_SECONDS, (self._collection.seconds or inf) / 100)
            await self._refresh(name, copy, renews=renews and not is_fresh)
            return copy.session

    async def append(
        self,
        name: Name,
        plan: Callable[[Session], Addition],
        size: int,
        *,
        is_asked: bool,
    ) -> None:
        """`plan` works on about `size` bytes, and is called again if the session has changed.

        A session may roll over until it gets a call that `is_asked`, or notes.
        """
        copy = self._copies.setdefault(name, _Copy())
        async with copy.lock:
            for number in range(_MOST_TRIES):
                if (session := copy.session).is_closed:
                    raise SessionClosed(
                        "This session was closed while the call ran, so the call is not in it."
                    )
                added = await run_by_size(size + 64 * len(session.calls), partial(plan, session))
                stamp = _SUMMARY.dump_json(added.summary)
                parts = {f"call {n}": data for n, data in enumerate(added.data, len(session.calls))}
                record = Record(name.id, parts | {SUMMARY: stamp})
                amendment = Amendment(record, {SUMMARY: copy.stamp}, is_spare=not is_asked)
                if await self._amend(name, amendment, _FOR_CALLS):
                    for call in added.calls:
                        session.add(call)
                    self._settle(name, copy, added.summary, stamp)
                    return
                await _back_off(number)
                await self._refresh(name, copy)
        raise StoreFailed(_CONTENDED)

    async def withdraw(self, name: Name, call_ids: Set[str]) -> None:
        """Marks those calls as aborted. It tries until the store is back, or the server stops."""
        while True:
            with suppress(StoreFailed):
                return await self._withdraw(name, call_ids)
            if self._is_stopping:
                logger.error("the session %s may show as delivered a call that was not", name.id)
                return None
            await asyncio.sleep(_RETRY_SECONDS)

    async def _withdraw(self, name: Name, call_ids: Set[str]) -> None:
        """The changed summary also stops a write of those calls that is still on its way."""

        def plan(old: _Parts) -> Amendment | None:
            if not old[SUMMARY]:
                return None
            summary = read_summary(old[SUMMARY])
            if summary.closed_at is not None:
                logger.warning("the closed session %s has a call that was not delivered", name.id)
            stamp = _SUMMARY.dump_json(summary._replace(withdrawn=summary.withdrawn | call_ids))
            return Amendment(Record(name.id, {SUMMARY: stamp}), old, is_spare=True, is_vital=True)

        await self._change(name, [SUMMARY], plan)

    async def annotate(self, name: Name, change: Json, *, may_create: bool) -> _Parts:
        """Returns the summary and the notes, or nothing if there is no such session."""

        def plan(old: _Parts) -> Amendment | None:
            if not (old[SUMMARY] or may_create):
                return None
            now = round(time.time(), 3)
            new = Summary(name.id, name.holder, now, datetime.now(), updated_at=now)
            summary = read_summary(old[SUMMARY]) if old[SUMMARY] else new
            if change.get("closed") is False and summary.closed_at is not None:
                raise SessionClosed("A closed session cannot be opened again.", "closed")
            if closes := bool(change.get("closed")) and summary.closed_at is None:
                summary = summary._replace(closed_at=now)
            notes = changed_notes(old[NOTES], change, summary)
            parts = {SUMMARY: _SUMMARY.dump_json(summary), NOTES: notes}
            return _noting(name, old, parts)._replace(closes=closes)

        begun = [write for write, its_name in self._writes.items() if its_name == name]
        if change.get("closed") and begun:  # Such as that of a call which its client has just left.
            await asyncio.wait(begun, timeout=_CLOSING_SECONDS)
        return await self._change(name, [SUMMARY, NOTES], plan)

    async def reward_call(self, name: Name, index: int, change: Json) -> _Parts:
        """Returns the calls' rewards among the parts, or nothing if there is no such session."""
        call = f"call {index}"

        def plan(old: _Parts) -> Amendment | None:
            if not old[SUMMARY]:
                return None
            read_summary(old[SUMMARY]).check_has_call(index)
            sampled = Sampled.of(Call.from_bytes(old[call]))
            notes, rewards = changed_call_rewards(
                old[NOTES], old[CALL_REWARDS], index, sampled, change
            )
            expected = {part: data for part, data in old.items() if part != call}  # It is large.
            return _noting(name, expected, {NOTES: notes, CALL_REWARDS: rewards})

        return await self._change(name, [SUMMARY, NOTES, CALL_REWARDS, call], plan)

    async def _change(
        self, name: Name, parts: Sequence[str], plan: Callable[[_Parts], Amendment | None]
    ) -> _Parts:
        """Reads the parts and amends them, until nobody else has come between."""
        for number in range(_MOST_TRIES):
            old = dict.fromkeys(parts, b"") | dict(await self.read(name, parts))
            amendment = await run_by_size(sum(map(len, old.values())), partial(plan, old))
            if amendment is None:
                return {}
            if await self._amend(name, amendment, 1 if old[SUMMARY] else _FOR_NEW_SESSIONS):
                return old | dict(amendment.record.parts)
            await _back_off(number)
        raise StoreFailed(_CONTENDED)

    async def read(self, name: Name, parts: Sequence[str], *, renews: bool = False) -> _Parts:
        async with self._records() as records:
            query = Query([name.id], parts, 0, renews=renews)
            found = await records.read(self._collection, name.owner, query)
        return found[0].parts if found else {}

    async def call_rewards(self, owner: str, ids: list[str]) -> AsyncIterator[list[Record]]:
        """Of those sessions that exist, a few megabytes at a time."""
        while ids:
            async with self._records() as records:
                query = Query(ids, [CALL_REWARDS], _REWARD_BYTES_PER_READ)
                found = await records.read(self._collection, owner, query)
            yield found
            ids = ids[ids.index(found[-1].name) + 1 :] if found else []

    async def delete(self, name: Name) -> bool:
        self._copies.pop(name, None)
        async with self._records() as records:
            return await records.delete(self._collection, name.owner, name.id)

    async def scan(
        self, holder: str | None, count: int, cursor: int | None, *, closed: bool
    ) -> list[Listed]:
        """The newest first, or else the `closed` ones in the order of their closing."""
        scan = Scan(None if holder is None else Name(holder, "").owner, [SUMMARY, NOTES], count)
        if closed:
            scan = scan._replace(closed_after=cursor or 0)
        elif cursor:
            scan = scan._replace(before=cursor)
        async with self._records() as records:
            return await records.scan(self._collection, scan)

    async def holders_of(self, id: str) -> list[str]:
        async with self._records() as records:
            return sorted(map(unquote, await records.owners(self._collection, id)))

    def _within(self, portion: float) -> Collection:
        return self._collection._replace(share=self.holders.share * portion)

    async def _amend(self, name: Name, amendment: Amendment, portion: float) -> bool:
        """Returns false if the session is not as expected."""
        async with self._records() as records:
            outcome, displaced = await records.amend(self._within(portion), name.owner, amendment)
        if displaced:
            metrics.ROLLED_OVER.inc(displaced)
        if outcome == "full":
            raise _no_room()
        return outcome == "done"

    async def _refresh(self, name: Name, copy: _Copy, *, renews: bool = False) -> None:
        for _ in range(_MOST_TRIES):
            stamp = (await self.read(name, [SUMMARY], renews=renews)).get(SUMMARY, b"")
            if stamp and stamp == copy.stamp and copy.is_whole:
                return None
            summary = read_summary(stamp) if stamp else None
            if await self._catch_up(name, copy.session, summary):
                return self._settle(name, copy, summary, stamp)
            copy.session, copy.stamp = Session(), b""
        raise StoreFailed(_CONTENDED)

    async def _catch_up(self, name: Name, session: Session, summary: Summary | None) -> bool:
        """Returns false if the store's calls do not go on from those that were read.

        The session was then removed and begun again, or the store has lost its last writes.
        """
        missing = range(len(session.calls), summary.call_count if summary else 0)
        for start in range(0, len(missing), _CALLS_PER_READ):
            wanted = [f"call {number}" for number in missing[start : start + _CALLS_PER_READ]]
            if len(parts := await self.read(name, wanted)) < len(wanted):
                return False
            data = [parts[part] for part in wanted]
            for call in await compute(partial(_decode, data), reads=sum(map(len, data))):
                if call.head.previous != session.last_call:
                    return False
                session.add(call)
        return session.last_call == (summary.last_call if summary else "")

    def _settle(self, name: Name, copy: _Copy, summary: Summary | None, stamp: bytes) -> None:
        copy.session.summary, copy.stamp = summary, stamp
        self._copies.pop(name, None)
        with suppress(ValueError):  # It is larger than the whole cache.
            self._copies[name] = copy


def _noting(name: Name, old: _Parts, new: _Parts) -> Amendment:
    """A session that exists takes a small change even if the store's memory is full."""
    growth = sum(len(data) - len(old[part]) for part, data in new.items())
    is_vital = bool(old[SUMMARY]) and growth < _SMALL_CHANGE
    return Amendment(Record(name.id, new), old, is_vital=is_vital)


def _decode(calls: Sequence[bytes]) -> list[Call]:
    return list(map(Call.from_bytes, calls))


async def _back_off(conflicts: int) -> None:
    """Chance keeps one writer from losing every time."""
    await asyncio.sleep(random.random() * conflicts / 1000)
