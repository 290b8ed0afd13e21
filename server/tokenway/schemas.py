"""What tokenway needs to know of a JSON Schema: its types, and whether it can be enforced."""

from collections.abc import Iterator
from typing import Any

from tokenway.conversation import Json

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# xgrammar accepts these and then ignores them.
_UNENFORCED = frozenset(
    {"multipleOf", "uniqueItems", "contains", "not", "if", "propertyNames", "$dynamicRef"}
    | {"dependentRequired", "dependentSchemas", "dependencies", "patternProperties"}
)
_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_MAPS = ("properties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalProperties")


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _resolve(reference: Any, root: Json) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = as_object(target).get(key)
    return target


def alternatives(schema: Any, root: Json) -> list[Json]:
    """The plain schemas behind references and unions."""
    found: list[Json] = []
    seen: set[int] = set()
    pending = [schema]
    while pending:
        current = pending.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        node = as_object(current)
        branches = [b for key in ("anyOf", "oneOf", "allOf") for b in as_list(node.get(key))]
        if "$ref" in node:
            branches.append(_resolve(node["$ref"], root))
        if branches:
            pending += reversed(branches)
        else:
            found.append(node)
    return found


def types_of(schema: Any, root: Json) -> set[str]:
    """The JSON types that the schema names; empty if it names none."""
    types: set[str] = set()
    for node in alternatives(schema, root):
        named = node.get("type")
        types.update(name for name in as_list(named) or [named] if isinstance(name, str))
        if named is None:
            values = [node["const"]] if "const" in node else as_list(node.get("enum"))
            types.update(_TYPES[type(value)] for value in values)
    return types


def _nodes(schema: Any) -> Iterator[Any]:
    yield schema
    node = as_object(schema)
    children = [child for key in _MAPS for child in as_object(node.get(key)).values()]
    children += [child for key in _LISTS for child in as_list(node.get(key))]
    for child in children + [node[key] for key in _SINGLES if key in node]:
        yield from _nodes(child)


def unsupported_feature(schema: Json) -> str | None:
    """Why a grammar could not guarantee this schema, if it could not."""
    for node in _nodes(schema):
        if isinstance(node, bool):
            continue
        if not isinstance(node, dict):
            return "a subschema is not an object"
        if keywords := sorted(k for k in _UNENFORCED & node.keys() if node[k] is not False):
            return f"`{keywords[0]}` is not supported"
        named = node.get("type", "object")
        if any(name not in _TYPES.values() for name in as_list(named) or [named]):
            return f"{named!r} is not a JSON type"
        if "$ref" in node and not isinstance(_resolve(node["$ref"], schema), dict | bool):
            return f"`$ref` {node['$ref']!r} does not point into the schema"
        if len(as_list(node.get("allOf"))) > 1:
            return "`allOf` with several schemas is not supported"
        if named == "string" and node.get("format", "date") not in _FORMATS:
            return f"the string format {node['format']!r} is not supported"
        if node.keys() & {"pattern", "format"} and node.keys() & {"minLength", "maxLength"}:
            return "a length limit beside `pattern` or `format` is not supported"
    return None
