"""A regular expression for many literal strings."""

import re
from collections.abc import Iterable
from itertools import groupby
from os.path import commonprefix


def any_of(strings: Iterable[str]) -> str:
    """Matches the longest of the strings. Shared prefixes are tried once, not once per string."""
    ordered = sorted(set(strings))
    if not ordered:
        return "(?!)"
    stem = commonprefix(ordered)
    if len(ordered) == 1:
        return re.escape(stem)
    rests = [string[len(stem) :] for string in ordered]
    branches = [any_of(group) for first, group in groupby(rests, lambda rest: rest[:1]) if first]
    return f"{re.escape(stem)}(?:{'|'.join(branches)}){'' if rests[0] else '?'}"


def prefixes(strings: Iterable[str]) -> set[str]:
    """Every beginning of the strings that is neither empty nor the whole."""
    return {string[:end] for string in strings for end in range(1, len(string))}
