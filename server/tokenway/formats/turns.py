"""Turns that a model's own template writes, and whether parsers read them back."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from tokenway.core.conversation import Conversation, Json, Message, Tool, ToolCall, parse_arguments
from tokenway.core.errors import InvalidRequest
from tokenway.core.events import Answer, fold
from tokenway.grammars.lookup import TYPE_NAMES
from tokenway.parsers.declared_reasoning import reasoning_format
from tokenway.parsers.output import Output
from tokenway.parsers.reasoning import ReasoningParser, Start
from tokenway.parsers.scanner import Malformed, Reading
from tokenway.parsers.tools import ToolParser
from tokenway.templates.base import Template
from tokenway.tokens.marks import unguard
from tokenway.tokens.patterns import any_of
from tokenway.tokens.vocabulary import Vocabulary

QUESTION, THOUGHT, CONTENT, NEXT = "Probe question", "Probe thought", "Probe answer", "Probe sequel"
NAME, IDS = "probe_tool", ("aPbQcRdSe", "fTgUhVkWm")
# Keys are in alphabetical order, so that templates which sort them change nothing.
NUMBERS: Json = {"first_key": 7101, "second_key": 7202}
WORD: Json = {"text_key": "probeword"}
AWKWARD: Json = {"text_key": "a <b> & \"c\"\n\t'd' \\ é"}
TYPED: Json = {
    "array_key": ["probeitem", 2],
    "boolean_key": True,
    "object_key": {"inner_key": 1.5},
    "text_key": "12",
}

THOUGHT_TAG = re.compile(r"[<\[◁][\w|｜/:▁-]{0,24}(?i:think|thought|reason)[\w|｜/:▁-]{0,24}[>\]▷]")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|◁[^◁▷\s]+▷")
_PIECE = re.compile(rf"{_TAG.pattern}|\{{\w+\}}|\w+|.", re.DOTALL)

Reasoning = type[ReasoningParser]
Calls = type[ToolParser]


class Pieces:
    """Compares the texts that a template writes without cutting a tag or a word in two.

    A piece is a control string, a tag, a placeholder, a word or one other character.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def split(self, text: str) -> list[str]:
        parts = self._vocabulary.control_pattern.split(text)
        return [
            piece
            for place, part in enumerate(parts)
            for piece in ([part] if place % 2 else _PIECE.findall(part))
        ]

    def is_tag(self, piece: str) -> bool:
        return piece in self._vocabulary or bool(_TAG.fullmatch(piece))

    def common_start(self, first: str, second: str) -> str:
        return "".join(_common(self.split(first), self.split(second)))

    def prompted_part(self, text: str, prompt: str) -> str:
        """The start of a text that a prompt has too. Many templates indent the two differently."""
        if text.startswith(prompt):
            return prompt
        wanted, length, end = [p for p in self.split(prompt) if not p.isspace()], 0, 0
        for piece in self.split(text):
            length += len(piece)
            if not piece.isspace():
                if not wanted or piece != wanted.pop(0):
                    break
                end = length
        return max(text[:end], self.common_start(text, prompt), key=len)

    def common_end(self, first: str, second: str) -> str:
        return "".join(_common(self.split(first)[::-1], self.split(second)[::-1])[::-1])

    def from_last_tag(self, text: str) -> str:
        """Empty if there is no tag."""
        pieces = self.split(text)
        places = [place for place, piece in enumerate(pieces) if self.is_tag(piece)]
        return "".join(pieces[places[-1] :]) if places else ""

    def cuts(self, text: str) -> dict[int, bool]:
        """Each position between two pieces, and whether it lies outside of all markup."""
        pieces, found, position = self.split(text), {0: True}, 0
        for left, right in zip(pieces, [*pieces[1:], ""], strict=False):
            position += len(left)
            is_after = self.is_tag(left) or left[-1] in ">])},; \n"
            is_before = self.is_tag(right) or right[:1] in "<[,; \n"
            found[position] = not right or (is_after and is_before)
        return found


def _common(first: Sequence[str], second: Sequence[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [piece for piece, _ in pairs]


def _schema(value: object) -> Json:
    schema: Json = {"type": TYPE_NAMES[type(value)], "description": "A value."}
    if isinstance(value, dict):
        members = {key: _schema(item) for key, item in value.items()}
        return schema | {"properties": members, "required": []}
    if isinstance(value, list):
        return schema | {"items": {"anyOf": list(map(_schema, value))}}
    return schema


TOOL = Tool({"name": NAME, "description": "A probe.", "parameters": _schema(NUMBERS | TYPED)})


@dataclass(frozen=True)
class Turn:
    message: Message
    before: str
    """From the question to where the model starts."""
    output: str
    """Without the stop token."""


class Turns:
    """A turn is None if the template refuses it, or leaves out what it is about."""

    def __init__(self, template: Template, stops: Collection[str]) -> None:
        self.template = template
        self.vocabulary = template.files.vocabulary
        self.pieces = Pieces(self.vocabulary)
        self.stops = [*stops, *template.stop_strings]
        self._stop = re.compile(any_of(self.stops))
        # Some templates refuse to think, and some refuse to go without tools.
        starts = [Conversation((), t, thinking=on) for t in ((), (TOOL,)) for on in (True, None)]
        self._start = next((s for s in starts if self._after_question(s) is not None), starts[0])

    def prompt(self, *, thinking: bool, effort: str | None = None) -> str:
        """What follows the question in a prompt."""
        start = self._start if thinking else replace(self._start, thinking=False)
        return self._after_question(replace(start, effort=effort)) or ""

    @cached_property
    def answer(self) -> Turn | None:
        return self._turn(Message("assistant", (CONTENT,)), CONTENT)

    @cached_property
    def direct_answer(self) -> Turn | None:
        """With thinking switched off."""
        return self._turn(Message("assistant", (CONTENT,)), CONTENT, may_think=False)

    @cached_property
    def thought_and_answer(self) -> Turn | None:
        return self._turn(Message("assistant", (CONTENT,), THOUGHT), THOUGHT, CONTENT)

    @cached_property
    def thought_and_call(self) -> Turn | None:
        return self._turn(replace(_calls(NUMBERS), reasoning=THOUGHT), THOUGHT, "7101")

    @property
    def thought(self) -> Turn | None:
        """Some templates keep a thought only before calls."""
        return self.thought_and_answer or self.thought_and_call

    @cached_property
    def call(self) -> Turn | None:
        return self._turn(_calls(NUMBERS), "7101")

    @cached_property
    def two_calls(self) -> Turn | None:
        turn = self._turn(_calls(NUMBERS, NUMBERS), "7101")
        return turn if turn and turn.output.count("7101") == 2 else None

    @cached_property
    def answer_and_call(self) -> Turn | None:
        return self._turn(replace(_calls(NUMBERS), parts=(CONTENT,)), CONTENT, "7101")

    @cached_property
    def word_call(self) -> Turn | None:
        return self._turn(_calls(WORD), "probeword")

    @cached_property
    def awkward_call(self) -> Turn | None:
        return self._turn(_calls(AWKWARD), "text_key")

    @cached_property
    def typed_call(self) -> Turn | None:
        return self._turn(_calls(TYPED), "probeitem", "inner_key")

    @cached_property
    def empty_call(self) -> Turn | None:
        return self._turn(_calls({}), NAME)

    def _after_question(self, conversation: Conversation) -> str | None:
        messages = (Message("user", (QUESTION,)), *conversation.messages)
        with suppress(InvalidRequest):
            text = unguard(self.template.render(replace(conversation, messages=messages)))
            return text.rpartition(QUESTION)[2] if QUESTION in text else None
        return None

    def _written(self, start: Conversation, message: Message) -> str | None:
        """Up to the next message's text. Templates keep the most of the last message."""
        results = [Message("tool", (NEXT,), call_id=c.id, name=c.name) for c in message.calls]
        last, earlier = (
            self._after_question(replace(start, messages=messages, add_generation_prompt=False))
            for messages in ((message,), (message, *(results or [Message("user", (NEXT,))])))
        )
        earlier = earlier and earlier.partition(NEXT)[0]
        # Some take a last answer for the start of one, and leave its thought open.
        is_plain = not (message.reasoning or message.calls)
        if last is None or (is_plain and earlier and self._stop.search(earlier)):
            last = earlier
        return last and _with_json_arguments(last, message.calls)

    def _turn(self, message: Message, *needed: str, may_think: bool = True) -> Turn | None:
        start = replace(self._start, tools=(TOOL,)) if message.calls else self._start
        start = start if may_think else replace(start, thinking=False)
        prompt, text = self._after_question(start), self._written(start, message)
        if prompt is None or text is None:
            return None
        # Many prompts end in a tag that past turns lack. Those turns start where the two part.
        before = self.pieces.prompted_part(text, prompt)
        output, *after_stop = self._stop.split(text[len(before) :])
        if not after_stop and self._end_of_turn:
            head, found, rest = output.rpartition(self._end_of_turn)
            output = head if found and not any(word in rest for word in needed) else output
        return Turn(message, before, output) if all(word in output for word in needed) else None

    @cached_property
    def _end_of_turn(self) -> str:
        """What follows an answer, for templates whose past turns end in no stop token."""
        text = self._written(self._start, Message("assistant", (CONTENT,))) or ""
        after = text.partition(CONTENT)[2]
        return "" if self._stop.search(after) else after.strip()


def _calls(*arguments: Json) -> Message:
    calls = (ToolCall.of(id, NAME, values) for id, values in zip(IDS, arguments, strict=False))
    return Message("assistant", calls=tuple(calls))


def _with_json_arguments(text: str, calls: Sequence[ToolCall]) -> str:
    """A template that expects another type prints a Python dict, or JSON inside a JSON string."""
    for call in calls:
        for misprint in (str(call.values), json.dumps(call.arguments, ensure_ascii=False)):
            text = text.replace(misprint, call.arguments)
    return text


def _read(
    turns: Turns, turn: Turn, reasoning: Reasoning, calls: Calls | None
) -> tuple[Answer, list[str]]:
    symbols = turns.vocabulary.to_symbols
    out = Output(turns.vocabulary, keep_special=True, may_drift=False)
    before, form = turn.before, reasoning_format(reasoning)
    # Where no tag opens a thought, every turn starts in one, which this turn has lost.
    if form and form.thought.startswith("{reasoning}") and not turn.message.reasoning:
        before += form.thought.removeprefix("{reasoning}")
    parser = reasoning(out, Start(symbols(before), None, (TOOL,), calls))
    parser.feed(symbols(turn.output))
    # A last tag that is missing is no slip: some templates close a block only after two calls.
    slips = list(out.malformed)
    parser.finish(cut_off=False)
    return fold(out.events), slips


def _has_the_calls(answer: Answer, turn: Turn) -> bool:
    found = [(call.name, parse_arguments(call.arguments)) for call in answer.tool_calls]
    wanted = [(call.name, call.values) for call in turn.message.calls]
    # Unlike ==, this tells true from 1.
    return json.dumps(found, sort_keys=True) == json.dumps(wanted, sort_keys=True)


def _reads_all(
    turns: Turns, some: Iterable[Turn | None], reasoning: Reasoning, calls: Calls | None
) -> bool:
    """Spaces at the ends do not count, since tokenizers put them there and take them away."""
    for turn in filter(None, some):
        answer, malformed = _read(turns, turn, reasoning, calls)
        texts = [(text or "").strip(" ") for text in (answer.reasoning, answer.content)]
        is_same = texts == [turn.message.reasoning or "", turn.message.text()]
        if malformed or not (is_same and _has_the_calls(answer, turn)):
            return False
    return True


def reads_thought(turns: Turns, reasoning: Reasoning) -> bool:
    """Whether any thought that the template writes, or opens in a prompt, is taken for one."""
    if some := [turn for turn in (turns.thought_and_answer, turns.thought_and_call) if turn]:
        thoughts = (_read(turns, turn, reasoning, None)[0].reasoning or "" for turn in some)
        return all(thought.strip(" ") == THOUGHT for thought in thoughts)
    prompt = turns.prompt(thinking=True)
    parser = reasoning(Output(turns.vocabulary), Start(turns.vocabulary.to_symbols(prompt)))
    is_understood = parser.reasons and (parser.thinking or parser.answering)
    return is_understood or not THOUGHT_TAG.fullmatch(turns.pieces.from_last_tag(prompt).strip())


def reads_reasoning(turns: Turns, reasoning: Reasoning) -> bool:
    answers = (turns.thought_and_answer, turns.answer, turns.direct_answer)
    return _reads_all(turns, answers, reasoning, None) and reads_thought(turns, reasoning)


def finds_calls(turns: Turns, turn: Turn | None, reasoning: Reasoning, calls: Calls) -> bool:
    """Whatever else comes with them."""
    return turn is not None and _has_the_calls(_read(turns, turn, reasoning, calls)[0], turn)


def reads_calls(turns: Turns, reasoning: Reasoning, calls: Calls) -> bool:
    if not (turns.call and _reads_all(turns, [turns.call], reasoning, calls)):
        return False
    some = [turns.word_call, turns.typed_call, turns.empty_call, turns.two_calls]
    # A template that puts a string between quotes without escaping it cannot write every call.
    if (turn := turns.awkward_call) and not any(
        f"{quote}{AWKWARD['text_key']}{quote}" in turn.output for quote in "'\""
    ):
        some.append(turn)
    return _reads_all(turns, some, reasoning, calls)


def answer_text(turns: Turns, turn: Turn | None, reasoning: Reasoning) -> str:
    """What a call parser would be given."""
    pieces: list[str] = []

    class Collector(ToolParser):
        openers = ()

        def parse(self) -> Reading[None]:
            yield from self.until(into=pieces.append)

        def block(self, opener: str) -> Reading[None]:
            raise Malformed

    if turn:
        _read(turns, turn, reasoning, Collector)
    return turns.vocabulary.from_symbols("".join(pieces)).strip()
