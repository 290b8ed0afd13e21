"""Decides whether a request is recorded, in which session, and what that does to its prompt."""

import re
import secrets
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import cast

from tokenway.config.server_settings import ServerSettings
from tokenway.core import logs
from tokenway.core.conversation import Conversation
from tokenway.core.errors import InvalidRequest, NotFound, StoreFull
from tokenway.core.threads import compute
from tokenway.gateway.prepare import Prepared
from tokenway.pipeline.task import PoolingTask, Task
from tokenway.protocols.endpoints import ENDPOINTS
from tokenway.sessions.conversations import Conversations, Traces
from tokenway.sessions.recorder import Asked, Grouping, SessionRecorder
from tokenway.sessions.session import Session
from tokenway.sessions.storage import Name, Storage, sessions_collection
from tokenway.sessions.writes import Writes
from tokenway.store.access import StoreAccess, count_refusal
from tokenway.store.ledger import Ledger

_ID = re.compile(r"(?!\.\.?\Z)[\w.:@=+~,-]{1,128}", re.ASCII)
"""HTTP clients resolve a . or a .. in a path, so they could not ask for such a session."""


class RecordingOff(NotFound):
    code = "recording_off"


class SessionFull(InvalidRequest):
    code = "session_full"


def check_id(id: str) -> None:
    if not _ID.fullmatch(id):
        raise InvalidRequest(
            "A session's id has 1 to 128 ASCII letters, digits and characters of _.:@=+~,- "
            "and is neither . nor ..",
            "id",
        )


class Recording:
    def __init__(self, ledger: Ledger, settings: ServerSettings) -> None:
        access = StoreAccess(ledger, "session")
        self.storage = Storage(access, sessions_collection(ledger, settings))
        self._conversations = Conversations(access, settings)
        self._settings = settings
        self._writes = Writes()

    def check_is_on(self) -> None:
        if self._settings.record == "off":
            raise RecordingOff("This server records no sessions. Start it with --record sessions.")

    def covers(self, request: Prepared) -> bool:
        is_asked = request.caller.session is not None or self._settings.record == "all"
        return is_asked and "generate" in request.protocol.purposes

    async def with_recorder(self, request: Prepared, *, generates: bool) -> Prepared:
        settings = request.served.pipeline.settings
        holder = self.storage.holders.id_of(request.caller.key)
        if (id := request.caller.session) is None:
            name, session, grouping = await self._find_conversation(holder, request)
            replays = settings.replay or not settings.strict
        else:
            name, grouping, replays = Name(holder, id), None, True
            session = await self._open_named(name, request, generates=generates)
        make = partial(SessionRecorder, self.storage, self._writes, name, session, grouping)
        recorder = await compute(partial(make, _asked(request)))
        recorder.memory = session if replays else None
        # Where no session was asked for, the prompt stays the maker's.
        task = request.task if id is None else _extending(request, recorder.date)
        return replace(request, sent=None, task=task, recorder=recorder)

    async def close(self) -> None:
        await self._writes.finish()

    async def _open_named(self, name: Name, request: Prepared, *, generates: bool) -> Session:
        session = await self.storage.load(name, renews=True)
        if generates and session.summary is None:
            try:
                await self.storage.check_room(name)
            except StoreFull as error:
                count_refusal("session", request.caller.name, error)
                raise
        if session.size >= (limit := self._settings.max_session_bytes):
            raise SessionFull(
                f"This session has reached {limit} bytes (--max-session-bytes). Use another id."
            )
        return session

    async def _find_conversation(
        self, holder: str, request: Prepared
    ) -> tuple[Name, Session, Grouping]:
        traces = await compute(lambda: Traces(request.conversation, request.sent))
        name = await self._conversations.session_of(holder, traces)
        session = await self.storage.load(name, renews=True) if name else Session()
        parent = None
        if name is None or session.size >= self._settings.max_session_bytes:
            parent = name or await self._conversations.origin_of(holder, traces)
            name, session = Name(holder, f"conv_{secrets.token_hex(12)}"), Session()
        return name, session, Grouping(self._conversations, traces, parent.id if parent else None)


def _extending(request: Prepared, date: datetime) -> Task | PoolingTask:
    """A task whose prompt extends the ids of the session's last call."""
    if request.conversation is None:
        return request.task
    task = cast(Task, request.task)
    append_only = task.append_only or "replay" not in request.body.model_fields_set
    return replace(task, source=replace(request.conversation, date=date), append_only=append_only)


def _asked(request: Prepared) -> Asked:
    served, routes = request.served, ENDPOINTS.items()
    return Asked(
        request_id=logs.request_id.get(),
        route=next((path for path, each in routes if each is request.protocol), None),
        key_name=request.caller.name,
        model=served.name,
        adapter=served.adapter,
        vocabulary=served.pipeline.model_format.vocabulary,
        conversation=request.conversation or Conversation(()),
        sent=request.sent,
        arrival=request.channel.arrival,
        notes=request.channel.notes,
    )
