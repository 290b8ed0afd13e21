"""Spares a further turn of a chat the validation of its history.

A message that comes again is the very same object, so it still has what was derived from it.
"""

from typing import Any

import orjson

from tokenway.core.recent import Recent

_FEWEST_MESSAGES = 8
_OBJECT_BYTES = 3000
"""About what a message's objects take beside its text."""
_COPIES = 4
"""Of its text, at most: the key, and as it was validated, guarded and written."""

Unseen = list[tuple[int, bytes]]
"""The place and the JSON of each message."""


class SeenMessages:
    def __init__(self, most_bytes: int) -> None:
        self._cache: Recent[bytes | int, object] = Recent(most_bytes)

    def replace(self, sent: Any) -> tuple[Any, Unseen]:
        """The list with its known messages validated, and what to `remember` of the others."""
        if not isinstance(sent, list) or len(sent) < _FEWEST_MESSAGES:
            return sent, []
        messages, unseen = [], []
        try:
            # Most prompts never come again. Only a conversation that does is worth the memory.
            if not self._cache.get(opening := hash(orjson.dumps(sent[:3]))):
                self._cache.put(opening, True, _OBJECT_BYTES)
                return sent, []
            for place, message in enumerate(sent):
                # Unlike ==, the JSON tells true from 1, and one order of keys from another.
                if not (known := self._cache.get(text := orjson.dumps(message))):
                    unseen.append((place, text))
                messages.append(known or message)
        except orjson.JSONEncodeError:  # Such as an integer beyond 64 bits.
            return sent, []
        return messages, unseen

    def remember(self, unseen: Unseen, validated: list[Any]) -> None:
        for place, text in unseen:
            # orjson leaves room behind its result, which a copy does not have.
            key = bytes(memoryview(text))
            self._cache.put(key, validated[place], _OBJECT_BYTES + _COPIES * len(text))
