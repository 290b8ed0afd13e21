"""The request."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from tokenway.protocols.fields import Body, Effort, Items, ReplyLimit
from tokenway.protocols.messages.blocks import AnyBlock, TextBlock, ToolDefinition
from tokenway.protocols.openai_fields import NamedSchema
from tokenway.protocols.thinking import ThinkingBody


class TurnConfig(BaseModel):
    effort: Effort | None = None


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[AnyBlock] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(NamedSchema):
    type: Literal["json_schema"]


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None
    task_budget: Any = None


class ContextEdit(BaseModel):
    type: str
    """None is made. As for `clear_thinking`, the template decides which past thinking is kept."""


class ContextManagement(BaseModel):
    edits: Items[ContextEdit] = []


_OTHER_SPELLINGS = {
    "stop": "stop_sequences",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "response_format": "output_config.format",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}


class CountBody(ThinkingBody):
    unsupported = {
        **Body.unsupported,
        **dict.fromkeys(("compaction", "thread", *_OTHER_SPELLINGS), ()),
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
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None
    container: Any = None
    mcp_servers: Items[Any] = []

    def own_name(self, field: str) -> str:
        name, dot, keyword = field.partition(".")
        if name in self.model_fields_set:
            return field
        format = "output_config.format" if self.output_config.format else "output_format"
        own = {"reasoning_effort": "output_config.effort", "response_format": format}
        return own.get(name, name) + (dot + keyword).replace(".parameters", ".input_schema", 1)


class MessagesBody(CountBody):
    max_tokens: ReplyLimit
