"""What an output may look like, in terms that every engine's grammar library can express.

Control strings inside a plain string or a marker stand for their tokens. Text from the model may
spell one too, with its token or without, except where a marker rules that out.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, slots=True)
class Literal:
    """Text from the request, such as a name."""

    text: str


@dataclass(frozen=True, slots=True)
class Pattern:
    regex: str


@dataclass(frozen=True, slots=True)
class JsonValue:
    schema: dict[str, Any]
    """In the plain form of `grammars/plain.py`."""


@dataclass(frozen=True, slots=True)
class Until:
    """Any text, up to and including the marker."""

    marker: str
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
    """A part that is written once however often it is used. Its body may refer to it.

    A `JsonValue` inside it is no list or object.
    """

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


def keeping_out(grammar: Grammar, marker: str) -> Grammar:
    """Rules the marker out of the grammar's free text, but not out of the values in its calls."""

    def of_text(item: Grammar) -> Grammar:
        if isinstance(item, Until):
            return replace(item, without=(*item.without, marker))
        return Without((*item.markers, marker)) if isinstance(item, Without) else item

    if not (marker := marker.strip()):
        return grammar
    if isinstance(grammar, OneOf):
        return OneOf(tuple(keeping_out(item, marker) for item in grammar.items))
    if isinstance(grammar, Series):
        return Series(tuple(map(of_text, grammar.items)))
    return of_text(grammar)


def nodes_of(grammar: Grammar) -> Iterator[Grammar]:
    """Each of them once, and without recursion, since rules can lead arbitrarily deep."""
    seen, pending = set(), [grammar]
    while pending:
        if id(node := pending.pop()) not in seen:
            seen.add(id(node))
            pending += parts_of(node)
            yield node


def named_rules(grammar: Grammar) -> dict[Rule, str]:
    rules = (node for node in nodes_of(grammar) if isinstance(node, Rule))
    return {rule: f"rule{number}" for number, rule in enumerate(rules)}


def parts_of(grammar: Grammar) -> tuple[Grammar, ...]:
    match grammar:
        case Series(items) | OneOf(items):
            return items
        case Maybe(item) | Many(item) | Rule(item):
            return (item,)
    return ()
