r"""Lets a JSON string have the escapes that llguidance 1.7 lacks: `\/`, and `\u` beyond `\u001f`.

A model that has begun `\u00e9` would otherwise be forced into a control character. So it writes
its own escape, and llguidance is shown one that it knows.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_DIGITS = 4
_HEX = re.compile(rb"[0-9a-fA-F]{1,%d}" % _DIGITS)
_BEGUN = re.compile(r"(.*\\u)([0-9a-fA-F]{1,3})", re.DOTALL)


class StandIn(NamedTuple):
    """What llguidance is shown for a token that it refuses."""

    ids: list[int]
    digits_left: int = 0


class EscapeTokens:
    """The tokens of a vocabulary that have a part in those escapes."""

    def __init__(self, tokens: Sequence[bytes], encode: Callable[[str], list[int]]) -> None:
        self.bytes = tokens
        self.digits = {id: len(data) for id, data in enumerate(tokens) if _HEX.fullmatch(data)}
        self.known_digits, self.letter = encode("0001"), encode("e")
        texts = {id: data.decode() for id, data in enumerate(tokens) if data.isascii()}

        def stand_ins(before: str) -> dict[int, StandIn]:
            found = {}
            for id, own in texts.items():
                text = before + own
                if begun := "\\u" in text and _BEGUN.fullmatch(text):
                    found[id] = StandIn(encode(begun[1][len(before) :]), _DIGITS - len(begun[2]))
                elif "\\/" in text:
                    found[id] = StandIn(encode(text.replace("\\/", "\\n")[len(before) :]))
            return found

        self.stand_ins, self.after_backslash = stand_ins(""), stand_ins("\\")


class Matcher:
    """Stands before one of llguidance's, whose answers also show that an escape is open."""

    def __init__(self, matcher: Any, tokens: EscapeTokens) -> None:
        self._matcher = matcher
        self._tokens = tokens
        self._tail = b""
        self._digits_left = 0

    def allowed(self) -> bytearray:
        """A byte for each token, which is 0 if it cannot come next."""
        tokens = self._tokens
        if self._digits_left:
            mask = bytearray(len(tokens.bytes))
            for id, digits in tokens.digits.items():
                mask[id] = digits <= self._digits_left
            return mask
        mask = bytearray(self._matcher.compute_logit_bias())
        for id in filter(self._stand_in, self._stand_ins):
            mask[id] = 1
        return mask

    def accept(self, id: int) -> bool:
        tokens = self._tokens
        if self._digits_left:
            if not 0 < tokens.digits.get(id, 0) <= self._digits_left:
                return False
            self._digits_left -= tokens.digits[id]
            return self._digits_left > 0 or self._show(tokens.known_digits)
        shown = self._stand_in(id) or StandIn([id])
        if not self._show(shown.ids):
            return False
        self._tail, self._digits_left = (self._tail + tokens.bytes[id])[-2:], shown.digits_left
        is_escape = self._tail == b"\\u" and not self._takes(tokens.letter)
        if is_escape and self._takes(tokens.known_digits):
            self._tail, self._digits_left = b"", _DIGITS
        return True

    @property
    def _stand_ins(self) -> dict[int, StandIn]:
        tokens = self._tokens
        return tokens.after_backslash if self._tail.endswith(b"\\") else tokens.stand_ins

    def _stand_in(self, id: int) -> StandIn | None:
        if not (found := self._stand_ins.get(id)) or self._takes([id]):
            return None
        rest = self._tokens.known_digits if found.digits_left else []
        return found if self._takes(found.ids + rest) else None

    def _show(self, ids: list[int]) -> bool:
        return all(map(self._matcher.consume_token, ids))

    def _takes(self, ids: list[int]) -> bool:
        return bool(self._matcher.validate_tokens(ids) == len(ids))
