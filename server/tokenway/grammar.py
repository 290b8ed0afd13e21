"""What an output may look like, in terms that every engine's grammar library can express.

Control strings inside a literal or a marker stand for their tokens.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Pattern:
    regex: str


@dataclass(frozen=True, slots=True)
class JsonValue:
    schema: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Until:
    """Any text, up to and including the marker."""

    marker: str


@dataclass(frozen=True, slots=True)
class Without:
    """Any text that holds none of the markers."""

    markers: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Series:
    items: tuple["Grammar", ...]


@dataclass(frozen=True, slots=True)
class OneOf:
    items: tuple["Grammar", ...]


@dataclass(frozen=True, slots=True)
class Maybe:
    item: "Grammar"


@dataclass(frozen=True, slots=True)
class Many:
    """The item any number of times, or not at all."""

    item: "Grammar"


Grammar = str | Pattern | JsonValue | Until | Without | Series | OneOf | Maybe | Many


def series(*items: Grammar) -> Grammar:
    kept = tuple(item for item in items if item != "")
    return Series(kept) if len(kept) > 1 else kept[0] if kept else ""


def one_of(*items: Grammar) -> Grammar:
    return OneOf(items) if len(items) > 1 else items[0]
