"""Grammars for a call's arguments, from a schema in the plain form."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

from tokenway.core.conversation import Json
from tokenway.core.grammar import (
    Grammar,
    JsonValue,
    Literal,
    Many,
    Maybe,
    Pattern,
    Rule,
    Until,
    Without,
    maybe,
    one_of,
    series,
)
from tokenway.grammars import patterns, regex
from tokenway.grammars.lookup import TYPE_NAMES
from tokenway.grammars.plain import options, with_definitions
from tokenway.grammars.schema import Fault
from tokenway.parsers.constraint import Signature
from tokenway.parsers.scanner import LONGEST_NAME
from tokenway.parsers.values import PYTHON_WORDS

Member = Callable[[str | None, Json, str], Grammar]
"""From a key (None for any), its schema and its path."""

_ANY_KIND: list[Json] = [
    *({"type": kind} for kind in ("string", "number", "boolean", "null")),
    {"type": "array", "items": {}},
    {"type": "object", "properties": {}, "required": [], "additionalProperties": {}},
]
_PYTHON_SPELLINGS = {word: python for python, word in PYTHON_WORDS.items()}
_COMMA, _COLON = series(",", Maybe(" ")), series(":", Maybe(" "))
_INDENT = Maybe(Pattern(r" |\n[ \t]{0,16}"))
_JSON_COMMA = series(",", _INDENT)
_IN_QUOTES = Without(("'", "\\", "\n", "\r"))
_IN_SINGLE_QUOTES = series(
    "'", _IN_QUOTES, Many(series(Pattern(r"""\\[\\'"nrt]"""), _IN_QUOTES)), "'"
)


def _only(value: Any) -> Json:
    return {"type": TYPE_NAMES[type(value)], "enum": [value]}


def any_key(banned: str) -> Grammar:
    """One that a reader would end at any of the banned characters."""
    return Without((*banned, "\n"))


def _declared(kind: Json, path: str, member: Member) -> list[tuple[Grammar, bool]]:
    """An object's members, each with whether it is required."""
    required = set(kind["required"])
    return [
        (member(key, schema, f"{path}/properties/{key}"), key in required)
        for key, schema in kind["properties"].items()
    ]


def _some_of(items: Sequence[Grammar], separator: Grammar) -> Grammar:
    """At least one, in their order. By halves, since a list for each first one is their square."""
    if len(items) == 1:
        return items[0]
    first, second = items[: len(items) // 2], items[len(items) // 2 :]
    later = (Maybe(series(separator, item)) for item in second)
    return one_of(series(_some_of(first, separator), *later), _some_of(second, separator))


def _in_any_order(listed: Sequence[tuple[Grammar, bool]], separator: Grammar) -> Grammar:
    """The required members in their order, and each of the others at most once, anywhere."""
    members = [Rule(member) for member, _ in listed]
    separated = [Rule(series(separator, member)) for member in members]
    required = [at for at, (_, is_required) in enumerate(listed) if is_required]

    @cache
    def after(written: frozenset[int]) -> Grammar:
        missing = [at for at in required if at not in written]
        ways = [
            series((separated if written else members)[at], after(written | {at}))
            for at in range(len(members))
            if at not in written and at not in missing[1:]
        ]
        return Rule(one_of(*ways) if missing else Maybe(one_of(*ways))) if ways else ""

    return after(frozenset())


def scalar(kind: Json) -> Grammar:
    """A number, a boolean or null, in JSON's or Python's spelling."""
    if "enum" in kind:
        words = [json.dumps(kind["enum"][0])]
    elif kind["type"] in ("boolean", "null"):
        words = ["null"] if kind["type"] == "null" else ["true", "false"]
    else:
        return JsonValue(kind)
    return one_of(*words, *(_PYTHON_SPELLINGS[w] for w in words if w in _PYTHON_SPELLINGS))


class Schemas:
    """The parts of one tool's grammar that every spelling of values has."""

    def __init__(self, tool: Signature) -> None:
        self.tool = tool
        self.definitions: Json = tool.parameters.get("$defs", {})

    def kinds(self, schema: Json) -> list[Json]:
        """The schema's alternatives, each with one type, and with one value if it is an enum."""
        found: list[Json] = []
        for option in options(schema, self.definitions):
            if "enum" in option:
                found += map(_only, option["enum"])
            else:
                found += [option] if "type" in option else _ANY_KIND
        return found

    def name(self, text: str, banned: str, path: str = "#") -> Grammar:
        """A tool's name or a key, which a reader would end at any of the banned characters."""
        is_whole = text == text.strip() and not re.search(f"[{re.escape(banned)}\n]", text)
        if not is_whole or not 0 < len(text) <= LONGEST_NAME:
            cause = "this model's call format cannot spell such a name"
            raise self.tool.refusal(Fault("name", path, cause))
        return Literal(text)

    def arguments(self, member: Member, separator: Grammar) -> Grammar:
        objects = [kind for kind in self.kinds(self.tool.parameters) if kind["type"] == "object"]
        if not objects:
            raise self.tool.refusal(Fault("type", "#", "arguments are an object"))
        if self.tool.has_any_order:
            return _in_any_order(_declared(self.tool.parameters, "#", member), separator)
        return one_of(*(self.members(kind, "#", member, separator) for kind in objects))

    def members(self, kind: Json, path: str, member: Member, separator: Grammar) -> Grammar:
        """Their number, and what undeclared keys are called, are left to the check."""
        listed = _declared(kind, path, member)
        if (extra := kind["additionalProperties"]) is not False:
            one = member(None, extra, f"{path}/additionalProperties")
            listed.append((series(one, Many(series(separator, one))), False))
        leading = [one for one, _ in takewhile(lambda pair: not pair[1], listed)]
        if len(leading) == len(listed):
            return Maybe(_some_of(leading, separator)) if leading else ""
        (first, _), *rest = listed[len(leading) :]
        return series(
            Maybe(series(_some_of(leading, separator), separator)) if leading else "",
            first,
            *(
                series(separator, one) if is_required else Maybe(series(separator, one))
                for one, is_required in rest
            ),
        )

    def elements(
        self, kind: Json, path: str, element: Callable[[Json, str], Grammar], separator: Grammar
    ) -> Grammar:
        fewest, most = kind.get("minItems", 0), kind.get("maxItems")
        head = [element(item, f"{path}/prefixItems") for item in kind.get("prefixItems", ())]
        rest: Grammar = ""
        if kind["items"] is not False:
            item = Rule(element(kind["items"], f"{path}/items"))
            head = head or [item]
            left = None if most is None else max(0, most - len(head))
            rest = Many(series(separator, item), max(0, fewest - len(head)), left)
        for place in reversed(range(len(head[:most]))):
            more = series(separator if place else "", head[place], rest)
            rest = Rule(more if place < fewest else maybe(more))
        return "" if most == 0 else rest

    def raw_string(self, kind: Json, path: str, end: str, *without: str) -> Grammar:
        """With its end. No library can count its length and also look out for that end."""
        if "enum" in kind:
            (text,) = kind["enum"]
            if any(marker.strip() in text for marker in (end, *without)):
                cause = "a value holds this model's closing tag"
                raise self.tool.refusal(Fault("enum", path, cause))
            return series(Literal(text), end)
        if "pattern" in kind and (tree := patterns.tree_of(kind["pattern"])):
            # A reader takes whitespace or the start of a marker for the end of the value.
            risky = {"\n", *(marker.strip()[:1] or "\n" for marker in (end, *without))}
            if not any(character in each for each in regex.sets_in(tree) for character in risky):
                source = regex.source(regex.without_long_counts(tree))
                return series(Pattern(source) if source else "", end)
        return Until(end, without)


class Values(Schemas, ABC):
    """For spellings in which a value holds others, so that a schema can refer to itself."""

    def __init__(self, tool: Signature) -> None:
        super().__init__(tool)
        self._rules: dict[int, tuple[Json, Rule]] = {}
        self._unbuilt: list[tuple[Json, str, Rule]] = []
        self._is_building = False

    @abstractmethod
    def container(self, kind: Json, path: str) -> Grammar:
        """An object or an array."""

    def shared_container(self, kind: Json, path: str) -> Grammar:
        """Built once for each schema, and in turn, since references can lead arbitrarily deep."""
        if id(kind) not in self._rules:
            self._rules[id(kind)] = (kind, Rule())
            self._unbuilt.append((kind, path, self._rules[id(kind)][1]))
        if not self._is_building:
            self._is_building = True
            while self._unbuilt:
                schema, where, rule = self._unbuilt.pop()
                rule.body = self.container(schema, where)
            self._is_building = False
        return self._rules[id(kind)][1]


class LiteralValues(Values):
    """As `LiteralReader` reads them: Python, or bare keys with strings between two markers."""

    def __init__(self, tool: Signature, string: str = "") -> None:
        super().__init__(tool)
        self._opening, _, self._closing = string.partition("{value}")

    def value(self, schema: Json, path: str) -> Grammar:
        return one_of(*(self.of_kind(kind, path) for kind in self.kinds(schema)))

    def of_kind(self, kind: Json, path: str) -> Grammar:
        if kind["type"] in ("object", "array"):
            return self.shared_container(kind, path)
        return self._string(kind, path) if kind["type"] == "string" else scalar(kind)

    def _string(self, kind: Json, path: str) -> Grammar:
        if self._opening:
            return series(self._opening, self.raw_string(kind, path, self._closing))
        if "enum" in kind:
            (text,) = kind["enum"]
            is_plain = re.fullmatch(r"[\w .,:/-]*", text)
            return one_of(JsonValue({"enum": [text]}), *[Literal(f"'{text}'")] * bool(is_plain))
        # Lengths and patterns are held to in JSON's spelling, which is Python's too.
        return one_of(JsonValue(kind), *[_IN_SINGLE_QUOTES] * (kind.keys() == {"type"}))

    def container(self, kind: Json, path: str) -> Grammar:
        if kind["type"] == "array":
            return series("[", self.elements(kind, path, self.value, _COMMA), "]")
        return series("{", self.members(kind, path, self._member, _COMMA), "}")

    def _member(self, key: str | None, schema: Json, path: str) -> Grammar:
        if self._opening:
            banned = ":'\"}"
            name = any_key(banned + "{,<") if key is None else self.name(key, banned, path)
        else:
            name = self._string({"type": "string"} if key is None else _only(key), path)
        return series(name, _COLON, self.value(schema, path))


class JsonValues(Values):
    """The grammar library converts a value, unless it has to stand in the rules for any order."""

    def whole_arguments(self) -> Grammar:
        if not self.tool.has_any_order:
            return JsonValue(self.tool.parameters)
        return series("{", _INDENT, self.arguments(self._member, _JSON_COMMA), _INDENT, "}")

    def value(self, schema: Json, path: str) -> Grammar:
        if not self.tool.has_any_order:
            return JsonValue(with_definitions(schema, self.definitions))
        found = options(schema, self.definitions)
        kinds = [kind for option in found for kind in ([option] if option else _ANY_KIND)]
        return one_of(*(self._of_kind(kind, path) for kind in kinds))

    def _of_kind(self, kind: Json, path: str) -> Grammar:
        match kind.get("type"):
            case "object" | "array":
                return self.shared_container(kind, path)
            case "boolean" | "null" if "enum" not in kind:
                return one_of("true", "false") if kind["type"] == "boolean" else "null"
        return JsonValue(kind)

    def container(self, kind: Json, path: str) -> Grammar:
        if kind["type"] == "array":
            inner = self.elements(kind, path, self.value, _JSON_COMMA)
            return series("[", _INDENT, inner, _INDENT, "]")
        return series(
            "{", _INDENT, self.members(kind, path, self._member, _JSON_COMMA), _INDENT, "}"
        )

    def _member(self, key: str | None, schema: Json, path: str) -> Grammar:
        spelled = json.dumps(key, ensure_ascii=False)
        name = JsonValue({"type": "string"}) if key is None else Literal(spelled)
        return series(name, _COLON, self.value(schema, path))
