"""The sessions that one key may see. Another key's is as unknown as one that never was."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from tokenway.config.keys import Key
from tokenway.config.limits import Limits
from tokenway.config.values import MIB
from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest, NotFound, StoreFull
from tokenway.core.threads import compute, run_by_size
from tokenway.pipeline.checks import check_limit
from tokenway.protocols.long_json import LargeItems, dumps, dumps_long
from tokenway.sessions.notes import read_call_rewards, read_notes, rewards_of_call
from tokenway.sessions.rewards import RewardTally
from tokenway.sessions.session import Name, Summary, check_id
from tokenway.sessions.stored import CALL_REWARDS, NOTES, SUMMARY, StoredSessions, read_summary
from tokenway.sessions.views import SessionView, overview
from tokenway.store.access import count_refusal
from tokenway.store.base import Listed, Record
from tokenway.store.holders import Holders
from tokenway.tokens.vocabulary import Vocabulary

_MOST_SEARCHED = 5000
_SESSIONS_PER_READ = 200
_MOST_KEYS_NAMED = 20
_MOST_TALLIED, _MOST_TALLIED_BYTES = 100_000, 256 * MIB

Versions = Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=256)]


class OfKey(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    key: str | None = Field(default=None, min_length=1, max_length=140)
    """For an admin, the name of the key that holds the session."""


class CallQuery(OfKey):
    routed_experts_prompt_start: int = Field(default=0, ge=0, lt=2**31)
    """The first position whose routed experts are wanted."""


class Paging(OfKey):
    limit: int | None = Field(default=None, ge=1, le=1000)
    cursor: int | None = Field(default=None, ge=0, lt=2**53)
    """The `next_cursor` of the page before."""


class SessionFilter(OfKey):
    search: str = Field(default="", max_length=1024)
    """Text in the id, the key, a model, the group, the preview or the metadata, in any case."""
    group: str | None = Field(default=None, max_length=128)
    """Only the sessions of this group."""
    closed: bool | None = None
    """Only the closed sessions, or only the open ones."""

    def fits(self, summary: Summary, notes: Json, holders: Holders) -> bool:
        return (
            self.group in (None, notes["group"])
            and self.closed in (None, summary.closed_at is not None)
            and (not self.search or self._is_found(summary, notes, holders))
        )

    def _is_found(self, summary: Summary, notes: Json, holders: Holders) -> bool:
        wanted, metadata = self.search.casefold(), dumps(notes["metadata"]).decode().casefold()
        names = (summary.id, holders.label(summary.key), *summary.models, notes["group"] or "")
        texts = (metadata, *map(str.casefold, (*names, summary.preview)))
        # Inside a string of the metadata, a quote or a backslash is escaped.
        return any(wanted in text for text in texts) or dumps(wanted).decode()[1:-1] in metadata


class SessionQuery(SessionFilter, Paging):
    limit: int = Field(default=50, ge=1, le=1000)
    order: Literal["newest"] | None = None
    """Without it, `closed=true` lists in the order of closing, with a cursor that goes on to the
    sessions that are closed later. Any other list has the newest first."""


class TrajectoryQuery(Paging):
    weight_version: Versions = []
    """Only those in which all tokens to train on are of these versions. It can be repeated."""


def _page(data: Iterable[Json], cursor: int | None, *, has_more: bool) -> bytes:
    more = {"has_more": has_more, "next_cursor": None if cursor is None else str(cursor)}
    return dumps_long({"object": "list", **more, "data": LargeItems(data)})


def _matching(
    listed: Sequence[Listed], query: SessionQuery, holders: Holders
) -> list[tuple[int, Json]]:
    return [
        (place, overview(record.parts, holders))
        for place, _, record in listed
        if record and query.fits(*_read(record), holders)
    ]


def _read(record: Record) -> tuple[Summary, Json]:
    return read_summary(record.parts[SUMMARY]), read_notes(record.parts.get(NOTES, b""))


def _size_of(listed: Sequence[Listed]) -> int:
    return sum(record.size for _, _, record in listed if record)


def _call_index(text: str) -> int:
    """One that no call has, if it is no number."""
    return int(text) if text.isdecimal() and len(text) < 10 else -1


def _missing() -> NotFound:
    return NotFound(
        "This key has no session of that id. It may have expired, or been deleted.", "id"
    )


class VisibleSessions:
    """Each method returns JSON."""

    def __init__(
        self,
        stored: StoredSessions,
        key: Key,
        limits: Limits,
        vocabularies: Mapping[str, Vocabulary],
    ) -> None:
        """`vocabularies` are those of the models that could spell a call's ids for the key."""
        self._vocabularies = vocabularies
        self._stored = stored
        self._key = key
        self._limits = limits

    async def page(self, query: SessionQuery) -> bytes:
        holders, by_closing = self._stored.holders, bool(query.closed and not query.order)
        cursor = query.cursor or 0
        if not self._may_see(query):
            return _page([], cursor if by_closing else None, has_more=False)
        holder = self._holder(query)
        is_filtered = query.search or query.group or not (query.closed is None or by_closing)
        count = _SESSIONS_PER_READ if is_filtered else min(_SESSIONS_PER_READ, query.limit + 1)
        found: list[tuple[int, Json]] = []
        has_more = True
        for _ in range(0, _MOST_SEARCHED, count):
            listed = await self._stored.scan(holder, count, cursor, closed=by_closing)
            size = _size_of(listed)
            found += await compute(partial(_matching, listed, query, holders), reads=size)
            if len(found) > query.limit:
                del found[query.limit :]
                cursor = found[-1][0]
                break
            cursor = listed[-1].place if listed else cursor
            if not (has_more := len(listed) == count):
                break
        # The list of closed sessions has no end: its cursor leads to those that are closed later.
        next_cursor = cursor if has_more or by_closing else None
        data = (each for _, each in found)
        return await compute(lambda: _page(data, next_cursor, has_more=has_more))

    async def rewards(self, query: SessionFilter) -> bytes:
        tally, holder, cursor, count, size = RewardTally(), self._holder(query), None, 0, 0
        while self._may_see(query):
            listed = await self._stored.scan(holder, _SESSIONS_PER_READ, cursor, closed=False)
            if listed and (count >= _MOST_TALLIED or size >= _MOST_TALLIED_BYTES):
                tally.left_out.add("sessions")
                break
            count, size = count + len(listed), size + await self._tally(tally, listed, query)
            if len(listed) < _SESSIONS_PER_READ:
                break
            cursor = listed[-1].place
        return await run_by_size(size, lambda: dumps_long(tally.json(self._stored.holders)))

    async def _tally(self, tally: RewardTally, listed: list[Listed], query: SessionFilter) -> int:
        """Returns the bytes that it has read. It keeps none, so the request does not hold them."""
        holders = self._stored.holders
        with_calls: dict[str, dict[str, tuple[Summary, Json]]] = defaultdict(dict)

        def add_sessions() -> None:
            for _, owner, record in listed:
                if record is None:
                    continue
                summary, notes = _read(record)
                if query.fits(summary, notes, holders):
                    tally.add_session(summary, notes)
                    if notes["has_call_rewards"]:
                        with_calls[owner][summary.id] = summary, notes

        def add_calls(owner: str, records: Sequence[Record]) -> None:
            for id, parts, _ in records:
                by_call = read_call_rewards(parts.get(CALL_REWARDS, b""))
                tally.add_calls(*with_calls[owner][id], by_call)

        await run_by_size(size := _size_of(listed), add_sessions)
        for owner, sessions in with_calls.items():
            async for records in self._stored.call_rewards(owner, list(sessions)):
                more = sum(record.size for record in records)
                await run_by_size(more, partial(add_calls, owner, records))
                size += more
        return size

    async def session(self, id: str, query: OfKey) -> bytes:
        view = await self._view(id, query)
        size = await compute(view.whole_size, reads=view.size)
        check_limit(size, self._limits, "max_reply_bytes", "calls")
        return await compute(lambda: dumps_long(view.whole()), reads=size)

    async def call(self, id: str, index: str, query: CallQuery) -> bytes:
        view, number = await self._view(id, query), _call_index(index)
        view.summary.check_has_call(number)
        start = query.routed_experts_prompt_start
        measure = partial(view.experts_and_masks_size, [number], start)
        size = await compute(measure, reads=view.size)
        check_limit(size, self._limits, "max_reply_bytes", "routed_experts_prompt_start")
        return await compute(lambda: dumps_long(view.call_with_tokens(number, start)), reads=size)

    async def trajectories(self, id: str, query: TrajectoryQuery) -> bytes:
        view, versions = await self._view(id, query), set(query.weight_version)

        def choose() -> tuple[list[int], int, int | None]:
            """The page's trajectories, about their bytes, and the first of the next page."""
            chosen: list[int] = []
            size = 0
            for number in range(query.cursor or 0, len(view.chains)):
                if versions and not view.is_sampled_by(number, versions):
                    continue
                more = view.trajectory_size(number)
                is_full = chosen and size + more > self._limits.max_reply_bytes
                if is_full or len(chosen) == query.limit:
                    return chosen, size, number
                chosen.append(number)
                size += more
            return chosen, size, None

        chosen, size, cursor = await compute(choose, reads=view.size)
        data = map(view.trajectory, chosen)
        return await compute(lambda: _page(data, cursor, has_more=cursor is not None), reads=size)

    async def annotate(self, id: str, query: OfKey, change: Json) -> bytes:
        check_id(id)
        holders, name = self._stored.holders, await self._name(id, query)
        # A session under a name that no key has would fall to the next key of that name.
        has_holder = name.holder == holders.id_of(self._key) or holders.knows(name.holder)
        may_create = has_holder and bool(change)
        try:
            parts = await self._stored.annotate(name, change, may_create=may_create)
        except StoreFull as error:
            count_refusal("session", self._key.name, error)
            raise
        if not parts:
            raise _missing()
        return dumps(overview(parts, holders))

    async def reward_call(self, id: str, index: str, query: OfKey, change: Json) -> bytes:
        name, number = await self._name(id, query), _call_index(index)
        if not (parts := await self._stored.reward_call(name, number, change)):
            raise _missing()
        stored = parts[CALL_REWARDS]
        by_call = await compute(partial(read_call_rewards, stored), reads=len(stored))
        return dumps({"session": id, "index": number, **rewards_of_call(by_call, number)})

    async def delete(self, id: str, query: OfKey) -> bytes:
        if not await self._stored.delete(await self._name(id, query)):
            raise _missing()
        return dumps({"id": id, "object": "session", "deleted": True})

    async def _view(self, id: str, query: OfKey) -> SessionView:
        name = await self._name(id, query)
        # In one visit, so that a session never shows as closed without the rewards that came then.
        if not (parts := await self._stored.read(name, [SUMMARY, NOTES, CALL_REWARDS])):
            raise _missing()
        session, holders = await self._stored.load(name), self._stored.holders
        make = partial(SessionView, session, parts, holders, self._vocabularies)
        view = await compute(make, reads=sum(map(len, parts.values())))
        if view.summary.last_call != (view.calls[-1].head.id if view.calls else ""):
            raise _missing()  # It was deleted between the two visits.
        return view

    def _may_see(self, query: OfKey) -> bool:
        return self._key.is_admin or query.key in (None, self._key.name)

    def _holder(self, query: OfKey) -> str | None:
        """Whose sessions to list. None is everyone's."""
        if self._key.is_admin:
            return query.key and self._stored.holders.id_labelled(query.key)
        return self._stored.holders.id_of(self._key)

    async def _name(self, id: str, query: OfKey) -> Name:
        holders = self._stored.holders
        own = holders.id_of(self._key)
        if not self._may_see(query):
            raise _missing()
        if not self._key.is_admin:
            return Name(own, id)
        found = [holders.id_labelled(query.key)] if query.key else await self._stored.holders_of(id)
        if own in found or not found:
            return Name(own, id)
        if len(found) > 1:
            keys = list(map(holders.label, found))
            listed = ", ".join(keys[:_MOST_KEYS_NAMED]) + ", ..." * (len(keys) > _MOST_KEYS_NAMED)
            raise InvalidRequest(
                f"Several keys have a session of that id. Name one with `key`: {listed}.", "key"
            )
        return Name(found[0], id)
