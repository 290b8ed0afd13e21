"""Tool definitions, the same whichever protocol spelled them."""

from collections.abc import Iterable, Sequence

from pydantic_core import from_json

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Json, Tool
from tokenway.core.errors import InvalidRequest

INPUT = "input"
"""The one parameter of a custom tool."""


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None
) -> Tool:
    fields = {"name": name, "description": description, "parameters": parameters}
    return Tool({key: value for key, value in fields.items() if value is not None}, bool(strict))


def custom_tool(name: str, description: str | None, syntax: str = "", grammar: str = "") -> Tool:
    """A tool that takes free text, as a function of one string. Only a regex can bind that."""
    if grammar:
        note = f"The input's {syntax} grammar:\n{grammar}"
        description = f"{description}\n\n{note}" if description else note
    is_bound = syntax == "regex" and bool(grammar)
    text = {"type": "string"} | ({"pattern": f"^(?:{grammar})$"} if is_bound else {})
    parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
    return function_tool(name, description, parameters, is_bound)


def custom_input(arguments: str) -> str:
    """The text in a call to a custom tool, or the arguments as they are if they hold none."""
    try:
        values = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    is_text = isinstance(values, dict) and len(values) == 1
    return text if is_text and isinstance(text := next(iter(values.values())), str) else arguments


def with_additions(tools: Iterable[Tool], additions: Iterable[Tool]) -> tuple[Tool, ...]:
    """Tools that arrived in the history follow the request's own, or replace one of their name."""
    added = {tool.name: tool for tool in additions}
    kept = [added.pop(tool.name, tool) for tool in tools]
    return (*kept, *added.values())


def leave_out_hosted(field: str, adjustments: Adjustments) -> None:
    adjustments.add(field, f"`{field}` is a tool that the server would have to run.")


def refuse_only_hosted(tools: Sequence[Tool], *, has_hosted: bool, may_call: bool) -> None:
    """`tools` are those that the model is shown."""
    if has_hosted and may_call and not tools:
        raise InvalidRequest(
            "Every tool here is one that the server would have to run, and it runs none, so the "
            "model would invent the results. Declare a function, and run it in the client.",
            "tools",
        )
