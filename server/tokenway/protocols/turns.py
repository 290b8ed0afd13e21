"""A past turn, in any protocol's spelling, as the messages of a conversation.

A history keeps the turns of the providers that a client had before, and proxies pass them on as
they are. So each protocol's turn is a `Turn`, and adds only what is its alone.
"""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Message, Part, Role, ToolCall
from tokenway.core.data_urls import as_data_url
from tokenway.protocols.content import (
    ContentPart,
    InnerContent,
    ShownPart,
    TextPart,
    as_output,
    as_parts,
    foreign_item,
    foreign_part,
    no_content,
    parts_of,
    unseen,
)
from tokenway.protocols.fields import Items
from tokenway.protocols.loose import Foreign, Text, as_text
from tokenway.protocols.seen_items import if_unadjusted
from tokenway.protocols.tools import INPUT

_ROLES = {
    "human": "user",
    **dict.fromkeys(("ai", "model"), "assistant"),
    **dict.fromkeys(("function", "ipython", "observation"), "tool"),
}
"""Frameworks and models' own formats have other words for the roles."""
_THOUGHT_FIELDS = ("thinking", "text", "content", "summary")


def _as_thought(value: Any) -> str:
    """Where a text belongs, some clients keep the thought's parts, or an object with its text."""
    if isinstance(value, list):
        return "".join(map(_as_thought, value))
    if isinstance(value, dict):
        return _as_thought(next(filter(None, map(value.get, _THOUGHT_FIELDS)), None))
    return as_text(value)


_ThoughtText = Annotated[str, BeforeValidator(_as_thought)]


class ThoughtBlock(ContentPart):
    type: Literal["thinking", "redacted_thinking", "reasoning"]
    thinking: _ThoughtText = ""
    text: _ThoughtText = ""
    content: _ThoughtText = ""
    summary: _ThoughtText = ""

    @property
    def thought(self) -> str:
        return self.thinking or self.text or self.content or self.summary

    def read(self, field: str, adjustments: Adjustments) -> list[Part]:
        """Outside an assistant's turn. Magistral's system text has one."""
        return [self.thought]


class CalledFunction(BaseModel):
    name: Text = ""
    arguments: Any = Field(
        default=None, validation_alias=AliasChoices("arguments", "args", "input")
    )
    """A string of JSON, or the object itself."""


class CalledCustom(BaseModel):
    name: Text = ""
    input: Text = ""


class PastCall(CalledFunction, extra="allow"):
    """A name and arguments may stand here, as on Responses, and not in `function`."""

    id: Text = ""
    type: Text = ""
    function: CalledFunction | None = None
    custom: CalledCustom | None = None

    @property
    def is_hosted(self) -> bool:
        is_ours = self.type in ("", "function", "custom")
        return not (is_ours or self.function or self.custom or self.name)

    def call(self) -> ToolCall:
        if self.custom:
            return ToolCall.of(self.id, self.custom.name, {INPUT: self.custom.input})
        function = self.function or self
        return _call(self.id, function.name, function.arguments)


class CallBlock(ContentPart):
    type: Literal["tool_use"]
    id: Text = ""
    name: Text = ""
    input: Any = Field(default=None, validation_alias=AliasChoices("input", "arguments"))


def _call(id: str, name: str, arguments: Any) -> ToolCall:
    if isinstance(arguments, dict):
        return ToolCall.of(id, name, arguments)
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
    return ToolCall.parse(id, name, arguments)


def _as_calls(calls: Any) -> list[Any]:
    """Also from one bare call.

    A client that gathers calls by their index leaves holes, and Lua writes no calls as `{}`.
    """
    return [_as_call(call) for call in (calls if isinstance(calls, list) else [calls]) if call]


def _as_call(call: Any) -> Any:
    if not isinstance(call, dict):
        return {"arguments": call}
    for kind in ("function", "custom"):
        if not isinstance(inner := call.get(kind), dict | None):  # At best, it is the name.
            call = {"name": inner or ""} | call | {kind: None}
    return call


def _as_legacy_call(call: Any) -> Any:
    """Go writes a `function_call` that is not set as one with empty fields."""
    return next((each for each in _as_calls(call) if any(each.values())), None)


class ResultBlock(ContentPart):
    type: Literal["tool_result"]
    tool_use_id: Text = ""
    content: Annotated[InnerContent | None, BeforeValidator(as_output)] = None
    is_error: bool | None = None
    status: Text = ""

    def message(self, call_id: str | None, field: str, adjustments: Adjustments) -> Message:
        parts = parts_of(self.content or "", field, adjustments)
        result = Message("tool", parts, call_id=self.tool_use_id or call_id or "")
        is_failure = self.is_error or self.status == "failed"
        if not is_failure or "error" in result.text()[:20].lower():
            return result
        # No template has a place for an error flag, so the text has to say it.
        return Message("tool", ("Error: ",), call_id=result.call_id).with_more(parts)


TurnPart = ShownPart | ThoughtBlock | CallBlock | ResultBlock


class Turn(BaseModel):
    names_its_fields: ClassVar[bool] = True
    """Whether an adjustment's place is `messages[2].content`, and not the turn as a whole."""

    role: Role
    content: str | Sequence[ContentPart | Foreign] | None = None
    name: Text | None = None
    reasoning_content: _ThoughtText | None = None
    reasoning: _ThoughtText | None = None
    thinking: _ThoughtText | None = None
    reasoning_details: _ThoughtText | None = None
    thinking_blocks: _ThoughtText | None = None
    refusal: Text | None = None
    audio: Any = None
    tool_calls: Annotated[Items[PastCall] | None, BeforeValidator(_as_calls)] = None
    function_call: Annotated[CalledFunction | None, BeforeValidator(_as_legacy_call)] = None
    tool_call_id: Text | None = None

    @model_validator(mode="before")
    @staticmethod
    def _in_usual_shape(sent: Any) -> Any:
        if not isinstance(sent, dict):
            return sent
        turn, role, content = dict(sent), sent.get("role", "user"), sent.get("content")
        if "role" in sent and isinstance(role, str):
            turn["role"] = role = _ROLES.get(role.lower(), role.lower())
        if role == "user" and (images := sent.get("images")) and isinstance(images, list):
            own = content if isinstance(content, list) else [content] if content else []
            content = [*map(_as_image, images), *own]
        turn["content"] = as_output(content) if role == "tool" else as_parts(content)
        return turn

    @property
    def may_say_nothing(self) -> bool:
        """Whether it has another purpose, so that without any text it is no message."""
        return False

    @cached_property
    def unadjusted(self) -> tuple[Message, ...] | None:
        return if_unadjusted(lambda adjustments: self.messages("", adjustments))

    def messages(self, at: str, adjustments: Adjustments) -> Iterator[Message]:
        """`at` is the turn's place in the request."""
        content = self.refusal if self.content is None else self.content
        if self.role == "assistant":
            yield self._assistants(content, at, adjustments)
            return
        field, has_results = self._field(at, "content"), False
        if not isinstance(content, str | None):
            for result in (block for block in content if isinstance(block, ResultBlock)):
                has_results = True
                yield result.message(self.tool_call_id, field, adjustments)
            content = [block for block in content if not isinstance(block, ResultBlock)]
        parts = parts_of(content, field, adjustments) + self._notes(at, adjustments)
        for call in self._calls():
            item = {"type": "tool_call", "name": call.name, "arguments": call.values}
            parts += (foreign_item(item, self._field(at, "tool_calls"), adjustments),)
        if (has_results or self.may_say_nothing) and not any(parts):
            return
        if content is None and self.role != "tool":
            parts += (no_content(field),)
        yield Message(self.role, parts, call_id=self.tool_call_id, name=self.name)

    def _assistants(
        self,
        content: str | Sequence[ContentPart | Foreign] | None,
        at: str,
        adjustments: Adjustments,
    ) -> Message:
        field, said = self._field(at, "content"), AssistantsTurn()
        if isinstance(content, str):
            said.add([content])
            content = None
        is_interrupted = False
        for block in content or ():
            if isinstance(block, ThoughtBlock):
                said.thoughts.append(block.thought)
            elif isinstance(block, CallBlock):
                said.calls.append(_call(block.id, block.name, block.input))
            elif isinstance(block, Foreign):  # The work of a hosted tool.
                said.add([foreign_part(block.fields, field, adjustments, shows_ids=False)])
            else:
                goes_on = is_interrupted and isinstance(block, TextPart)
                said.add(block.read(field, adjustments), goes_on=goes_on)
            is_interrupted = isinstance(block, ThoughtBlock | CallBlock)
        said.add(self._notes(at, adjustments))
        said.calls += self._calls()
        said.thoughts = [self._thought("".join(said.thoughts), at, adjustments)]
        return said.message(self.name)

    def _thought(self, in_content: str, at: str, adjustments: Adjustments) -> str:
        """Proxies send one thought under several names."""
        if self.reasoning and self.reasoning_content not in (None, "", self.reasoning):
            cause = f"`{at}.reasoning` differs from `reasoning_content`."
            adjustments.add(self._field(at, "reasoning_content"), cause)
        named = self.reasoning or self.reasoning_content or self.thinking
        return named or in_content or self.thinking_blocks or self.reasoning_details or ""

    def _calls(self) -> list[ToolCall]:
        calls = [past.call() for past in self.tool_calls or () if not past.is_hosted]
        if legacy := self.function_call:
            calls.append(_call("", legacy.name, legacy.arguments))
        return calls

    def _notes(self, at: str, adjustments: Adjustments) -> tuple[Part, ...]:
        """For what stands beside the content, and has no place in a message."""
        notes: list[Part] = [unseen("audio", None, self._field(at, "audio"))] if self.audio else []
        for past in self.tool_calls or ():
            if past.is_hosted:
                item = past.model_dump(exclude_unset=True)
                notes.append(foreign_item(item, self._field(at, "tool_calls"), adjustments))
        return tuple(notes)

    def _field(self, at: str, name: str) -> str:
        return f"{at}.{name}" if self.names_its_fields else at


def _as_image(image: Any) -> Any:
    """Ollama has a user's images beside the content, as bare base64."""
    if not isinstance(image, str):
        return image
    return {"type": "image_url", "image_url": image if "://" in image[:16] else as_data_url(image)}


class AssistantsTurn:
    """Gathers one from its blocks or items, in lists, so that it is not copied for each."""

    def __init__(self) -> None:
        self.thoughts: list[str] = []
        self.calls: list[ToolCall] = []
        self._parts: list[Part] = []
        self._text: list[str] = []
        """The pieces of its last part."""

    def add(self, parts: Sequence[Part], *, goes_on: bool = False) -> None:
        """A text `goes_on` from the last one where the model wrote them as one, around a call."""
        for index, part in enumerate(parts):
            if index or not (goes_on and isinstance(part, str)):
                self.close_text()
            if isinstance(part, str):
                self._text.append(part)
            else:
                self._parts.append(part)

    def close_text(self) -> None:
        if self._text:
            self._parts.append("".join(self._text))
            self._text = []

    def message(self, name: str | None = None) -> Message:
        self.close_text()
        thought = "".join(self.thoughts) or None
        return Message("assistant", tuple(self._parts), thought, tuple(self.calls), name=name)
