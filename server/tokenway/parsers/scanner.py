"""The scanner that all parsers share.

A parser is a generator that reads as if it had the whole output: `yield from self.until(...)`
pauses until enough text has arrived. Text that may be the start of a marker is held back.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import NamedTuple, TypeVar

from tokenway.parsers.output import Output
from tokenway.tokens.patterns import any_of, prefixes
from tokenway.tokens.vocabulary import Vocabulary

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

LONGEST_NAME = 256


class Ended(Exception):
    """The output ended before the awaited marker."""


class Malformed(Exception):
    """The output does not follow the format. The offending text has not been consumed."""


class _Markers(NamedTuple):
    whole: re.Pattern[str]
    or_partial: re.Pattern[str]
    """Group 1 is the beginning of a marker at the very end."""
    spellings: dict[str, str]


@lru_cache(maxsize=512)
def _compile(vocabulary: Vocabulary, markers: tuple[str, ...]) -> _Markers:
    spellings = {vocabulary.to_symbols(marker): marker for marker in markers}
    whole = any_of(spellings)
    partial = any_of(prefixes(spellings))
    return _Markers(re.compile(whole), re.compile(rf"({partial})\Z|{whole}"), spellings)


class Scanner(ABC):
    def __init__(self, out: Output) -> None:
        self.out = out
        self.unclaimed: list[str] = []
        """What was consumed since text last went to a sink, should it need to be given back."""
        self.ended = False
        self.cut_off = False
        self._buffer = ""
        self._steps = self._run()

    @abstractmethod
    def parse(self) -> Reading[None]:
        """Reads the whole output. The reading methods raise `Ended` when it runs out."""

    def feed(self, text: str) -> None:
        self._buffer += text
        next(self._steps, None)

    def finish(self, *, cut_off: bool) -> None:
        self.ended, self.cut_off = True, cut_off
        next(self._steps, None)

    def _run(self) -> Reading[None]:
        try:
            try:
                yield from self.parse()
            except Malformed:
                self.out.flag("format")
            self.out.content(self.give_back())
            yield from self.until(into=self.out.content)
        except Ended:
            self.out.content(self.give_back())

    def give_back(self) -> str:
        text = "".join(self.unclaimed)
        self.unclaimed.clear()
        return text

    def until(self, *markers: str, into: Sink | None = None, consume: bool = True) -> Reading[str]:
        """Passes text to `into` as it arrives, and returns the marker that ends it."""
        patterns = _compile(self.out.vocabulary, markers)
        unclaimed = self.unclaimed
        while True:
            text = self._buffer
            found = (patterns.whole if self.ended else patterns.or_partial).search(text)
            if found:
                text, self._buffer = text[: found.start()], text[found.start() :]
            else:
                self._buffer = ""
            if text:
                if into is None:
                    unclaimed.append(text)
                else:
                    unclaimed.clear()
                    into(text)
            if found and not found.lastindex:
                return self._take(found[0], patterns) if consume else patterns.spellings[found[0]]
            if self.ended:
                raise Ended
            yield

    def expect(self, *markers: str) -> Reading[str]:
        """Skips whitespace and returns the marker that comes next, or raises `Malformed`."""
        patterns = _compile(self.out.vocabulary, markers)
        while True:
            yield from self.peek()
            found = patterns.or_partial.match(self._buffer)
            if not found:
                raise Malformed
            if not found.lastindex:
                return self._take(found[0], patterns)
            if self.ended:
                if whole := patterns.whole.match(self._buffer):
                    return self._take(whole[0], patterns)
                self.unclaimed.append(self._buffer)
                self._buffer = ""
                raise Ended
            yield

    def accept(self, *markers: str) -> Reading[str | None]:
        """Consumes a marker if it comes at once. Whitespace is not skipped."""
        patterns = _compile(self.out.vocabulary, markers)
        while True:
            found = (patterns.whole if self.ended else patterns.or_partial).match(self._buffer)
            if found and not found.lastindex:
                return self._take(found[0], patterns)
            if self.ended or (self._buffer and not found):
                return None
            yield

    def skip(self, *markers: str) -> Reading[str | None]:
        """Like `expect`, but where no marker comes, nothing is consumed."""
        start = len(self.unclaimed)
        try:
            return (yield from self.expect(*markers))
        except (Malformed, Ended):
            self.rewind(start)
            return None

    def rewind(self, start: int = 0) -> None:
        """Has `unclaimed[start:]` read again."""
        self._buffer = "".join(self.unclaimed[start:]) + self._buffer
        del self.unclaimed[start:]

    def peek(self) -> Reading[str]:
        """Skips whitespace and returns the next character without consuming it."""
        while True:
            rest = self._buffer.lstrip()
            if skipped := self._buffer[: len(self._buffer) - len(rest)]:
                self.unclaimed.append(skipped)
            self._buffer = rest
            if rest:
                return rest[0]
            if self.ended:
                raise Ended
            yield

    def read_name(self, *markers: str) -> Reading[tuple[str, str]]:
        """A short text and the marker after it. Raises `Malformed` rather than wait for long."""
        start = len(self.unclaimed)
        steps = self.until(*markers)
        while True:
            try:
                next(steps)
            except StopIteration as done:
                return "".join(self.unclaimed[start:-1]), done.value
            if sum(map(len, self.unclaimed[start:])) > LONGEST_NAME:
                raise Malformed
            yield

    def drop_cut_marker(self, *markers: str) -> None:
        """At the end of the output, forgets held text that is surely the start of a marker."""
        if self._buffer in prefixes(map(self.out.vocabulary.to_symbols, markers)):
            self._buffer = self._buffer if self._buffer.isascii() else ""

    def is_control(self, marker: str) -> bool:
        """Whether the marker holds a control token, so that no text can pass for it."""
        return bool(self.out.vocabulary.control_pattern.search(marker))

    def _take(self, text: str, patterns: _Markers) -> str:
        self._buffer = self._buffer[len(text) :]
        self.unclaimed.append(text)
        return patterns.spellings[text]
