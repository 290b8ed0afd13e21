"""The conversation as every protocol delivers it and every template reads it."""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, Self

from pydantic_core import from_json

Json = dict[str, Any]
Role = Literal["system", "developer", "user", "assistant", "tool"]
ToolStrictLevel = Literal["auto", "function", "parameter"]
_BROKEN = "INVALID_JSON"


def parse_arguments(arguments: str) -> Json:
    """A call's arguments as an object. Broken ones are wrapped, so that nothing is lost."""
    if not arguments.strip():
        return {}
    try:
        values = from_json(arguments, allow_inf_nan=False)
    except ValueError:
        values = None
    return values if isinstance(values, dict) else {_BROKEN: arguments}


@dataclass(frozen=True, slots=True)
class Image:
    url: str
    pixels: int = 0
    """Known once the image has been loaded."""
    place: str = field(default="messages", compare=False)
    """The field of the request that holds it, such as `messages[2].content`."""


@dataclass(frozen=True, slots=True)
class Document:
    """A file as a `data:` URL. Its text takes its place before a template sees the message."""

    url: str
    name: str | None = None
    place: str = field(default="messages", compare=False)


@dataclass(frozen=True, slots=True)
class Gap:
    """Stands for content that the model cannot be given. No template sees one."""

    place: str
    subject: str
    """What it was, in a word."""
    cause: str
    advice: str
    """What would work instead."""
    note: str | None = None
    """What the model gets in its place, unless the request is refused."""


Part = str | Image | Document | Gap


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """As the client wrote them."""
    values: Json

    @classmethod
    def parse(cls, id: str, name: str, arguments: str) -> Self:
        return cls(id, name, arguments if arguments.strip() else "{}", parse_arguments(arguments))

    @classmethod
    def of(cls, id: str, name: str, values: Json) -> Self:
        return cls(id, name, json.dumps(values, ensure_ascii=False), values)

    @property
    def is_broken(self) -> bool:
        """Whether the arguments are no JSON object, so that `values` only wraps them."""
        return self.values == {_BROKEN: self.arguments}


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    parts: tuple[Part, ...] = ()
    """Empty for null content."""
    reasoning: str | None = None
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    name: str | None = None
    derived: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """Results that depend on this message alone, for the next turn that has the same object."""

    def text(self, separator: str = "\n") -> str:
        parts = self.parts
        if len(parts) == 1 and type(only := parts[0]) is str:
            return only
        return separator.join([part for part in parts if isinstance(part, str)])

    def with_more(self, parts: tuple[Part, ...], separator: str = "") -> Self:
        """Adds parts whose first text goes on from the last one."""
        match self.parts, parts:
            case [*before, str(left)], [str(right), *after]:
                return replace(self, parts=(*before, left + separator + right, *after))
        return replace(self, parts=self.parts + parts)

    @property
    def is_plain(self) -> bool:
        """Whether it holds only text."""
        return all(type(part) is str for part in self.parts)

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")


@dataclass(frozen=True, slots=True)
class Tool:
    definition: Json
    """Name, description and parameters, in the client's order: templates print it as it is."""
    strict: bool = False
    derived: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """As a message's."""

    @property
    def name(self) -> str:
        return str(self.definition["name"])

    @property
    def parameters(self) -> Json | None:
        return self.definition.get("parameters")


@dataclass(frozen=True, slots=True)
class ResponseFormat:
    schema: Json | None
    """None accepts any JSON object."""
    name: str = "response"
    description: str | None = None


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    forced_tool: str | None = None
    parallel_calls: bool = True
    response_format: ResponseFormat | None = None
    thinking: bool | None = None
    """None leaves it to the template."""
    effort: str | None = None
    options: Json = field(default_factory=dict)
    """Further template arguments."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    repairs: Literal["none", "known", "all"] = "none"
    """How it is rearranged for the template: as that is known to need, or in all ways."""
    date: datetime | None = None
    """What the template takes for the present. None is the clock's."""
    tool_strict_level: ToolStrictLevel = "auto"
    """What the operator has a grammar enforce of every call."""
    is_verbatim: bool = False
    """Whether the template gets each message where it stands, even if it has no place for it."""

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        if self.tool_choice == "none":
            return ()
        if self.forced_tool is None:
            return self.tools
        return tuple(tool for tool in self.tools if tool.name == self.forced_tool)

    @property
    def asks_for_grammar(self) -> bool:
        is_strict = any(tool.strict for tool in self.callable_tools)
        return bool(self.response_format) or self.tool_choice == "required" or is_strict

    @property
    def needs_grammar(self) -> bool:
        is_imposed = self.tool_strict_level != "auto" and bool(self.callable_tools)
        return is_imposed or self.asks_for_grammar

    @property
    def images(self) -> list[Image]:
        return [p for message in self.messages for p in message.parts if type(p) is Image]

    @property
    def documents(self) -> list[Document]:
        return [p for message in self.messages for p in message.parts if type(p) is Document]

    @property
    def last_user_index(self) -> int:
        """Where the current turn starts; -1 if no user has spoken."""
        roles = reversed(range(len(self.messages)))
        return next((index for index in roles if self.messages[index].role == "user"), -1)

    @property
    def question_index(self) -> int | None:
        """Where the user message is that the reply is to answer, if its sender can still mend it.

        A tool's result has no place for a file in most protocols, so agents pass one on in user
        messages behind the result. Those are the tool's.
        """
        messages, index = self.messages, self.last_user_index
        later = [message.role for message in messages[index + 1 :] if not message.is_instruction]
        if index < 0 or later not in ([], ["assistant"] * (not self.add_generation_prompt)):
            return None
        earlier = (messages[at].role for at in reversed(range(index)))
        last_other = next((role for role in earlier if role in ("assistant", "tool")), None)
        return None if last_other == "tool" else index
