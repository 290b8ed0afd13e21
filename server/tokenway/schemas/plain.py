"""Rewrites a schema in a plain form that every grammar library reads alike.

A plain schema is `{}`, an `enum`, an `anyOf`, a `$ref` into the root's `$defs`, or one `type` with
that type's keywords. Every value that it allows is valid under the original. It allows fewer: an
object with `properties` takes no others unless the original says so.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, permutations

from tokenway.core.conversation import Json
from tokenway.schemas import scalars, soundness, strings
from tokenway.schemas.budget import Budget, OverLimit
from tokenway.schemas.keys import Keys
from tokenway.schemas.lookup import TYPE_NAMES, as_list, resolve
from tokenway.schemas.parts import Fault, Impossible, Part, Parts
from tokenway.schemas.regex import LONGEST_UNROLLED

_UNENFORCEABLE = (
    *("contains", "not", "if"),
    *("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedItems"),
    *("$dynamicRef", "$recursiveRef"),
)
_NO_DEMAND = {"not": False, "unevaluatedItems": True}
_MOST_ARRAYS = 100
"""Items can be kept unique by listing every array, if there are no more than these."""
_CONSTRAINING = frozenset(
    {"type", "enum", "const", "anyOf", "oneOf", *_UNENFORCEABLE}.union(*scalars.KEYWORDS.values())
)
KEYWORDS = _CONSTRAINING | {"$ref", "allOf"}
_OPEN_OBJECT_SIZE = 200
"""Keeping further keys apart from the declared ones takes a pass over the vocabulary."""


def simplify(
    schema: Json, budget: Budget, skip: Callable[[Fault], None], *, for_llguidance: bool = False
) -> Json:
    """Raises `Fault`. A keyword that no grammar can hold to goes to `skip`, and is left out."""
    return _Simplifier(schema, budget, skip, for_llguidance).run()


class _Simplifier:
    def __init__(
        self, root: Json, budget: Budget, skip: Callable[[Fault], None], for_llguidance: bool
    ) -> None:
        self._root = root
        self._budget = budget
        self._give_up = skip
        self._for_llguidance = for_llguidance
        self._definitions: Json = {}
        self._names: dict[object, str] = {}
        self._named: list[list[Part]] = []
        """Names go by the ids of these, so none may be freed."""
        self._paths: dict[str, str] = {}
        self._sizes: dict[str, int] = {}
        self._impossible: dict[str, Impossible] = {}
        self._exclusive: list[tuple[list[Json], str]] = []
        self._place = ("type", "#")
        """The keyword and the path last followed, for a message about a limit."""

    def run(self) -> Json:
        try:
            node = self._all([Part(self._root, "#")], 0)
            if (name := soundness.endless(self._definitions, self._impossible)) is not None:
                raise Fault("$ref", self._paths[name], "it leads back to itself without an end")
            for branches, path in self._exclusive:
                self._place = ("oneOf", path)
                if not soundness.are_apart(branches, self._definitions, self._budget):
                    cause = "a value could fit more than one branch; `anyOf` allows that"
                    self._give_up(Fault("oneOf", path, cause))
        except strings.PatternOverLimit as error:
            raise Fault("pattern", error.path, str(error)) from None
        except OverLimit as error:
            raise Fault(*self._place, str(error)) from None
        return {**node, "$defs": self._definitions} if self._definitions else node

    def _all(self, given: list[Part], depth: int) -> Json:
        """The values that fit all the parts. What a reference leads to is written once."""
        parts, steps = self._flatten(given, depth)
        self._budget.spend(max(1, len(parts)))
        if not parts:
            return {}
        if not steps:
            return self._build(Parts(parts, self._give_up), depth + 1)
        key = frozenset((id(part.schema), part.chosen) for part in parts)
        self._named.append(parts)
        if (name := self._names.get(key)) is None:
            name = self._names[key] = str(len(self._names))
            self._paths[name], before = parts[0].path, self._budget.spent
            try:
                node = self._build(Parts(parts, self._give_up), depth + steps)
                self._definitions[name] = node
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
            if part.schema is False:
                raise Impossible("false", part.path, "it allows no value")
            if part.schema is True or id(part.schema) in found:
                continue
            if not isinstance(part.schema, dict):
                parent, _, keyword = part.path.rpartition("/")
                self._give_up(Fault(keyword, parent, "a schema must be an object"))
                continue
            found[id(part.schema)] = part
            if "$ref" in part.schema and "$ref" not in part.chosen:
                self._place, reference = ("$ref", part.path), part.schema["$ref"]
                if isinstance(target := resolve(reference, self._root), dict | bool):
                    pending.append((Part(target, reference[:300]), hops + 1))
                    steps = max(steps, hops + 1)
                else:
                    self._give_up(Fault("$ref", part.path, "it does not point into the schema"))
            for _ in Parts([part], self._give_up).having("allOf"):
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
        for keyword in _UNENFORCEABLE:
            for part in parts.having(keyword):
                if keyword == "not" and part.schema["not"] in ({}, True):  # zod's `never`.
                    raise Impossible("false", part.path, "it allows no value")
                if part.schema[keyword] is not _NO_DEMAND.get(keyword, ...):
                    parts.give_up(keyword, part, "no grammar can hold to it")
        types = self._types(parts)
        self._place = ("enum", parts.path) if parts.mention(("enum",)) else self._place
        if choices := scalars.choices(parts, types, self._budget):
            return choices
        if types is None:
            types = [kind for kind, words in scalars.KEYWORDS.items() if parts.mention(words)]
        kinds = [kind for kind in types if kind != "integer" or "number" not in types]
        return _any_of([partial(self._typed, kind, parts, depth) for kind in kinds])

    def _union(self, parts: Parts, owner: Part, keyword: str, depth: int) -> Json:
        if not (count := len(owner.schema[keyword])):
            raise Impossible(keyword, owner.path, "it has no branch")
        self._place = (keyword, owner.path)
        self._budget.spend(count + count**2 // 100)
        rest = [
            part._replace(chosen=part.chosen | {keyword}) if part is owner else part
            for part in parts.parts
            if part is not owner or _CONSTRAINING.intersection(part.schema) != {keyword}
        ]
        branches = [[*rest, owner.child(keyword, place)] for place in range(count)]
        node = _any_of([partial(self._all, branch, depth) for branch in branches])
        if keyword == "oneOf" and count > 1:
            self._exclusive.append((node.get("anyOf", [node]), owner.path))
        return node

    def _types(self, parts: Parts) -> list[str] | None:
        types = None
        for part in parts.having("type"):
            named = as_list(part.schema["type"]) or [part.schema["type"]]
            if any(name not in TYPE_NAMES.values() for name in named):
                parts.give_up("type", part, "it is not a JSON type")
                continue
            named = list(dict.fromkeys([*named, *["integer"] * ("number" in named)]))
            types = [name for name in named if types is None or name in types]
            if not types:
                raise Impossible("type", part.path, "it contradicts another `type`")
        return types

    def _typed(self, kind: str, parts: Parts, depth: int) -> Json:
        match kind:
            case "object":
                return self._object(parts, depth)
            case "array":
                return self._unique(self._array(parts, depth), parts)
            case "string":
                return strings.string(parts, self._budget)
            case "integer" | "number":
                return scalars.number(kind, parts, self._budget, self._for_llguidance)
        return {"type": kind}

    def _inline(self, given: list[Part], depth: int) -> Json:
        return self._build(Parts(self._flatten(given, depth)[0], self._give_up), depth + 1)

    def _unique(self, array: Json, parts: Parts) -> Json:
        owner = next((p for p in parts.having("uniqueItems") if p.schema["uniqueItems"]), None)
        if owner is None or array.get("maxItems", 2) < 2:
            return array
        item = {} if "prefixItems" in array else array["items"]
        if "$ref" in item:
            item = self._definitions.get(soundness.name_of(item), {})
        values = item.get("enum", [])
        sizes = range(
            array.get("minItems", 0), min(array.get("maxItems", len(values)), len(values)) + 1
        )
        every = ([*each] for size in sizes for each in permutations(values, size))
        arrays = list(islice(every, _MOST_ARRAYS + 1)) if len(values) < _MOST_ARRAYS else []
        if values and not sizes:
            raise Impossible("uniqueItems", owner.path, "there are too few values for `minItems`")
        if values and 0 < len(arrays) <= _MOST_ARRAYS:
            size = (
                len(arrays) * max(map(len, arrays)) * (2 + max(len(str(v)) for v in values) // 32)
            )
            if self._budget.affords(None, size):
                self._budget.spend(size)
                return {"enum": arrays}
        parts.give_up("uniqueItems", owner, "a grammar can hold to it only among a few values")
        return array

    def _optional(self, parts: list[Part], depth: int) -> Json | None:
        """None for what has to be left out. Unless it says `false`, that is likely a mistake."""
        try:
            return self._all(parts, depth)
        except Impossible as fault:
            if fault.keyword != "false" and all(part.schema is not False for part in parts):
                self._give_up(fault)
            return None

    def _object(self, parts: Parts, depth: int) -> Json:
        for part in parts.having("unevaluatedProperties"):
            if len(parts.parts) > 1:
                parts.give_up("unevaluatedProperties", part, "it needs a schema of one piece")
        declared = {id(part): part.schema["properties"] for part in parts.having("properties")}
        required = dict.fromkeys(name for names in parts.values("required") for name in names)
        properties: Json = {}
        keys = Keys(parts, self._budget, partial(self._inline, depth=depth))
        names = dict.fromkeys(name for own in declared.values() for name in own)
        names |= dict.fromkeys([*keys.listed(), *required])
        for name in names:
            self._place = ("properties", parts.path)
            self._budget.spend(len(parts.parts) + len(name) // 32)
            applying = [applies for part in parts.parts for applies in keys.applying(part, name)]
            applying += [] if keys.allows(name) else [Part(False, parts.path)]
            value = (self._all if name in required else self._optional)(applying, depth)
            if value is not None:
                properties[name] = value
        key, further = keys.further([*names])
        is_open = further or keys.has_patterns or not any(declared.values())
        # Where a declared name is forbidden, a further key could be that one.
        extra = (
            self._optional(further, depth)
            if is_open and key and names.keys() == properties.keys()
            else None
        )
        # Any later optional property can come next, which costs a compiler their square.
        self._place = ("properties", parts.path)
        self._budget.spend(
            (len(properties) - len(required)) ** 2 // 8 + len(properties) ** 2 // 500
        )
        if extra is not None and properties:
            self._budget.spend(_OPEN_OBJECT_SIZE + sum(map(len, properties)) * 4)
        return {
            "type": "object",
            "properties": properties,
            "required": list(required),
            "additionalProperties": False if extra is None else extra,
            **({"propertyNames": key} if extra is not None and key and len(key) > 1 else {}),
            **self._property_counts(parts, len(required), len(properties), extra is not None),
        }

    def _property_counts(self, parts: Parts, required: int, declared: int, is_open: bool) -> Json:
        counts = parts.counts("Properties")
        fewest, most = counts.get("minProperties", 0), counts.get("maxProperties")
        if most is not None and most < required:
            raise Impossible("maxProperties", parts.path, "more properties are required")
        if fewest > declared + is_open:  # A grammar cannot keep two further keys from being equal.
            cause = "it asks for more properties than are declared"
            parts.give_up("minProperties", next(parts.having("minProperties")), cause)
            fewest = 0
        if fewest <= required:
            counts.pop("minProperties", None)
        if most is not None and most >= declared and not is_open:
            del counts["maxProperties"]
        self._budget.spend(declared * min(declared, max(counts.values(), default=0)))
        if not self._for_llguidance or required == declared:
            return counts
        for keyword in counts:
            cause = "this engine cannot count optional properties"
            parts.give_up(keyword, next(parts.having(keyword)), cause)
        return {}

    def _array(self, parts: Parts, depth: int) -> Json:
        heads: dict[int, str] = {id(part): "prefixItems" for part in parts.having("prefixItems")}
        # Older drafts call `prefixItems` and `items` by the names `items` and `additionalItems`.
        heads |= {id(p): "items" for p in parts.having("items") if type(p.schema["items"]) is list}

        def at(place: int) -> list[Part]:
            found = []
            for part in parts.parts:
                head = heads.get(id(part))
                tail = "additionalItems" if head == "items" else "items"
                if head and place < len(part.schema[head]):
                    found.append(part.child(head, place))
                elif tail in part.schema:
                    found.append(part.child(tail))
            return found

        counts = parts.counts("Items")
        fewest, most = counts.get("minItems", 0), counts.get("maxItems")
        length = max(
            (len(p.schema[heads[id(p)]]) for p in parts.parts if id(p) in heads), default=0
        )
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


def _any_of(branches: Sequence[Callable[[], Json]]) -> Json:
    nodes, faults = [], []
    for branch in branches:
        try:
            nodes.append(branch())
        except Impossible as fault:
            faults.append(fault)
    if faults and not nodes:
        raise faults[0]
    return {"anyOf": nodes} if len(nodes) > 1 else nodes[0] if nodes else {}
