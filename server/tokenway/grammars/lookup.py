"""Reads a schema as the client wrote it, without trusting its shape or its size."""

from typing import Any
from urllib.parse import unquote

from tokenway.core.conversation import Json

TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_ALTERNATIVES = 5000
"""Parsers ask between two tokens, also of schemas that no grammar has been built from."""


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def has_type(value: Any, types: list[str]) -> bool:
    if type(value) is int or (type(value) is float and value.is_integer()):
        return "integer" in types or "number" in types
    return TYPE_NAMES[type(value)] in types


def resolve(reference: Any, root: Json) -> Any:
    """What a `$ref` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            is_index = step.isdecimal() and len(step) < 10 and int(step) < len(target)
            target = target[int(step)] if is_index else None
        else:
            target = as_object(target).get(step.replace("~1", "/").replace("~0", "~"))
    return target


def alternatives(schema: Any, root: Json, keyword: str) -> list[Json]:
    """The schemas behind references and unions, as far as one that has the keyword."""
    found: list[Json] = []
    seen: set[int] = set()
    pending = [schema]
    while pending and len(seen) < _MOST_ALTERNATIVES:
        current = pending.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        node = as_object(current)
        branches = [b for key in ("anyOf", "oneOf", "allOf") for b in as_list(node.get(key))]
        if "$ref" in node:
            branches.append(resolve(node["$ref"], root))
        if branches and keyword not in node:
            pending += reversed(branches)
        else:
            found.append(node)
    return found


def types_of(schema: Any, root: Json) -> set[str]:
    """The JSON types that the schema names; empty if it names none."""
    types: set[str] = set()
    for node in alternatives(schema, root, "type"):
        named = node.get("type")
        types.update(name for name in as_list(named) or [named] if isinstance(name, str))
        if named is None:
            values = [node["const"]] if "const" in node else as_list(node.get("enum"))
            types.update(TYPE_NAMES[type(value)] for value in values)
    return types
