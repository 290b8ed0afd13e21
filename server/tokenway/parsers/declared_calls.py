"""The call parser that declarations drive. It tells calls from text that only looks alike.

A call in the model's own format, outside a sentence or a code block, streams as it comes. Anything
else that may be a call is held back and read on trial. It counts only if that finds no fault, and
if no text follows it, or if the model's own opener stands before it.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import ClassVar, Self

from tokenway.core.conversation import Tool
from tokenway.core.grammar import Grammar, Pattern, Until, Without, one_of, series
from tokenway.parsers.constraint import Constraint
from tokenway.parsers.declarations import CallFormat, leading_space
from tokenway.parsers.drifted_calls import read_drifted, read_tool_name
from tokenway.parsers.drifted_tags import is_of_calls
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.output import Output, PlainText, Write
from tokenway.parsers.scanner import Ended, Malformed, Reading
from tokenway.parsers.shapes import JsonObject, LiteralCalls, NameThenJson, Shape
from tokenway.parsers.tagged_shapes import NestedTags, Tagged
from tokenway.parsers.tools import ToolParser
from tokenway.tokens.vocabulary import Vocabulary

_LONG = 1024
_MOST_LONG_FAILURES = 4
"""What a failed trial has read is read again, so text is held to few long ones."""

_SHAPES: dict[str, Callable[[CallFormat], Shape]] = {
    "json-object": JsonObject,
    "json-array": JsonObject,
    "name-then-json": NameThenJson,
    "tagged": Tagged,
    "nested-tags": NestedTags,
    "literal": LiteralCalls,
}
_GAP = Pattern(r"[ \n]{0,4}")
"""Room for what ends a thought and what leads to calls."""

_FENCE = re.compile(r"`{3,}|~{3,}")
_BETWEEN_SENTENCES = re.compile(r"^ {0,3}$|(?<!\.\w)[.!?。！？]\s*$|[:：]$")
_LONGEST_LINE = 200
"""Only the end of a longer one is looked at."""


class DeclaredCalls(JsonToolParser):
    """Reads any of its formats. A grammar demands the first, or another with the same opener."""

    shapes: ClassVar[tuple[Shape, ...]]
    bare_shapes: ClassVar[list[Shape]]
    """Those that have no opener."""
    all_starts: ClassVar[tuple[str, ...]]
    all_closers: ClassVar[tuple[str, ...]]

    def __init__(self, out: Output, tools: Sequence[Tool]) -> None:
        super().__init__(out, tools)
        self._by_opener: dict[str, list[Shape]] = {}
        for shape in self.shapes:
            for opener in [shape.opener] if shape.opener else shape.named_openers(self.tools):
                self._by_opener.setdefault(opener, []).append(shape)
        self._prose = _Prose()
        self._is_quoted = False
        """Whether what is being read stands in a sentence or a code block."""
        self._long_failures = 0
        self._whole_to = 0
        """The position after the last block of calls that was read to its end."""

    def content(self, text: str) -> None:
        self._prose.add(text)
        self.out.content(text)

    def _plain_text_for(self, write: Write, watched: frozenset[str]) -> PlainText | None:
        plain = self.out.plain_text(self.out.content, watched) if write == self.content else None
        return plain and PlainText(plain.kind, plain.watched, self._prose.add)

    def end_call(self) -> None:
        super().end_call()
        self._prose = _Prose()

    def parse(self) -> Reading[None]:
        if self.bare_shapes:
            yield from self.attempt(self._first_that_fits(self.bare_shapes, is_opened=False))
        markers = _markers(type(self), tuple(self._by_opener), self.out.vocabulary, self.out.mends)
        self.unclaimed.clear()
        if self.out.mends and (yield from self.ahead(read_tool_name(self))):
            yield from self._last_calls_or_examples()
        while True:
            self.unclaimed.clear()
            marker = yield from self.until(*markers, into=self.content, consume=False)
            is_own = marker.lstrip() in self._by_opener
            is_quoted = self.out.may_drift and self._prose.is_quoting(leading_space(marker))
            self._is_quoted = is_quoted
            if is_own and not is_quoted:
                yield from self.accept(marker)
                yield from self.attempt(self.block(marker.lstrip()))
            elif (is_quoted and not is_own) or not (yield from self._last_calls_or_examples()):
                yield from self.accept(marker)
                self.content(self.give_back())

    def block(self, opener: str) -> Reading[None]:
        try:
            yield from self._first_that_fits(self._by_opener[opener], is_opened=True)
        except (Malformed, Ended):
            if self.in_call or self.cut_off or not self.out.mends:
                raise
            failed_at = self.position
            self.rewind()
            if not (yield from self._passes(lambda trial: trial._drifted(is_opened=True))):
                self.consume(failed_at - self.position)
                raise
            yield from self._drifted(is_opened=True)

    def _first_that_fits(self, shapes: list[Shape], *, is_opened: bool) -> Reading[None]:
        """Until a call has started, nothing has been passed on, so another format can be tried."""
        before = self.calls_started
        for shape in shapes:
            opener = self.unclaimed[:1] if is_opened else []
            self.rewind()
            try:
                yield from shape.read_block(self)
                return
            except (Malformed, Ended):
                is_last = shape is shapes[-1] and (shape.is_marked or self.is_trial)
                if self.calls_started > before or is_last:
                    raise
                self.rewind()
                if opener:
                    yield from self.accept(self.out.vocabulary.from_symbols(opener[0]))
        self.content(self.give_back())

    def _drifted(self, *, is_opened: bool) -> Reading[None]:
        self.starts, self.closers = self.all_starts, self.all_closers
        return read_drifted(
            self,
            self.shapes[0],
            is_opened=is_opened,
            is_alone=self._prose.is_blank,
            is_quoted=self._is_quoted,
        )

    def _last_calls(self) -> Reading[None]:
        """Reads calls up to the end of the output."""
        while True:
            self.unclaimed.clear()
            if opener := (yield from self.skip(*self._by_opener)):
                yield from self.block(opener)
            elif self.out.mends:
                yield from self._drifted(is_opened=False)
            else:
                raise Malformed
            self._whole_to = self.position
            if (yield from self.is_at_end()):
                if self.cut_off:
                    raise Ended
                return

    def _last_calls_or_examples(self) -> Reading[bool]:
        """Returns whether anything was consumed."""
        trial = self._new_trial()
        if (yield from self._passes(DeclaredCalls._last_calls, trial)):
            yield from self.attempt(self._last_calls())
            return True
        # All of an example is text, since some of its inner tags could start a call.
        self.content(self.consume(trial._whole_to))
        return trial._whole_to > 0

    def _new_trial(self) -> Self:
        trial = type(self)(self.out.blank(), list(self.tools.values()))
        trial.is_trial, trial.recipient = True, self.recipient
        trial._prose, trial._is_quoted = _Prose(is_blank=self._prose.is_blank), self._is_quoted
        return trial

    def _passes(
        self, read: Callable[["DeclaredCalls"], Reading[None]], trial: Self | None = None
    ) -> Reading[bool]:
        """Whether a reading would find nothing but whole calls. Nothing is consumed."""
        if self._long_failures == _MOST_LONG_FAILURES:
            return False
        trial, start = trial or self._new_trial(), len(self.unclaimed)
        try:
            yield from self.lend(trial, read(trial))
        except (Malformed, Ended):
            trial.broken_calls += 1
        self.rewind(start)
        self._long_failures += trial.broken_calls > 0 and trial.position > _LONG
        return not trial.broken_calls

    def finish(self, *, cut_off: bool) -> None:
        if self.in_call:
            self.drop_cut_marker(*(tag for shape in self.shapes for tag in shape.value_closers))
        super().finish(cut_off=cut_off)

    @classmethod
    def block_grammar(cls, constraint: Constraint) -> Grammar:
        first, *others = cls.shapes
        alike = [s for s in others if s.opener == first.opener and s.form.use == "write"]
        return one_of(*(shape.block_grammar(constraint) for shape in (first, *alike)))

    @classmethod
    def calls_grammar(cls, constraint: Constraint) -> Grammar:
        return series(_GAP, cls.shapes[0].opener or "", cls.block_grammar(constraint))

    @classmethod
    def text_or_calls_grammar(cls, constraint: Constraint) -> Grammar:
        names = [tool.name for tool in constraint.tools]
        openers = (*cls.openers, *(o for shape in cls.shapes for o in shape.named_openers(names)))
        if opener := cls.shapes[0].opener:
            others = tuple(other for other in openers if other != opener)
            calls = series(Until(opener, without=others), cls.block_grammar(constraint))
            return one_of(Without(openers), calls)
        # Text must not start as a bare call could.
        starts = "".join(sorted({"{", "[", *(opener[0] for opener in openers)}))
        first = one_of(Pattern(rf"[^{re.escape(starts)} \t\r\n]"), Pattern(r"\[[0-9\"'\]-]"))
        return one_of(series(first, Without(openers)), cls.calls_grammar(constraint))


@lru_cache(maxsize=256)
def _markers(
    parser: type[DeclaredCalls], openers: tuple[str, ...], vocabulary: Vocabulary, mends: bool
) -> tuple[str, ...]:
    """How a call may start: with an opener, or where slips are mended, as one in any shape does."""
    tags = list(openers)
    if mends:
        tags += ("<", "[", "{")
        tags += (vocabulary.from_symbols(vocabulary.to_symbols(t)[0]) for t in parser.all_starts)
        tags += (
            c for c in vocabulary.controls if "call" in c.lower() and is_of_calls(c, vocabulary)
        )
    return tuple(lead + tag for tag in tags for lead in ("", *parser.lead_ins))


def _value_markup(form: CallFormat) -> str:
    """A wrapper that is written at will is there so that a string can hold the other tags."""
    return form.string or form.argument


def call_parser(*forms: CallFormat) -> type[DeclaredCalls]:
    """Raises `ValueError` for a format whose patterns do not suit its shape."""

    class Parser(DeclaredCalls):
        shapes = tuple(_SHAPES[form.shape](form) for form in forms)
        bare_shapes = [shape for shape in shapes if not shape.opener]
        openers = tuple(dict.fromkeys(shape.opener for shape in shapes if shape.opener))
        all_starts = tuple(dict.fromkeys(tag for shape in shapes for tag in shape.starts))
        all_closers = tuple(dict.fromkeys(tag for shape in shapes for tag in shape.closers))
        lead_ins = tuple({form.lead[at:] for form in forms for at in range(len(form.lead))})
        hint = forms[0].hint
        value_markup = "".join(map(_value_markup, forms))
        call_markup = "".join(form.block + form.call + form.argument for form in forms)

    return Parser


def call_formats(parser: type[ToolParser] | None) -> tuple[CallFormat, ...]:
    """Empty for a parser that is written as code."""
    is_declared = parser is not None and issubclass(parser, DeclaredCalls)
    return tuple(shape.form for shape in getattr(parser, "shapes", ()) if is_declared)


class _Prose:
    """Follows an answer closely enough to know whether a call at its end could be an example."""

    def __init__(self, *, is_blank: bool = True) -> None:
        self._unread: list[str] = []
        self.add = self._unread.append
        """Most answers never come near a call, so their text is read only when that is asked."""
        self._is_blank = is_blank
        self._line = ""
        self._fence = ""
        """That of the code block which is open at the start of the line."""

    def _read(self) -> None:
        text = "".join(self._unread)
        self._unread.clear()
        self._is_blank = self._is_blank and not text.strip()
        for at, line in enumerate(text.split("\n")):
            if at:
                self._fence, self._line = self._fence_after_line(), ""
            self._line = (self._line + line)[-_LONGEST_LINE:]

    @property
    def is_blank(self) -> bool:
        self._read()
        return self._is_blank

    def is_quoting(self, lead: str) -> bool:
        """Whether what comes after this whitespace is inside a code block or a sentence."""
        self._read()
        if self._fence_after_line():
            return True
        return not (self._fence or "\n" in lead or _BETWEEN_SENTENCES.search(self._line))

    def _fence_after_line(self) -> str:
        if self._fence:
            line = self._line.strip()
            return (
                "" if line.endswith(self._fence) and len(_FENCE.findall(line)) == 1 else self._fence
            )
        fences = _FENCE.findall(self._line)
        return fences[-1] if len(fences) % 2 else ""
