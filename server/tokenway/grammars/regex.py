"""Regular expressions as trees: read, measured, and written for any grammar library."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import inf
from re import _parser  # type: ignore[attr-defined]
from typing import Any

Ranges = tuple[tuple[int, int], ...]
DEEPEST_NESTING = 32
LARGEST_COUNT = 1_000_000
_WIDE_STATE = 60
"""The cost of a state that takes letters, in the parts that `--max-schema-size` counts."""
_LAST = 0x10FFFF
LAST_ESCAPED = 0xFFFF
"""The libraries share no escape for a later character."""
LONGEST_UNROLLED = 128
"""xgrammar counts a longer repetition, and writes out a shorter one."""
_ESCAPE_CLASS_OR_BRACKET = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|[()]", re.DOTALL)
_CATEGORIES = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [
        (9, 13),
        (0x2000, 0x200A),
        *((ord(c), ord(c)) for c in " \xa0\u1680\u2028\u2029\u202f\u205f\u3000"),
    ],
}
_FEATURES = {
    **dict.fromkeys(("ASSERT", "ASSERT_NOT"), "a lookbehind, or one lookahead inside another"),
    "FAILURE": "a lookahead that always fails",
    "GROUPREF": "a backreference",
    "AT": "a word boundary, or an anchor that is not at an end",
}
_ESCAPES_OF_JAVASCRIPT = {
    **dict.fromkeys((r"bad escape \p", r"bad escape \P"), "a Unicode property"),
    r"bad escape \k": _FEATURES["GROUPREF"],
}
_GROUP_NAME = re.compile(r"(?<!\\)\(\?<\w+>")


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

_ANYTHING = Repeat(ANY, 0, None)


def parse(pattern: str, *, anchored: bool = False) -> Regex:
    r"""The whole strings that the pattern matches in, or with `anchored`, matches as a whole.

    The meaning is JSON Schema's, which is JavaScript's: `\d` and `\w` are ASCII, and a pattern
    matches anywhere in a string unless it is anchored.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = _parser.parse(_GROUP_NAME.sub("(?:", pattern))
    except (re.error, OverflowError) as error:
        if feature := _ESCAPES_OF_JAVASCRIPT.get(getattr(error, "msg", "")):
            raise UnsupportedPattern(f"it has {feature}") from None
        place = f" at character {error.pos}" if isinstance(error, re.error) else ""
        raise UnsupportedPattern(f"it is not a valid regular expression{place}") from None
    padding = Sequence(()) if anchored else _ANYTHING
    tree = restrict(
        _sequence(list(parsed), parsed.state.flags, padding, padding), lambda found: found
    )
    if tree is None:
        raise UnsupportedPattern("it matches nothing")
    return tree


def _sequence(
    parsed: list[Any], flags: int, before: Regex | None, after: Regex | None, at_start: bool = False
) -> Regex:
    """At an end of the pattern, `before` and `after` are what may be there if no anchor is."""
    if flags & re.MULTILINE:
        raise UnsupportedPattern("it has the flag `m`")
    while (before or at_start) and parsed and str(parsed[0][1]).startswith("AT_BEGINNING"):
        parsed, before, at_start = parsed[1:], None, True
    while after and parsed and str(parsed[-1][1]).startswith("AT_END"):
        parsed, after = parsed[:-1], None
    items = []
    for place, (kind, value) in enumerate(parsed):
        ends = (None if place else before, after if place == len(parsed) - 1 else None)
        items.append(_item(str(kind), value, flags, *ends, at_start))
        at_start = at_start and str(kind).startswith("ASSERT")
    return joined(*items) if items else before or after or Sequence(())


def _item(
    kind: str, value: Any, flags: int, before: Regex | None, after: Regex | None, at_start: bool
) -> Regex:
    item: Regex
    match kind, value:
        case "SUBPATTERN", (_, added, removed, inner):
            return _sequence(list(inner), (flags | added) & ~removed, before, after, at_start)
        case "BRANCH", (_, branches):
            return Choice(
                tuple(_sequence(list(b), flags, before, after, at_start) for b in branches)
            )
        case "MAX_REPEAT" | "MIN_REPEAT", (fewest, most, inner):
            most = None if most is _parser.MAXREPEAT else most
            if max(fewest, most or 0) > LARGEST_COUNT:
                raise UnsupportedPattern(f"it counts past {LARGEST_COUNT}")
            item = Repeat(_sequence(list(inner), flags, None, None), fewest, most)
        case "ASSERT" | "ASSERT_NOT", (1, inner):
            rest = _sequence(list(inner), flags, None, _ANYTHING, at_start)
            if looks_ahead(rest):
                raise UnsupportedPattern(f"it has {_FEATURES[kind]}")
            item = Ahead(rest, kind == "ASSERT_NOT")
        case "ANY", _:
            item = ANY if flags & re.DOTALL else ANY.without("\n\r\u2028\u2029")
        case "NOT_LITERAL", _:
            item = Characters.of(_cases(value, value, flags)).negated()
        case "LITERAL", _:
            item = Characters.of(_cases(value, value, flags))
        case "IN", _:
            item = _character_class(value, flags)
        case _:
            raise UnsupportedPattern(f"it has {_FEATURES.get(kind, 'an extension of Python')}")
    return joined(*filter(None, (before, item, after)))


def _cases(low: int, high: int, flags: int) -> list[tuple[int, int]]:
    """The range, and under the flag `i` the other case of its letters."""
    if not flags & re.IGNORECASE:
        return [(low, high)]
    if high > 127:
        raise UnsupportedPattern("it has the flag `i` and a character beyond ASCII")
    others = [ord(chr(code).swapcase()) for code in range(low, high + 1)]
    return [(low, high), *zip(others, others, strict=True)]


def _character_class(members: list[Any], flags: int) -> Characters:
    ranges: list[tuple[int, int]] = []
    for kind, value in members:
        if kind is _parser.CATEGORY:
            category = _CATEGORIES[str(value).rpartition("_")[2]]
            ranges += (
                Characters.of(category).negated().ranges if "_NOT_" in str(value) else category
            )
        elif kind is not _parser.NEGATE:
            low, high = value if kind is _parser.RANGE else (value, value)
            ranges += _cases(low, high, flags)
    is_negated = members[0][0] is _parser.NEGATE
    return Characters.of(ranges).negated() if is_negated else Characters.of(ranges)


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
    return 10 * states + wide * (_WIDE_STATE + 20 * variable)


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
