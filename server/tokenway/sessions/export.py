"""Chooses trajectories and writes them to a file, for `tokenway export` and for `GET /export`."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from pydantic import Field
from pydantic_core import from_json

from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest, NotFound
from tokenway.core.threads import compute
from tokenway.sessions.notes import is_rewarded
from tokenway.sessions.session import check_id
from tokenway.sessions.training_files import TrainingFile
from tokenway.sessions.visible import (
    SessionFilter,
    SessionQuery,
    TrajectoryQuery,
    Versions,
    VisibleSessions,
)

Source = Callable[[str | None, Json], Awaitable[Json]]
"""Gives a page of a session's trajectories, or without an id a page of sessions."""

_PAGE = 64


class ExportQuery(SessionFilter):
    session: list[str] = []
    """The id of a session. It can be repeated. Without it, all are exported that fit."""
    cursor: int | None = Field(default=None, ge=0, lt=2**53)
    """Only the sessions that were closed since the export which gave this cursor."""
    weight_version: Versions = []
    """Only the trajectories in which all tokens to train on are of these versions."""
    rewarded: bool = False
    """Only the trajectories that have a reward."""

    def check(self) -> None:
        if self.session and (self.closed is not None or self.cursor is not None):
            message = "`closed` and `cursor` choose the sessions, so give no `session`."
            raise InvalidRequest(message, "session")
        if self.closed is False and self.cursor is not None:
            raise InvalidRequest("`cursor` is for closed sessions.", "cursor")


async def page_of(sessions: VisibleSessions, id: str | None, query: Json) -> Json:
    """A `Source`, for sessions that this process can read itself."""
    if id is None:
        page = await sessions.page(SessionQuery(**query))
    else:
        page = await sessions.trajectories(id, TrajectoryQuery(**query))
    return dict(await compute(partial(from_json, page)))


class Export:
    def __init__(self, query: ExportQuery, source: Source, file: TrainingFile) -> None:
        self._query = query
        self._source = source
        self._file = file
        self._counts = Counter({"trajectories": 0, "sessions": 0, "tokens to train on": 0})

    @property
    def is_empty(self) -> bool:
        return not self._counts["trajectories"]

    @property
    def report(self) -> str:
        return ", ".join(f"{name}: {count}" for name, count in self._counts.items())

    async def run(self) -> None:
        (query := self._query).check()
        for id in dict.fromkeys(query.session):
            check_id(id)
            try:
                await self._add(id, query.key)
            except NotFound as error:
                raise NotFound(f"{id}: {error.message}", "session") from None
        if query.search or not query.session:
            await self._add_listed()

    async def _add_listed(self) -> None:
        query = self._query
        closed = True if query.cursor is not None else query.closed
        chosen = query.model_dump(include={"search", "key", "group", "cursor"})
        chosen["closed"] = None if closed is None else str(closed).lower()
        async for page in self._pages(None, **chosen):
            for session in page["data"]:
                has_reward = is_rewarded(session) or session["has_call_rewards"]
                if session["id"] in query.session or (query.rewarded and not has_reward):
                    continue
                try:
                    await self._add(session["id"], session["key"])
                except NotFound:
                    self._counts["sessions removed meanwhile"] += 1
            if closed:
                self._counts["cursor"] = int(page["next_cursor"])

    async def _add(self, id: str, key: str | None) -> None:
        before = self._counts["trajectories"]
        async for page in self._pages(id, key=key, weight_version=self._query.weight_version):
            await compute(partial(self._write, page["data"]))
        self._counts["sessions"] += self._counts["trajectories"] > before

    def _write(self, rows: Sequence[Json]) -> None:
        query = self._query
        for row in rows:
            if (is_rewarded(row) or not query.rewarded) and query.group in (None, row["group"]):
                self._file.add(row)
                self._counts["trajectories"] += 1
                self._counts["tokens to train on"] += sum(row["loss_mask"])

    async def _pages(self, id: str | None, **query: Any) -> AsyncIterator[Json]:
        query = {"limit": _PAGE} | {name: value for name, value in query.items() if value}
        while True:
            yield (page := await self._source(id, query))
            if not page["has_more"]:
                return
            query["cursor"] = page["next_cursor"]
