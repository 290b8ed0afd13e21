"""What a request demands of the answer, before any format has its say."""

from dataclasses import dataclass
from typing import NamedTuple

from tokenway.conversation import Conversation, Json, Tool
from tokenway.errors import InvalidRequest
from tokenway.grammar import Pattern
from tokenway.schemas import unsupported_feature

ANY_OBJECT: Json = {"type": "object"}
GAP = Pattern(r"[ \n]{0,2}")
"""Room for a format's framing, but not for a model to fill with whitespace."""


class Signature(NamedTuple):
    name: str
    parameters: Json
    strict: bool


@dataclass(frozen=True)
class Constraint:
    schema: Json | None
    """For the content."""
    tools: tuple[Signature, ...]
    must_call: bool
    parallel: bool


def constraint_of(conversation: Conversation) -> Constraint | None:
    tools, wanted = conversation.callable_tools, conversation.response_format
    must_call = conversation.tool_choice == "required"
    if not (wanted or must_call or any(tool.strict for tool in tools)):
        return None
    schema = None
    if wanted:
        schema = ANY_OBJECT if wanted.schema is None else wanted.schema
        if problem := unsupported_feature(schema):
            raise InvalidRequest(f"The schema cannot be enforced: {problem}.", "response_format")
    parallel = conversation.parallel_calls and not conversation.forced_tool
    return Constraint(schema, tuple(map(_signature, tools)), must_call, parallel)


def _signature(tool: Tool) -> Signature:
    parameters = {**ANY_OBJECT, **(tool.parameters or {"additionalProperties": False})}
    if problem := unsupported_feature(parameters):
        if tool.strict:
            raise InvalidRequest(f"Tool {tool.name!r} cannot be strict: {problem}.", "tools")
        parameters = ANY_OBJECT
    return Signature(tool.name, parameters, tool.strict)
