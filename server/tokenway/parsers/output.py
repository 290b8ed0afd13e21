"""Where parsers put what they find. It applies the rules that hold for every format."""

import re
import secrets
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from tokenway.core.events import CallArguments, CallStart, Content, Event, Reasoning, TextKind
from tokenway.tokens.vocabulary import Vocabulary

Write = Callable[[str], None]
"""Takes the next piece of a text."""
Bound = Literal["json", "text"] | None
"""What a grammar holds the content to."""
_QUOTING = re.compile(r'\\.?|"', re.DOTALL)

_union = lru_cache(256)(frozenset[str].union)
"""Streams then share a set, which stays in the processor's cache."""


class StopStrings:
    """Finds stop strings in text that arrives in pieces."""

    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        self._stops = stops
        self._include = include
        self.firsts = frozenset(stop[0] for stop in stops)
        self._held = ""
        self.armed = True
        """False until `min_tokens` have been generated."""
        self.matched: str | None = None

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop."""
        text, self._held = self._held + text, ""
        if self.firsts.isdisjoint(text):
            return text
        hits = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits and self.armed:
            end, start, self.matched = min(hits)
            return text[: end if self._include else start]
        for start, character in enumerate(text):
            if character in self.firsts and self._could_begin_stop(text[start:]):
                self._held = text[start:]
                return text[:start]
        return text

    def _could_begin_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) and stop != tail for stop in self._stops)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class PlainText(NamedTuple):
    """Text that the parsers would now only pass on, and so need not see.

    It is any printable text that has none of the `watched` characters.
    """

    kind: TextKind
    watched: frozenset[str]
    note: Write | None = None
    """Is given that text all the same."""

    def also_watching(self, characters: frozenset[str]) -> "PlainText":
        return PlainText(self.kind, _union(self.watched, characters), self.note)


class Output:
    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        stops: StopStrings | None = None,
        keep_special: bool = False,
        one_call: bool = False,
        may_drift: bool = True,
        repairs: bool = True,
        bound: Bound = None,
    ) -> None:
        self.vocabulary = vocabulary
        self.stops = stops
        self.may_drift = may_drift
        """False where the format is sure to hold, so that what looks like a slip is text."""
        self.repairs = repairs
        """False where a slip must stay as it was written."""
        self.mends = may_drift and repairs
        """Whether slips are looked for, and mended."""
        self.rejects = may_drift and not repairs
        """Whether slips are looked for, and make a call text."""
        self.string_reader: object = None
        """Under a grammar, what is reading the string that is open. Others see no marker in it."""
        self.has_fault = False
        """Whether something could not be read as it was written."""
        self.events: list[Event] = []
        self.calls = 0
        self.malformed: list[str] = []
        self.closed = False
        """A stop string or a call too many has ended the turn."""
        self.written_id: str | None = None
        """What the model wrote as the id of the call that is about to start."""
        self._keep_special = keep_special
        self._one_call = one_call
        self._bound = bound
        self._open_escape = ""
        self._thought_edges: _Edges | None = None
        self._answer_edges: _Edges | None = None
        self._gap: str | None = None
        self._has_arguments = False

    def trim_newlines(self, *, thought_started: bool, answer_started: bool) -> None:
        self._thought_edges = _Edges(at_start=not thought_started)
        self._answer_edges = _Edges(at_start=not answer_started)

    @property
    def trims_newlines(self) -> bool:
        return self._answer_edges is not None

    def blank(self) -> "Output":
        """For a reading that may be thrown away."""
        return Output(
            self.vocabulary,
            keep_special=self._keep_special,
            may_drift=self.may_drift,
            repairs=self.repairs,
        )

    def adopt(self, other: "Output") -> None:
        """Takes the content and the calls of a reading that is kept after all."""
        for event in other.take():
            match event:
                case CallStart(name=name, written_id=written_id):
                    self.written_id = written_id
                    self.start_call(name)
                case CallArguments(text=text):
                    self.arguments(text)
                case Content(text):
                    self.content(text)

    def take(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def plain_text(self, write: Write, watched: frozenset[str]) -> PlainText | None:
        """For text that would go to `write`."""
        if write == self.reasoning:
            edges, plain = self._thought_edges, PlainText(Reasoning, watched)
        elif (
            write != self.content
            or self._bound
            or self._gap is not None
            or (self.stops and self.stops.is_holding)
        ):
            return None
        else:
            edges, plain = self._answer_edges, PlainText(Content, watched)
            plain = plain.also_watching(self.stops.firsts) if self.stops else plain
        return None if self.closed or (edges and not edges.is_inside) else plain

    def reasoning(self, text: str) -> None:
        text = self.vocabulary.from_symbols(text, keep_special=self._keep_special)
        if edges := self._thought_edges:
            text = edges.trail(edges.lead(text))
        self.add(Reasoning, text)

    def content(self, text: str) -> None:
        if self._bound == "json":
            self._follow_strings(text)
        keep_special = self._keep_special or self._bound is not None
        text = self.vocabulary.from_symbols(text, keep_special=keep_special)
        if self._gap is not None:  # Whitespace after a call is framing, unless text follows.
            text = self._gap + text
            if not text.strip():
                self._gap = text
                return
            self._gap = None
        if edges := self._answer_edges:
            text = edges.lead(text)
        if (stops := self.stops) and not self.closed:
            text = stops.feed(text)
        self._add_content(text)
        if stops and stops.matched:
            self.closed = True

    def _add_content(self, text: str) -> None:
        """Line breaks at the end of a text that a grammar binds are part of it."""
        edges = None if self._bound == "text" else self._answer_edges
        self.add(Content, edges.trail(text) if edges else text)

    def _follow_strings(self, text: str) -> None:
        text, self._open_escape = self._open_escape + text, ""
        for found in _QUOTING.findall(text):
            if found == '"':
                self.string_reader = None if self.string_reader else self
            elif found == "\\":
                self._open_escape = found

    def start_call(self, name: str) -> None:
        self.flush()
        if self._one_call and self.calls:
            self.closed = True
        if not self.closed:
            name = self.vocabulary.from_symbols(name, keep_special=False)
            # Every protocol and client takes such an id, and it never comes twice.
            id = f"call_{secrets.token_hex(12)}"
            self.events.append(CallStart(self.calls, id, name, self.written_id))
            self.calls += 1
        self._gap, self._has_arguments, self.written_id = "", False, None

    def arguments(self, text: str) -> None:
        if not text or self.closed:
            return
        self._has_arguments = True
        text = self.vocabulary.from_symbols(text)
        if self.events and type(last := self.events[-1]) is CallArguments:
            last.text += text
        else:
            self.events.append(CallArguments(self.calls - 1, text))

    def end_call(self) -> None:
        """For a call that the model finished. One that was cut off is left as it is."""
        if not self._has_arguments:
            self.arguments("{}")

    def flag(self, kind: str) -> None:
        self.has_fault = True
        self.remark(kind)

    def remark(self, kind: str) -> None:
        """Reports something odd that is passed on as it was written."""
        if kind not in self.malformed and not self.closed:
            self.malformed.append(kind)

    def flush(self) -> None:
        """Releases text that was held as the possible start of a stop string."""
        if self.stops:
            self._add_content(self.stops.flush())

    def add(self, kind: TextKind, text: str) -> None:
        if not text or self.closed:
            return
        events = self.events
        if events and isinstance(last := events[-1], kind):
            last.text += text
        else:
            events.append(kind(text))


class _Edges:
    """Removes newlines from both ends of a text that arrives in pieces."""

    def __init__(self, *, at_start: bool) -> None:
        self._at_start = at_start
        self._held = 0

    @property
    def is_inside(self) -> bool:
        return not (self._at_start or self._held)

    def lead(self, text: str) -> str:
        if self._at_start:
            text = text.lstrip("\n")
            self._at_start = not text
        return text

    def trail(self, text: str) -> str:
        body = text.rstrip("\n")
        if not body:
            self._held += len(text)
            return ""
        held, self._held = self._held, len(text) - len(body)
        return "\n" * held + body if held else body
