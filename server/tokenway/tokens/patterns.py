"""Searching for many literal strings at once."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from os.path import commonprefix

SLICE = 1 << 19
"""Characters searched in one go. A search keeps the GIL, and with it the event loop waiting."""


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


class Splitter:
    """Splits a text at literal strings, as `re.split` with one group would."""

    _MOST_PASSES = 4

    def __init__(self, strings: Iterable[str], single_suffix: str = "") -> None:
        """`single_suffix` is a pattern that must follow a string of one character."""
        strings = list(strings)
        self.longest = max(map(len, strings), default=0)
        groups = [list(group) for _, group in groupby(sorted(strings), lambda string: string[0])]
        sources = [
            any_of(group)
            if len(group[0]) > 1
            else f"{any_of(group[1:])}|{re.escape(group[0])}{single_suffix}"
            for group in groups
        ]
        self._all = re.compile(f"({'|'.join(sources) or '(?!)'})")
        # `re` searches for one first character many times faster than for any of several.
        is_worth_it = 1 < len(sources) <= self._MOST_PASSES
        self._passes = [re.compile(source) for source in sources] if is_worth_it else []

    def runs(self, text: str) -> Iterator[list[str]]:
        """`split` in several lists, each of which but the last ends with a string and no text."""
        if len(text) <= SLICE:
            yield self.split(text)
            return
        done = position = 0
        while position < len(text):
            end = position + SLICE
            pieces: list[str] = []
            for found in self._all.finditer(text, position, end + self.longest + 1):
                if found.start() < end:
                    pieces += (text[done : found.start()], found[0])
                    done = found.end()
            if pieces:
                yield [*pieces, ""]
            position = max(end, done)
        yield [text[done:]]

    def seams(self, text: str, start: int, end: int) -> Iterator[re.Match[str]]:
        """Strings that `split` is sure to find, whatever is before them. The last comes first."""
        for found in reversed(list(self._all.finditer(text, start, end))):
            at = found.start()
            earlier = (self._all.match(text, at - back) for back in range(1, self.longest))
            if not any(other and other.start() < at < other.end() for other in earlier):
                yield from filter(None, [self._all.match(text, at)])

    def split(self, text: str) -> list[str]:
        if not self._passes:
            return self._all.split(text)
        pieces: list[str] = []
        position = 0
        for start, end in sorted([m.span() for one in self._passes for m in one.finditer(text)]):
            if start < position:  # Two strings overlap, and only one search can say which wins.
                return self._all.split(text)
            pieces += (text[position:start], text[start:end])
            position = end
        return [*pieces, text[position:]]
