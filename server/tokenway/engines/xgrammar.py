"""Grammars for xgrammar, which vLLM uses.

A structural tag spans the reasoning, so the engine needs no reasoning parser of its own. xgrammar
converts the JSON values in it, and what lies around them is written as rules in its EBNF.
"""

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Generic, TypeVar, cast

from cachetools import LRUCache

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
    named_rules,
    nodes_of,
    parts_of,
    series,
)
from tokenway.grammars import patterns, regex
from tokenway.grammars.plain import each_subschema
from tokenway.tokens.vocabulary import Vocabulary

T = TypeVar("T")

_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:[.][0-9]+)?(?:[eE][+-]?[0-9]+)?"
_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'

_ESCAPED = '"\\' + "".join(map(chr, range(32)))
_LARGEST_STEP, _WIDEST_RANGE = 1024, 10_000
"""Of the multiples that xgrammar can hold to."""


def structural_tag(grammar: Grammar, vocabulary: Vocabulary) -> str:
    writer = _Writer(vocabulary, by_id=not _can_pass_for_markup(grammar, vocabulary))
    return json.dumps({"type": "structural_tag", "format": writer.format(grammar)})


class SharedGrammars(Generic[T]):
    """Converts a grammar off the event loop, and once for all the choices that have it."""

    def __init__(self, convert: Callable[[Grammar], T]) -> None:
        self._convert = convert
        # Each entry holds its grammar, so that no other can come to have the same id.
        self._recent: LRUCache[int, tuple[Grammar, asyncio.Future[T]]] = LRUCache(8)

    async def get(self, grammar: Grammar) -> T:
        if (entry := self._recent.get(id(grammar))) is None:
            work = asyncio.get_running_loop().run_in_executor(None, self._convert, grammar)
            entry = self._recent[id(grammar)] = (grammar, work)
        return await asyncio.shield(entry[1])


def shared_structural_tag(vocabulary: Vocabulary) -> SharedGrammars[str]:
    if SharedGrammars not in vocabulary.derived:
        vocabulary.derived[SharedGrammars] = SharedGrammars(
            lambda grammar: structural_tag(grammar, vocabulary)
        )
    return cast(SharedGrammars[str], vocabulary.derived[SharedGrammars])


def _can_pass_for_markup(grammar: Grammar, vocabulary: Vocabulary) -> bool:
    """Whether a pattern, such as a client's `.*`, can spell one of the grammar's control strings.

    Those go by id if they can, so that a model pushed towards one cannot spell it out instead. But
    xgrammar loses track where one token matches both by its id and as text.
    """
    markup, sources = set(), set()
    for node in nodes_of(grammar):
        if isinstance(node, Pattern):
            sources.add(node.regex)
        elif isinstance(node, str | Until | Thought):
            markup.add(node if isinstance(node, str) else node.marker)
    controls = {found for text in markup for found in vocabulary.control_pattern.findall(text)}
    trees = (regex.parse(source, anchored=True) for source in sources)
    sets = {each for tree in trees for each in regex.sets_in(tree)}
    return any(all(c in each for c in control) for each in sets for control in controls)


class _Writer:
    """xgrammar compiles equal parts of a tag once."""

    def __init__(self, vocabulary: Vocabulary, *, by_id: bool) -> None:
        self._vocabulary = vocabulary
        self._by_id = by_id
        self._with_json: dict[int, tuple[Grammar, bool]] = {}
        """Each entry holds its node, so that no other can come to have the same id."""

    def _has_json(self, node: Grammar) -> bool:
        if id(node) not in self._with_json:
            parts = () if isinstance(node, Rule) else parts_of(node)
            found = isinstance(node, JsonValue) or any(map(self._has_json, parts))
            self._with_json[id(node)] = (node, found)
        return self._with_json[id(node)][1]

    def format(self, node: Grammar) -> Json:
        match node if self._has_json(node) else None:
            case JsonValue(schema):
                return {"type": "json_schema", "json_schema": each_subschema(schema, _for_xgrammar)}
            case Series() as whole:
                runs = [(apart, [*run]) for apart, run in groupby(_flat(whole), self._has_json)]
                parts = [part for apart, run in runs for part in (run if apart else [series(*run)])]
                return {"type": "sequence", "elements": list(map(self.format, parts))}
            case OneOf() as whole:
                return {"type": "or", "elements": list(map(self.format, _flat(whole)))}
            case Maybe(item):
                return {"type": "optional", "content": self.format(item)}
            case Many(item, 0, None):
                return {"type": "star", "content": self.format(item)}
            case Many(item, fewest, most):
                counts = {"min": fewest, "max": -1 if most is None else most}
                return {"type": "repeat", **counts, "content": self.format(item)}
        source = _Rules(self._vocabulary, by_id=self._by_id).source(node)
        return {"type": "grammar", "grammar": source}


def _flat(whole: Series | OneOf) -> Iterator[Grammar]:
    for item in whole.items:
        if isinstance(item, Series | OneOf) and type(item) is type(whole):
            yield from _flat(item)
        else:
            yield item


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class _Rules:
    """Without `by_id`, a control token is matched by its spelling, as any other token is."""

    def __init__(self, vocabulary: Vocabulary, *, by_id: bool) -> None:
        self._vocabulary = vocabulary
        self._ids = vocabulary.controls if by_id else {}
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._rules: dict[Rule, str] = {}

    def source(self, grammar: Grammar) -> str:
        self._rules = named_rules(grammar)
        bodies = {"root": grammar} | {name: rule.body for rule, name in self._rules.items()}
        lines = [f"{name} ::= {self._convert(body)}" for name, body in bodies.items()]
        return "\n".join(lines + self._lines)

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
                return self._scalar(_for_xgrammar(dict(schema)))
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
                return self._rules[node]

    def _token_or_text(self, piece: str) -> str:
        return self._define(f"Token({self._ids[piece]})") if piece in self._ids else _quote(piece)

    def _text(self, without: Iterable[str]) -> str:
        excluded = ", ".join(map(_quote, self._vocabulary.stand_ins(without)))
        return self._define(f"TagDispatch(excludes=({excluded}))" if excluded else "[^\\u0000]*")

    def _regex(self, written: str) -> str:
        """By way of a tree, which writes `{0,1}`: in xgrammar 0.2.9, `0(ab+)?` matches `0b`."""
        source = regex.source(regex.parse(written, anchored=True))
        return self._define(f"Regex({_quote(source)})") if source else '""'

    def _scalar(self, schema: Json) -> str:
        """xgrammar converts a schema only as a part of a structural tag, which cannot recur."""
        if "enum" in schema:
            return _either(_quote(json.dumps(each, ensure_ascii=False)) for each in schema["enum"])
        if schema["type"] == "integer":
            return self._regex(integers_between(schema.get("minimum"), schema.get("maximum")))
        if "pattern" in schema:
            return self._regex(f'"{schema["pattern"][1:-1]}"')
        return self._regex(_STRING if schema["type"] == "string" else _NUMBER)


def _for_xgrammar(node: Json) -> Json:
    """For one node. Under a length limit or a pattern, xgrammar allows no escape in a string."""
    if node.get("type") == "string":
        return _string(node)
    if "multipleOf" in node and not _holds_multiples(node):
        del node["multipleOf"]
    keys = _string(node.pop("propertyNames", {}))
    if pattern := keys.get("pattern"):
        node["patternProperties"] = {pattern: node["additionalProperties"]}
        node["additionalProperties"] = False
    return node


def _string(node: Json) -> Json:
    tree = patterns.tree_of(node["pattern"]) if "pattern" in node else None
    if tree is None or not all(map(_is_held, regex.sets_in(tree))):
        return {"type": "string"}
    return {"type": "string", "pattern": patterns.anchored(regex.without_long_counts(tree))}


def _is_held(characters: regex.Characters) -> bool:
    is_late = any(high > regex.LAST_ESCAPED for _, high in characters.ranges)
    return not is_late and not any(character in characters for character in _ESCAPED)


def _holds_multiples(node: Json) -> bool:
    bounds = [node[name] for name in ("minimum", "maximum") if name in node]
    is_listed = len(bounds) == 2 and bounds[1] - bounds[0] < _WIDEST_RANGE
    return node["multipleOf"] <= _LARGEST_STEP and (is_listed or not bounds)


def integers_between(lowest: int | None, highest: int | None) -> str:
    """A pattern for the integers within the bounds, which are included."""
    options = []
    if lowest is None or lowest < 0:
        nearest = 1 if highest is None else max(1, -highest)
        options.append("-" + _magnitudes(nearest, lowest and -lowest))
    if highest is None or highest >= 0:
        options.append(_magnitudes(max(lowest or 0, 0), highest))
    return _any_pattern(options)


def _any_pattern(options: list[str]) -> str:
    return f"(?:{'|'.join(options)})"


def _magnitudes(first: int, last: int | None) -> str:
    low, high = str(first), str(last)
    options = [_digits(low, "9" * len(low))]
    if last is None:
        return _any_pattern([*options, f"[1-9][0-9]{{{len(low)},}}"])
    if len(low) == len(high):
        return _digits(low, high)
    options.append(_digits("1".ljust(len(high), "0"), high))
    if len(high) - len(low) > 1:
        options.append(f"[1-9][0-9]{{{len(low)},{len(high) - 2}}}")
    return _any_pattern(options)


def _digits(low: str, high: str) -> str:
    """The strings from `low` to `high`, which are equally long."""
    if low == high:
        return low
    rest = len(low) - 1
    if not low[1:].strip("0") and not high[1:].strip("9"):
        return f"[{low[0]}-{high[0]}]" + (f"[0-9]{{{rest}}}" if rest else "")
    if low[0] == high[0]:
        return low[0] + _digits(low[1:], high[1:])
    options = [low[0] + _digits(low[1:], "9" * rest), high[0] + _digits("0" * rest, high[1:])]
    if int(high[0]) - int(low[0]) > 1:
        options.append(f"[{int(low[0]) + 1}-{int(high[0]) - 1}][0-9]{{{rest}}}")
    return _any_pattern(options)
