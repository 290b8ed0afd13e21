"""The request."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    Field,
    GetPydanticSchema,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from tokenway.core.conversation import ResponseFormat, Tool
from tokenway.protocols.fields import (
    MOST_LOGPROBS,
    Body,
    Items,
    Name,
    PositiveCount,
)
from tokenway.protocols.openai_fields import ChoiceFields, NamedSchema, PlainFormat
from tokenway.protocols.thinking import ThinkingBody


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


class CalledFunction(BaseModel):
    name: Name
    arguments: str | dict[str, Any] | None = None


class PastCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: Items[PastCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None


class Function(BaseModel):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


def _as_sent(raw: Any, validate: ValidatorFunctionWrapHandler) -> Tool:
    """Templates print the definition, so it keeps the client's key order and gains no field."""
    strict = bool(validate(raw).strict)
    return Tool({k: v for k, v in raw.items() if v is not None and k != "strict"}, strict)


class ChatTool(BaseModel):
    type: Literal["function"] = "function"
    function: Annotated[
        Tool, GetPydanticSchema(lambda _, schema_of: schema_of(Function)), WrapValidator(_as_sent)
    ]


class FunctionName(BaseModel):
    name: str


class NamedChoice(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName


class SchemaFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def response_format(self) -> ResponseFormat:
        return self.json_schema.response_format()


class ChatBody(ChoiceFields, ThinkingBody):
    unsupported = {
        **Body.unsupported,
        "echo": (False,),
        "add_special_tokens": (False,),
    }

    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    max_tokens: PositiveCount | None = None
    max_completion_tokens: PositiveCount | None = None
    """Wins over `max_tokens`."""
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MOST_LOGPROBS)
    tools: Items[ChatTool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = (
        None
    )
    add_generation_prompt: bool | None = None
    """True by default, unless the final message is continued."""
    continue_final_message: bool = False
