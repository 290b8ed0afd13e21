"""What every reasoning parser is, and the one for models that do not reason."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from tokenway.core.conversation import Tool
from tokenway.core.grammar import Grammar, one_of
from tokenway.parsers.constraint import Constraint
from tokenway.parsers.output import Output, Passage
from tokenway.parsers.scanner import Reading, Scanner, Sink
from tokenway.parsers.tools import ToolParser
from tokenway.tokens.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Start:
    """Where the output begins."""

    tail: str = ""
    """The end of the prompt, control tokens as symbols."""
    prefill: Literal["reasoning", "content"] | None = None
    tools: Sequence[Tool] = ()
    tool_parser: type[ToolParser] | None = None


class MessageText:
    """A sink for one of a turn's messages. A line break joins it to an earlier one of its kind."""

    def __init__(self, sink: Sink, spoken: set[Sink]) -> None:
        """`spoken` has the sinks that earlier messages wrote to."""
        self.sink = sink
        self.has_begun = False
        self._spoken = spoken

    def __call__(self, text: str) -> None:
        if text and not self.has_begun:
            text = "\n" * (self.sink in self._spoken) + text
            self.has_begun = True
            self._spoken.add(self.sink)
        if text:
            self.sink(text)


class ReasoningParser(Scanner):
    """Reads the whole output, and hands the answer to `self.answer`."""

    reasons: ClassVar[bool] = True
    tool_call_parser: ClassVar[str | None] = None
    """The call parser that stands for calls which this parser reads itself."""

    def __init__(self, out: Output, start: Start) -> None:
        super().__init__(out)
        self.start = start
        self.thinking = False
        """True while tokens belong to a thought."""
        self.answering = False
        """True once no thought can follow."""
        self.tool_parser = start.tool_parser if start.tools else None
        self._calls = self.tool_parser(out, start.tools) if self.tool_parser else None
        self.answer: Sink = self._calls.feed if self._calls else out.content

    @classmethod
    def recognise(cls, template: str, vocabulary: Vocabulary) -> str | None:
        """Why a model with this template source and vocabulary reasons in this format, if so."""
        return None

    def _passage_to(self, sink: Sink, watched: frozenset[str]) -> Passage | None:
        if isinstance(sink, MessageText) and sink.has_begun:
            sink = sink.sink
        if not (self._calls and sink == self._calls.feed):
            return super()._passage_to(sink, watched)
        inner = self._calls.passage()
        return inner and inner.also_watching(watched)

    def closes_calls(self, marker: str) -> bool:
        """A stop token that does is part of their markup."""
        return self._calls is not None and self._calls.is_closed_by(marker)

    def closing(self) -> str:
        """What to write for the model when its thinking budget is spent."""
        return ""

    def grammar(self, constraint: Constraint) -> Grammar:
        """The rest of the output from here; asked only at the start, in a thought or after one."""
        return self.answer_grammar(constraint)

    def answer_grammar(self, constraint: Constraint) -> Grammar:
        calls = self.tool_parser if constraint.tools else None
        if calls and constraint.must_call:
            return calls.calls_grammar(constraint)
        if calls and constraint.content is None:
            return calls.text_or_calls_grammar(constraint)
        content = constraint.content_after_gap(trims_newlines=self.out.trims_newlines)
        return one_of(content, calls.calls_grammar(constraint)) if calls else content

    def finish(self, *, cut_off: bool) -> None:
        super().finish(cut_off=cut_off)
        if self._calls:
            self._calls.finish(cut_off=cut_off)
        self.out.flush()


class NoReasoning(ReasoningParser):
    reasons = False

    def parse(self) -> Reading[None]:
        self.answering = True
        yield from self.until(into=self.answer)
