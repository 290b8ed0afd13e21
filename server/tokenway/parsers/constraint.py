"""What a request demands of the answer, before any format has its say."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self

from tokenway.config.limits import Limits
from tokenway.core.conversation import Conversation, Json, Tool
from tokenway.core.errors import InvalidRequest
from tokenway.core.grammar import Grammar, Pattern
from tokenway.schemas.budget import Budget
from tokenway.schemas.parts import Fault
from tokenway.schemas.plain import simplify

ANY_OBJECT: Json = {"type": "object"}
GAP = Pattern(r"[ \n]{0,2}")
"""Room for a format's framing, but not for a model to fill with whitespace."""


def _sorted_properties(schema: Json) -> Json:
    def each(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(each, value))
        return _sorted_properties(value) if isinstance(value, dict) else value

    found = dict(schema)
    for keyword in schema.keys() & {"anyOf", "items", "prefixItems", "additionalProperties"}:
        found[keyword] = each(schema[keyword])
    for keyword in schema.keys() & {"properties", "$defs"}:
        names = sorted(schema[keyword], key=str.lower)
        found[keyword] = {name: each(schema[keyword][name]) for name in names}
    return found


class Signature:
    """A tool as a grammar sees it."""

    def __init__(self, tool: Tool, index: int, budget: Budget) -> None:
        self.name = tool.name
        self.strict = tool.strict
        self.unenforced: set[str] = set()
        self._index = index
        parameters = {**ANY_OBJECT, **(tool.parameters or {"additionalProperties": False})}
        try:
            self.parameters = simplify(parameters, budget, None if tool.strict else self.give_up)
        except Fault as fault:
            raise self.refusal(fault) from None

    def with_sorted_keys(self) -> Self:
        """For models that write keys in alphabetical order, whatever the schema's."""
        other = copy(self)
        other.parameters = _sorted_properties(self.parameters)
        return other

    def give_up(self, fault: Fault) -> None:
        """A strict tool is refused. Another goes on without the keyword, and the reply says so."""
        if self.strict:
            raise self.refusal(fault)
        self.unenforced.add(f"tools[{self._index}].parameters")

    def refusal(self, fault: Fault) -> InvalidRequest:
        return InvalidRequest(f"Tool {self.name!r} cannot be enforced: {fault}.", "tools")


@dataclass(frozen=True)
class Constraint:
    schema: Json | None
    """For the content. Like the tools' parameters, it is in the plain form."""
    tools: tuple[Signature, ...]
    must_call: bool
    parallel: bool
    size: int
    """As `--max-schema-size` counts."""
    grammars: dict[object, Grammar] = field(default_factory=dict, compare=False)
    """By the parser's state, so that all choices share them."""

    @property
    def unenforced(self) -> list[str]:
        return [name for tool in self.tools for name in tool.unenforced]


def constraint_of(conversation: Conversation, limits: Limits) -> Constraint | None:
    tools, wanted = conversation.callable_tools, conversation.response_format
    must_call = conversation.tool_choice == "required"
    if not conversation.needs_grammar:
        return None
    budget, schema = Budget(limits), None
    if wanted:
        try:
            schema = simplify(ANY_OBJECT if wanted.schema is None else wanted.schema, budget)
        except Fault as fault:
            message = f"The schema cannot be enforced: {fault}."
            raise InvalidRequest(message, "response_format") from None
    places = {tool.name: index for index, tool in enumerate(conversation.tools)}
    signatures = tuple(Signature(tool, places[tool.name], budget) for tool in tools)
    parallel = conversation.parallel_calls and not conversation.forced_tool
    return Constraint(schema, signatures, must_call, parallel, budget.spent)
