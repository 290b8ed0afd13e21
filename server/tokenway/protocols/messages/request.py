"""The request."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    model_validator,
)

from tokenway.core.conversation import Json
from tokenway.protocols.fields import Items, ReplyLimit
from tokenway.protocols.loose import Flat, as_parts
from tokenway.protocols.messages.blocks import AnyBlock, SystemBlock, ToolDefinition
from tokenway.protocols.messages.spellings import as_turn, translate
from tokenway.protocols.openai_fields import NamedSchema, PlainFormat
from tokenway.protocols.spellings import OTHER_LIMITS
from tokenway.protocols.thinking import AnyEffort
from tokenway.protocols.translated import TranslatedBody


class TurnConfig(BaseModel):
    effort: AnyEffort = None


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[str | Items[AnyBlock] | None, BeforeValidator(as_parts)] = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(NamedSchema, Flat):
    type: Literal["json_schema"]


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None
    task_budget: Any = None


class ContextEdit(BaseModel):
    type: str
    """None is made. As for `clear_thinking`, the template decides which past thinking is kept."""


class ContextManagement(BaseModel):
    edits: Items[ContextEdit] = []


class CountBody(TranslatedBody):
    unsupported = {**TranslatedBody.unsupported, "compaction": (), "thread": ()}
    advice = {
        **TranslatedBody.advice,
        "compaction": "Ask the model for a summary in a message.",
        "thread": "Send the whole history as `messages`.",
    }
    spellings = {
        **TranslatedBody.spellings,
        "max_tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", *OTHER_LIMITS),
        "stop": ("stop_sequences", "stop"),
        "response_format": ("output_config.format", "output_format", "response_format"),
    }

    messages: Annotated[Items[Annotated[Turn, BeforeValidator(as_turn)]], Field(min_length=1)]
    system: Annotated[str | Items[SystemBlock], BeforeValidator(as_parts)] = []
    instructions: str = ""
    """Responses' name for `system`. It follows that."""
    max_tokens: ReplyLimit | None = None
    stop_sequences: Items[str] = []
    tools: Items[ToolDefinition] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: Annotated[OutputFormat | PlainFormat, Field(discriminator="type")] | None = None
    context_management: ContextManagement | None = None
    container: Any = None
    mcp_servers: Items[Any] = []

    @model_validator(mode="wrap")
    @classmethod
    def _translate(cls, raw: Json, validate: ModelWrapValidatorHandler[Self]) -> Self:
        field = "output_format" if "output_format" in raw else "response_format"
        overruled = translate(raw)
        body = validate(raw)
        if (own := body.output_config.format) and body.output_format not in (None, own):
            overruled.append(field)
        body._overruled = overruled
        return body

    def own_name(self, field: str) -> str:
        return field.replace("].parameters", "].input_schema", 1)


class MessagesBody(CountBody):
    max_tokens: ReplyLimit
