"""Tools, and the choice among them, as a request declares them."""

from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from tokenway.core.conversation import Tool
from tokenway.protocols.fields import Items, Name
from tokenway.protocols.loose import Nested, as_schema
from tokenway.protocols.unions import Foreign, by_type


class Function(BaseModel):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


def _as_sent(raw: Any, validate: ValidatorFunctionWrapHandler) -> Tool:
    """Templates print the definition, so it keeps the client's key order and gains no field."""
    if isinstance(raw, dict) and "parameters" not in raw:  # Messages has another name for them.
        raw = {"parameters" if k == "input_schema" else k: v for k, v in raw.items()}
    if isinstance(raw, dict) and "parameters" in raw:
        raw = raw | {"parameters": as_schema(raw["parameters"])}
    strict = bool(validate(raw).strict)
    return Tool({k: v for k, v in raw.items() if v is not None and k != "strict"}, strict)


SentFunction = Annotated[
    Tool, GetPydanticSchema(lambda _, schema_of: schema_of(Function)), WrapValidator(_as_sent)
]


class ChatTool(Nested):
    type: Literal["function"] = "function"
    function: SentFunction


class InputGrammar(BaseModel):
    syntax: str = ""
    definition: str = ""


class InputFormat(Nested):
    grammar: InputGrammar = InputGrammar()


class Custom(BaseModel):
    name: Name
    description: str | None = None
    format: InputFormat | None = None


class CustomTool(Nested):
    type: Literal["custom"]
    custom: Custom


class Named(BaseModel):
    name: str


class NamedChoice(Nested):
    type: Literal["function", "custom"] = "function"
    function: Named = Field(validation_alias=AliasChoices("function", "custom"))


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedChoice]


class AllowedChoice(Nested):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _as_choice(raw: Any) -> Any:
    """Messages has an object for every choice, and calls a function a `tool`."""
    kind = raw.get("type") if isinstance(raw, dict) else None
    if kind in ("none", "auto", "required", "any"):
        return kind
    return raw | {"type": "function"} if kind == "tool" else raw


AnyTool = Annotated[ChatTool | CustomTool | Foreign, by_type("function")]
ToolChoice = Annotated[
    Literal["none", "auto", "required", "any"] | NamedChoice | AllowedChoice,
    BeforeValidator(_as_choice),
]
