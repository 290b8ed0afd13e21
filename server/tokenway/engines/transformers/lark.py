"""Grammars for llguidance, which the transformers engine uses."""

import json
from typing import Any

import llguidance

from tokenway.core.errors import InvalidRequest
from tokenway.core.grammar import (
    Grammar,
    JsonValue,
    Literal,
    Many,
    Maybe,
    OneOf,
    Pattern,
    Rule,
    Series,
    Thought,
    Until,
    Without,
    not_spellable,
)
from tokenway.formats.model_format import ModelFormat

_ANY = "/(?s:.*)/"
# Free whitespace lets a small model write nothing else until max_tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def _banned(text: str) -> str:
    return f" & ~({_ANY} {json.dumps(text)} {_ANY})"


def _with_key_patterns(node: Any) -> Any:
    """llguidance has no `propertyNames`, but `patternProperties` says the same."""
    if not isinstance(node, dict) or "enum" in node:
        return list(map(_with_key_patterns, node)) if isinstance(node, list) else node
    found = dict(node)
    for keyword in node.keys() & {"anyOf", "items", "prefixItems", "additionalProperties"}:
        found[keyword] = _with_key_patterns(node[keyword])
    for keyword in node.keys() & {"properties", "$defs"}:
        found[keyword] = {name: _with_key_patterns(own) for name, own in node[keyword].items()}
    if keys := found.pop("propertyNames", None):
        counted = f"^(?s:.){{{keys.get('minLength', 0)},{keys.get('maxLength', '')}}}$"
        found["patternProperties"] = {keys.get("pattern", counted): found["additionalProperties"]}
        found["additionalProperties"] = False
    return found


class _Tokens:
    """The vocabulary as llguidance wants it: control tokens are special, and match only by id."""

    bos_token_id = None

    def __init__(self, model: ModelFormat, size: int) -> None:
        self._model = model
        self.eos_token_id = min(model.stop_ids, default=0)
        controls = model.vocabulary.control_ids
        self.tokens = [
            b"\xff" * (id in controls) + model.vocabulary.bytes_of(id) for id in range(size)
        ]

    def __call__(self, text: str) -> list[int]:
        return self._model.encoder.plain.encode([text + ""])[0].tolist()


class Matchers:
    def __init__(self, model: ModelFormat, size: int) -> None:
        self._model = model
        self._tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(_Tokens(model, size)),
            eos_token=sorted(model.stop_ids) or None,
        )

    def create(self, grammar: Grammar) -> Any:
        source = llguidance.LLMatcher.grammar_from_lark(_Writer(self._model).write(grammar))
        matcher = llguidance.LLMatcher(self._tokenizer, source, log_level=0)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            raise InvalidRequest(f"The schema cannot be enforced: {cause}", "response_format")
        return matcher


class _Writer:
    def __init__(self, model: ModelFormat) -> None:
        self._vocabulary = model.vocabulary
        self._stop_ids = model.stop_ids
        self._rules: list[str] = []
        self._names: dict[Rule, str] = {}
        self._unwritten: list[Rule] = []

    def write(self, grammar: Grammar) -> str:
        start = self._convert(grammar)
        while self._unwritten:
            rule = self._unwritten.pop()
            body = self._convert(rule.body)
            self._rules.append(f"{self._names[rule]}: {body}")
        return "\n".join([f"start: {start}", *self._rules])

    def _define(self, prefix: str, body: str, attributes: str = "") -> str:
        name = f"{prefix}{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _convert(self, node: Grammar) -> str:
        match node:
            case str():
                pieces = self._vocabulary.control_pattern.split(node)
                return " ".join(self._literal(piece) for piece in pieces if piece) or '""'
            case Literal(text):
                if found := self._vocabulary.control_pattern.search(text):
                    raise not_spellable(found[0])
                return json.dumps(text, ensure_ascii=False)
            case Pattern(regex):
                return f"/{regex}/"
            case JsonValue(schema):
                schema = _with_key_patterns(schema)
                return self._define(
                    "json", "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE})
                )
            case Until():
                return self._until(node)
            case Thought(marker, without):
                return self._thought(marker, without)
            case Without(markers):
                return self._define("TEXT", _ANY + self._without(markers))
            case Series(items):
                return f"({' '.join(map(self._convert, items))})"
            case OneOf(items):
                return f"({' | '.join(map(self._convert, items))})"
            case Maybe(item):
                return f"({self._convert(item)})?"
            case Many(item, 0, None):
                return f"({self._convert(item)})*"
            case Many(item, fewest, most):
                counts = f"{{{fewest},{'' if most is None else most}}}"
                return '""' if most == 0 else f"({self._convert(item)}){counts}"
            case Rule():
                if node not in self._names:
                    self._names[node] = f"shared{len(self._names)}"
                    self._unwritten.append(node)
                return self._names[node]

    def _without(self, markers: tuple[str, ...]) -> str:
        """Text never matches a control token, so only the other markers need excluding."""
        controls = self._vocabulary.control_pattern
        return "".join(_banned(marker) for marker in markers if not controls.search(marker))

    def _literal(self, text: str) -> str:
        return (
            f"<[{self._vocabulary.controls[text]}]>"
            if text in self._vocabulary
            else json.dumps(text)
        )

    def _until(self, node: Until) -> str:
        before, *rest = self._vocabulary.control_pattern.split(node.marker)
        text = f"/(?s:.{{{node.shortest},{'' if node.longest is None else node.longest}}})/"
        text += self._without(node.without)
        if not rest:
            text = self._define("TEXT", text + _banned(before.strip() or before))
            return self._define("lazy", f"{text} {json.dumps(before)}", "[lazy]")
        text = self._define("TEXT", f"({text}) {json.dumps(before)}" if before else text)
        return f"({text} {self._convert(''.join(rest))})"

    def _thought(self, marker: str, without: tuple[str, ...]) -> str:
        controls = self._vocabulary.controls
        if marker not in controls:
            return self._until(Until(marker))
        others = self._vocabulary.control_ids - self._stop_ids
        others -= {controls.get(text) for text in (marker, *without)}
        text = self._define("TEXT", _ANY)
        if others:
            text = f"({text} | <[{','.join(map(str, sorted(others)))}]>)*"
        return f"({text} {self._literal(marker)})"
