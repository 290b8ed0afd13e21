"""Tools as a request declares them, and as the plain functions that models know."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, Field

from tokenway.core.conversation import Tool
from tokenway.core.errors import InvalidRequest
from tokenway.protocols.fields import Items, Name
from tokenway.protocols.loose import NULL_IS_UNSET, Flat, Foreign, Schema, by_type
from tokenway.protocols.tools import custom_tool, function_tool

TOOL_SEARCH = "tool_search"
"""The function that a model calls for a search that the client runs."""
_MOST_REPEATED = 8_000_000
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


class FunctionTool(Flat):
    type: Literal["function"] = "function"
    name: Name
    description: str | None = None
    parameters: Schema = Field(
        default=None, validation_alias=AliasChoices("parameters", "input_schema")
    )
    strict: bool | None = None

    @cached_property
    def function(self) -> Tool:
        return function_tool(self.name, self.description, self.parameters, self.strict)


class CustomFormat(Flat):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class CustomTool(Flat):
    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: CustomFormat | None = None


class Namespace(BaseModel):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: Items[Annotated[FunctionTool | CustomTool | Foreign, by_type("function"), NULL_IS_UNSET]]


class SearchTool(BaseModel):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: Schema = None


AnyTool = Annotated[
    FunctionTool | CustomTool | Namespace | SearchTool | Foreign, by_type("function"), NULL_IS_UNSET
]


class ToolName(Flat):
    type: str = "function"
    name: str | None = None
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        """It is empty for a hosted tool."""
        if self.type == TOOL_SEARCH:
            return TOOL_SEARCH
        return flat_name(self.name, self.namespace) if self.name and self.type != "mcp" else ""


class Declared(NamedTuple):
    tool: FunctionTool | CustomTool | SearchTool
    namespace: Namespace | None = None

    @property
    def flat_name(self) -> str:
        if isinstance(self.tool, SearchTool):
            return TOOL_SEARCH
        return flat_name(self.tool.name, self.namespace.name if self.namespace else None)

    def as_function(self) -> Tool:
        tool, name = self.tool, self.flat_name
        notes = [self.namespace.description if self.namespace else None, tool.description]
        description = "\n\n".join(filter(None, notes)) or tool.description
        match tool:
            case FunctionTool() if not self.namespace:
                return tool.function
            case FunctionTool():
                return function_tool(name, description, tool.parameters, tool.strict)
            case SearchTool():
                return function_tool(name, description, tool.parameters or _QUERY, None)
            case CustomTool(format=CustomFormat(type="grammar") as grammar):
                return custom_tool(name, description, grammar.syntax, grammar.definition)
        return custom_tool(name, description)


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def declared_by(tool: AnyTool) -> list[Declared | None]:
    """None stands for a hosted tool. Nothing here can run it, so the model is not told of it."""
    if isinstance(tool, Namespace):
        return [None if isinstance(each, Foreign) else Declared(each, tool) for each in tool.tools]
    is_hosted = isinstance(tool, SearchTool) and tool.execution == "server"
    return [None if is_hosted or isinstance(tool, Foreign) else Declared(tool)]


def check_repeated_descriptions(tools: Iterable[Declared]) -> None:
    spaces = (declared.namespace for declared in tools if declared.namespace)
    if sum(len(space.description or "") for space in spaces) > _MOST_REPEATED:
        raise InvalidRequest(
            "A namespace's description is written once for each of its tools, and together they "
            f"are over {_MOST_REPEATED} characters.",
            "tools",
        )
