"""What an output may look like, in terms that every engine's grammar library can express.

Control strings inside a plain string or a marker stand for their tokens. Nothing else matches a
control token, except a thought.
"""

from dataclasses import dataclass
from typing import Any

from tokenway.core.errors import InvalidRequest


@dataclass(frozen=True, slots=True)
class Literal:
    """Text from the request, such as a name. It must not hold a control string."""

    text: str


@dataclass(frozen=True, slots=True)
class Pattern:
    regex: str


@dataclass(frozen=True, slots=True)
class JsonValue:
    schema: dict[str, Any]
    """In the plain form of `schemas.plain`."""


@dataclass(frozen=True, slots=True)
class Until:
    """Any text, up to and including the marker."""

    marker: str
    shortest: int = 0
    longest: int | None = None
    """The characters of the text."""
    without: tuple[str, ...] = ()
    """Other markers that the text cannot hold."""


@dataclass(frozen=True, slots=True)
class Thought:
    """Any tokens, control tokens too, up to and including the marker."""

    marker: str
    without: tuple[str, ...] = ()
    """Control strings that it cannot hold."""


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
    """The item any number of times, or not at all, unless the counts say otherwise."""

    item: "Grammar"
    fewest: int = 0
    most: int | None = None


@dataclass(eq=False, slots=True)
class Rule:
    """A part that is written once however often it is used. Its body may refer to it."""

    body: "Grammar" = ""


Text = str | Literal | Pattern | JsonValue | Until | Thought | Without
Grammar = Text | Series | OneOf | Maybe | Many | Rule


def series(*items: Grammar) -> Grammar:
    kept = tuple(item for item in items if item != "")
    return Series(kept) if len(kept) > 1 else kept[0] if kept else ""


def one_of(*items: Grammar) -> Grammar:
    return OneOf(items) if len(items) > 1 else items[0]


def maybe(item: Grammar) -> Grammar:
    return "" if item == "" else Maybe(item)


def not_spellable(control: str) -> InvalidRequest:
    return InvalidRequest(
        f"A tool's `name`, or a name or `enum` value of its parameters, holds {control!r}. That is "
        "a control token of this model, which a call cannot spell.",
        "tools",
    )
