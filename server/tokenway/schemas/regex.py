r"""Regular expressions as trees, so that each can be measured and written for any grammar library.

The meaning is JSON Schema's, which is JavaScript's: `\d` and `\w` are ASCII, and a pattern matches
anywhere in a string unless it is anchored.
"""

import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from re import _parser  # type: ignore[attr-defined]
from typing import Any

Ranges = tuple[tuple[int, int], ...]
DEEPEST_NESTING = 32
LARGEST_COUNT = 1_000_000
WIDE_STATE = 60
"""The cost of a state that takes letters, in the parts that `--max-schema-size` counts."""
_LAST = 0x10FFFF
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


Regex = Characters | Sequence | Choice | Repeat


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
_CATEGORIES = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [(9, 13), (0x2000, 0x200A), *_singles(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000")],
}
_FEATURES = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "AT": "a word boundary, or an anchor that is not at an end",
    "SUBPATTERN": "a flag",
}
_ESCAPE_CLASS_OR_BRACKET = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|[()]", re.DOTALL)
_GROUP_NAME = re.compile(r"(?<!\\)\(\?<\w+>")


def nesting(pattern: str) -> int:
    """Found without recursion, so that it can be asked before parsing."""
    depth = deepest = 0
    for found in _ESCAPE_CLASS_OR_BRACKET.findall(pattern):
        depth += (found == "(") - (found == ")")
        deepest = max(deepest, depth)
    return deepest


def parse(pattern: str, *, anchored: bool = False) -> Regex:
    """The whole strings that the pattern matches in, or with `anchored`, matches as a whole."""
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = _parser.parse(_GROUP_NAME.sub("(?:", pattern))
    except (re.error, OverflowError) as error:
        place = f" at character {error.pos}" if isinstance(error, re.error) else ""
        raise UnsupportedPattern(f"it is not a valid regular expression{place}") from None
    if parsed.state.flags != re.UNICODE:
        raise UnsupportedPattern("it has a flag")
    tree = restrict(_sequence(list(parsed), not anchored, not anchored), lambda found: found)
    if tree is None:
        raise UnsupportedPattern("it matches nothing")
    return tree


def _sequence(parsed: list[Any], is_first: bool, is_last: bool) -> Regex:
    """`is_first` and `is_last` say that an end of the string is still to be accounted for."""
    while is_first and parsed and str(parsed[0][1]).startswith("AT_BEGINNING"):
        parsed, is_first = parsed[1:], False
    while is_last and parsed and str(parsed[-1][1]).startswith("AT_END"):
        parsed, is_last = parsed[:-1], False
    if not parsed:
        return _ANYTHING if is_first or is_last else Sequence(())
    items = [
        _item(str(kind), value, is_first and place == 0, is_last and place == len(parsed) - 1)
        for place, (kind, value) in enumerate(parsed)
    ]
    return Sequence(tuple(items)) if len(items) > 1 else items[0]


def _item(kind: str, value: Any, is_first: bool, is_last: bool) -> Regex:
    item: Regex
    match kind, value:
        case "SUBPATTERN", (_, 0, 0, inner):
            return _sequence(list(inner), is_first, is_last)
        case "BRANCH", (_, branches):
            return Choice(tuple(_sequence(list(inner), is_first, is_last) for inner in branches))
        case "MAX_REPEAT" | "MIN_REPEAT", (fewest, most, inner):
            most = None if most is _parser.MAXREPEAT else most
            if max(fewest, most or 0) > LARGEST_COUNT:
                raise UnsupportedPattern(f"it counts past {LARGEST_COUNT}")
            item = Repeat(_sequence(list(inner), False, False), fewest, most)
        case "ANY", _:
            item = ANY.without("\n\r\u2028\u2029")
        case "NOT_LITERAL", _:
            item = ANY.without(chr(value))
        case "LITERAL", _:
            item = Characters.of([(value, value)])
        case "IN", _:
            item = _character_class(value)
        case _:
            raise UnsupportedPattern(f"it has {_FEATURES.get(kind, 'an extension of Python')}")
    if is_first or is_last:
        return Sequence((*[_ANYTHING] * is_first, item, *[_ANYTHING] * is_last))
    return item


def _character_class(members: list[Any]) -> Characters:
    ranges: list[tuple[int, int]] = []
    for kind, value in members:
        if kind is _parser.CATEGORY:
            category = _CATEGORIES[str(value).rpartition("_")[2]]
            ranges += _complement(category) if "_NOT_" in str(value) else category
        elif kind is not _parser.NEGATE:
            ranges.append(value if kind is _parser.RANGE else (value, value))
    is_negated = members[0][0] is _parser.NEGATE
    return Characters(_complement(ranges)) if is_negated else Characters.of(ranges)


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


def _range(low: int, high: int) -> str:
    def spell(code: int) -> str:
        return chr(code) if code > 0xFF or chr(code).isalnum() else f"\\u{code:04x}"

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
