"""Grammars for xgrammar, which vLLM uses.

A structural tag spans the reasoning, so the engine needs no reasoning parser of its own. xgrammar
converts the JSON values in it, and what lies around them is written as rules.
"""

import json
from collections.abc import Iterator
from itertools import groupby

from tokenway.core.conversation import Json
from tokenway.core.grammar import (
    Grammar,
    JsonValue,
    Many,
    Maybe,
    OneOf,
    Pattern,
    Rule,
    Series,
    Thought,
    Until,
    parts_of,
    series,
)
from tokenway.engines.xgrammar.ebnf import Rules
from tokenway.engines.xgrammar.json_schema import for_xgrammar
from tokenway.schemas import regex, regex_syntax
from tokenway.schemas.plain import each_subschema
from tokenway.tokens.vocabulary import Vocabulary


def structural_tag(grammar: Grammar, vocabulary: Vocabulary) -> str:
    writer = _Writer(vocabulary, by_id=not _can_pass_for_markup(grammar, vocabulary))
    return json.dumps({"type": "structural_tag", "format": writer.format(grammar)})


def _nodes(grammar: Grammar) -> Iterator[Grammar]:
    seen, pending = set(), [grammar]
    while pending:
        if id(node := pending.pop()) not in seen:
            seen.add(id(node))
            pending += parts_of(node)
            yield node


def _can_pass_for_markup(grammar: Grammar, vocabulary: Vocabulary) -> bool:
    """Whether a pattern, such as a client's `.*`, can spell one of the grammar's control strings.

    Those go by id if they can, so that a model pushed towards one cannot spell it out instead. But
    xgrammar loses track where one token matches both by its id and as text.
    """
    markup, sources = set(), set()
    for node in _nodes(grammar):
        if isinstance(node, Pattern):
            sources.add(node.regex)
        elif isinstance(node, str | Until | Thought):
            markup.add(node if isinstance(node, str) else node.marker)
    controls = {found for text in markup for found in vocabulary.control_pattern.findall(text)}
    trees = (regex_syntax.parse(source, anchored=True) for source in sources)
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
                return {"type": "json_schema", "json_schema": each_subschema(schema, for_xgrammar)}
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
        source = Rules(self._vocabulary, by_id=self._by_id).source(node)
        return {"type": "grammar", "grammar": source}


def _flat(whole: Series | OneOf) -> Iterator[Grammar]:
    for item in whole.items:
        if isinstance(item, Series | OneOf) and type(item) is type(whole):
            yield from _flat(item)
        else:
            yield item
