"""The items of a history. A client cannot mend its history, so next to no field is required."""

from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from tokenway.core.conversation import Json
from tokenway.protocols.fields import Items
from tokenway.protocols.loose import Flat, Text, as_text
from tokenway.protocols.openai_fields import NamedSchema, PlainFormat
from tokenway.protocols.responses.ids import place_of
from tokenway.protocols.responses.spellings import with_turn_fields
from tokenway.protocols.responses.tools import AnyTool, ToolName
from tokenway.protocols.thinking import AnyEffort
from tokenway.protocols.turns import as_role
from tokenway.protocols.unions import NULL_IS_UNSET, Foreign, by_type


class TextPart(BaseModel):
    type: Literal[
        "input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"
    ] = "input_text"
    text: Text = Field(default="", validation_alias=AliasChoices("text", "refusal"))


class ImagePart(BaseModel):
    type: Literal["input_image", "image_url"]
    image_url: Text = Field(
        default="", validation_alias=AliasChoices(AliasPath("image_url", "url"), "image_url")
    )
    file_id: Text = ""


class FilePart(Flat):
    type: Literal["input_file", "file"]
    file_data: Text = ""
    file_url: Text = ""
    file_id: Text = ""
    filename: Text = ""


def _or_foreign(raw: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """A tool's data may have the `type` of a part, and keep what it holds in other fields."""
    part = validate(raw)
    if isinstance(part, Foreign) or part.model_fields_set - {"type", "filename"}:
        return part
    has_more = any(value for name, value in raw.items() if name != "type")
    return Foreign.model_validate(raw) if has_more and _is_part(raw) else part


Part = Annotated[
    TextPart | ImagePart | FilePart | Foreign,
    by_type(lambda part: "text" if "text" in part else ""),
    NULL_IS_UNSET,
    WrapValidator(_or_foreign),
]


def _as_content(value: Any) -> Any:
    """A tool's output is often data, which a client has not made a string of."""
    parts = [value] if isinstance(value, dict) else value
    if isinstance(parts, list) and all(map(_is_part, parts)):
        return parts
    if isinstance(parts, list) and any(map(_is_part, parts)):
        return [part if _is_part(part) else {"text": part} for part in parts]
    return as_text(value)


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("type"), str) or value.keys() == {"text"}


Content = Annotated[str | Items[Part], BeforeValidator(_as_content)]


class CallItem(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    id: Text = ""
    call_id: Text = ""
    name: Text = ""
    namespace: Text = ""
    arguments: Text = ""
    input: Text = ""


class PastResult(BaseModel):
    tool_use_id: Text = ""
    content: Content = ""
    is_error: bool | None = None


class PastCall(BaseModel):
    id: Text = ""
    name: Text = ""
    arguments: Text = Field(default="", validation_alias=AliasChoices("arguments", "input"))


class MessageItem(BaseModel):
    """The fields after `content` hold what proxies leave in from the other protocols' turns."""

    type: Literal["message"] = "message"
    role: Annotated[Text, BeforeValidator(as_role)] = "user"
    content: Content = ""
    reasoning_content: str = ""
    tool_calls: Items[PastCall] | None = None
    tool_call_id: Text = ""
    tool_results: Items[PastResult] | None = None

    _gather = model_validator(mode="before")(staticmethod(with_turn_fields))


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = ""
    encrypted_content: Text = ""


class ResultItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Text = ""
    name: Text = ""
    output: Content = ""


class SearchCallItem(BaseModel):
    type: Literal["tool_search_call"]
    call_id: Text = ""
    execution: Text = ""
    arguments: Text = ""


class ToolsItem(BaseModel):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: Text = ""
    execution: Text = ""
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
    | Reference
    | Foreign,
    by_type(type_of_untyped),
    NULL_IS_UNSET,
    BeforeValidator(_thought_as_reference),
]
