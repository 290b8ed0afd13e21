"""The reasoning parsers that declarations drive."""

import re
from dataclasses import replace
from typing import ClassVar, Literal

from tokenway.core.grammar import (
    Grammar,
    Many,
    Thought,
    Until,
    Without,
    keeping_out,
    maybe,
    one_of,
    series,
)
from tokenway.core.grammar import Literal as Name
from tokenway.parsers.constraint import GAP, Constraint
from tokenway.parsers.declarations import PLACEHOLDER, ReasoningFormat, fill, tags
from tokenway.parsers.output import Output, Write
from tokenway.parsers.reasoning import MessageText, ReasoningParser, Start, ThinkParser
from tokenway.parsers.scanner import Ended, Malformed, Reading
from tokenway.tokens.vocabulary import Vocabulary

_Kind = Literal["thought", "answer", "commentary", "call"]
_LAST_TAG = re.compile(r"[<\[][^<\[]*$")
_FIRST_TAG = re.compile(r"[<\[][^>\]]*[>\]]")


def reasoning_parser(declared: ReasoningFormat) -> type[ReasoningParser]:
    class Messages(_DeclaredMessages):
        form = declared

    class Tags(_DeclaredTags):
        form = declared
        opening, _, end = map(str.strip, declared.thought.partition("{reasoning}"))
        reasons = bool(declared.thought)
        trims_newlines = not declared.keeps_newlines

    return Messages if declared.separator else Tags


def reasoning_format(parser: type[ReasoningParser]) -> ReasoningFormat | None:
    """None for a parser that is written as code."""
    return parser.form if issubclass(parser, _DeclaredTags | _DeclaredMessages) else None


class _DeclaredTags(ThinkParser):
    """A declared turn of one thought and one answer, each of which may stand between tags.

    <think>7 × 13 = 91.</think><answer>No, it is not prime.</answer>
    """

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


class _DeclaredMessages(ReasoningParser):
    """A declared turn of several messages. Each one's header says what it is, or whom it is for.

         to=self<|message|>I need the tool.<|end|><|start|>assistant to=ls<|message|>...

    The output starts at a header. Words that belong in no header are kept: as content where no
    message follows them, and otherwise as reasoning, so that they spoil neither an answer nor a
    call.
    """

    form: ClassVar[ReasoningFormat]

    def __init__(self, out: Output, start: Start) -> None:
        super().__init__(out, start)
        form = self.form
        patterns: dict[_Kind, str] = {
            "thought": form.thought,
            "answer": form.answer,
            "commentary": form.commentary,
            "call": form.call,
        }
        self._headers: dict[_Kind, str] = {
            kind: "".join(PLACEHOLDER.split(pattern)[:-2])
            for kind, pattern in patterns.items()
            if pattern
        }
        self._header_ends = {
            kind: found[0] if (found := _LAST_TAG.search(header)) else header.rpartition("}")[2]
            for kind, header in self._headers.items()
        }
        self._between = tags(form.separator)
        self._body_ends = (*self._between, *tags(form.ending))
        tail, symbols = start.tail.rstrip(), out.vocabulary.to_symbols
        opened = [
            k for k, header in self._headers.items() if tail.endswith(symbols(header.strip()))
        ]
        self.thinking = start.prefill == "reasoning" or opened == ["thought"]
        self.answering = start.prefill == "content" or opened == ["answer"]
        if not form.keeps_newlines:
            out.trim_newlines(
                thought_started=start.prefill == "reasoning",
                answer_started=start.prefill == "content",
            )
        self._spoken: set[Write] = set()
        self._times_closed = 0

    def parse(self) -> Reading[None]:
        if self.thinking or self.answering:
            yield from self._text("thought" if self.thinking else "answer")
        while True:
            yield from self._message()

    def _message(self) -> Reading[None]:
        self.unclaimed.clear()
        try:
            text, marker = yield from self.read_name(*self._header_ends.values(), *self._body_ends)
        except (Ended, Malformed):
            text, marker = self.give_back(), ""
        self.unclaimed.clear()
        if marker in self._header_ends.values():
            kind, recipient = self._kind(text, marker)
            yield from self._call(recipient) if kind == "call" else self._text(kind)
        elif text.strip() and not (self.cut_off and self._could_start_header(text)):
            self.out.flag("header")
            if marker:
                self._writer("answer")(text)
            else:
                yield from self._text("answer", text)
        elif self.ended and not marker:
            raise Ended

    def _kind(self, text: str, marker: str) -> tuple[_Kind, str]:
        """With the name that the header holds, if any."""
        header = (self.out.vocabulary.from_symbols(text) + marker).strip()
        to_tools = (
            self._headers.get("call", "").replace("{name}", t.name) for t in self.start.tools
        )
        for kind, pattern in self._headers.items():
            if kind == "commentary" and pattern in to_tools:  # A tool may have that name.
                continue
            parts = map(re.escape, pattern.strip().split("{name}"))
            if found := re.fullmatch(r"([^\s<]*)".join(parts), header):
                return kind, found[1] if found.groups() else ""
        if text.strip():
            self.out.flag("header")
            self._writer("thought")(text.strip())
        kinds = [kind for kind, end in self._header_ends.items() if end == marker]
        is_clear = len(kinds) == 1 and not (kinds == ["call"] and self.out.rejects)
        return kinds[0] if is_clear else "answer", ""

    def _could_start_header(self, text: str) -> bool:
        text = self.out.vocabulary.from_symbols(text).strip()
        names = [tool.name for tool in self.start.tools] or [""]
        headers = (h.replace("{name}", name) for h in self._headers.values() for name in names)
        return any(whole.strip().startswith(text) for whole in (*headers, *self._between))

    def _writer(self, kind: _Kind) -> Write:
        answer = self.out.content if self.form.call else self.answer
        return MessageText(self.out.reasoning if kind == "thought" else answer, self._spoken)

    def _text(self, kind: _Kind, start: str = "") -> Reading[None]:
        write = self._writer(kind)
        write(start)
        self.thinking = kind == "thought"
        try:
            yield from self.until(*self._body_ends, into=write)
        except Ended:
            if self.thinking and not self.cut_off:
                self.out.flag("unclosed_reasoning")
            raise
        self.thinking = False

    def _call(self, recipient: str) -> Reading[None]:
        if not self.tool_parser:
            yield from self._text("answer")
            return
        calls, before = self.tool_parser(self.out, self.start.tools), self.out.calls
        calls.recipient = recipient
        is_cut_off = False
        try:
            yield from self.until(*self._body_ends, into=calls.feed)
        except Ended:
            is_cut_off = self.cut_off
        calls.finish(cut_off=is_cut_off)
        if self.out.calls == before and not is_cut_off:
            self.out.flag("tool_call")

    def closing(self) -> str:
        self._times_closed += 1
        # With tools the model may pick the next message, once; it could pick a thought again.
        self.answering = not self.tool_parser or self._times_closed > 1
        return self.form.separator + self._headers["answer"] * self.answering

    def grammar(self, constraint: Constraint) -> Grammar:
        form, bound = self.form, constraint.content
        content: Grammar = Without(self._body_ends) if bound is None else bound
        if constraint.tools and not form.call:  # Calls are then part of the answer.
            content = keeping_out(self.answer_grammar(constraint), form.ending)
        if self.answering:
            return series(content, form.ending)
        calls = self._calls_grammar(constraint)
        choices = [calls] if calls else []
        if not (calls and constraint.must_call):
            more = maybe(series(form.separator, calls)) if calls and bound is None else ""
            choices.append(series(self._headers["answer"], content, more))
        end = self._between[0]
        controls = [found[0] for tag in self._body_ends if (found := _FIRST_TAG.match(tag))]
        thought = series(Thought(end, tuple(controls)), form.separator.partition(end)[2])
        if not self.thinking:
            thought = "" if self._times_closed else maybe(series(self._headers["thought"], thought))
        return series(thought, one_of(*choices), form.ending)

    def _calls_grammar(self, constraint: Constraint) -> Grammar:
        if not (self.tool_parser and constraint.tools and self.form.call):
            return ""
        if "{name}" not in self.form.call:  # One message holds all calls.
            return fill(self.form.call, calls=self.tool_parser.calls_grammar(constraint))
        messages = (
            fill(
                self.form.call,
                name=Name(tool.name),
                calls=self.tool_parser.calls_grammar(
                    replace(constraint, tools=(tool,), parallel=False)
                ),
            )
            for tool in constraint.tools
        )
        call = one_of(*messages)
        return series(call, Many(series(self.form.separator, call)) if constraint.parallel else "")
