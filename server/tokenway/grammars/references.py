"""Follows the references of a plain schema."""

from collections.abc import Collection, Iterator

from tokenway.core.conversation import Json


def name_of(reference: Json) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def options(node: Json, definitions: Json) -> list[Json]:
    """The nodes behind references and unions."""
    found, seen, pending = [], set(), [node]
    while pending:
        current = pending.pop()
        if "anyOf" in current:
            pending += reversed(current["anyOf"])
        elif "$ref" not in current:
            found.append(current)
        elif current["$ref"] not in seen:
            seen.add(current["$ref"])
            pending.append(definitions[name_of(current)])
    return found


def with_definitions(node: Json, definitions: Json) -> Json:
    """The node as a schema of its own."""
    needed: Json = {}
    pending = [node]
    while pending:
        for name in _references(pending.pop()):
            if name not in needed:
                needed[name] = definitions[name]
                pending.append(needed[name])
    return {**node, "$defs": needed} if needed else node


def endless(definitions: Json, impossible: Collection[str]) -> str | None:
    """A definition under which a model could get stuck, if there is one."""
    for holds in (_can_start, _can_end):
        proven: set[str] = set()
        while len(proven) < len(definitions):
            before = len(proven)
            for name, node in definitions.items():
                if name not in proven and holds(node, proven):
                    proven.add(name)
            if len(proven) == before:
                return next(name for name in definitions if name not in proven)
    # One that proved impossible can have been referred to while it was still being read.
    used = (name for node in definitions.values() for name in _references(node))
    return next((name for name in used if name in impossible), None)


def _references(node: Json) -> Iterator[str]:
    if "$ref" in node:
        yield name_of(node)
    inner = [
        *node.get("anyOf", ()),
        *node.get("prefixItems", ()),
        *node.get("properties", {}).values(),
    ]
    for each in filter(None, (*inner, node.get("items"), node.get("additionalProperties"))):
        yield from _references(each)


def _can_start(node: Json, proven: set[str]) -> bool:
    """Whether no branch leads back to the node before a character has been written."""
    if "$ref" in node:
        return name_of(node) in proven
    return all(_can_start(branch, proven) for branch in node.get("anyOf", ()))


def _can_end(node: Json, proven: set[str]) -> bool:
    def can_end(child: Json | bool) -> bool:
        return isinstance(child, dict) and _can_end(child, proven)

    if "$ref" in node:
        return name_of(node) in proven
    if "anyOf" in node:
        return any(map(can_end, node["anyOf"]))
    if node.get("type") == "object":
        ending = {name for name, value in node["properties"].items() if can_end(value)}
        enough = len(ending) + can_end(node["additionalProperties"]) >= node.get("minProperties", 0)
        return enough and ending.issuperset(node["required"])
    if node.get("type") == "array":
        items = [*node.get("prefixItems", ()), node["items"]]
        return all(map(can_end, items[: node.get("minItems", 0)]))
    return True
