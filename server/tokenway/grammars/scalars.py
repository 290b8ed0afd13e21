"""Strings, numbers and lists of allowed values, in the plain form."""

import json
import math
from fractions import Fraction
from functools import cache
from typing import Any

from tokenway.core.conversation import Json
from tokenway.grammars import patterns, regex, regex_syntax
from tokenway.grammars.budget import Budget
from tokenway.grammars.faults import Impossible
from tokenway.grammars.formats import FORMATS
from tokenway.grammars.lookup import TYPE_NAMES
from tokenway.grammars.parts import Parts

LARGEST_EXACT = 2**53
"""Grammar libraries read a schema's numbers as doubles."""
_CHEAP = 1500
"""What a pattern may cost with a length written into it: about 16 letters, or 128 digits."""


def string(parts: Parts, budget: Budget) -> Json:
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
    return regex_syntax.parse(FORMATS[name], anchored=True)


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


def number(parts: Parts) -> Json:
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


def integer(parts: Parts, budget: Budget) -> Json:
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


def type_of(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return "integer" if is_whole else TYPE_NAMES[type(value)]


def _identity(value: Any) -> Any:
    """Equal where JSON Schema calls two values equal: 1 and 1.0, but not 1 and true."""
    return value if type(value) in (int, float) else json.dumps(value, sort_keys=True)


def choices(parts: Parts, types: list[str] | None, budget: Budget) -> list[Any] | None:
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
        and (types is None or type_of(value) in types)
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
