"""A compaction item: what it holds, and what stays of the history before it.

The item holds the summary itself, so any gateway can read it. Before it, only the instructions and
the user's latest messages still count. A client may drop the rest, or go on sending it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from pydantic import BaseModel

from tokenway.core.conversation import Message
from tokenway.protocols.responses.ids import pack, unpack

_PREFIX = "tokenway:compaction:"
_LEAD = "Summary of the conversation so far:\n"
_ACKNOWLEDGEMENT = Message("assistant", ("Understood.",))
_MOST_KEPT_BYTES = 256 * 1024
_MESSAGE_BYTES = 32
"""For the markup around one."""


class Compaction(BaseModel):
    summary: str
    kept_bytes: int
    """Of the earlier messages, beside the instructions. It is fixed, so that the prompt is too."""

    @classmethod
    def of(cls, summary: str, context_length: int | None) -> Self:
        """Even at a token for each byte, what is kept leaves half of the context."""
        most = min(context_length // 2, _MOST_KEPT_BYTES) if context_length else _MOST_KEPT_BYTES
        return cls(summary=summary, kept_bytes=most)

    def packed(self) -> str:
        return pack(self.model_dump_json(), _PREFIX)

    @classmethod
    def unpacked(cls, packed: str) -> Self | None:
        """None for one that is damaged, or another server's."""
        try:
            return cls.model_validate_json(unpack(packed, _PREFIX) or "")
        except ValueError:
            return None

    def between(self, earlier: Sequence[Message], later: Sequence[Message]) -> list[Message]:
        """The history that the model sees. Open calls go behind the summary, to their results."""
        kept = self.kept(earlier)
        if kept and kept[-1].calls:
            later = [kept.pop(), *later]
        # Without a turn between the summary and the user's next message, small models miss it.
        if next((each.role for each in later if not each.is_instruction), None) == "user":
            later = [_ACKNOWLEDGEMENT, *later]
        return [*kept, Message("user", (_LEAD + self.summary,)), *later]

    def kept(self, history: Sequence[Message]) -> list[Message]:
        """The instructions, and as far as there is room, open calls and what the user wrote."""
        candidates = [m for m in history if m.is_instruction or _is_the_users_text(m)]
        room, kept = self.kept_bytes, []
        for message in reversed([*candidates, *_open_calls(history)]):
            size = 0 if message.is_instruction else _size_of(message)
            if message.is_instruction or size <= room:
                room -= size
                kept.append(message)
        return kept[::-1]


def _is_the_users_text(message: Message) -> bool:
    """An earlier summary is not: the new one has taken it in."""
    return message.role == "user" and message.is_plain and not message.text().startswith(_LEAD)


def _open_calls(history: Sequence[Message]) -> list[Message]:
    """The last turn, with only those of its calls that have no result yet."""
    answered = set()
    for message in reversed(history):
        if message.role != "tool":
            calls = tuple(call for call in message.calls if call.id not in answered)
            return [replace(message, parts=(), reasoning=None, calls=calls)] if calls else []
        answered.add(message.call_id)
    return []


def _size_of(message: Message) -> int:
    texts = [message.text(), *(call.name + call.arguments for call in message.calls)]
    return sum(len(text.encode()) + _MESSAGE_BYTES for text in texts)
