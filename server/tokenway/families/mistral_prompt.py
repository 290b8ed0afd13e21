"""Mistral's models were trained on call ids of nine letters and digits, and refuse others."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

from tokenway.core.conversation import Message
from tokenway.templates.conventions import Convention
from tokenway.tokens.marks import unguard
from tokenway.tokens.vocabulary import Vocabulary

_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


def _short(id: str) -> str:
    return id if _SHORT_ID.fullmatch(id) else hashlib.sha256(unguard(id).encode()).hexdigest()[:9]


def _with_short_ids(message: Message) -> Message:
    if message.call_id is not None:
        return replace(message, call_id=_short(message.call_id))
    if message.calls:
        return replace(message, calls=tuple(replace(c, id=_short(c.id)) for c in message.calls))
    return message


class ShortCallIds(Convention):
    finding = ("past call ids", "nine letters and digits")

    def applies(self, source: str, vocabulary: Vocabulary) -> bool:
        return "[TOOL_CALLS]" in source

    def messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        return [_with_short_ids(message) for message in messages]
