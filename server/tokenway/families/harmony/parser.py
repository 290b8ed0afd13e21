"""Harmony's channels: analysis is reasoning, a recipient makes a call, the rest is content.

    <|channel|>analysis<|message|>I need the tool.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.ls <|constrain|>json<|message|>{}<|call|>

The output starts inside a header. Words that belong in no header are kept: as content where no
message follows them, and otherwise as reasoning, so that they spoil neither an answer nor a call.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from tokenway.core.grammar import (
    Grammar,
    JsonValue,
    Literal,
    Many,
    Maybe,
    Thought,
    Without,
    one_of,
    series,
)
from tokenway.parsers.constraint import Constraint
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.literals import is_json
from tokenway.parsers.output import Output
from tokenway.parsers.reasoning import MessageText, ReasoningParser, Start
from tokenway.parsers.scanner import Ended, Malformed, Reading, Sink
from tokenway.tokens.vocabulary import Vocabulary

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_ENDS = (END, "<|call|>", "<|return|>")
_BODY_ENDS = (*_ENDS, START, CHANNEL)
"""A message that lacks its end token ends where the next header starts."""
_RECIPIENT = re.compile(r"(?:(?<![^\s>])|(?<=commentary)|(?<=assistant))to=([^\s<]*)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final|\w*)")
_FRAMING = re.compile(r"^\s*assistant\b|<\|constrain\|>\s*\w*|\s(?:json|code)\s*$|<\|\w+\|>")


class _Header(NamedTuple):
    channel: str | None
    recipient: str | None
    stray: str
    regular: bool


def _read_header(text: str, *, repairs: bool) -> _Header:
    recipients = [name for name in _RECIPIENT.findall(text) if name not in ("", "assistant")]
    channels = _CHANNEL.findall(text)
    stray = _FRAMING.sub("", _CHANNEL.sub("", _RECIPIENT.sub("", text)))
    channel = channels[0] if channels else None
    name = recipients[0].removeprefix("functions.") if recipients else ""
    if repairs:
        name = name.split("to=")[0].rpartition("functions.")[2]
    known = channel in ("analysis", "commentary", "final") and len(channels) == 1
    return _Header(
        channel, name or None, stray, known and len(recipients) < 2 and not stray.strip()
    )


class HarmonyCalls(JsonToolParser):
    """Reads the body of a message that has a recipient. `HarmonyParser` reads all else."""

    openers = ()
    reasoning_parser = "openai_gptoss"

    def parse(self) -> Reading[None]:
        if self.recipient:
            yield from self.attempt(self.block(self.recipient))

    def block(self, opener: str) -> Reading[None]:
        self.start_call(opener)
        if self.out.rejects:
            yield from self._as_written()
        elif (yield from self.look("{")):
            yield from self.json_arguments()
            while (yield from self.skip("}")):
                self.slip("tool_arguments")
            if not (yield from self.is_at_end()):
                yield from self.until(into=self.stray)
        else:  # The maker's own tools take code.
            with suppress(Ended):
                yield from self.until(into=self.arguments)
            if self.cut_off:
                raise Ended
        self.end_call()

    def _as_written(self) -> Reading[None]:
        """The header has made it a call, whatever its body is."""
        with suppress(Ended):
            yield from self.until()
        body = self.give_back().strip()
        self.arguments(body)
        if self.cut_off:
            raise Ended
        if not is_json(self.out.vocabulary.from_symbols(body)):
            self.out.remark("tool_arguments")
            self.call.is_broken = True


class HarmonyParser(ReasoningParser):
    tool_call_parser = "openai"

    def __init__(self, out: Output, start: Start) -> None:
        super().__init__(out, start)
        self.thinking = start.prefill == "reasoning"
        self.answering = start.prefill == "content"
        self._spoken: set[Sink] = set()
        self._times_closed = 0

    @classmethod
    def recognise(cls, template: str, vocabulary: Vocabulary) -> str | None:
        return f"the template writes {CHANNEL}" if CHANNEL in template else None

    def parse(self) -> Reading[None]:
        if self.start.prefill:
            yield from self._body(self.out.reasoning if self.thinking else self.out.content)
        while True:
            yield from self._message()

    def _message(self) -> Reading[None]:
        out, spell = self.out, self.out.vocabulary.from_symbols
        self.unclaimed.clear()
        try:
            text, marker = yield from self.read_name(MESSAGE, START, *_ENDS)
        except (Ended, Malformed):
            text, marker = self.give_back(), ""
        self.unclaimed.clear()
        header = _read_header(spell(text), repairs=out.repairs)
        sink = out.reasoning if header.channel == "analysis" else out.content
        if marker != MESSAGE:
            if header.stray.strip():
                out.flag("header")
                yield from self._body(sink, header.stray, closed=bool(marker))
            elif self.ended and not marker:
                raise Ended
            return
        if not header.regular:
            out.flag("header")
            if header.recipient and not out.repairs:
                yield from self._body(out.content, text + marker)
                return
            yield from self._body(out.reasoning, header.stray.strip(), closed=True)
        if header.recipient and self.tool_parser:
            yield from self._call(header.recipient)
        else:
            yield from self._body(sink)

    def _call(self, recipient: str) -> Reading[None]:
        calls = HarmonyCalls(self.out, self.start.tools)
        calls.recipient = recipient
        calls.feed("")
        try:
            yield from self.until(*_BODY_ENDS, into=calls.feed, consume=False)
        except Ended:
            calls.finish(cut_off=self.cut_off)
            raise
        calls.finish(cut_off=False)

    def _body(self, sink: Sink, text: str = "", *, closed: bool = False) -> Reading[None]:
        out, write = self.out, MessageText(sink, self._spoken)
        write(text)
        if closed:
            return
        self.thinking = sink == out.reasoning
        try:
            yield from self.until(*_BODY_ENDS, into=write, consume=False)
        except Ended:
            if self.thinking and not self.cut_off:
                out.flag("unclosed_reasoning")
            raise
        self.thinking = False

    def closing(self) -> str:
        self._times_closed += 1
        # With tools the model may pick the next channel, once; it could pick analysis again.
        self.answering = not self.tool_parser or self._times_closed > 1
        return f"{END}{START}assistant" + (f"{CHANNEL}final{MESSAGE}" if self.answering else "")

    def grammar(self, constraint: Constraint) -> Grammar:
        bound = constraint.content
        content = Without((END, START, CHANNEL)) if bound is None else bound
        if self.answering:
            return content
        json_type = Maybe(one_of(" <|constrain|>json", "<|constrain|>json", " json"))
        endings = (
            [] if constraint.must_call else [series(f"{CHANNEL}final", json_type, MESSAGE, content)]
        )
        for tool in constraint.tools:
            to, channel = series(" to=functions.", Literal(tool.name)), f"{CHANNEL}commentary"
            header = one_of(series(channel, to), series(to, channel))
            endings.append(series(header, json_type, MESSAGE, JsonValue(tool.parameters)))
        rest_of_message = series(Thought(END, (START, CHANNEL, *_ENDS)), f"{START}assistant")
        channels = [] if self._times_closed else ["analysis"]
        if bound is None:  # A preamble is content, which a schema would forbid.
            channels.append("commentary")
        messages = [series(f"{CHANNEL}{channel}{MESSAGE}", rest_of_message) for channel in channels]
        return series(
            rest_of_message if self.thinking else "",
            Many(one_of(*messages)) if messages else "",
            one_of(*endings),
        )
