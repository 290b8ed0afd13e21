"""A declared turn of one thought and one answer, each of which may stand between tags.

<think>7 × 13 = 91.</think><answer>No, it is not prime.</answer>
"""

from typing import ClassVar

from tokenway.core.grammar import Grammar, Until, keeping_out, maybe, one_of, series
from tokenway.parsers.constraint import GAP, Constraint
from tokenway.parsers.declarations import ReasoningFormat
from tokenway.parsers.output import Output
from tokenway.parsers.reasoning import Start
from tokenway.parsers.scanner import Ended, Reading
from tokenway.parsers.think import ThinkParser
from tokenway.tokens.vocabulary import Vocabulary


class DeclaredTags(ThinkParser):
    form: ClassVar[ReasoningFormat]

    def __init__(self, out: Output, start: Start) -> None:
        super().__init__(out, start)
        self._before, self._after = self.form.answer.split("{content}")
        opening = out.vocabulary.to_symbols(self._before.strip())
        is_prompted = bool(opening) and start.tail.rstrip().endswith(opening)
        self._is_open = is_prompted or start.prefill == "content"
        """Whether the answer's opening tag has been written."""
        if self._is_open or not self.reasons:
            self.thinking, self.answering = False, True

    @classmethod
    def recognise(cls, template: str, vocabulary: Vocabulary) -> str | None:
        hint = cls.form.hint
        if hint is None or not (hint in template or hint in vocabulary):
            return None
        return super().recognise(template, vocabulary)

    def closing(self) -> str:
        return self.form.thought.partition("{reasoning}")[2]

    def _answer(self) -> Reading[None]:
        opening, closing = self._before.strip(), self._after.strip()
        if opening and not self._is_open and (yield from self.skip(opening)):
            self._is_open = True
        tags = [tag for tag in (closing, self.form.ending.strip()) if tag]
        tags += [opening] * self.is_control(opening)
        while True:
            self.unclaimed.clear()
            tag = yield from self.until(*tags, into=self.answer)
            if not self.is_control(tag) and not (yield from self._is_answer_over(tags)):
                self.answer(self.give_back())

    def _is_answer_over(self, tags: list[str]) -> Reading[bool]:
        """A closing tag of ordinary text is part of the answer if more text follows."""
        start, openers = len(self.unclaimed), self.tool_parser.openers if self.tool_parser else ()
        try:
            yield from self.peek()
        except Ended:
            return True
        is_over = bool((yield from self.skip(*tags, *openers)))
        self.rewind(start)
        return is_over

    def finish(self, *, cut_off: bool) -> None:
        self.drop_cut_marker(self.opening, self.end, self._before, self._after, self.form.ending)
        super().finish(cut_off=cut_off)

    def grammar(self, constraint: Constraint) -> Grammar:
        answer = keeping_out(self.answer_grammar(constraint), self.form.ending)
        lead = self.form.thought.partition(self.opening)[0] if self.opening else ""
        opening = series(maybe(lead), self.opening)
        return series(self._with_thought(opening, answer), self.form.ending)

    def answer_grammar(self, constraint: Constraint) -> Grammar:
        before, after = self._before, self._after
        if not (before + after).strip():
            return super().answer_grammar(constraint)
        opening = "" if self._is_open else series(GAP, before.lstrip())
        calls = self.tool_parser if constraint.tools else None
        choices: list[Grammar] = []
        if calls:  # Some formats write an empty answer before calls, and some write none.
            empty = series(opening, after)
            choices.append(
                series(empty if self._is_open else maybe(empty), calls.calls_grammar(constraint))
            )
        if calls and constraint.must_call:
            return choices[0]
        if not calls or constraint.content is not None:
            text = series(
                constraint.content_after_gap(trims_newlines=self.out.trims_newlines), after
            )
        elif after.strip():
            text = series(
                Until(after, without=calls.openers), maybe(calls.calls_grammar(constraint))
            )
        else:
            text = calls.text_or_calls_grammar(constraint)
        return one_of(series(opening, text), *choices)
