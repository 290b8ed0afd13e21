"""Reads one generation, token by token, so that no chunking can change the result."""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial

from tokenway.core.conversation import Conversation
from tokenway.core.events import Content, Event, Finish, TextKind
from tokenway.formats.model_format import ModelFormat, prefill_of
from tokenway.parsers.constraint import AnswerFormat
from tokenway.parsers.output import Bound, Output, StopStrings, Write
from tokenway.parsers.reasoning import NoReasoning, ReasoningParser, Start
from tokenway.tokens.encoder import Ids, to_ids
from tokenway.tokens.vocabulary import Decoder

_TAIL_TOKENS = 16

_MOST_HELD_BYTES = 256
"""Of markup that a parser may have read past the text which it releases."""


@dataclass(frozen=True, slots=True)
class TextRules:
    """How a request wants ids turned into text."""

    stop: Sequence[str] = ()
    include_stop: bool = False
    keep_special: bool = False


@dataclass(slots=True)
class PlainTokens:
    """Takes the tokens whose text is `PlainText` for the parsers. That text makes no event."""

    kind: TextKind
    watched: frozenset[str]
    note: Write | None
    texts: Mapping[int, str]
    stop_ids: Collection[int]
    token_ids: Ids
    thinker: "Reader | None"

    def take(self, token_id: int) -> str | None:
        text = self.texts.get(token_id)
        if not (text and text.isprintable() and self.watched.isdisjoint(text)):
            return None
        if token_id in self.stop_ids:
            return None
        self.token_ids.append(token_id)
        if self.thinker:
            self.thinker.reasoning_tokens += 1
        if self.note:
            self.note(text)
        return text


class Reader:
    """Without a conversation, the output is raw text."""

    def __init__(
        self,
        model_format: ModelFormat,
        conversation: Conversation | None,
        prompt: Sequence[int],
        rules: TextRules,
        stop_ids: Collection[int],
        min_tokens: int = 0,
        *,
        repairs: bool = True,
        wanted: AnswerFormat | None = None,
    ) -> None:
        vocabulary = model_format.vocabulary
        self._stop_strings = [*rules.stop, *(model_format.stop_strings if conversation else ())]
        one_call = conversation is not None and not conversation.parallel_calls
        self.may_end_early = bool(self._stop_strings) or one_call
        """Whether the turn can be over before the engine thinks so."""
        self._new_output = partial(
            Output,
            vocabulary,
            keep_special=rules.keep_special,
            one_call=one_call,
            may_drift=conversation is not None and not (conversation.needs_grammar or wanted),
            bound=_bound(conversation, wanted),
            repairs=repairs,
        )
        self._parser_class: type[ReasoningParser] = NoReasoning
        self._start = Start()
        if conversation is not None:
            tail = "".join(map(Decoder(vocabulary).step, prompt[-_TAIL_TOKENS:]))
            tools = conversation.callable_tools
            self._start = Start(
                tail, prefill_of(conversation), tools, model_format.parsers.call_parser
            )
            self._parser_class = model_format.parsers.reasoning_after(tail)
        self._at_start = conversation is not None and not conversation.continue_final_message
        drops_spaces = conversation is not None and model_format.spaces_after_controls
        self._before_space = vocabulary.control_ids if drops_spaces else frozenset()
        self._vocabulary = vocabulary
        self._model_stop_ids = model_format.stop_ids
        self._rules = rules
        self._stop_ids = stop_ids
        self._min_tokens = min_tokens
        self._whole_texts = vocabulary.whole_texts
        self._begin()

    def _begin(self) -> None:
        strings, include = self._stop_strings, self._rules.include_stop
        self._stops = StopStrings(strings, include=include) if strings else None
        self.out = self._new_output(stops=self._stops)
        self.parser = self._parser_class(self.out, self._start)
        self.decoder = Decoder(self._vocabulary, at_start=self._at_start)
        self.token_ids = to_ids()
        self.reasoning_tokens = 0
        """Those inside a thought, without its tags."""
        self.has_thought = self.parser.thinking
        self.stop_id: int | None = None
        self.content_tokens: ContentTokens | None = None
        self.plain: PlainTokens | None = None

    def follow_content(self) -> None:
        """Call it before the first token."""
        self.content_tokens = ContentTokens(self.out, self.token_ids)

    def again(self) -> "Reader":
        """A new one, for another output of the same prompt."""
        reader = copy(self)
        reader._begin()
        if self.content_tokens:
            reader.follow_content()
        return reader

    @property
    def included_stop(self) -> str:
        """The stop token's text, where the request has it added to the content."""
        is_included = self.stop_id is not None and self._rules.include_stop
        return self._vocabulary.decode([self.token_ids[-1]]) if is_included else ""

    def feed(self, token_id: int) -> bool:
        """Returns whether the turn is over."""
        if self.plain and (text := self.plain.take(token_id)):
            self.out.add(self.plain.kind, text)
            return False
        self.token_ids.append(token_id)
        may_stop = len(self.token_ids) > self._min_tokens
        if may_stop and token_id in self._stop_ids:
            self.stop_id = token_id
            return True
        if self._stops:
            self._stops.armed = may_stop
        parser = self.parser
        was_thinking = parser.thinking
        if text := self.decoder.step(token_id):
            parser.feed(text)
            if self.content_tokens:
                self.content_tokens.update()
        if token_id in self._before_space:
            self.decoder = Decoder(self._vocabulary, at_start=True)
        if parser.thinking:
            self.has_thought = True
            self.reasoning_tokens += was_thinking
        self.plain = self._plain_tokens()
        return self.out.closed

    def _plain_tokens(self) -> PlainTokens | None:
        may_pass = self.decoder.gives_whole_texts and not self.content_tokens
        if not (may_pass and (plain := self.parser.plain_text())):
            return None
        thinker = self if self.parser.thinking else None
        return PlainTokens(*plain, self._whole_texts, self._stop_ids, self.token_ids, thinker)

    def finish(self, *, cut_off: bool, forced: Sequence[int] = ()) -> Finish:
        out, stop_id = self.out, self.stop_id
        spelled = "" if stop_id is None else self._vocabulary.decode([stop_id])
        if stop_id is not None and (self._rules.include_stop or self.parser.closes_calls(spelled)):
            self.parser.feed(self.decoder.step(stop_id))
        if broken := self.decoder.flush():
            self.parser.feed(broken)
        self.parser.finish(cut_off=cut_off)
        if self.content_tokens:
            self.content_tokens.update()
        matched: str | int | None = self._stops.matched if self._stops else None
        if matched is None and stop_id is not None and stop_id not in self._model_stop_ids:
            matched = spelled if spelled in self._rules.stop else stop_id
        if cut_off and not out.closed:
            return Finish("length", None, out.malformed, forced)
        return Finish("tool_calls" if out.calls else "stop", matched, out.malformed, forced)


class ContentTokens:
    """Which tokens spell a reply's content, apart from its reasoning, calls and markup.

    Parsers hold text back, so each piece of content is looked for in the latest tokens.
    """

    def __init__(self, out: Output, token_ids: Sequence[int]) -> None:
        self._out = out
        self._token_ids = token_ids
        self._bytes = bytearray()
        self._ends = array("Q")
        """Where each token ends in those bytes."""
        self._cursor = 0
        """Where the latest piece of content ends in them."""
        self._events: list[Event] = []
        self._next_event = self._seen_of_event = 0
        self._content_length = 0
        self._positions, self._offsets = array("I"), array("Q")

    def update(self) -> None:
        """Call it after each token, and after the finish."""
        for id in self._token_ids[len(self._ends) :]:
            self._bytes += self._out.vocabulary.bytes_of(id)
            self._ends.append(len(self._bytes))
        if self._events is not self._out.events:
            self._events, self._next_event, self._seen_of_event = self._out.events, 0, 0
        for place in range(self._next_event, len(self._events)):
            if place > self._next_event:
                self._next_event, self._seen_of_event = place, 0
            event = self._events[place]
            if isinstance(event, Content) and len(event.text) > self._seen_of_event:
                self._locate(event.text[self._seen_of_event :])
                self._seen_of_event = len(event.text)

    def _locate(self, piece: str) -> None:
        data, start = piece.encode(), self._cursor
        if not (self._content_length and self._bytes.startswith(data, start)):
            earliest = max(start, len(self._bytes) - len(data) - _MOST_HELD_BYTES)
            start = self._bytes.rfind(data, earliest)
        if start < 0:  # It lacks a special token, or has U+FFFD for broken bytes.
            start = self._cursor if self._content_length else max(0, len(self._bytes) - 1)
            self._cursor = len(self._bytes)
        else:
            self._cursor = start + len(data)
        unassigned = self._positions[-1] + 1 if self._positions else 0
        first = max(unassigned, bisect_left(self._ends, start + 1))
        for position in range(first, bisect_left(self._ends, self._cursor) + 1):
            self._positions.append(position)
            self._offsets.append(self._content_length)
        self._content_length += len(piece)

    def between(self, start: int, end: int) -> Sequence[int]:
        """The positions in the output of the tokens for these characters of all the content."""
        return self._positions[bisect_left(self._offsets, start) : bisect_left(self._offsets, end)]


def half_written_answer(conversation: Conversation) -> str:
    """The start of the content, where the request has written one."""
    return conversation.messages[-1].text() if prefill_of(conversation) == "content" else ""


def _bound(conversation: Conversation | None, wanted: AnswerFormat | None) -> Bound:
    if wanted:
        return "json" if wanted.kind == "json" else "text"
    if conversation is None or not conversation.response_format:
        return None
    # Nothing tells whether a half-written answer ends inside a string.
    return "text" if half_written_answer(conversation) else "json"
