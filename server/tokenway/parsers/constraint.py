"""What a request demands of the answer, before any format has its say."""

from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, Self

from tokenway.config.limits import Limits
from tokenway.core.conversation import Conversation, Json, ResponseFormat, Tool
from tokenway.core.errors import InvalidRequest
from tokenway.core.grammar import Grammar, JsonValue, Pattern, series
from tokenway.schemas import grammars
from tokenway.schemas.budget import Budget, OverLimit
from tokenway.schemas.parts import Fault
from tokenway.schemas.plain import KEYWORDS, simplify
from tokenway.schemas.regex import UnsupportedPattern
from tokenway.tokens.vocabulary import Vocabulary

ANY_OBJECT: Json = {"type": "object"}
GAP = Pattern(r"[ \n]{0,2}")
"""Room for a format's framing, but not for a model to fill with whitespace."""
_LINE_BREAKS = Pattern(r"\n{0,2}")


class AnswerFormat(NamedTuple):
    """What a field of the request binds the content to."""

    field: str
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any

    @classmethod
    def of(cls, wanted: ResponseFormat) -> Self:
        return cls(
            "response_format", "json", ANY_OBJECT if wanted.schema is None else wanted.schema
        )


def _note(unenforced: dict[str, str], field: str, subject: str, fault: Fault) -> None:
    """The name goes into a header and a metric, so it holds no text of the client's."""
    name = f"{field}.{fault.keyword}" if fault.keyword in KEYWORDS else field
    unenforced.setdefault(name, f"{subject} cannot be enforced: {fault}.")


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

    def __init__(
        self, tool: Tool, index: int, budget: Budget, for_llguidance: bool = False
    ) -> None:
        self.name = tool.name
        self.strict = tool.strict
        self.unenforced: dict[str, str] = {}
        self._index = index
        parameters = {**ANY_OBJECT, **(tool.parameters or {"additionalProperties": False})}
        try:
            self.parameters = simplify(
                parameters, budget, self.give_up, for_llguidance=for_llguidance
            )
        except Fault as fault:
            raise self.refusal(fault) from None

    def with_sorted_keys(self) -> Self:
        """For models that write keys in alphabetical order, whatever the schema's."""
        other = copy(self)
        other.parameters = _sorted_properties(self.parameters)
        return other

    def give_up(self, fault: Fault) -> None:
        """The grammar goes on without the keyword, and the reply says so."""
        _note(self.unenforced, f"tools[{self._index}].parameters", f"Tool {self.name!r}", fault)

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
    text: Grammar | None = None
    """For content that is bound by a regex, choices or a grammar, in place of a schema."""
    skipped: dict[str, str] = field(default_factory=dict)
    grammars: dict[object, Grammar] = field(default_factory=dict, compare=False)
    """By the parser's state, so that all choices share them."""

    @property
    def content(self) -> Grammar | None:
        """None if it is free."""
        return self.text if self.schema is None else JsonValue(self.schema)

    def content_after_gap(self, *, trims_newlines: bool) -> Grammar:
        """JSON may follow any gap, but a text only one that the parser takes off again."""
        if self.text is None:
            return series(GAP, JsonValue(self.schema or {}))
        return series(_LINE_BREAKS if trims_newlines else "", self.text)

    @property
    def unenforced(self) -> dict[str, str]:
        """Each field that the grammar does not hold to, with the cause."""
        return self.skipped | {k: v for tool in self.tools for k, v in tool.unenforced.items()}


def constraint_of(
    conversation: Conversation | None,
    limits: Limits,
    wanted: AnswerFormat | None = None,
    vocabulary: Vocabulary | None = None,
    *,
    for_llguidance: bool = False,
) -> Constraint | None:
    conversation = conversation or Conversation(())
    if not (wanted or conversation.needs_grammar):
        return None
    if not wanted and conversation.response_format:
        wanted = AnswerFormat.of(conversation.response_format)
    budget, schema, text = Budget(limits), None, None
    skipped: dict[str, str] = {}
    try:
        if wanted and wanted.kind == "json":
            skip = partial(_note, skipped, wanted.field, "The schema")
            schema = simplify(wanted.value, budget, skip, for_llguidance=for_llguidance)
        elif wanted:
            text = _text(wanted, budget, vocabulary, skipped)
    except (Fault, OverLimit, UnsupportedPattern) as fault:
        subject = "The schema" if isinstance(fault, Fault) else f"`{wanted and wanted.field}`"
        message = f"{subject} cannot be enforced: {fault}."
        raise InvalidRequest(message, wanted and wanted.field) from None
    places = {tool.name: index for index, tool in enumerate(conversation.tools)}
    signatures = tuple(
        Signature(tool, places[tool.name], budget, for_llguidance)
        for tool in conversation.callable_tools
    )
    must_call = conversation.tool_choice == "required"
    parallel = conversation.parallel_calls and not conversation.forced_tool
    return Constraint(schema, signatures, must_call, parallel, budget.spent, text, skipped)


def _text(
    wanted: AnswerFormat, budget: Budget, vocabulary: Vocabulary | None, skipped: dict[str, str]
) -> Grammar:
    def give_up(cause: str) -> None:
        skipped[wanted.field] = f"`{wanted.field}` cannot be enforced: {cause}."

    if wanted.kind == "regex":
        return grammars.from_regex(wanted.value, budget, give_up)
    if wanted.kind == "grammar":
        return grammars.from_grammar(wanted.value, budget)
    grammar = grammars.from_choices(wanted.value, budget)
    for choice in wanted.value:
        if vocabulary and (found := vocabulary.control_pattern.search(choice)):
            raise UnsupportedPattern(f"a choice holds {found[0]!r}, a control token of this model")
    return grammar
