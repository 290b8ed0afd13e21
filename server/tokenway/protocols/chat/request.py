"""The request."""

from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    GetPydanticSchema,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from tokenway.core.conversation import ResponseFormat, Tool
from tokenway.protocols.chat.history import ChatMessage
from tokenway.protocols.fields import (
    MOST_LOGPROBS,
    Body,
    Items,
    Name,
    PositiveCount,
)
from tokenway.protocols.openai_fields import ChoiceFields, NamedSchema, PlainFormat
from tokenway.protocols.thinking import ThinkingBody
from tokenway.protocols.unions import Foreign, by_type


class Function(BaseModel):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


def _as_sent(raw: Any, validate: ValidatorFunctionWrapHandler) -> Tool:
    """Templates print the definition, so it keeps the client's key order and gains no field."""
    strict = bool(validate(raw).strict)
    return Tool({k: v for k, v in raw.items() if v is not None and k != "strict"}, strict)


SentFunction = Annotated[
    Tool, GetPydanticSchema(lambda _, schema_of: schema_of(Function)), WrapValidator(_as_sent)
]


class ChatTool(BaseModel):
    type: Literal["function"] = "function"
    function: SentFunction


class InputGrammar(BaseModel):
    syntax: str = ""
    definition: str = ""


class InputFormat(BaseModel):
    grammar: InputGrammar = InputGrammar()


class Custom(BaseModel):
    name: Name
    description: str | None = None
    format: InputFormat = InputFormat()


class CustomTool(BaseModel):
    type: Literal["custom"]
    custom: Custom


class Named(BaseModel):
    name: str


class NamedChoice(BaseModel):
    type: Literal["function", "custom"] = "function"
    function: Named = Field(validation_alias=AliasChoices("function", "custom"))


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedChoice]


class AllowedChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class SchemaFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def response_format(self) -> ResponseFormat:
        return self.json_schema.response_format()


_LEGACY = {"functions", "function_call"}


class ChatBody(ChoiceFields, ThinkingBody):
    unsupported = {
        **{name: Body.unsupported[name] for name in Body.unsupported.keys() - _LEGACY},
        "echo": (False,),
        "add_special_tokens": (False,),
    }

    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    max_tokens: PositiveCount | None = None
    max_completion_tokens: PositiveCount | None = None
    """Wins over `max_tokens`."""
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MOST_LOGPROBS)
    tools: Items[Annotated[ChatTool | CustomTool | Foreign, by_type()]] = []
    tool_choice: Literal["none", "auto", "required", "any"] | NamedChoice | AllowedChoice = "auto"
    functions: Items[SentFunction] = []
    """The older form of `tools`. Without those, the reply has a `function_call`."""
    function_call: Literal["none", "auto"] | Named = "auto"
    parallel_tool_calls: bool = True
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = (
        None
    )
    add_generation_prompt: bool | None = None
    """True by default, unless the final message is continued."""
    continue_final_message: bool = False

    @property
    def wants_function_call(self) -> bool:
        return bool(self.functions) and not self.tools
