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
from tokenway.schemas.lookup import TYPE_NAMES
from tokenway.templates.base import Template
from tokenway.tokens.marks import unguard
from tokenway.tokens.patterns import any_of

QUESTION, THOUGHT, CONTENT, RESULT = "Probe question", "Probe thought", "Probe answer", "Probe result"
NAME, IDS = "probe_tool", ("aPbQcRdSe", "fTgUhVkWm")
# Keys are in alphabetical order, so that templates which sort them change nothing.
NUMBERS: Json = {"first_key": 7101, "second_key": 7202}
WORD: Json = {"text_key": "probeword"}
AWKWARD: Json = {"text_key": 'a <b> & "c"\n\t\'d\' \\ é'}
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
        self._thinking = True if self.prompt(thinking=True) is not None else None

    def prompt(self, *, thinking: bool | None) -> str | None:
        """What follows the question in a prompt."""
        return self._after_question(Conversation((), thinking=thinking))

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
        turn = self._turn(_calls(NUMBERS, NUMBERS))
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

    def _written(self, message: Message, start: Conversation) -> str | None:
        """As the last message, where templates keep the most, or else before its results."""
        past = replace(start, messages=(message,), add_generation_prompt=False)
        results = [Message("tool", (RESULT,), call_id=c.id, name=c.name) for c in message.calls]
        text = self._after_question(past)
        if text is None and results:
            text = self._after_question(replace(past, messages=(message, *results)))
        return text and _with_json_arguments(text.partition(RESULT)[0], message.calls)

    def _turn(self, message: Message, *needed: str, may_think: bool = True) -> Turn | None:
        tools = (TOOL,) if message.calls else ()
        start = Conversation((), tools, thinking=self._thinking if may_think else False)
        prompt, text = self._after_question(start), self._written(message, start)
        if prompt is None or text is None:
            return None
        # Many prompts end in a tag that past turns lack. Those turns start where the two part.
        before = prompt if text.startswith(prompt) else self.pieces.common_start(prompt, text)
        output = self._turn_end.split(text[len(before) :])[0]
        return Turn(message, before, output) if all(word in output for word in needed) else None

    @cached_property
    def _turn_end(self) -> re.Pattern[str]:
        """The stop tokens, or where the template writes none, what it ends an answer with."""
        start = Conversation((), thinking=self._thinking)
        after = (self._written(Message("assistant", (CONTENT,)), start) or "").partition(CONTENT)[2]
        ends = set(self.stops)
        if after.strip() and not any(stop in after for stop in ends):
            ends.add(after.strip())
        return re.compile(any_of(ends))


def _calls(*arguments: Json) -> Message:
    calls = (ToolCall.of(id, NAME, values) for id, values in zip(IDS, arguments, strict=False))
    return Message("assistant", calls=tuple(calls))


def _with_json_arguments(text: str, calls: Sequence[ToolCall]) -> str:
    """A template that expects another type prints a Python dict, or JSON inside a JSON string."""
    for call in calls:
        for misprint in (str(call.values), json.dumps(call.arguments, ensure_ascii=False)):
            text = text.replace(misprint, call.arguments)
    return text
