"""Rewrites a schema in a plain form that every grammar library reads alike.

A plain schema is `{}`, an `enum` of scalars, an `anyOf`, a `$ref` into the root's `$defs`, or one
`type` with some of that type's keywords. It allows every value that the original does, except that
an object with `properties` takes no others unless the original mentions them. It may allow more,
which is why a finished value is checked against the original.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice, permutations
from typing import Any

from tokenway.core.conversation import Json
from tokenway.grammars.budget import Budget, OverLimit
from tokenway.grammars.lookup import TYPE_NAMES
from tokenway.grammars.parts import (
    CONDITIONS,
    LARGEST_EXACT,
    Keys,
    Part,
    Parts,
    allowed_values,
    plain_integer,
    plain_number,
    plain_string,
    schema_of,
)
from tokenway.grammars.regex import LONGEST_UNROLLED
from tokenway.grammars.schema import Fault, Impossible, Schema

_BY_TYPE = {
    "object": (
        *("properties", "required", "additionalProperties", "unevaluatedProperties"),
        *("minProperties", "maxProperties", "propertyNames", "patternProperties"),
    ),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
}
_CONSTRAINING = frozenset(
    {
        *("type", "enum", "const", "anyOf", "oneOf", "not", *CONDITIONS),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    }.union(*_BY_TYPE.values())
)
_MOST_ARRAYS = 100
"""Items can be kept unique by listing every array, if there are no more than these."""
_OPEN_OBJECT_SIZE = 200
"""Keeping further keys apart from the declared ones takes a pass over the vocabulary."""
_DEEPEST_INLINE = 8
"""What lies deeper becomes a definition, since vLLM refuses JSON that is nested 64 deep."""


def simplify(schema: Schema, budget: Budget) -> Json:
    """Raises `Fault`."""
    return _Simplifier(schema, budget).run()


def each_subschema(node: Json, change: Callable[[Json], Json]) -> Json:
    """A copy of a plain schema, with `change` applied to every node, from the inside out."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        return each_subschema(value, change) if isinstance(value, dict) else value

    found = dict(node)
    for keyword in node.keys() & {"anyOf", "items", "prefixItems", "additionalProperties"}:
        found[keyword] = changed(node[keyword])
    for keyword in node.keys() & {"properties", "$defs"}:
        found[keyword] = {name: changed(own) for name, own in node[keyword].items()}
    return change(found)


def keywords_in(node: Json) -> set[str]:
    """Of a plain schema, at any depth."""
    found: set[str] = set()

    def noted(each: Json) -> Json:
        found.update(each)
        return each

    each_subschema(node, noted)
    return found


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
            pending.append(definitions[_name_of(current)])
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


class _Simplifier:
    def __init__(self, schema: Schema, budget: Budget) -> None:
        self._targets = list(map(Part, schema.definitions, schema.paths))
        self._budget = budget
        self._definitions: Json = {}
        self._names: dict[object, str] = {}
        self._named: list[list[Part]] = []
        """Names go by the ids of these, so none may be freed."""
        self._paths: dict[str, str] = {}
        self._sizes: dict[str, int] = {}
        self._impossible: dict[str, Impossible] = {}
        self._place = ("type", "#")
        """The keyword and the path last followed, for a message about a limit."""

    def run(self) -> Json:
        try:
            node = self._all(self._targets[:1], 0)
        except OverLimit as error:
            raise Fault(*self._place, str(error)) from None
        if (name := _endless(self._definitions, self._impossible)) is not None:
            raise Fault("$ref", self._paths[name], "it leads back to itself without an end")
        return {**node, "$defs": self._definitions} if self._definitions else node

    def _all(self, given: list[Part], depth: int) -> Json:
        """The values that fit all the parts. What a reference leads to is written once."""
        parts, steps = self._flatten(given, depth)
        self._budget.spend(max(1, len(parts)))
        if not parts:
            return {}
        if not steps and (depth + 1) % _DEEPEST_INLINE:
            return self._build(Parts(parts), depth + 1)
        key = frozenset((id(part.schema), part.chosen) for part in parts)
        self._named.append(parts)
        if (name := self._names.get(key)) is None:
            name = self._names[key] = str(len(self._names))
            self._paths[name], before = parts[0].path, self._budget.spent
            try:
                self._definitions[name] = self._build(Parts(parts), depth + (steps or 1))
            except Impossible as error:
                self._impossible[name] = error
            self._sizes[name] = self._budget.spent - before
        else:
            self._budget.spend(self._sizes.get(name, 0))
        if name in self._impossible:
            raise self._impossible[name]
        return {"$ref": f"#/$defs/{name}"}

    def _flatten(self, given: list[Part], depth: int) -> tuple[list[Part], int]:
        """Follows `$ref` and `allOf`. Also returns the number of references followed."""
        found: dict[int, Part] = {}
        pending, steps = [(part, 0) for part in reversed(given)], 0
        while pending:
            part, hops = pending.pop()
            self._budget.check_depth(depth + hops)
            if part.schema is True or id(part.schema) in found:
                continue
            # zod writes its `never` as a `not`.
            if part.schema is False or part.schema.get("not") in ({}, True):
                raise Impossible("false", part.path, "it allows no value")
            found[id(part.schema)] = part
            if "$ref" in part.schema and "$ref" not in part.chosen:
                self._place = ("$ref", part.path)
                pending.append((self._targets[int(_name_of(part.schema))], hops + 1))
                steps = max(steps, hops + 1)
            if "allOf" in part.schema and "allOf" not in part.chosen:
                self._budget.spend(count := len(part.schema["allOf"]))
                pending += [(part.child("allOf", place), hops) for place in reversed(range(count))]
        followed = frozenset({"$ref", "allOf"})
        return [
            part._replace(chosen=part.chosen | followed)
            for part in found.values()
            if not _CONSTRAINING.isdisjoint(part.schema)
        ], steps

    def _build(self, parts: Parts, depth: int) -> Json:
        for keyword in ("anyOf", "oneOf"):
            for part in parts.having(keyword):
                return self._union(parts, part, keyword, depth)
        types = _types(parts)
        self._place = ("enum", parts.path) if parts.mention(("enum",)) else self._place
        if values := allowed_values(parts, types, self._budget):
            return self._listed(values, parts.path, depth)
        if types is None:  # A keyword of one type says nothing against the others.
            if not any(map(parts.mention, _BY_TYPE.values())):
                return {}
            types = ["object"] if parts.mention(("properties",)) else [*TYPE_NAMES.values()]
        kinds = [kind for kind in types if kind != "integer" or "number" not in types]
        return _any_of([partial(self._typed, kind, parts, depth) for kind in kinds])

    def _union(self, parts: Parts, owner: Part, keyword: str, depth: int) -> Json:
        if owner.schema[keyword] == [False]:
            raise Impossible(keyword, owner.path, "it has no branch")
        self._place, count = (keyword, owner.path), len(owner.schema[keyword])
        self._budget.spend(count + count**2 // 100)
        is_needed = parts.mention(("unevaluatedProperties",))
        rest = [
            part._replace(chosen=part.chosen | {keyword}) if part is owner else part
            for part in parts.parts
            if part is not owner
            or is_needed
            or _CONSTRAINING.intersection(part.schema) != {keyword}
        ]
        branches = [[*rest, owner.child(keyword, place)] for place in range(count)]
        return _any_of([partial(self._all, branch, depth) for branch in branches])

    def _listed(self, values: list[Any], path: str, depth: int) -> Json:
        """A library would fix the spacing of a list or an object, and round a large integer."""
        exact, nodes = [], []
        for value in values:
            if isinstance(value, list | dict):
                nodes.append(self._all([Part(schema_of(value), path)], depth))
            elif type(value) is int and abs(value) > LARGEST_EXACT:
                nodes += [{"type": "integer"}] * ({"type": "integer"} not in nodes)
            else:
                exact.append(value)
        return _union_of([{"enum": exact}, *nodes] if exact else nodes)

    def _typed(self, kind: str, parts: Parts, depth: int) -> Json:
        match kind:
            case "object":
                return self._object(parts, depth)
            case "array":
                return self._unique(self._array(parts, depth), parts, depth)
            case "string":
                return plain_string(parts, self._budget)
            case "integer":
                return plain_integer(parts, self._budget)
            case "number":
                return plain_number(parts)
        return {"type": kind}

    def _inline(self, given: list[Part], depth: int) -> Json:
        return self._build(Parts(self._flatten(given, depth)[0]), depth + 1)

    def _optional(self, parts: list[Part], depth: int) -> Json | None:
        """None for what no value fits, and so has to be left out."""
        try:
            return self._all(parts, depth)
        except Impossible:
            return None

    def _object(self, parts: Parts, depth: int) -> Json:
        required = dict.fromkeys(name for names in parts.values("required") for name in names)
        declared = dict.fromkeys(name for own in parts.values("properties") for name in own)
        keys = Keys(parts, self._budget, partial(self._inline, depth=depth))
        names = [*(declared | dict.fromkeys(keys.listed()) | required)]
        properties: Json = {}
        for name in names:
            self._place = ("properties", parts.path)
            value = (self._all if name in required else self._optional)(keys.applying(name), depth)
            if value is not None:
                properties[name] = value
        counts = parts.counts("Properties")
        must_be_open = counts.get("minProperties", 0) > len(properties)
        kinds = keys.further([*declared], must_be_open=must_be_open)
        further = [self._optional(kind, depth) for kind in kinds]
        values = [value for value in further if value is not None]
        # Any later optional property can come next, which costs a compiler their square.
        self._place = ("properties", parts.path)
        self._budget.spend(
            (len(properties) - len(required)) ** 2 // 8 + len(properties) ** 2 // 500
        )
        node: Json = {"type": "object", "properties": properties, "required": list(required)}
        node["additionalProperties"] = _union_of(values) if values else False
        if values:
            self._budget.spend(bool(properties) * _OPEN_OBJECT_SIZE + sum(map(len, properties)) * 4)
            is_by_pattern = keys.has_one_pattern and values == further[:1]
            if len(key := keys.further_key(names, is_by_pattern=is_by_pattern)) > 1:
                node["propertyNames"] = key
        return node | self._property_counts(counts, node, parts.path)

    def _property_counts(self, counts: Json, node: Json, path: str) -> Json:
        """Those that the declared and the required keys do not already see to."""
        required, declared = len(node["required"]), len(node["properties"])
        is_open = node["additionalProperties"] is not False
        fewest, most = counts.get("minProperties", 0), counts.get("maxProperties")
        if most is not None and most < required:
            raise Impossible("maxProperties", path, "more properties are required")
        if fewest > declared and not is_open:
            raise Impossible("minProperties", path, "it asks for more properties than are allowed")
        kept = {"minProperties": fewest} if fewest > required else {}
        if most is not None and (most < declared or is_open):
            kept["maxProperties"] = most
        self._budget.spend(declared * min(declared, max(kept.values(), default=0)))
        return kept

    def _array(self, parts: Parts, depth: int) -> Json:
        def at(place: int) -> list[Part]:
            found = []
            for part in parts.parts:
                if place < len(part.schema.get("prefixItems", ())):
                    found.append(part.child("prefixItems", place))
                elif "items" in part.schema:
                    found.append(part.child("items"))
            return found

        counts = parts.counts("Items")
        fewest, most = counts.get("minItems", 0), counts.get("maxItems")
        length = max(map(len, parts.values("prefixItems")), default=0)
        self._budget.spend(min(most or fewest, LONGEST_UNROLLED) // 2)
        items: list[Json] = []
        for place in range(length + 1):
            self._place = ("items", parts.path)
            read = self._all if place < fewest else self._optional
            if place == most or (item := read(at(place), depth)) is None:
                most = place
                break
            items.append(item)
        node = {"type": "array", **counts, **({} if most is None else {"maxItems": most})}
        rest = items.pop() if len(items) > length else False
        return node | ({"prefixItems": items} if items else {}) | {"items": rest}

    def _unique(self, array: Json, parts: Parts, depth: int) -> Json:
        item = {} if "prefixItems" in array else array["items"] or {}
        if "$ref" in item:
            item = self._definitions.get(_name_of(item), {})
        if not (any(parts.values("uniqueItems")) and (values := item.get("enum"))):
            return array
        most = min(array.get("maxItems", len(values)), len(values))
        if not (sizes := range(array.get("minItems", 0), most + 1)):
            raise Impossible("uniqueItems", parts.path, "there are too few values for `minItems`")
        every = ([*each] for size in sizes for each in permutations(values, size))
        arrays = list(islice(every, _MOST_ARRAYS + 1)) if len(values) < _MOST_ARRAYS else []
        size = 4 * len(arrays) * most * (2 + max(len(str(value)) for value in values) // 32)
        if 0 < len(arrays) <= _MOST_ARRAYS and self._budget.affords(None, size):
            return self._listed(arrays, parts.path, depth)
        return array | {"maxItems": most}


def _types(parts: Parts) -> list[str] | None:
    types = None
    for part in parts.having("type"):
        named = [*part.schema["type"], *["integer"] * ("number" in part.schema["type"])]
        types = [name for name in dict.fromkeys(named) if types is None or name in types]
        if not types:
            raise Impossible("type", part.path, "it contradicts another `type`")
    return types


def _union_of(nodes: list[Json]) -> Json:
    return {} if {} in nodes else {"anyOf": nodes} if len(nodes) > 1 else nodes[0]


def _any_of(branches: Sequence[Callable[[], Json]]) -> Json:
    nodes, faults = [], []
    for branch in branches:
        try:
            nodes.append(branch())
        except Impossible as fault:
            faults.append(fault)
    if not nodes:
        raise faults[0]
    return _union_of(nodes)


def _name_of(reference: Json) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def _endless(definitions: Json, impossible: Collection[str]) -> str | None:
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
        yield _name_of(node)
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
        return _name_of(node) in proven
    return all(_can_start(branch, proven) for branch in node.get("anyOf", ()))


def _can_end(node: Json, proven: set[str]) -> bool:
    def can_end(child: Json | bool) -> bool:
        return isinstance(child, dict) and _can_end(child, proven)

    if "$ref" in node:
        return _name_of(node) in proven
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
