"""What can be told of a plain schema only once all of it is known."""

from collections.abc import Callable, Collection
from itertools import permutations

from tokenway.core.conversation import Json
from tokenway.schemas.budget import Budget
from tokenway.schemas.scalars import identity, type_of

_DEEPEST_COMPARISON = 3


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
    return next((name for name in impossible if _refers_to(definitions, name)), None)


def _refers_to(value: object, name: str) -> bool:
    if isinstance(value, dict) and "enum" not in value:
        if value.get("$ref") == f"#/$defs/{name}":
            return True
        value = list(value.values())
    return isinstance(value, list) and any(_refers_to(item, name) for item in value)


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


def are_apart(branches: list[Json], definitions: Json, budget: Budget) -> bool:
    """Whether no value that one branch allows can be valid under another. In doubt, no."""
    if all("enum" in branch for branch in branches):
        values = [identity(value) for branch in branches for value in branch["enum"]]
        return len(set(values)) == len(values)
    steps = 0

    def misses(own: Json, other: Json, depth: int) -> bool:
        nonlocal steps
        for left in options(own, definitions):
            for right in options(other, definitions):
                steps += 1 + len(left.get("enum", ())) + len(right.get("enum", ()))
                budget.spend(steps // 8)
                steps %= 8
                inner = None if depth == 0 else lambda a, b: misses(a, b, depth - 1)
                if not _misses(left, right, inner):
                    return False
        return True

    return all(misses(own, other, _DEEPEST_COMPARISON) for own, other in permutations(branches, 2))


def _misses(own: Json, other: Json, inner: Callable[[Json, Json], bool] | None) -> bool:
    if "enum" in own and "enum" in other:
        return {*map(identity, own["enum"])}.isdisjoint(map(identity, other["enum"]))
    if not own or not other:
        return False
    if _kinds(own).isdisjoint(_kinds(other)):
        return True
    if "minimum" in own and "minimum" in other:
        return bool(own["maximum"] < other["minimum"] or other["maximum"] < own["minimum"])
    if not own.get("type") == other.get("type") == "object" or inner is None:
        return False
    ours, theirs = own["properties"], other["properties"]
    if own["additionalProperties"] is False and not ours.keys() >= {*other["required"]}:
        return True
    return any(inner(ours[name], theirs[name]) for name in own["required"] if name in theirs)


def _kinds(node: Json) -> set[str]:
    kinds = {type_of(value) for value in node["enum"]} if "enum" in node else {node["type"]}
    return {"number" if kind == "integer" else kind for kind in kinds}
