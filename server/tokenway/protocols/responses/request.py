"""The request."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Discriminator, Field, Tag, field_validator

from tokenway.protocols.fields import (
    Body,
    ConversationBody,
    Effort,
    Entries,
    Items,
    Name,
    ReplyLimit,
)
from tokenway.protocols.openai_fields import NamedSchema, PlainFormat


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str


Content = str | Items[Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]]


class MessageItem(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Items[TextPart] | None = None
    summary: Items[TextPart] | None = None
    encrypted_content: str | None = None


class CallItem(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: Name
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class ResultItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


def _message_by_default(item: Any) -> Any:
    return {"type": "message", **item} if isinstance(item, dict) else item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    BeforeValidator(_message_by_default),
]


class FunctionTool(BaseModel):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class CustomFormat(BaseModel):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class CustomTool(BaseModel):
    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: CustomFormat | None = None


class Namespace(BaseModel):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: Items[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class HostedTool(BaseModel):
    """Web search and the like. Nothing here can run it, so the model is not told of it."""

    type: str


def _tool_kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return f"{kind} tool" if kind in ("function", "custom", "namespace") else "hosted tool"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function tool")]
    | Annotated[CustomTool, Tag("custom tool")]
    | Annotated[Namespace, Tag("namespace tool")]
    | Annotated[HostedTool, Tag("hosted tool")],
    Discriminator(_tool_kind),
]


class NamedChoice(BaseModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(BaseModel):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(BaseModel):
    effort: Effort | None = None
    mode: Literal["standard"] | None = None
    context: Literal["auto"] | None = None
    """The template decides which past reasoning the model sees."""


_MOST_REPEATED = 8_000_000
_OTHER_SPELLINGS = {
    "messages": "input",
    "system": "instructions",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "thinking": "reasoning.effort",
}


class ResponsesBody(ConversationBody):
    unsupported = {
        **Body.unsupported,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation"), ()),
        **dict.fromkeys(_OTHER_SPELLINGS, ()),
        **dict.fromkeys(("context_management", "stop", "stop_sequences"), ([],)),
        **dict.fromkeys(("logprobs", "continue_final_message"), (False,)),
        "add_generation_prompt": (True,),
        "background": (False,),
        "top_logprobs": (0,),
        "n": (1,),
    }
    advice = {**Body.advice, **{name: f"Use `{ours}`." for name, ours in _OTHER_SPELLINGS.items()}}

    input: str | Items[Item]
    instructions: str | None = None
    max_output_tokens: ReplyLimit | None = None
    tools: Items[AnyTool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[str] = []
    metadata: Entries[str, str] = {}

    @field_validator("tools")
    @classmethod
    def _bound_repeated_descriptions(cls, tools: list[Any]) -> list[Any]:
        spaces = [tool for tool in tools if isinstance(tool, Namespace)]
        if (
            sum(len(space.description or "") * len(space.tools) for space in spaces)
            > _MOST_REPEATED
        ):
            raise ValueError(
                "a namespace's description is written once for each of its tools, and together "
                f"they are over {_MOST_REPEATED} characters"
            )
        return tools
