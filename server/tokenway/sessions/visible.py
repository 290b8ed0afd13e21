"""The sessions that one key may see. Another key's is as unknown as one that never was."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from tokenway.config.keys import Key
from tokenway.config.limits import Limits
from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest, NotFound, StoreFull
from tokenway.core.threads import compute
from tokenway.pipeline.checks import check_limit
from tokenway.protocols.long_json import LargeItems, dumps, dumps_long
from tokenway.sessions.notes import NO_REWARDS, read_call_rewards
from tokenway.sessions.session import Name, check_id
from tokenway.sessions.stored import CALL_REWARDS, NOTES, SUMMARY, StoredSessions
from tokenway.sessions.views import SessionView, overview
from tokenway.store.access import count_refusal
from tokenway.store.base import Listed
from tokenway.store.holders import Holders
from tokenway.tokens.vocabulary import Vocabulary

_MOST_SEARCHED = 5000
_SESSIONS_PER_READ = 200
_MOST_KEYS_NAMED = 20
_SEARCHED = ("id", "key", "models", "preview", "metadata")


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


class SessionQuery(Paging):
    limit: int = Field(default=50, ge=1, le=1000)
    search: str = Field(default="", max_length=1024)
    """Text in the id, the key, a model, the preview or the metadata, in any case."""
    group: str | None = Field(default=None, max_length=128)
    """Only the sessions of this group."""
    closed: bool | None = None
    """True lists the closed sessions in the order of their closing, with a cursor that goes on to
    those that are closed later. False lists the open ones."""

    def fits(self, overview: Json) -> bool:
        values = (overview[name] for name in _SEARCHED)
        texts = (value if isinstance(value, str) else dumps(value).decode() for value in values)
        return (
            self.group in (None, overview["group"])
            and self.closed in (None, overview["closed"])
            and any(self.search.casefold() in text.casefold() for text in texts)
        )


class TrajectoryQuery(Paging):
    weight_version: list[Annotated[str, Field(max_length=1024)]] = Field([], max_length=256)
    """Only those in which all tokens to train on are of these versions. It can be repeated."""


def _page(data: Iterable[Json], cursor: int | None, *, has_more: bool) -> bytes:
    more = {"has_more": has_more, "next_cursor": None if cursor is None else str(cursor)}
    return dumps_long({"object": "list", **more, "data": LargeItems(data)})


def _matching(
    listed: Sequence[Listed], query: SessionQuery, holders: Holders
) -> list[tuple[int, Json]]:
    overviews = ((place, overview(record.parts, holders)) for place, _, record in listed if record)
    return [(place, each) for place, each in overviews if query.fits(each)]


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
        holders, is_closed = self._stored.holders, bool(query.closed)
        cursor = query.cursor or 0
        if self._key.is_admin:
            holder = query.key and holders.id_labelled(query.key)
        elif query.key in (None, self._key.name):
            holder = holders.id_of(self._key)
        else:
            return _page([], cursor if is_closed else None, has_more=False)
        is_filtered = query.search or query.group or query.closed is False
        count = _SESSIONS_PER_READ if is_filtered else min(_SESSIONS_PER_READ, query.limit + 1)
        found: list[tuple[int, Json]] = []
        has_more = True
        for _ in range(0, _MOST_SEARCHED, count):
            listed = await self._stored.scan(holder, count, cursor, closed=is_closed)
            size = sum(record.size for _, _, record in listed if record)
            found += await compute(partial(_matching, listed, query, holders), reads=size)
            if len(found) > query.limit:
                del found[query.limit :]
                cursor = found[-1][0]
                break
            cursor = listed[-1].place if listed else cursor
            if not (has_more := len(listed) == count):
                break
        # The list of closed sessions has no end: its cursor leads to those that are closed later.
        next_cursor = cursor if has_more or is_closed else None
        data = (each for _, each in found)
        return await compute(lambda: _page(data, next_cursor, has_more=has_more))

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
        return dumps({"session": id, "index": number, **by_call.get(str(number), NO_REWARDS)})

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

    async def _name(self, id: str, query: OfKey) -> Name:
        holders = self._stored.holders
        own = holders.id_of(self._key)
        if not self._key.is_admin:
            if query.key not in (None, self._key.name):
                raise _missing()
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
