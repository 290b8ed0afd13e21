"""Finds the calls in an answer: tells them from examples, and from text that only looks alike.

A call in the model's own format, outside a sentence or a code block, streams as it comes. Anything
else that may be a call is held back and read on trial. It counts only if that finds no fault, and
if no text follows it, or if the model's own opener stands before it.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import ClassVar, Self

from tokenway.core.conversation import Tool
from tokenway.parsers.drift.calls import read_drifted, read_tool_name
from tokenway.parsers.drift.prose import Prose
from tokenway.parsers.drift.tags import is_of_calls
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.markup import leading_space
from tokenway.parsers.output import Output, Passage
from tokenway.parsers.scanner import Ended, Malformed, Reading, Sink
from tokenway.parsers.shapes.base import Shape
from tokenway.tokens.vocabulary import Vocabulary

_LONG = 1024
_MOST_LONG_FAILURES = 4
"""What a failed trial has read is read again, so text is held to few long ones."""


@lru_cache(maxsize=64)
def _hints(vocabulary: Vocabulary, starts: tuple[str, ...]) -> tuple[str, ...]:
    """How a call in any shape may start."""
    own = (vocabulary.from_symbols(vocabulary.to_symbols(tag)[0]) for tag in starts)
    tokens = (token for token in vocabulary.controls if "call" in token.lower())
    return ("<", "[", "{", *own, *(token for token in tokens if is_of_calls(token, vocabulary)))


class CallSearch(JsonToolParser):
    shapes: ClassVar[tuple[Shape, ...]]
    all_starts: ClassVar[tuple[str, ...]]
    all_closers: ClassVar[tuple[str, ...]]

    def __init__(self, out: Output, tools: Sequence[Tool]) -> None:
        super().__init__(out, tools)
        self.by_opener: dict[str, list[Shape]] = {}
        for shape in self.shapes:
            for opener in [shape.opener] if shape.opener else shape.named_openers(self.tools):
                self.by_opener.setdefault(opener, []).append(shape)
        self._prose = Prose()
        self._is_quoted = False
        """Whether what is being read stands in a sentence or a code block."""
        self._long_failures = 0
        self._whole_to = 0
        """The position after the last block of calls that was read to its end."""

    @abstractmethod
    def own_block(self, opener: str) -> Reading[None]:
        """Reads what follows an opener in the model's own formats."""

    def content(self, text: str) -> None:
        self._prose.add(text)
        self.out.content(text)

    def _passage_to(self, sink: Sink, watched: frozenset[str]) -> Passage | None:
        passage = self.out.passage(self.out.content, watched) if sink == self.content else None
        return passage and Passage(passage.kind, passage.watched, self._prose.add)

    def end_call(self) -> None:
        super().end_call()
        self._prose = Prose()

    def search(self) -> Reading[None]:
        hints = _hints(self.out.vocabulary, self.all_starts) if self.out.mends else ()
        markers = [lead + tag for tag in (*self.by_opener, *hints) for lead in ("", *self.lead_ins)]
        self.unclaimed.clear()
        if hints and (yield from self.ahead(read_tool_name(self))):
            yield from self._last_calls_or_examples()
        while True:
            self.unclaimed.clear()
            marker = yield from self.until(*markers, into=self.content, consume=False)
            is_own = marker.lstrip() in self.by_opener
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
            yield from self.own_block(opener)
        except (Malformed, Ended):
            if self.in_call or self.cut_off or not self.out.mends:
                raise
            failed_at = self.position
            self.rewind()
            if not (yield from self._passes(lambda trial: trial._drifted(is_opened=True))):
                self.consume(failed_at - self.position)
                raise
            yield from self._drifted(is_opened=True)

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
            if opener := (yield from self.skip(*self.by_opener)):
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
        if (yield from self._passes(CallSearch._last_calls, trial)):
            yield from self.attempt(self._last_calls())
            return True
        # All of an example is text, since some of its inner tags could start a call.
        self.content(self.consume(trial._whole_to))
        return trial._whole_to > 0

    def _new_trial(self) -> Self:
        trial = type(self)(self.out.blank(), list(self.tools.values()))
        trial.is_trial, trial.recipient = True, self.recipient
        trial._prose, trial._is_quoted = Prose(is_blank=self._prose.is_blank), self._is_quoted
        return trial

    def _passes(
        self, read: Callable[["CallSearch"], Reading[None]], trial: Self | None = None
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
