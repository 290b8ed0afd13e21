"""The request."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from tokenway.protocols.chat.request import Thinking
from tokenway.protocols.fields import Body, ConversationBody, Effort, Items, Name, ReplyLimit
from tokenway.protocols.openai_fields import NamedSchema


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class InlineSource(BaseModel):
    type: Literal["base64"]
    data: str


class UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: InlineSource | UrlSource = Field(discriminator="type")


class ToolReference(BaseModel):
    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: Name
    input: dict[str, Any]


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        str
        | Items[Annotated[TextBlock | ImageBlock | ToolReference, Field(discriminator="type")]]
        | None
    ) = None
    is_error: bool | None = None


AnyBlock = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | ToolUse | ToolResult, Field(discriminator="type")
]


class TurnConfig(BaseModel):
    effort: Effort | None = None


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[AnyBlock] | None = None
    """Only a system message that sets `output_config` may have none."""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


class ToolDefinition(BaseModel):
    type: str | None = None
    """Anything but `custom` is one of Anthropic's own tools, which the model is not told of."""
    name: Name
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(NamedSchema):
    type: Literal["json_schema"]


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None
    task_budget: None = None


class ContextEdit(BaseModel):
    type: str = Field(pattern="^clear_thinking")
    """Claude Code always sends this edit. The template decides which past thinking is kept."""


class ContextManagement(BaseModel):
    edits: Items[ContextEdit] = []


_OTHER_SPELLINGS = {
    "stop": "stop_sequences",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "response_format": "output_config.format",
    "reasoning": "output_config.effort",
    "reasoning_effort": "output_config.effort",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}


class CountBody(ConversationBody):
    unsupported = {
        **Body.unsupported,
        **dict.fromkeys(("container", "compaction", "thread", *_OTHER_SPELLINGS), ()),
        "mcp_servers": ([],),
        "logprobs": (False,),
        "n": (1,),
    }
    advice = {**Body.advice, **{name: f"Use `{ours}`." for name, ours in _OTHER_SPELLINGS.items()}}

    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: str | Items[TextBlock] = []
    max_tokens: ReplyLimit | None = None
    stop_sequences: Items[str] = []
    tools: Items[ToolDefinition] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None


class MessagesBody(CountBody):
    max_tokens: ReplyLimit
