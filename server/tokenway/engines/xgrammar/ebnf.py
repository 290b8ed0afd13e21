"""The markup and the text of a grammar, as rules in xgrammar's EBNF."""

import json
from collections.abc import Iterable

from tokenway.core.conversation import Json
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
)
from tokenway.engines.markers import stand_ins
from tokenway.engines.xgrammar.json_schema import for_xgrammar
from tokenway.schemas import numbers, regex, regex_syntax
from tokenway.tokens.vocabulary import Vocabulary

_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:[.][0-9]+)?(?:[eE][+-]?[0-9]+)?"
_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Rules:
    """Without `by_id`, a control token is matched by its spelling, as any other token is."""

    def __init__(self, vocabulary: Vocabulary, *, by_id: bool) -> None:
        self._vocabulary = vocabulary
        self._ids = vocabulary.controls if by_id else {}
        self._names: dict[str | Rule, str] = {}
        self._lines: list[str] = []
        self._unwritten: list[Rule] = []

    def source(self, grammar: Grammar) -> str:
        root = self._convert(grammar)
        while self._unwritten:
            rule = self._unwritten.pop()
            body = self._convert(rule.body)
            self._lines.append(f"{self._names[rule]} ::= {body}")
        return "\n".join([f"root ::= {root}", *self._lines])

    def _define(self, body: str) -> str:
        """Equal bodies share one rule, which is compiled once."""
        if (name := self._names.get(body)) is None:
            name = self._names[body] = f"r{len(self._names)}"
            self._lines.append(f"{name} ::= {body}")
        return name

    def _convert(self, node: Grammar) -> str:
        match node:
            case str():
                pieces = filter(None, self._vocabulary.control_pattern.split(node))
                return " ".join(map(self._token_or_text, pieces)) or '""'
            case Literal(text):
                return _quote(text)
            case Pattern(source):
                return self._regex(source)
            case JsonValue(schema):
                return self._scalar(for_xgrammar(dict(schema)))
            case Thought(marker, without) if marker in self._ids:
                ids = sorted({self._ids[each] for each in (marker, *without) if each in self._ids})
                tokens = self._define(f"ExcludeToken({', '.join(map(str, ids))})")
                return f"{tokens}* {self._convert(marker)}"
            case Thought(marker, without) | Until(marker, without):
                # A parser takes a closing tag with or without the line break before it.
                text = self._text([marker.strip() or marker, *without])
                return self._define(f"{text} {self._convert(marker)}")
            case Without(markers):
                return self._text(markers)
            case Series(items):
                return self._define(" ".join(map(self._convert, items)))
            case OneOf(items):
                return self._define(_either(map(self._convert, items)))
            case Maybe(item):
                return f"({self._convert(item)})?"
            case Many(_, _, 0):
                return '""'
            case Many(item, 0, None):
                return f"({self._convert(item)})*"
            case Many(item, fewest, most):
                return f"({self._convert(item)}){{{fewest},{'' if most is None else most}}}"
            case Rule():
                if node not in self._names:
                    self._names[node] = f"r{len(self._names)}"
                    self._unwritten.append(node)
                return self._names[node]

    def _token_or_text(self, piece: str) -> str:
        return self._define(f"Token({self._ids[piece]})") if piece in self._ids else _quote(piece)

    def _text(self, without: Iterable[str]) -> str:
        excluded = ", ".join(map(_quote, stand_ins(without, self._vocabulary)))
        return self._define(f"TagDispatch(excludes=({excluded}))" if excluded else "[^\\u0000]*")

    def _regex(self, written: str) -> str:
        """By way of a tree, which writes `{0,1}`: in xgrammar 0.2.9, `0(ab+)?` matches `0b`."""
        source = regex.source(regex_syntax.parse(written, anchored=True))
        return self._define(f"Regex({_quote(source)})") if source else '""'

    def _scalar(self, schema: Json) -> str:
        """xgrammar converts a schema only as a part of a structural tag, which cannot recur."""
        if "enum" in schema:
            return _either(_quote(json.dumps(each, ensure_ascii=False)) for each in schema["enum"])
        if schema["type"] == "integer":
            return self._regex(numbers.between(schema.get("minimum"), schema.get("maximum")))
        if "pattern" in schema:
            return self._regex(f'"{schema["pattern"][1:-1]}"')
        return self._regex(_STRING if schema["type"] == "string" else _NUMBER)
