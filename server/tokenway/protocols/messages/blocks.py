"""The content blocks of a request, and the tools, which blocks can define too."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from tokenway.protocols.fields import Items
from tokenway.protocols.loose import Flat, Schema, Text, as_output
from tokenway.protocols.unions import OR_FOREIGN, Foreign, by_type


class ToolDefinition(Flat):
    type: str | None = None
    """With a type but no schema, it is one of Anthropic's own, which the model is not told of."""
    name: str = Field(default="", max_length=256)
    description: str | None = None
    input_schema: Schema = Field(
        default=None, validation_alias=AliasChoices("input_schema", "parameters")
    )
    input_examples: Items[dict[str, Any]] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None
    defer_loading: bool | None = None
    """The model is told of the tool once the history refers to it."""

    @property
    def is_hosted(self) -> bool:
        return self.type not in (None, "custom", "function") and self.input_schema is None

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if not (self.name or self.is_hosted):
            raise ValueError("a tool needs a `name`")
        return self


class TextBlock(BaseModel):
    type: Literal["text"]
    text: Text


SystemBlock = Annotated[TextBlock | Foreign, by_type()]


class Source(BaseModel):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    file_id: str | None = None


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: Source


class DocumentSource(Source):
    content: str | Items[Annotated[TextBlock | ImageBlock | Foreign, by_type()]] | None = None


class DocumentBlock(BaseModel):
    type: Literal["document"]
    source: DocumentSource
    title: str | None = None
    context: str | None = None


class SearchResult(BaseModel):
    type: Literal["search_result"]
    source: str = ""
    title: str | None = None
    content: Items[TextBlock] = []


class ToolReference(BaseModel):
    type: Literal["tool_reference"]
    tool_name: str


class ChangedTool(BaseModel):
    type: str = "tool_reference"
    name: str | None = None
    definition: ToolDefinition | None = None


class ToolChange(BaseModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class Compaction(BaseModel):
    type: Literal["compaction"]
    content: str | None = None
    tool_changes: Items[ToolChange] | None = None


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: Text = ""


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: Text = ""
    name: Text = ""
    input: dict[str, Any] | Text | None = Field(default=None, union_mode="left_to_right")


_Shown = TextBlock | ImageBlock | DocumentBlock | SearchResult | ToolReference
InnerBlock = Annotated[_Shown | Foreign, by_type(), OR_FOREIGN]


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: Text = ""
    content: Annotated[str | Items[InnerBlock] | None, BeforeValidator(as_output)] = None
    is_error: bool | None = None
    status: str | None = None


AnyBlock = Annotated[
    _Shown | ThinkingBlock | ToolUse | ToolResult | ToolChange | Compaction | Foreign,
    by_type(),
    OR_FOREIGN,
]
