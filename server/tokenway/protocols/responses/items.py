"""The items of a history. A client cannot mend its history, so next to no field is required."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
)

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Json, Message, Role, ToolCall
from tokenway.protocols.content import (
    InnerContent,
    or_foreign,
    parts_of,
)
from tokenway.protocols.field_groups import NamedSchema, PlainFormat
from tokenway.protocols.fields import Items
from tokenway.protocols.loose import (
    NULL_IS_UNSET,
    Flat,
    Foreign,
    Text,
    as_text,
    by_type,
)
from tokenway.protocols.responses.compaction import Compaction
from tokenway.protocols.responses.ids import place_of, unpack
from tokenway.protocols.responses.tools import AnyTool, ToolName, flat_name
from tokenway.protocols.thinking import AnyEffort
from tokenway.protocols.tools import INPUT
from tokenway.protocols.turns import Turn, TurnPart

_ROLES = get_args(Role)


def _as_content(value: Any) -> Any:
    """A tool's output is often data, which a client has not made a string of."""
    parts = [value] if isinstance(value, dict) else value
    if not isinstance(parts, list) or (parts and not any(map(_is_part, parts))):
        return as_text(value)
    return [{"type": "text"} | (part if _is_part(part) else {"text": part}) for part in parts]


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("type"), str) or value.keys() == {"text"}


_Content = Annotated[InnerContent, BeforeValidator(_as_content)]


class MessageItem(Turn):
    names_its_fields = False

    type: Literal["message"] = "message"
    role: Text = "user"  # type: ignore[assignment]
    content: str | Items[Annotated[TurnPart | Foreign, by_type(), or_foreign()]] | None = None

    def messages(self, at: str, adjustments: Adjustments) -> Iterator[Message]:
        if self.role in _ROLES:
            return super().messages(at, adjustments)
        adjustments.add(at, f"`{at}` has a role that no model knows.")
        return self.model_copy(update={"role": "user"}).messages(at, adjustments)


class CallItem(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    id: Text = ""
    call_id: Text = ""
    name: Text = ""
    namespace: Text = ""
    arguments: Text = ""
    input: Text = ""

    def call(self) -> ToolCall:
        id, name = self.call_id or self.id, self.name and flat_name(self.name, self.namespace)
        if self.type == "custom_tool_call":
            return ToolCall.of(id, name, {INPUT: self.input})
        return ToolCall.parse(id, name, self.arguments)


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: _Content = ""
    summary: _Content = ""
    encrypted_content: Text = ""

    def thought(self, place: str, adjustments: Adjustments) -> str:
        def text_of(content: InnerContent) -> str:
            parts = parts_of(content, place, adjustments)
            if not all(isinstance(part, str) for part in parts):
                adjustments.add(place, f"`{place}` has a thought that is not all text.")
            return Message("assistant", parts).text("")

        if text := text_of(self.content) or unpack(self.encrypted_content):
            return text
        if self.encrypted_content and text is None:
            adjustments.add(place, f"`{place}` has `encrypted_content` that cannot be read.")
        return text_of(self.summary)


class ResultItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Text = ""
    name: Text = ""
    output: _Content = ""


class _SearchItem(BaseModel):
    call_id: Text = ""
    execution: Text = ""

    @property
    def is_the_clients(self) -> bool:
        return self.execution == "client" or (bool(self.call_id) and not self.execution)


class SearchCallItem(_SearchItem):
    type: Literal["tool_search_call"]
    arguments: Text = ""


class ToolsItem(_SearchItem):
    type: Literal["additional_tools", "tool_search_output"]
    tools: Items[AnyTool] | None = None


class SchemaFormat(NamedSchema, Flat):
    type: Literal["json_schema"]
    strict: bool | None = None


class TextOptions(BaseModel):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class EffortUpdate(BaseModel):
    effort: AnyEffort = None


class ToolEntry(BaseModel):
    definition: AnyTool | None = None
    reference: ToolName | None = None
    """To a tool that was defined earlier."""


class ToolsUpdate(BaseModel):
    add: Items[ToolEntry] | None = None
    replace: Items[ToolEntry] | None = None
    remove: Items[ToolName] | None = None


class UpdateItem(BaseModel):
    """Changes the request's options from here on."""

    type: Literal["configuration_update"]
    reasoning: EffortUpdate | None = None
    text: TextOptions | None = None
    tools: ToolsUpdate | None = None


class CompactionItem(BaseModel):
    """The other types are Codex's names for it."""

    type: Literal["compaction", "compaction_summary", "context_compaction"]
    encrypted_content: Text = ""

    @cached_property
    def compaction(self) -> Compaction | None:
        return Compaction.unpacked(self.encrypted_content)


class CompactionTrigger(BaseModel):
    """As the last item, it asks for a compaction item. Anywhere else, it has had its answer."""

    type: Literal["compaction_trigger"]


class Reference(BaseModel):
    type: Literal["item_reference"] = "item_reference"
    id: Text = ""


def type_of_untyped(item: Json) -> str:
    is_bare = all(value is None for name, value in item.items() if name != "id")
    return "item_reference" if is_bare else "message"


def is_thought_by_id(item: Any) -> bool:
    """Some clients send back only a thought's id, and rely on the store for its text."""
    if not isinstance(item, dict) or item.get("type") != "reasoning":
        return False
    texts = (item.get(name) for name in ("content", "summary", "encrypted_content"))
    return all(map(_is_empty, texts)) and place_of(str(item.get("id"))) is not None


def _is_empty(content: Any) -> bool:
    parts = content if isinstance(content, list) else [content]
    return not any(part.get("text", part) if isinstance(part, dict) else part for part in parts)


def _thought_as_reference(item: Any) -> Any:
    return {"id": item["id"]} if is_thought_by_id(item) else item


Item = Annotated[
    MessageItem
    | ReasoningItem
    | CallItem
    | ResultItem
    | SearchCallItem
    | ToolsItem
    | UpdateItem
    | CompactionItem
    | CompactionTrigger
    | Reference
    | Foreign,
    by_type(type_of_untyped),
    NULL_IS_UNSET,
    BeforeValidator(_thought_as_reference),
]
