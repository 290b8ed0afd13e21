"""Tool definitions, the same whichever protocol spelled them."""

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Json, Tool


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None
) -> Tool:
    fields = {"name": name, "description": description, "parameters": parameters}
    return Tool({key: value for key, value in fields.items() if value is not None}, bool(strict))


def leave_out_hosted(index: int, adjustments: Adjustments) -> None:
    adjustments.add(
        f"tools[{index}]", f"`tools[{index}]` is a tool that the server would have to run."
    )
