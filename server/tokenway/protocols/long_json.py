"""JSON of up to hundreds of megabytes, written without holding the GIL or its objects for long."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from pydantic_core import to_json

T = TypeVar("T")

_BATCH = 512


def dumps(payload: Any) -> bytes:
    """Unlike orjson, this keeps every digit of a long integer in a schema or an argument."""
    return to_json(payload, inf_nan_mode="null")


def as_array(items: Sequence[T], convert: Callable[[T], Any] | None = None) -> Iterable[Any]:
    """A long array of small values, which are made only as they are written."""
    values = iter(items) if convert is None else map(convert, items)
    return values if len(items) > _BATCH else list(values)


class LargeItems(Iterator[Any]):
    """An array whose items are made one at a time, and may hold long arrays themselves."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)

    def __next__(self) -> Any:
        return next(self._items)


def dumps_long(payload: Any) -> bytes:
    """The same bytes as from `dumps`. Joining is the one large copy, and it lets go of the GIL."""
    return b"".join(_pieces(payload))


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict):
        yield b"{"
        for place, (key, item) in enumerate(value.items()):
            yield b"," * bool(place) + dumps(key) + b":"
            yield from _pieces(item)
        yield b"}"
    elif isinstance(value, LargeItems):
        yield b"["
        for place, item in enumerate(value):
            yield b"," * bool(place)
            yield from _pieces(item)
        yield b"]"
    elif isinstance(value, Iterator):
        yield b"["
        for place, batch in enumerate(iter(lambda: list(islice(value, _BATCH)), [])):
            yield b"," * bool(place) + dumps(batch)[1:-1]
        yield b"]"
    else:
        yield dumps(value)
