"""Under `--record all`, finds the session of a request by an answer that it sends back.

Each answer leaves traces in the store, which name its session. A trace that two sessions have left
leads to neither, so two conversations are never merged on a guess.
"""

import asyncio
from collections.abc import Collection as Ids
from collections.abc import Iterable, Sequence

from tokenway.config.server_settings import RecordingSettings
from tokenway.core.conversation import Conversation, Json
from tokenway.core.events import Answer
from tokenway.pipeline.samples import (
    answer_digest,
    digest,
    history_of,
    message_digest,
    next_key,
    reasoning_digest,
)
from tokenway.sessions.session import Name
from tokenway.store.access import StoreAccess
from tokenway.store.base import OVERHEAD, Amendment, Collection, Query, Record

_INDEX_BYTES = 64 << 20
_TURNS_TRIED = 64
_TRACE_BYTES = OVERHEAD + 64
"""Room for the ids of two sessions, which is enough to show a doubt."""
_TELLING_CHARACTERS = 32
"""Anyone may have been given a shorter answer."""


def _person(sent: Json) -> str:
    """Whom the client says that it is asking for."""
    metadata = sent.get("metadata")
    own = metadata.get("user_id") if isinstance(metadata, dict) else None
    ids = [sent.get("user"), sent.get("safety_identifier"), own]
    return digest(ids) if any(ids) else ""


class Traces:
    """Those of the answers in one request's history, and of the answers that it gets."""

    def __init__(self, conversation: Conversation | None, sent: Json) -> None:
        self._has_history = conversation is not None
        conversation = conversation or Conversation(())
        self._person = _person(sent)
        self._instructions = [message_digest(m) for m in conversation.messages if m.is_instruction]
        # Instructions, tools and options may change while a conversation goes on.
        messages = tuple(m for m in conversation.messages if not m.is_instruction)
        is_continued = conversation.continue_final_message
        history = history_of(
            Conversation(messages, continue_final_message=is_continued), self._person
        )
        self._history = history.key
        self._question = message_digest(messages[-1]) if messages else ""
        self.in_place: list[list[str]] = []
        """For each past answer, the newest first, those that it has left after this history."""
        self.anywhere: list[list[str]] = []
        """The same, for those that it has left whatever came before."""
        for turn in reversed(history.turns[-_TURNS_TRIED:]):
            message, before = messages[turn.position], messages[max(0, turn.position - 1)]
            answer = message_digest(message)
            self.in_place.append(self._in_place(turn.key, answer, turn.call_ids, turn.reasoning))
            self.anywhere.append(self._anywhere(answer, message.text(), message_digest(before)))

    def of(self, answer: Answer) -> list[str]:
        if not self._has_history:
            return []
        own, ids = answer_digest(answer), [call.id for call in answer.tool_calls]
        key, reasoning = next_key(self._history, own), reasoning_digest(answer.reasoning)
        in_place = self._in_place(key, own, ids, reasoning)
        return in_place + self._anywhere(own, answer.content or "", self._question)

    def _in_place(self, key: str, answer: str, call_ids: Ids[str], reasoning: str) -> list[str]:
        """The surest come first. Call ids are the gateway's own, and need no history."""
        if call_ids:
            details = [digest(self._person, answer, sorted(call_ids))]
        else:
            details = [digest(key, reasoning)] if reasoning else []
        return [*details, digest(key, self._instructions), key]

    def _anywhere(self, answer: str, text: str, question: str) -> list[str]:
        is_telling = len(text.strip()) >= _TELLING_CHARACTERS
        return [digest(self._person, answer, "" if is_telling else question)]


class Conversations:
    def __init__(self, access: StoreAccess, settings: RecordingSettings) -> None:
        self._records = access.records
        self._collection = Collection("conversations", _INDEX_BYTES, settings.record_ttl)

    async def session_of(self, holder: str, traces: Traces) -> Name | None:
        """The one that the request goes on with."""
        return await self._find(holder, traces.in_place)

    async def origin_of(self, holder: str, traces: Traces) -> Name | None:
        """The one that gave an answer whose history has since been edited, or lost its start."""
        return await self._find(holder, traces.anywhere)

    async def note(self, session: Name, traces: Traces, answers: Iterable[Answer]) -> None:
        async def leave(trace: str) -> None:
            record = Record(trace, {f"session {session.id}": session.id.encode()})
            amendment = Amendment(record, max_bytes=_TRACE_BYTES, is_spare=True)
            async with self._records() as records:
                await records.amend(self._collection, session.owner, amendment)

        await asyncio.gather(*map(leave, {trace for each in answers for trace in traces.of(each)}))

    async def _find(self, holder: str, by_turn: Sequence[Sequence[str]]) -> Name | None:
        """The latest answer that has left any trace decides."""
        if not by_turn:
            return None
        names = [trace for traces in by_turn for trace in traces]
        query = Query(names, None, max(map(len, by_turn)) * _TRACE_BYTES)
        async with self._records() as records:
            found = await records.read(self._collection, Name(holder, "").owner, query)
        sessions = {record.name: set(record.parts.values()) for record in found}
        latest = next((traces for traces in by_turn if not sessions.keys().isdisjoint(traces)), ())
        sure = (ids.pop() for trace in latest if len(ids := sessions.get(trace, set())) == 1)
        return next((Name(holder, id.decode()) for id in sure), None)
