"""What a request demands of the answer, before any format has its say."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from tokenway.config.limits import Limits
from tokenway.core.conversation import Conversation, Json, ResponseFormat, Tool
from tokenway.core.errors import InvalidRequest
from tokenway.core.grammar import Grammar, JsonValue, Pattern, series
from tokenway.grammars import client_grammars, regex
from tokenway.grammars.budget import Budget, OverLimit
from tokenway.grammars.plain import each_subschema, keywords_in, simplify
from tokenway.grammars.regex import UnsupportedPattern
from tokenway.grammars.schema import KEYWORDS, Fault, Impossible, Schema, read
from tokenway.tokens.vocabulary import Vocabulary

ANY_OBJECT: Json = {"type": "object"}
_ANY_ARGUMENTS = Schema([ANY_OBJECT], ["#"], weight=1)
GAP = Pattern(r"[ \n]{0,2}")
"""Room for a format's framing, but not for a model to fill with whitespace."""
_LINE_BREAKS = Pattern(r"\n{0,2}")
_MOST_ORDER_RULES = 256
_FIX_THE_ORDER = frozenset({"multipleOf", "minProperties", "maxProperties", "propertyNames"})
"""Only a grammar library's own conversion holds to these."""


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


class AnswerCheck(NamedTuple):
    """What the finished content has to fit."""

    field: str
    schema: Schema
    is_json: bool = True
    """If not, the content is checked as one string."""


def _with_sorted_properties(node: Json) -> Json:
    if properties := node.get("properties"):
        node["properties"] = {name: properties[name] for name in sorted(properties, key=str.lower)}
    return node


class Signature:
    """A tool as a grammar sees it."""

    def __init__(
        self,
        tool: Tool,
        index: int,
        budget: Budget,
        *,
        is_bound: bool,
        is_checked: bool,
        must_call: bool,
    ) -> None:
        """Its arguments can be bound by the grammar, and checked. A strict tool's are both."""
        self.name = tool.name
        self.strict = tool.strict
        self.field = f"tools[{index}].parameters"
        self.skipped: dict[str, str] = {}
        """Each keyword that cannot be held to, with the cause."""
        written = {"additionalProperties": False} if tool.parameters is None else tool.parameters
        written = ANY_OBJECT | written if is_bound else ANY_OBJECT
        try:
            schema = read(written, budget, None if tool.strict else self._skip)
            self.parameters = simplify(schema, budget)
        except Fault as fault:
            if tool.strict or must_call or not isinstance(fault, Impossible):
                raise self.refusal(fault) from None
            # An agent sends the tool with every request, whether it needs it or not.
            self._skip(fault)
            schema = read(ANY_OBJECT, budget)
            self.parameters = simplify(schema, budget)
        self.check = schema if is_checked or tool.strict else _ANY_ARGUMENTS
        """What the finished arguments have to fit."""
        self._affords_any_order = False

    def allow_any_order(self, budget: Budget) -> None:
        """In a fixed order, a model that writes a later parameter first loses the earlier ones.

        The grammar needs a rule for each set of parameters that can have been written.
        """
        kind = self.parameters
        if kind.get("additionalProperties") is not False or keywords_in(kind) & _FIX_THE_ORDER:
            return
        required = len(kind["required"])
        optional = len(kind["properties"]) - required
        if optional and (rules := (required + 1) << optional) <= _MOST_ORDER_RULES:
            self._affords_any_order = budget.affords(None, size := rules * optional)
            budget.spend(size * self._affords_any_order)

    @property
    def has_any_order(self) -> bool:
        """Whether optional parameters may come anywhere. A lone one at the end cannot be lost."""
        kind = self.parameters
        return self._affords_any_order and not {*[*kind["properties"]][:-1]} <= {*kind["required"]}

    def with_sorted_keys(self) -> Self:
        """For models that write keys in alphabetical order, whatever the schema's."""
        other = copy(self)
        other.parameters = each_subschema(self.parameters, _with_sorted_properties)
        return other

    def _skip(self, fault: Fault) -> None:
        """The name goes into a header and a metric, so it holds no text of the client's."""
        name = f"{self.field}.{fault.keyword}" if fault.keyword in KEYWORDS else self.field
        self.skipped.setdefault(name, self.refusal(fault).message)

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
    checks: tuple[AnswerCheck, ...] = ()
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


def constraint_of(
    conversation: Conversation | None,
    limits: Limits,
    wanted: AnswerFormat | None,
    vocabulary: Vocabulary,
) -> Constraint | None:
    """Beside a `response_format`, the grammar follows `wanted`, and the check holds to both."""
    conversation = conversation or Conversation(())
    if not (wanted or conversation.needs_grammar):
        return None
    shown = conversation.response_format and AnswerFormat.of(conversation.response_format)
    budget = Budget(limits)
    bound = [_bound(each, budget, vocabulary) for each in (wanted, shown) if each]
    content = bound[0][0] if bound else None
    places = {tool.name: index for index, tool in enumerate(conversation.tools)}
    for tool in conversation.callable_tools:
        if found := vocabulary.control_pattern.search(tool.name):
            message = f"A tool's `name` holds {found[0]!r}, a control token of this model."
            raise InvalidRequest(message, "tools")
    must_call = conversation.tool_choice == "required"
    is_checked = must_call or conversation.tool_strict_level == "parameter"
    is_bound = is_checked or conversation.asks_for_grammar or wanted is not None
    signatures = tuple(
        Signature(
            tool,
            places[tool.name],
            budget,
            is_bound=is_bound,
            is_checked=is_checked,
            must_call=must_call,
        )
        for tool in conversation.callable_tools
    )
    for signature in signatures:  # Only now is it known how much of the budget is left.
        signature.allow_any_order(budget)
    return Constraint(
        schema=content.schema if isinstance(content, JsonValue) else None,
        tools=signatures,
        must_call=must_call,
        parallel=conversation.parallel_calls and not conversation.forced_tool,
        size=budget.spent,
        text=None if isinstance(content, JsonValue) else content,
        checks=tuple(check for _, check in bound if check),
    )


def _bound(
    wanted: AnswerFormat, budget: Budget, vocabulary: Vocabulary
) -> tuple[Grammar, AnswerCheck | None]:
    try:
        match wanted.kind:
            case "json":
                schema = read(wanted.value, budget)
                return JsonValue(simplify(schema, budget)), AnswerCheck(wanted.field, schema)
            case "regex":
                return client_grammars.from_regex(wanted.value, budget), _lookaheads(wanted, budget)
            case "grammar":
                return client_grammars.from_grammar(wanted.value, budget), None
        grammar = client_grammars.from_choices(wanted.value, budget)
        if found := next(filter(None, map(vocabulary.control_pattern.search, wanted.value)), None):
            raise UnsupportedPattern(f"a choice holds {found[0]!r}, a control token of this model")
        return grammar, None
    except (Fault, OverLimit, UnsupportedPattern) as fault:
        message = f"`{wanted.field}` cannot be enforced: {fault}."
        raise InvalidRequest(message, wanted.field) from None


def _lookaheads(wanted: AnswerFormat, budget: Budget) -> AnswerCheck | None:
    """They are all that the grammar of a regex leaves out."""
    if not regex.looks_ahead(regex.parse(wanted.value, anchored=True)):
        return None
    schema = read({"pattern": f"^(?:{wanted.value})$"}, budget)
    return AnswerCheck(wanted.field, schema, is_json=False)
