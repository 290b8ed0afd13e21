"""Turns that a model's own template writes, as the model would have had to write them."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from tokenway.core.conversation import Conversation, Json, Message, Tool, ToolCall
from tokenway.core.errors import InvalidRequest
from tokenway.formats.pieces import Pieces
from tokenway.grammars.lookup import TYPE_NAMES
from tokenway.templates.base import Template
from tokenway.tokens.marks import unguard
from tokenway.tokens.patterns import any_of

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
