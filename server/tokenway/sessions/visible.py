"""The sessions that one key may see. Another key's is as unknown as one that never was."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from pydantic import BaseModel, ConfigDict, Field

from tokenway.config.keys import Key
from tokenway.config.limits import Limits
from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest, NotFound
from tokenway.core.threads import compute
from tokenway.pipeline.checks import check_limit
from tokenway.protocols.long_json import LargeItems, dumps, dumps_long
from tokenway.sessions.notes import changed_notes
from tokenway.sessions.session import Name
from tokenway.sessions.stored import NOTES, StoredSessions
from tokenway.sessions.views import SessionView, overview, stored_overview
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


class Paging(OfKey):
    limit: int | None = Field(default=None, ge=1, le=1000)
    cursor: int | None = Field(default=None, ge=1, lt=2**53)
    """The `next_cursor` of the page before."""


class Search(Paging):
    limit: int = Field(default=50, ge=1, le=1000)
    search: str = Field(default="", max_length=1024)
    """Text in the id, the key, a model, the preview or the metadata, in any case."""


def _page(data: Iterable[Json], cursor: int | None) -> bytes:
    more = {"has_more": cursor is not None, "next_cursor": cursor and str(cursor)}
    return dumps_long({"object": "list", **more, "data": LargeItems(data)})


def _matching(listed: Sequence[Listed], search: str, holders: Holders) -> list[tuple[int, Json]]:
    def has_it(overview: Json) -> bool:
        values = (overview[name] for name in _SEARCHED)
        texts = (value if isinstance(value, str) else dumps(value).decode() for value in values)
        return any(search.casefold() in text.casefold() for text in texts)

    overviews = (
        (each.place, stored_overview(each.record.parts, holders)) for each in listed if each.record
    )
    return [(place, overview) for place, overview in overviews if has_it(overview)]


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

    async def page(self, query: Search) -> bytes:
        holders, cursor = self._stored.holders, query.cursor
        if self._key.is_admin:
            holder = query.key and holders.id_labelled(query.key)
        elif query.key in (None, self._key.name):
            holder = holders.id_of(self._key)
        else:
            return _page([], None)
        count = _SESSIONS_PER_READ if query.search else min(_SESSIONS_PER_READ, query.limit + 1)
        found: list[tuple[int, Json]] = []
        for _ in range(0, _MOST_SEARCHED, count):
            listed = await self._stored.scan(holder, count, cursor)
            size = sum(record.size for _, _, record in listed if record)
            found += await compute(partial(_matching, listed, query.search, holders), reads=size)
            if len(found) > query.limit:
                del found[query.limit :]
                cursor = found[-1][0]
                break
            if (cursor := listed[-1].place if len(listed) == count else None) is None:
                break
        return bytes(await compute(lambda: _page((each for _, each in found), cursor)))

    async def session(self, id: str, query: OfKey) -> bytes:
        view = await self._view(id, query)
        size = await compute(view.whole_size, reads=view.size)
        check_limit(size, self._limits, "max_reply_bytes", "calls")
        return bytes(await compute(lambda: dumps_long(view.whole()), reads=size))

    async def call(self, id: str, index: str, query: OfKey) -> bytes:
        view = await self._view(id, query)
        if not (index.isdecimal() and len(index) < 10 and int(index) < len(view.calls)):
            raise NotFound(f"This session has the calls 0 to {len(view.calls) - 1}.", "index")
        return bytes(
            await compute(lambda: dumps_long(view.call_with_tokens(int(index))), reads=view.size)
        )

    async def trajectories(self, id: str, query: Paging) -> bytes:
        view, start = await self._view(id, query), query.cursor or 0

        def page_end() -> tuple[int, int]:
            size = 0
            for number in range(start, len(view.chains)):
                more = view.trajectory_size(number)
                is_full = number > start and size + more > self._limits.max_reply_bytes
                if is_full or number - start == query.limit:
                    return number, size
                size += more
            return len(view.chains), size

        end, size = await compute(page_end, reads=view.size)
        page = map(view.trajectory, range(start, end))
        cursor = end if end < len(view.chains) else None
        return bytes(await compute(lambda: _page(page, cursor), reads=size))

    async def annotate(self, id: str, query: OfKey, change: Json) -> bytes:
        name = await self._name(id, query)
        if not (parts := await self._stored.change_notes(name, partial(changed_notes, change))):
            raise _missing()
        return dumps(stored_overview(parts, self._stored.holders))

    async def delete(self, id: str, query: OfKey) -> bytes:
        if not await self._stored.delete(await self._name(id, query)):
            raise _missing()
        return dumps({"id": id, "object": "session", "deleted": True})

    async def _view(self, id: str, query: OfKey) -> SessionView:
        name = await self._name(id, query)
        notes = (await self._stored.read(name, [NOTES])).get(NOTES, b"")
        session = await self._stored.load(name)
        if session.summary is None:
            raise _missing()
        shown = overview(session.summary, notes, self._stored.holders)
        return SessionView(session, session.summary, shown, self._vocabularies)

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
