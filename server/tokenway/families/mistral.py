"""Mistral's thought, calls and call ids.

Calls are a JSON list up to Nemo, and have one marker each since.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

from tokenway.core.conversation import Message
from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser
from tokenway.templates.jinja import Convention
from tokenway.tokens.marks import unguard
from tokenway.tokens.vocabulary import Vocabulary

REASONING = reasoning_parser(
    ReasoningFormat(thought="[THINK]{reasoning}[/THINK]", keeps_newlines=True, hint="")
)

_NAMED = CallFormat(shape="name-then-json", call="[TOOL_CALLS]{name}[ARGS]{arguments}")
_LIST = CallFormat(
    shape="json-array",
    block="[TOOL_CALLS][{calls}]",
    call='{"name": "{name}", "arguments": {arguments}}',
    separator=", ",
)
CALLS = call_parser(
    _NAMED,
    _NAMED.but(call="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}", use="accept"),
    _LIST,
    _LIST.but(block="[TOOL_CALLS] [{calls}]"),
)

_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


class ShortCallIds(Convention):
    """Mistral's models were trained on call ids of nine letters and digits, and refuse others."""

    finding = ("past call ids", "nine letters and digits")

    def applies(self, source: str, vocabulary: Vocabulary) -> bool:
        return "[TOOL_CALLS]" in source

    def messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        return [_with_short_ids(message) for message in messages]


def _with_short_ids(message: Message) -> Message:
    if message.call_id is not None:
        return replace(message, call_id=_short(message.call_id))
    if message.calls:
        return replace(message, calls=tuple(replace(c, id=_short(c.id)) for c in message.calls))
    return message


def _short(id: str) -> str:
    return id if _SHORT_ID.fullmatch(id) else hashlib.sha256(unguard(id).encode()).hexdigest()[:9]
