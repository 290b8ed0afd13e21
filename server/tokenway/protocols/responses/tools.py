"""Custom and namespaced tools as the plain functions that models know."""

from collections.abc import Iterable
from typing import NamedTuple

from tokenway.core.conversation import Tool
from tokenway.protocols.responses.request import AnyTool, CustomTool, FunctionTool, Namespace
from tokenway.protocols.tools import function_tool

INPUT = "input"
"""The one parameter of a custom tool."""


class Declared(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: Namespace | None

    @property
    def flat_name(self) -> str:
        return flat_name(self.tool.name, self.namespace.name if self.namespace else None)

    def as_function(self) -> Tool:
        tool = self.tool
        notes = [self.namespace.description if self.namespace else None, tool.description]
        if isinstance(tool, FunctionTool):
            parameters, strict = tool.parameters, tool.strict
        else:
            if tool.format and tool.format.type == "grammar":
                notes.append(f"The input's {tool.format.syntax} grammar:\n{tool.format.definition}")
            strict = None
            parameters = {
                "type": "object",
                "properties": {INPUT: {"type": "string"}},
                "required": [INPUT],
            }
        description = "\n\n".join(filter(None, notes)) or tool.description
        return function_tool(self.flat_name, description, parameters, strict)


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def declared_tools(tools: Iterable[AnyTool]) -> list[Declared]:
    declared = []
    for tool in tools:
        if isinstance(tool, Namespace):
            declared += [Declared(member, tool) for member in tool.tools]
        elif isinstance(tool, FunctionTool | CustomTool):
            declared.append(Declared(tool, None))
    return declared
