"""Gives a type to a value that is written bare, by the tool's schema."""

from collections.abc import Collection
from dataclasses import dataclass
from json.encoder import encode_basestring
from typing import Any, Self

from tokenway.core.conversation import Json
from tokenway.parsers.literals import PYTHON_WORDS, to_json
from tokenway.parsers.scanner import Ended, Reading
from tokenway.parsers.tools import ToolParser
from tokenway.schemas.lookup import alternatives, as_list, as_object, types_of

_TYPES_BY_START = {
    "{": "object",
    "[": "array",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
    '"': "string",
    **dict.fromkeys("-0123456789", "number"),
}
_WORDS = {*PYTHON_WORDS, *PYTHON_WORDS.values()}
_LONGEST_WORD = max(map(len, _WORDS))


@dataclass(frozen=True, slots=True)
class Place:
    """A value's place in a tool's parameters, as the client wrote them."""

    schema: Any
    root: Json

    @classmethod
    def of(cls, parser: ToolParser, name: str) -> Self:
        root = (parser.tools[name].parameters if name in parser.tools else None) or {}
        return cls(root, root)

    @property
    def types(self) -> set[str]:
        return types_of(self.schema, self.root)

    def member(self, key: str) -> "Place":
        objects = alternatives(self.schema, self.root, "properties")
        declared = [as_object(schema.get("properties")).get(key) for schema in objects]
        further = [schema.get("additionalProperties") for schema in objects]
        return Place({"anyOf": declared if any(declared) else further}, self.root)

    def element(self, index: int) -> "Place":
        found = []
        for schema in alternatives(self.schema, self.root, "items"):
            first = as_list(schema.get("prefixItems")) or as_list(schema.get("items"))
            found.append(first[index] if index < len(first) else schema.get("items"))
        return Place({"anyOf": found}, self.root)


def write_key(parser: ToolParser, key: str, *, is_first: bool) -> None:
    key = encode_basestring(parser.out.vocabulary.from_symbols(key))
    parser.arguments(f"{'{' if is_first else ', '}{key}: ")


def write_typed(parser: ToolParser, text: str, types: Collection[str]) -> None:
    """Text that should have been another type and is not arrives as a string."""
    may_be_text = not types or "string" in types
    if (value := to_json(text, parser.out.vocabulary)) is not None:
        kinds = {_TYPES_BY_START[value[0]], *["integer"] * value.lstrip("-").isdigit()}
        if not may_be_text or (value[0] != '"' and (not types or not kinds.isdisjoint(types))):
            parser.arguments(value)
            return
    if not may_be_text:
        parser.out.flag("tool_arguments")
    parser.arguments(encode_basestring(text))


def _is_surely_text(start: str, types: Collection[str]) -> bool:
    if types and "string" not in types:
        return False
    if not (start := start.strip()) or any(word.startswith(start) for word in _WORDS):
        return False
    kind = _TYPES_BY_START.get(start[0])
    if kind not in ("object", "array", "number"):
        return True
    return bool(types) and kind not in types and not (kind == "number" and "integer" in types)


def read_value(parser: ToolParser, ends: Collection[str], types: Collection[str]) -> Reading[None]:
    """Reads up to one of the ends. A string streams; another value is checked once it is whole."""
    held: list[str] = []
    length, is_text = 0, set(types) == {"string"}

    def receive(text: str) -> None:
        nonlocal length, is_text
        text = parser.out.vocabulary.from_symbols(text)
        if not is_text:
            held.append(text)
            was_short, length = length <= _LONGEST_WORD, length + len(text)
            if not was_short or length <= _LONGEST_WORD:
                return
            if not (is_text := _is_surely_text(text := "".join(held), types)):
                return
            parser.arguments('"')
        parser.arguments(encode_basestring(text)[1:-1])

    parser.arguments('"' if is_text else "")
    try:
        yield from parser.until(*ends, into=receive, consume=False)
    except Ended:
        parser.arguments("" if is_text else "".join(held))
        raise
    if is_text:
        parser.arguments('"')
    else:
        write_typed(parser, "".join(held), types)
