"""What every reasoning parser is, and the two plainest: no thought, and one between two tags."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from tokenway.core.conversation import Tool
from tokenway.core.events import Content
from tokenway.core.grammar import Grammar, Thought, keeping_out, maybe, one_of, series
from tokenway.parsers.constraint import Constraint
from tokenway.parsers.output import Output, PlainText, Write
from tokenway.parsers.scanner import Ended, Malformed, Reading, Scanner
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
    """Writes one of a turn's messages. A line break joins it to an earlier one of its kind."""

    def __init__(self, write: Write, spoken: set[Write]) -> None:
        """`spoken` has the `write` of each earlier message."""
        self.write = write
        self.has_begun = False
        self._spoken = spoken

    def __call__(self, text: str) -> None:
        if text and not self.has_begun:
            text = "\n" * (self.write in self._spoken) + text
            self.has_begun = True
            self._spoken.add(self.write)
        if text:
            self.write(text)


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
        self.answer: Write = self._calls.feed if self._calls else out.content

    @classmethod
    def recognise(cls, template: str, vocabulary: Vocabulary) -> str | None:
        """Why a model with this template source and vocabulary reasons in this format, if so."""
        return None

    def _plain_text_for(self, write: Write, watched: frozenset[str]) -> PlainText | None:
        if isinstance(write, MessageText) and write.has_begun:
            write = write.write
        if not (self._calls and write == self._calls.feed):
            return super()._plain_text_for(write, watched)
        inner = self._calls.plain_text()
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


class ThinkParser(ReasoningParser):
    """Reasoning between two tags, before the answer.

        <think>7 × 13 = 91.</think>No, it is not prime.

    The prompt may have opened the thought already, or closed it. Only the first closing tag counts.
    """

    opening: ClassVar[str] = "<think>"
    end: ClassVar[str] = "</think>"
    trims_newlines: ClassVar[bool] = True

    def __init__(self, out: Output, start: Start) -> None:
        super().__init__(out, start)
        tail, symbols = start.tail.rstrip(), out.vocabulary.to_symbols
        opened, closed = tail.endswith(symbols(self.opening)), tail.endswith(symbols(self.end))
        # Without an opening tag, every turn starts in a thought.
        opened = opened and not closed and bool(self.opening or not start.prefill)
        self.thinking = opened or start.prefill == "reasoning"
        self.answering = not self.thinking and (closed or start.prefill == "content")
        if self.trims_newlines:
            out.trim_newlines(
                thought_started=start.prefill == "reasoning" and not opened,
                answer_started=start.prefill == "content" and not closed,
            )

    @classmethod
    def recognise(cls, template: str, vocabulary: Vocabulary) -> str | None:
        if cls.opening in template or cls.end in template:
            return f"the template mentions {cls.opening if cls.opening in template else cls.end}"
        return None  # Many vocabularies have the tags only for a sibling model that reasons.

    def closing(self) -> str:
        return f"\n{self.end}\n\n" if self.trims_newlines else self.end

    def grammar(self, constraint: Constraint) -> Grammar:
        return self._with_thought(self.opening, self.answer_grammar(constraint))

    def _with_thought(self, opening: Grammar, answer: Grammar) -> Grammar:
        """Where a thought may begin, free text cannot hold its tag: it would match both ways."""
        if self.thinking:
            return series(Thought(self.end), answer)
        if self.answering:
            return answer
        thought, direct = series(opening, Thought(self.end)), keeping_out(answer, self.opening)
        if direct == answer:
            return series(maybe(thought), answer)
        return one_of(series(thought, answer), direct)

    def parse(self) -> Reading[None]:
        if self.opening and not self.answering:
            yield from self._opening()
        if self.thinking:
            try:
                yield from self._thought()
            except Ended:
                if self.thinking and not self.cut_off:
                    self.out.flag("unclosed_reasoning")
                raise
        self.thinking, self.answering = False, True
        self.unclaimed.clear()
        yield from self._answer()

    def _answer(self) -> Reading[None]:
        yield from self.until(into=self.answer)

    def _opening(self) -> Reading[None]:
        """Models may repeat a tag that the prompt ends in, or close a thought they never opened."""
        tags = (self.opening,) if self.thinking else (self.opening, self.end)
        if tag := (yield from self.skip(*tags)):
            self.thinking = tag == self.opening
            self.unclaimed.clear()

    def _thought(self) -> Reading[None]:
        calls = self.tool_parser if self.out.repairs else None
        markers = calls.opening_markers() if calls else ()
        while True:
            marker = yield from self.until(self.end, *markers, into=self.out.reasoning)
            if marker == self.end or not calls or (yield from self._call_or_musing(calls, marker)):
                return

    def _call_or_musing(self, calls: type[ToolParser], opener: str) -> Reading[bool]:
        """Call markup in a thought is a call only if the turn ends with it, so it is held back.

        Returns whether the thought has closed.
        """
        trial = calls(self.out.blank(), self.start.tools)
        held: list[str] = []

        def has_text() -> bool:
            return any(isinstance(event, Content) for event in trial.out.take())

        def receive(text: str) -> None:
            held.append(text)
            trial.feed(text)
            if has_text():
                raise Malformed

        try:
            receive(self.out.vocabulary.to_symbols(opener))
            yield from self.until(self.end, into=receive)
        except Malformed:
            return False
        except Ended:
            trial.finish(cut_off=self.cut_off)
            if not self.cut_off and trial.out.calls and not (trial.broken_calls or has_text()):
                self.out.flag("call_in_reasoning")
                self.thinking = False
                for text in held:
                    self.answer(text)
                held.clear()
            raise
        finally:
            self.unclaimed.clear()
            self.out.reasoning("".join(held))
        return True
