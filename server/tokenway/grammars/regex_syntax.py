r"""Reads a regular expression into a tree.

The meaning is JSON Schema's, which is JavaScript's: `\d` and `\w` are ASCII, and a pattern matches
anywhere in a string unless it is anchored.
"""

import re
import warnings
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from tokenway.grammars.regex import (
    ANY,
    LARGEST_COUNT,
    Ahead,
    Characters,
    Choice,
    Regex,
    Repeat,
    Sequence,
    UnsupportedPattern,
    joined,
    looks_ahead,
    restrict,
)

_ANYTHING = Repeat(ANY, 0, None)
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


def parse(pattern: str, *, anchored: bool = False) -> Regex:
    """The whole strings that the pattern matches in, or with `anchored`, matches as a whole."""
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
