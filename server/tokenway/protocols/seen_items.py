"""Spares a further turn of a chat the validation of its history and its tools.

An item that comes again is the very same object, so it still has what was derived from it.
"""

from typing import Any

import orjson

from tokenway.core.conversation import Json
from tokenway.core.recent import Recent

_FEWEST_ITEMS = {"messages": 8, "tools": 1}
_OBJECT_BYTES = 3000
"""About what an item's objects take beside its text."""
_COPIES = 4
"""Of its text, at most: the key, and as it was validated, guarded and written."""

Unseen = list[tuple[str, int, bytes]]
"""The field, the place and the JSON of each item."""


class SeenItems:
    def __init__(self, most_bytes: int) -> None:
        self._cache: Recent[tuple[str, bytes | int], object] = Recent(most_bytes)

    def replace(self, fields: Json) -> Unseen:
        """Puts in the validated form of each known item. Returns the others, to `remember`."""
        unseen: Unseen = []
        for field, fewest in _FEWEST_ITEMS.items():
            if isinstance(sent := fields.get(field), list) and len(sent) >= fewest:
                try:
                    fields[field] = self._with_known(field, sent, unseen)
                except orjson.JSONEncodeError:  # Such as an integer beyond 64 bits.
                    continue
        return unseen

    def _with_known(self, field: str, sent: list[Any], unseen: Unseen) -> list[Any]:
        # Most prompts never come again. Only a list that does is worth the memory.
        if not self._cache.get(opening := (field, hash(orjson.dumps(sent[:3])))):
            self._cache.put(opening, True, _OBJECT_BYTES)
            return sent
        items = []
        for place, item in enumerate(sent):
            # Unlike ==, the JSON tells true from 1, and one order of keys from another.
            if not (known := self._cache.get((field, text := orjson.dumps(item)))):
                unseen.append((field, place, text))
            items.append(known or item)
        return items

    def remember(self, unseen: Unseen, body: object) -> None:
        for field, place, text in unseen:
            # orjson leaves room behind its result, which a copy does not have.
            key = (field, bytes(memoryview(text)))
            self._cache.put(key, getattr(body, field)[place], _OBJECT_BYTES + _COPIES * len(text))
