"""Spares a further turn the validation and the conversion of its history and its tools.

An item that comes again is the very same object, so it still has what was derived from it.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import orjson
from pydantic import GetCoreSchemaHandler, ValidationError, ValidationInfo
from pydantic_core.core_schema import with_info_wrap_validator_function

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Message
from tokenway.core.errors import InvalidRequest
from tokenway.core.recent import Recent

T = TypeVar("T")
Validate = Callable[[Any], list[Any]]
_OBJECT_BYTES = 3000
"""About what an item's objects take beside its text."""
_COPIES = 4
"""Of its text, at most: the key, and as it was validated, guarded and written."""
_STRICT = Adjustments(strict=True)


class SeenItems:
    """It is the context in which a body is validated."""

    def __init__(self, most_bytes: int) -> None:
        self._cache: Recent[tuple[object, bytes | int], Any] = Recent(most_bytes)

    def has_seen_start(self, kind: object, sent: list[Any]) -> bool:
        """Most prompts never come again. Only a list that does is worth the memory."""
        if not (is_known := self._cache.get(key := (kind, hash(orjson.dumps(sent[:3]))))):
            self._cache.put(key, True, _OBJECT_BYTES)
        return bool(is_known)

    def validated(self, kind: object, sent: Iterable[Any], validate: Callable[[Any], T]) -> list[T]:
        items = []
        for item in sent:
            # Unlike ==, the JSON tells true from 1, and one order of keys from another.
            if (known := self._cache.get((kind, text := orjson.dumps(item)))) is None:
                known = validate(item)
                # orjson leaves room behind its result, which a copy does not have.
                key = (kind, bytes(memoryview(text)))
                members = len(item) if isinstance(item, list) else 1
                self._cache.put(key, known, _OBJECT_BYTES * members + _COPIES * len(text))
            items.append(known)
        return items


class Reused:
    """Follows a list's type, whose items are remembered once it has the `fewest`."""

    def __init__(self, fewest: int) -> None:
        self._fewest = fewest

    def __get_pydantic_core_schema__(self, source: Any, schema_of: GetCoreSchemaHandler) -> Any:
        return with_info_wrap_validator_function(self._validate, schema_of(source))

    def _validate(self, sent: Any, validate: Validate, info: ValidationInfo) -> list[Any]:
        seen: SeenItems | None = info.context
        if seen and isinstance(sent, list) and len(sent) >= self._fewest:
            # Only the whole list's error has the item's place. orjson takes no huge integer.
            with suppress(ValidationError, orjson.JSONEncodeError):
                if seen.has_seen_start(self, sent):
                    units = self.units(sent)
                    return seen.validated(self, units, lambda unit: self.one(unit, validate))
        return self.all(sent, validate)

    def units(self, sent: list[Any]) -> Iterable[Any]:
        """What is remembered as a whole. Its meaning depends on nothing around it."""
        return sent

    def one(self, unit: Any, validate: Validate) -> Any:
        return validate([unit])[0]

    def all(self, sent: Any, validate: Validate) -> list[Any]:
        return validate(sent)


def if_unadjusted(
    convert: Callable[[Adjustments], Iterable[Message]],
) -> tuple[Message, ...] | None:
    """What an item converts to in any request, unless it is adjusted or names its place."""
    try:
        messages = tuple(convert(_STRICT))
    except InvalidRequest:
        return None
    return messages if all(message.is_plain for message in messages) else None
