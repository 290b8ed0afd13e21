"""Regular expressions as trees, to be measured and written for any grammar library."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import inf

Ranges = tuple[tuple[int, int], ...]
DEEPEST_NESTING = 32
LARGEST_COUNT = 1_000_000
WIDE_STATE = 60
"""The cost of a state that takes letters, in the parts that `--max-schema-size` counts."""
_LAST = 0x10FFFF
LAST_ESCAPED = 0xFFFF
"""The libraries share no escape for a later character."""
LONGEST_UNROLLED = 128
"""xgrammar counts a longer repetition, and writes out a shorter one."""


class UnsupportedPattern(Exception):
    """The message says why, and never quotes the pattern."""


@dataclass(frozen=True, slots=True)
class Characters:
    """Any one character of the ranges, which are sorted and apart."""

    ranges: Ranges

    @classmethod
    def of(cls, ranges: Iterable[tuple[int, int]]) -> "Characters":
        return cls(_complement(_complement(ranges)))

    def __contains__(self, character: str) -> bool:
        return any(low <= ord(character) <= high for low, high in self.ranges)

    def negated(self) -> "Characters":
        return Characters(_complement(self.ranges))

    def without(self, characters: Iterable[str]) -> "Characters":
        return Characters(_complement([*_complement(self.ranges), *_singles(characters)]))


@dataclass(frozen=True, slots=True)
class Sequence:
    items: tuple["Regex", ...]


@dataclass(frozen=True, slots=True)
class Choice:
    items: tuple["Regex", ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    item: "Regex"
    fewest: int
    most: int | None


@dataclass(frozen=True, slots=True)
class Ahead:
    """The whole rest of the string matches the item, or does not. No grammar library reads it."""

    item: "Regex"
    is_negated: bool = False


@dataclass(frozen=True, slots=True)
class Reference:
    """To a rule of a grammar."""

    name: str


Regex = Characters | Sequence | Choice | Repeat | Ahead | Reference


def _singles(characters: Iterable[str]) -> list[tuple[int, int]]:
    return [(ord(character), ord(character)) for character in characters]


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Surrogates are no text, so they are in no set."""
    gaps, start = [], 0
    for low, high in sorted([*ranges, (0xD800, 0xDFFF), (_LAST + 1, _LAST + 1)]):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


ANY = Characters(_complement(()))
_ESCAPE_CLASS_OR_BRACKET = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|[()]", re.DOTALL)


def nesting(pattern: str) -> int:
    """Found without recursion, so that it can be asked before parsing."""
    depth = deepest = 0
    for found in _ESCAPE_CLASS_OR_BRACKET.findall(pattern):
        depth += (found == "(") - (found == ")")
        deepest = max(deepest, depth)
    return deepest


def restrict(tree: Regex, change: Callable[[Characters], Regex]) -> Regex | None:
    """Replaces every set of characters, and drops what then cannot match. None if nothing can."""
    match tree:
        case Characters():
            changed = change(tree)
            return None if changed in (Characters(()), Choice(())) else changed
        case Repeat(item, fewest, most):
            if most == 0 or (kept := restrict(item, change)) in (None, Sequence(())):
                return Sequence(()) if fewest == 0 or kept else None
            return Repeat(kept or item, fewest, most)
        case Sequence(items) | Choice(items):
            left = tuple(filter(None, (restrict(item, change) for item in items)))
            is_possible = len(left) == len(items) if isinstance(tree, Sequence) else left
            return type(tree)(left) if is_possible else None
    return tree


def joined(*items: Regex) -> Regex:
    flat = [i for item in items for i in (item.items if isinstance(item, Sequence) else [item])]
    return flat[0] if len(flat) == 1 else Sequence(tuple(flat))


def nodes(tree: Regex) -> Iterator[Regex]:
    pending = [tree]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, Sequence | Choice):
            pending += node.items
        elif isinstance(node, Repeat):
            pending.append(node.item)


def looks_ahead(tree: Regex) -> bool:
    return any(isinstance(node, Ahead) for node in nodes(tree))


def without_lookaheads(tree: Regex) -> Regex:
    match tree:
        case Sequence(items) | Choice(items):
            return type(tree)(tuple(map(without_lookaheads, items)))
        case Repeat(item, fewest, most):
            return Repeat(without_lookaheads(item), fewest, most)
    return Sequence(()) if isinstance(tree, Ahead) else tree


def without_long_counts(tree: Regex) -> Regex:
    """It matches at least what the tree does. A long count costs xgrammar 10 ms for each token."""
    match tree:
        case Sequence(items) | Choice(items):
            return type(tree)(tuple(map(without_long_counts, items)))
        case Repeat(item, fewest, most):
            if (most or fewest) > LONGEST_UNROLLED:
                fewest, most = min(fewest, 1), None
            return Repeat(without_long_counts(item), fewest, most)
    return tree


def lengths(tree: Regex) -> tuple[int, float]:
    """Those of the shortest and the longest string that it matches."""
    match tree:
        case Repeat(item, fewest, most):
            shortest, longest = lengths(item)
            return shortest * fewest, longest and longest * (inf if most is None else most)
        case Sequence(items):
            found = list(map(lengths, items))
            return sum(low for low, _ in found), sum(high for _, high in found)
        case Choice(items):
            found = list(map(lengths, items))
            return min(low for low, _ in found), max(high for _, high in found)
    return 1, 1


def within(tree: Regex, fewest: int, most: float) -> Regex | None:
    """The tree under a limit on its length, if one repeated set of characters decides that."""
    shortest, longest = lengths(tree)
    if fewest <= shortest and longest <= most:
        return tree
    match tree:
        case Repeat(Characters() as item, _, _):
            high = min(longest, most)
            return Repeat(item, max(shortest, fewest), None if high == inf else int(high))
        case Sequence(items):
            spans = list(map(lengths, items))
            free = [place for place, (low, high) in enumerate(spans) if low < high]
            if len(free) == 1:
                place, fixed = free[0], shortest - spans[free[0]][0]
                own = within(items[place], fewest - fixed, most - fixed)
                return own and Sequence((*items[:place], own, *items[place + 1 :]))
    return None


def sets_in(tree: Regex) -> set[Characters]:
    return {node for node in nodes(tree) if isinstance(node, Characters)}


def literal(text: str) -> Regex:
    return Sequence(tuple(Characters.of(_singles(character)) for character in text))


def source(tree: Regex) -> str:
    """In the syntax that Python, xgrammar and llguidance share. It has no anchors."""
    match tree:
        case Characters(ranges):
            return f"[{''.join(_range(low, high) for low, high in ranges)}]"
        case Sequence(items):
            return "".join(map(source, items))
        case Choice(items):
            return f"(?:{'|'.join(map(source, items))})"
        case Repeat(item, fewest, most):
            inner = source(item) if isinstance(item, Characters | Choice) else f"(?:{source(item)})"
            return f"{inner}{{{fewest},{'' if most is None else most}}}"
    raise TypeError("Lookaheads and references have to be resolved first.")


def _range(low: int, high: int) -> str:
    def spell(code: int) -> str:
        # xgrammar makes a slower kind of rule from a pattern that is not ASCII.
        is_plain = code > LAST_ESCAPED or (code < 0x80 and chr(code).isalnum())
        return chr(code) if is_plain else f"\\u{code:04x}"

    return spell(low) if low == high else f"{spell(low)}-{spell(high)}"


def cost(tree: Regex) -> int:
    """Roughly in proportion to xgrammar's time to compile it.

    It tries the vocabulary in every state that takes letters, and follows every state that can be
    reached at once, which is about one for each such part of variable length.
    """
    states, wide, variable = _measure(tree)
    return 10 * states + wide * (WIDE_STATE + 20 * variable)


def _measure(tree: Regex) -> tuple[int, int, int]:
    match tree:
        case Characters():
            return 1, int(sum(letter in tree for letter in "aeinst") > 2), 0
        case Repeat(item, fewest, most):
            states, wide, variable = _measure(item)
            times = max(1, fewest if most is None else most)
            if isinstance(item, Characters):
                times = min(times, LONGEST_UNROLLED)
            return states * times, wide * times, variable * times + bool(wide and fewest != most)
        case Sequence(items) | Choice(items):
            states, wide, variable = map(sum, zip((0, 0, 0), *map(_measure, items), strict=True))
            return states, wide, variable + bool(wide and isinstance(tree, Choice))
    return 0, 0, 0
