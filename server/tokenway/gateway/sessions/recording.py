"""Decides whether a request is recorded, in which session, and what that does to its prompt."""

import re
import secrets
from dataclasses import replace
from typing import cast

from tokenway.config.server_settings import ServerSettings
from tokenway.core.errors import InvalidRequest, NotFound, StoreFull
from tokenway.gateway.callers import Caller
from tokenway.gateway.keeping import Compute
from tokenway.gateway.ledger import Ledger
from tokenway.gateway.prepare import Prepared
from tokenway.gateway.sessions.conversations import Conversations, Traces
from tokenway.gateway.sessions.recorder import Grouping, Recorder
from tokenway.gateway.sessions.session import Session
from tokenway.gateway.sessions.storage import Name, Storage, sessions_collection
from tokenway.gateway.sessions.writes import Writes
from tokenway.gateway.store_access import StoreAccess, count_refusal
from tokenway.pipeline.task import Task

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


def continue_session(request: Prepared, recorder: Recorder) -> None:
    """Makes its prompt extend the last one's ids."""
    request.keeper = recorder
    if conversation := request.conversation:
        task = cast(Task, request.task)
        request.task = replace(
            task,
            source=replace(conversation, date=recorder.date),
            append_only=task.append_only or "replay" not in request.body.model_fields_set,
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

    async def recorder(self, request: Prepared, compute: Compute) -> Recorder:
        if recorder := await self.named_by(request.caller, compute):
            continue_session(request, recorder)
            return recorder
        return await self._for_conversation(request, compute)

    async def named_by(
        self, caller: Caller, compute: Compute, *, runs: bool = False
    ) -> Recorder | None:
        """For the session in the caller's base URL, which is known before the body is parsed."""
        if caller.session is None:
            return None
        name = Name(self.storage.holders.id_of(caller.key), caller.session)
        session = await self.storage.load(name, compute, renews=True)
        if runs and session.summary is None:
            try:
                await self.storage.check_room(name)
            except StoreFull as error:
                count_refusal("session", caller.name, error)
                raise
        if session.size >= (limit := self._settings.max_session_bytes):
            raise SessionFull(
                f"This session has reached {limit} bytes (--max-session-bytes). Use another id."
            )
        recorder = Recorder(self.storage, name, session, self._writes)
        recorder.memory = session
        return recorder

    async def close(self) -> None:
        await self._writes.finish()

    async def _for_conversation(self, request: Prepared, compute: Compute) -> Recorder:
        """Its client did not ask for a session, so the prompt stays the maker's."""
        holder = self.storage.holders.id_of(request.caller.key)
        traces: Traces = await compute(0, lambda: Traces(request.conversation, request.sent))
        name = await self._conversations.session_of(holder, traces)
        session = await self.storage.load(name, compute, renews=True) if name else Session()
        parent = None
        if name is None or session.size >= self._settings.max_session_bytes:
            parent = name or await self._conversations.origin_of(holder, traces)
            name, session = Name(holder, f"conv_{secrets.token_hex(12)}"), Session()
        grouping = Grouping(self._conversations, traces, parent.id if parent else None)
        recorder = Recorder(self.storage, name, session, self._writes, grouping)
        settings = request.served.pipeline.settings
        if settings.replay or not settings.strict:
            recorder.memory = session
        return recorder
