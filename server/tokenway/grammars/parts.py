"""The subschemas that all apply to one value, and the keys and scalars that they allow together."""

import json
import math
from collections.abc import Callable, Collection
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

from tokenway.core.conversation import Json
from tokenway.grammars import patterns, regex
from tokenway.grammars.budget import Budget
from tokenway.grammars.lookup import has_type
from tokenway.grammars.regex import LARGEST_COUNT
from tokenway.grammars.schema import FORMATS, Impossible, below

CONDITIONS = ("if", "dependentSchemas", "dependentRequired")
"""These can bring in keys that the rest of the schema does not declare."""
_ANY_KEY = {"type": "string"}

LARGEST_EXACT = 2**53
"""Grammar libraries read a schema's numbers as doubles."""
_CHEAP = 1500
"""What a pattern may cost with a length written into it: about 16 letters, or 128 digits."""


class Part(NamedTuple):
    schema: Any
    path: str
    """A JSON pointer."""
    chosen: frozenset[str] = frozenset()
    """Its unions of which one branch is already among the parts."""

    def child(self, *steps: str | int) -> "Part":
        schema = self.schema
        for step in steps:
            schema = schema[step]
        return Part(schema, below(self.path, *steps))


class Parts:
    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.path = parts[0].path

    def having(self, keyword: str) -> list[Part]:
        return [p for p in self.parts if keyword in p.schema and keyword not in p.chosen]

    def values(self, keyword: str) -> list[Any]:
        return [part.schema[keyword] for part in self.having(keyword)]

    def children(self, keyword: str) -> list[Part]:
        return [part.child(keyword) for part in self.having(keyword)]

    def mention(self, keywords: Collection[str]) -> bool:
        return any(keyword in part.schema for part in self.parts for keyword in keywords)

    def counts(self, noun: str) -> Json:
        """The tightest `minLength` and `maxLength`, say, where they limit anything."""
        low, high = f"min{noun}", f"max{noun}"
        fewest, most = max(self.values(low), default=0), min(self.values(high), default=None)
        if most is not None and fewest > most:
            raise Impossible(low, self.path, f"it is above `{high}`")
        if fewest > LARGEST_COUNT:
            raise Impossible(low, self.path, "no reply can be so long")
        counts = {low: fewest} if fewest else {}
        return counts if most is None or most > LARGEST_COUNT else counts | {high: most}


class Keys:
    """Which keys an object may have, and which subschemas apply to the value of each.

    `plain` gives the plain form of some parts, with no reference at its top.
    """

    def __init__(self, parts: Parts, budget: Budget, plain: Callable[[list[Part]], Json]) -> None:
        self._parts = parts
        self._budget = budget
        self._plain = plain
        self._names = parts.children("propertyNames")
        self._patterns = [
            (part, pattern)
            for part in parts.having("patternProperties")
            for pattern in part.schema["patternProperties"]
        ]
        self._unevaluated = parts.children("unevaluatedProperties")
        # Branches that the grammar does not follow may evaluate more keys.
        self._is_unsure = parts.mention(CONDITIONS) or (
            bool(self._unevaluated) and parts.mention(("anyOf",))
        )

    def _fitting(self, *more: Json) -> Json | None:
        given = [Part(schema, self._parts.path) for schema in ({"type": ["string"]}, *more)]
        try:
            return self._plain([*self._names, *given])
        except Impossible:
            return None

    def listed(self) -> list[str]:
        """The keys, where there can only be some."""
        return (self._fitting() or {}).get("enum", []) if self._names else []

    def applying(self, name: str) -> list[Part]:
        """The schemas for the value of a key that is known."""
        if self._names and self._fitting({"const": name}) is None:
            return [Part(False, self._parts.path)]
        self._budget.spend(len(self._parts.parts) + len(self._patterns) // 8 + len(name) // 32)
        found = [each for part in self._parts.parts for each in self._applying(part, name)]
        return found or ([] if self._is_unsure else self._unevaluated)

    def _applying(self, part: Part, name: str) -> list[Part]:
        found = (
            [part.child("properties", name)] if name in part.schema.get("properties", ()) else []
        )
        for pattern in part.schema.get("patternProperties", ()):
            if (is_match := patterns.matches(pattern, name, self._budget)) is None:
                found.append(Part(True, part.path))
            elif is_match:
                found.append(part.child("patternProperties", pattern))
        if found or "additionalProperties" not in part.schema:
            return found
        return [part.child("additionalProperties")]

    def further(self, names: list[str], *, must_be_open: bool) -> list[list[Part]]:
        """For each kind of undeclared key, the schemas of its value. Empty if it takes none."""
        parts = self._parts
        if self._names and "enum" in (self._fitting() or {"enum": []}):
            return []
        others = parts.having("additionalProperties")
        plain = [part for part in others if "patternProperties" not in part.schema]
        always = [part.child("additionalProperties") for part in plain]
        kinds = [[*always, part.child("patternProperties", key)] for part, key in self._patterns]
        rest = parts.children("additionalProperties") or (
            [] if self._is_unsure else self._unevaluated
        )
        is_silent = bool(names or kinds) and not (rest or self._names or self._is_unsure)
        return kinds if is_silent and not must_be_open else [*kinds, rest]

    def further_key(self, names: list[str], *, is_by_pattern: bool) -> Json:
        """What an undeclared key is held to. A library would hold a declared one to it too."""
        demands = [{"pattern": self._patterns[0][1]}] if is_by_pattern else []
        if not (self._names or demands):
            return _ANY_KEY
        key = self._fitting(*demands) or {}
        if key.get("type") != "string" or (names and "pattern" not in key):
            return _ANY_KEY
        found = (patterns.matches(key["pattern"], name, self._budget) for name in names)
        return key if all(is_match is False for is_match in found) else _ANY_KEY

    @property
    def has_one_pattern(self) -> bool:
        return len(self._patterns) == 1


def plain_string(parts: Parts, budget: Budget) -> Json:
    """Of several patterns and formats, it holds to the first."""
    counts = parts.counts("Length")
    trees = [patterns.tree_of(source) for source in parts.values("pattern")]
    trees += [_format(name) for name in parts.values("format") if name in FORMATS]
    if (tree := next(filter(None, trees), None)) is None:
        return {"type": "string", **counts}
    fewest, most = counts.get("minLength", 0), counts.get("maxLength", math.inf)
    shortest, longest = regex.lengths(tree)
    if shortest > most or longest < fewest:
        raise Impossible("pattern", parts.path, "it matches no string of that length")
    fitted = regex.within(tree, fewest, most)
    if fitted and (cost := regex.cost(fitted)) <= _CHEAP and budget.affords(fitted, cost):
        tree, counts = fitted, {}
    budget.spend_once(tree, regex.cost(tree))
    return {"type": "string", "pattern": patterns.anchored(tree), **counts}


@cache
def _format(name: str) -> regex.Regex:
    return regex.parse(FORMATS[name], anchored=True)


def _exact(number: float) -> Fraction:
    return Fraction(repr(number))


def _is_within_bounds(value: Fraction, parts: Parts) -> bool:
    return (
        all(value >= _exact(bound) for bound in parts.values("minimum"))
        and all(value > _exact(bound) for bound in parts.values("exclusiveMinimum"))
        and all(value <= _exact(bound) for bound in parts.values("maximum"))
        and all(value < _exact(bound) for bound in parts.values("exclusiveMaximum"))
    )


def _no_number(parts: Parts, kind: str) -> Impossible:
    keyword = "minimum" if parts.having("minimum") else "exclusiveMinimum"
    return Impossible(keyword, parts.path, f"no {kind} is between the minimum and the maximum")


def plain_number(parts: Parts) -> Json:
    """It keeps no bound. Any digits can be within one, until the exponent has been written."""
    lows = parts.values("minimum") + parts.values("exclusiveMinimum")
    highs = parts.values("maximum") + parts.values("exclusiveMaximum")
    if (
        lows
        and highs
        and not _is_within_bounds((_exact(max(lows)) + _exact(min(highs))) / 2, parts)
    ):
        raise _no_number(parts, "number")
    return {"type": "number"}


def plain_integer(parts: Parts, budget: Budget) -> Json:
    """Its bounds are inclusive."""
    lows = [math.ceil(bound) for bound in parts.values("minimum")]
    lows += [math.floor(bound) + 1 for bound in parts.values("exclusiveMinimum")]
    highs = [math.floor(bound) for bound in parts.values("maximum")]
    highs += [math.ceil(bound) - 1 for bound in parts.values("exclusiveMaximum")]
    step = math.lcm(*(_exact(each).numerator for each in parts.values("multipleOf")))
    if lows and highs and max(lows) > min(highs):
        raise _no_number(parts, "integer")
    if lows and highs and min(highs) // step * step < max(lows):
        raise Impossible("multipleOf", parts.path, "no multiple is within the bounds")
    node: Json = {"type": "integer"}
    if lows and max(lows) >= -LARGEST_EXACT:
        node["minimum"] = min(max(lows), LARGEST_EXACT)
    if highs and min(highs) <= LARGEST_EXACT:
        node["maximum"] = max(min(highs), -LARGEST_EXACT)
    bounds = f"{node.get('minimum', '')} {node.get('maximum', '')}"
    budget.spend_once(bounds, len(bounds.strip()) ** 2)
    if step > 1 and budget.affords(key := (step, bounds), size := _steps_size(node, step)):
        budget.spend_once(key, size)
        node["multipleOf"] = step
    return node


def _steps_size(node: Json, step: int) -> int:
    """A grammar lists the multiples between two bounds, or else has a state for each remainder."""
    listed: int = (node.get("maximum", 0) - node.get("minimum", 0)) // step
    return 10 * step + min(abs(listed), 10_000)


def _identity(value: Any) -> Any:
    """Equal where JSON Schema calls two values equal: 1 and 1.0, but not 1 and true."""
    return value if type(value) in (int, float) else json.dumps(value, sort_keys=True)


def allowed_values(parts: Parts, types: list[str] | None, budget: Budget) -> list[Any] | None:
    """`enum` and `const`, less the values that other keywords are seen to rule out."""
    lists = [[value] for value in parts.values("const")] + parts.values("enum")
    if not lists:
        return None
    budget.spend(sum(len(values) + len(values) ** 2 // 2000 for values in lists))
    others = [set(map(_identity, values)) for values in lists[1:]]
    kept = {
        _identity(value): value
        for value in lists[0]
        if all(_identity(value) in other for other in others)
        and (types is None or has_type(value, types))
        and _can_be_written(value)
        and _may_fit(value, parts, budget)
    }
    if not kept:
        keyword = "const" if parts.mention(("const",)) else "enum"
        raise Impossible(keyword, parts.path, "it allows no value")
    budget.spend(sum(len(str(key)) for key in kept) // 32)
    return list(kept.values())


def _can_be_written(value: Any) -> bool:
    """1e999 is read as infinity."""
    try:
        return bool(json.dumps(value, allow_nan=False))
    except ValueError:
        return False


def _may_fit(value: Any, parts: Parts, budget: Budget) -> bool:
    if isinstance(value, str):
        counts = parts.counts("Length")
        found = [patterns.matches(source, value, budget) for source in parts.values("pattern")]
        is_right_length = (
            counts.get("minLength", 0) <= len(value) <= counts.get("maxLength", math.inf)
        )
        return is_right_length and False not in found
    if type(value) in (int, float):
        exact, steps = _exact(value), parts.values("multipleOf")
        return _is_within_bounds(exact, parts) and not any(exact % _exact(step) for step in steps)
    return True


def schema_of(value: Any) -> Json:
    """The schema that only this value fits, however it is spaced."""
    if isinstance(value, list):
        items = list(map(schema_of, value))
        return {"type": ["array"], "prefixItems": items, "items": False, "minItems": len(items)}
    if isinstance(value, dict):
        members = {key: schema_of(item) for key, item in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": ["object"], "properties": members, **closed}
    return {"const": value}
