"""The scanner that all parsers share.

A parser is a generator that reads as if it had the whole output: `yield from self.until(...)`
pauses until enough text has arrived. Text that may be the start of a marker is held back.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Generator
from functools import lru_cache
from typing import NamedTuple, TypeVar

from tokenway.parsers.arguments import Doubt
from tokenway.parsers.output import Output, PlainText, Write
from tokenway.tokens.patterns import any_of, prefixes
from tokenway.tokens.vocabulary import Vocabulary

T = TypeVar("T")
Reading = Generator[None, None, T]

LONGEST_NAME = 256
_SPACE = re.compile(r"\s*")
_PIECE = 256


class Ended(Exception):
    """The output ended before the awaited marker."""


class Malformed(Exception):
    """The output does not follow the format. The offending text has not been consumed."""


class _Markers(NamedTuple):
    whole: re.Pattern[str]
    or_partial: re.Pattern[str]
    """Group 1 is the beginning of a marker at the very end."""
    spellings: dict[str, str]
    firsts: frozenset[str]


@lru_cache(maxsize=512)
def _compile(vocabulary: Vocabulary, markers: tuple[str, ...]) -> _Markers:
    spellings = {vocabulary.to_symbols(marker): marker for marker in markers}
    whole = any_of(spellings)
    partial = any_of(prefixes(spellings))
    firsts = frozenset(spelling[:1] for spelling in spellings)
    return _Markers(re.compile(whole), re.compile(rf"({partial})\Z|{whole}"), spellings, firsts)


class Scanner(ABC):
    def __init__(self, out: Output) -> None:
        self.out = out
        self.unclaimed: list[str] = []
        """What was consumed since text was last passed on, should it need to be given back."""
        self.ended = False
        self.cut_off = False
        self._buffer, self._at, self._fed = "", 0, 0
        self._passing_on: tuple[Write, frozenset[str]] | None = None
        """While `until` waits and holds nothing: where text goes, and how its markers start."""
        self._tape: list[str] | None = None
        self._steps = self._run()

    @abstractmethod
    def parse(self) -> Reading[None]:
        """Reads the whole output. The reading methods raise `Ended` when it runs out."""

    def feed(self, text: str) -> None:
        self._append(text)
        next(self._steps, None)

    def _append(self, text: str) -> None:
        self._buffer, self._at = self._buffer[self._at :] + text, 0
        self._fed += len(text)
        if self._tape is not None:
            self._tape.append(text)

    def start_tape(self) -> None:
        """Keeps all text from the start of `unclaimed` on, wherever it is passed on to."""
        self._tape = [*self.unclaimed, self._buffer[self._at :]]

    def stop_tape(self) -> str:
        """As much of that text as has been consumed."""
        text, self._tape = "".join(self._tape or ()), None
        return text[: len(text) - len(self._buffer) + self._at]

    def plain_text(self) -> PlainText | None:
        sees_all = type(self).feed is not Scanner.feed or self._tape is not None
        if self._passing_on is None or self.unclaimed or sees_all:
            return None
        return self._plain_text_for(*self._passing_on)

    def _plain_text_for(self, write: Write, watched: frozenset[str]) -> PlainText | None:
        return self.out.plain_text(write, watched)

    @property
    def position(self) -> int:
        """How many characters have been consumed."""
        return self._fed - len(self._buffer) + self._at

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

    def slip(self, kind: str) -> None:
        """Reports a repair, which may have misread where something ends."""
        self.out.flag(kind)

    def tolerate(self, kind: str) -> None:
        """For a repair so usual that it is reported only where none may be made."""
        if not self.out.repairs:
            self.slip(kind)

    def doubt(self, doubt: Doubt) -> None:
        """Notes a guess at the value that is being read. Only a call has a use for that."""
        return

    def spell_value(self, text: str) -> str:
        """Part of a value, with its control tokens spelled."""
        return self.out.vocabulary.from_symbols(text)

    def until(
        self, *markers: str, into: Write | None = None, consume: bool = True, claim: bool = True
    ) -> Reading[str]:
        """Passes text to `into` as it arrives, and returns the marker that ends it.

        Without `claim`, the text also stays in `unclaimed`.
        """
        patterns = _compile(self.out.vocabulary, markers)
        unclaimed, is_quoted = self.unclaimed, False
        while True:
            buffer, at = self._buffer, self._at
            pattern = patterns.whole if self.ended else patterns.or_partial
            found = pattern.search(buffer, at + is_quoted)
            self._at = found.start() if found else len(buffer)
            if text := buffer[at : self._at]:
                if into and claim:
                    unclaimed.clear()
                else:
                    unclaimed.append(text)
                if into:
                    into(text)
            if is_quoted := bool(found) and self.out.string_reader not in (None, self):
                continue
            if found and not found.lastindex:
                return self._take(found[0], patterns) if consume else patterns.spellings[found[0]]
            if self.ended:
                raise Ended
            self._passing_on = (into, patterns.firsts) if into and claim and not found else None
            yield
            self._passing_on = None

    def as_string(self, reading: Reading[T]) -> Reading[T]:
        """Under a grammar, a string may spell the markers of the scanners that feed this one."""
        out, before = self.out, self.out.string_reader
        if not out.may_drift:
            out.string_reader = self
        try:
            return (yield from reading)
        finally:
            out.string_reader = before

    def expect(self, *markers: str) -> Reading[str]:
        """Skips whitespace and returns the marker that comes next, or raises `Malformed`."""
        patterns = _compile(self.out.vocabulary, markers)
        while True:
            yield from self.peek()
            found = patterns.or_partial.match(self._buffer, self._at)
            if not found:
                raise Malformed
            if not found.lastindex:
                return self._take(found[0], patterns)
            if self.ended:
                if whole := patterns.whole.match(self._buffer, self._at):
                    return self._take(whole[0], patterns)
                self.consume(len(self._buffer) - self._at)
                raise Ended
            yield

    def accept(self, *markers: str) -> Reading[str | None]:
        """Consumes a marker if it comes at once. Whitespace is not skipped."""
        patterns = _compile(self.out.vocabulary, markers)
        while True:
            pattern = patterns.whole if self.ended else patterns.or_partial
            found = pattern.match(self._buffer, self._at)
            if found and not found.lastindex:
                return self._take(found[0], patterns)
            if self.ended or (self._at < len(self._buffer) and not found):
                return None
            yield

    def skip(self, *markers: str) -> Reading[str | None]:
        """Like `expect`, but where no marker comes, nothing is consumed."""
        return self.optional(self.expect(*markers))

    def look(self, *markers: str) -> Reading[str | None]:
        """Like `skip`, but nothing is consumed."""
        return self.ahead(self.expect(*markers))

    def optional(self, reading: Reading[T]) -> Reading[T | None]:
        """None, with nothing consumed, if the reading fails. It must pass no text on."""
        start = len(self.unclaimed)
        try:
            return (yield from reading)
        except (Malformed, Ended):
            self.rewind(start)
            return None

    def ahead(self, reading: Reading[T]) -> Reading[T | None]:
        """Like `optional`, but nothing is consumed."""
        start = len(self.unclaimed)
        found = yield from self.optional(reading)
        self.rewind(start)
        return found

    def is_at_end(self) -> Reading[bool]:
        """Whether only whitespace is left."""
        return (yield from self.ahead(self.peek())) is None

    def rewind(self, start: int = 0) -> None:
        """Has `unclaimed[start:]` read again."""
        text = "".join(self.unclaimed[start:])
        del self.unclaimed[start:]
        if self._buffer.endswith(text, 0, self._at):
            self._at -= len(text)
        else:
            self._buffer, self._at = text + self._buffer[self._at :], 0

    def consume(self, length: int) -> str:
        """The next characters, as far as they have arrived."""
        text = self._buffer[self._at : self._at + length]
        self._at += len(text)
        self.unclaimed.append(text)
        return text

    def peek(self) -> Reading[str]:
        """Skips whitespace and returns the next character without consuming it."""
        while True:
            if (space := _SPACE.match(self._buffer, self._at)) and space[0]:
                self.consume(len(space[0]))
            if self._at < len(self._buffer):
                return self._buffer[self._at]
            if self.ended:
                raise Ended
            yield

    def read_character(self) -> Reading[str]:
        while self._at == len(self._buffer):
            if self.ended:
                raise Ended
            yield
        return self.consume(1)

    def read_name(self, *markers: str) -> Reading[tuple[str, str]]:
        """A short text and the marker after it. Raises `Malformed` rather than wait for long."""
        start, limit = len(self.unclaimed), self.position + LONGEST_NAME

        def check_length(_: str) -> None:
            if self.position > limit:
                raise Malformed

        marker = yield from self.until(*markers, into=check_length, claim=False)
        return "".join(self.unclaimed[start:-1]), marker

    def lend(self, other: "Scanner", reading: Reading[None]) -> Reading[None]:
        """Runs a reading of another scanner on the text that comes next here."""
        for _ in reading:
            while self._at == len(self._buffer) and not self.ended:
                yield
            other._append(self.consume(_PIECE))
            other.ended = self.ended and self._at == len(self._buffer)
            other.cut_off = other.ended and self.cut_off

    def drop_cut_marker(self, *markers: str) -> None:
        """At the end of the output, forgets held text that is surely the start of a marker."""
        held = self._buffer[self._at :]
        if not held.isascii() and held in prefixes(map(self.out.vocabulary.to_symbols, markers)):
            self._buffer, self._at = "", 0

    def is_control(self, marker: str) -> bool:
        """Whether the marker holds a control token, so that no text can pass for it."""
        return bool(self.out.vocabulary.control_pattern.search(marker))

    def _take(self, text: str, patterns: _Markers) -> str:
        self._at += len(text)
        self.unclaimed.append(text)
        return patterns.spellings[text]
