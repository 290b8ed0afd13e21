"""Under `--record all`, finds the session of a request by an answer that it sends back."""

from collections.abc import Collection as Ids
from collections.abc import Iterable

from tokenway.config.server_settings import RecordingSettings
from tokenway.core.conversation import Conversation
from tokenway.core.events import Answer
from tokenway.gateway.sessions.storage import Name
from tokenway.gateway.store.records import Collection, Query, Record
from tokenway.gateway.store_access import StoreAccess
from tokenway.pipeline.samples import (
    History,
    answer_digest,
    digest,
    history_of,
    next_key,
    reasoning_digest,
)

_SESSION = "session"
_INDEX_BYTES = 32 << 20
_TURNS_TRIED = 64


def conversation_history(conversation: Conversation) -> History:
    """Without instructions, tools and options, which may change while a conversation goes on."""
    messages = tuple(message for message in conversation.messages if not message.is_instruction)
    is_continued = conversation.continue_final_message
    return history_of(Conversation(messages, continue_final_message=is_continued), "")


def _names(key: str, call_ids: Ids[str], reasoning: str) -> list[str]:
    """The first tells apart conversations that have said the same so far, if a client keeps it."""
    detail = sorted(call_ids) or reasoning
    return [digest(key, detail), key] if detail else [key]


class Conversations:
    def __init__(self, access: StoreAccess, settings: RecordingSettings) -> None:
        self._records = access.records
        self._collection = Collection("conversations", _INDEX_BYTES, settings.record_ttl)

    async def find(self, key: str, history: History) -> Name | None:
        turns = reversed(history.turns[-_TURNS_TRIED:])
        names = [name for turn in turns for name in _names(turn.key, turn.call_ids, turn.reasoning)]
        async with self._records() as records:  # With no room, it gives the first that it finds.
            query = Query(names, [_SESSION], max_bytes=0)
            found = await records.read(self._collection, Name(key, "").owner, query)
        return Name(key, found[0].parts[_SESSION].decode()) if found else None

    async def note(self, session: Name, history: str, answers: Iterable[Answer]) -> None:
        for answer in answers:
            key, ids = next_key(history, answer_digest(answer)), [c.id for c in answer.tool_calls]
            async with self._records() as records:
                for name in _names(key, ids, reasoning_digest(answer.reasoning)):
                    record = Record(name, {_SESSION: session.id.encode()})
                    await records.put(self._collection, session.owner, record)
