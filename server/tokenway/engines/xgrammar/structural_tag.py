"""Grammars for xgrammar, which vLLM uses.

A structural tag spans the reasoning, so the engine needs no reasoning parser of its own. Control
tokens go by id, so that a model pushed towards one cannot spell it out instead. No text can match
their spelling, which matters: xgrammar loses track when one token matches both ways.
"""

import json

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
from tokenway.engines.xgrammar.ebnf import Rules, either, quote, times
from tokenway.engines.xgrammar.ebnf_json import JsonRules
from tokenway.schemas import regex, regex_syntax
from tokenway.tokens.vocabulary import Vocabulary


def structural_tag(grammar: Grammar, vocabulary: Vocabulary) -> str:
    rules = Rules(vocabulary)
    source = rules.source(_Writer(rules).write(grammar))
    return json.dumps({"type": "structural_tag", "format": {"type": "grammar", "grammar": source}})


class _Writer:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._json = JsonRules(rules)
        self._vocabulary = rules.vocabulary
        self._names: dict[Rule, str] = {}
        self._unwritten: list[Rule] = []

    def write(self, grammar: Grammar) -> str:
        root = self.convert(grammar)
        while self._unwritten:
            rule = self._unwritten.pop()
            self._rules.define_as(self._names[rule], self.convert(rule.body))
        return root

    def convert(self, node: Grammar) -> str:
        rules, vocabulary = self._rules, self._vocabulary
        match node:
            case str():
                pieces = [piece for piece in vocabulary.control_pattern.split(node) if piece]
                return " ".join(map(self._token_or_text, pieces)) or '""'
            case Literal(text):
                if found := vocabulary.control_pattern.search(text):
                    raise not_spellable(found[0])
                return quote(text)
            case Pattern(source):
                return rules.pattern(
                    rules.without_controls(regex_syntax.parse(source, anchored=True))
                )
            case JsonValue(schema):
                return self._json.value(schema)
            case Thought(marker, without) if marker in vocabulary:
                ids = sorted(
                    {vocabulary.controls[c] for c in (marker, *without) if c in vocabulary}
                )
                tokens = rules.define(f"ExcludeToken({', '.join(map(str, ids))})")
                return f"{tokens}* {self.convert(marker)}"
            case Thought(marker):
                return self._until(Until(marker))
            case Until():
                return self._until(node)
            case Without(markers):
                return rules.text(markers)
            case Series(items):
                return rules.define(" ".join(map(self.convert, items)))
            case OneOf(items):
                return rules.define(either(map(self.convert, items)))
            case Maybe(item):
                return f"({self.convert(item)})?"
            case Many(item, 0, None):
                return f"({self.convert(item)})*"
            case Many(item, fewest, most):
                return times(self.convert(item), fewest, most)
            case Rule():
                if node not in self._names:
                    self._names[node] = f"shared{len(self._names)}"
                    self._unwritten.append(node)
                return self._names[node]

    def _token_or_text(self, piece: str) -> str:
        token = self._vocabulary.controls.get(piece)
        return quote(piece) if token is None else self._rules.define(f"Token({token})")

    def _until(self, node: Until) -> str:
        # A parser takes a closing tag with or without the line break that belongs before it.
        rules, tag, end = self._rules, node.marker.strip() or node.marker, self.convert(node.marker)
        banned = [tag, *node.without]
        counted = regex.ANY.without(marker[0] for marker in banned)
        if node.longest is not None:
            return rules.define(f"{rules.run(counted, node.shortest, node.longest)} {end}")
        text = f"{rules.text(banned)} {end}"
        if node.shortest:
            first, more = rules.harmless_start(regex.ANY, banned), node.shortest - 1
            text = f"{first} {rules.run(counted, more, more)} {text}"
        return rules.define(text)
