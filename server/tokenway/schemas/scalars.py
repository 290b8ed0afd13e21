"""Numbers and lists of allowed values, in the plain form."""

import json
import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction
from functools import cache
from typing import Any

from tokenway.core.conversation import Json
from tokenway.schemas import strings
from tokenway.schemas.budget import Budget
from tokenway.schemas.lookup import TYPE_NAMES
from tokenway.schemas.multiples import multiples
from tokenway.schemas.numbers import LARGEST
from tokenway.schemas.parts import Impossible, Parts

KEYWORDS = {
    "object": (
        *("properties", "required", "additionalProperties", "unevaluatedProperties"),
        *("minProperties", "maxProperties", "propertyNames", "patternProperties"),
    ),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_STATE_SIZE = 5
_NO_REAL_BOUND = -(2**53) + 1
"""zod gives every integer this minimum."""
_FINEST = Decimal("1e-15")


def _bound(parts: Parts, name: str, sign: int, whole: bool) -> int | float | None:
    """The tightest bound on one side, as the last number that it still allows."""
    exclusive = f"exclusive{name.title()}"
    bounds = [(p.schema[name], p.schema.get(exclusive) is True) for p in parts.having(name)]
    bounds += [(value, True) for value in parts.values(exclusive) if not isinstance(value, bool)]
    allowed: list[int | float] = []
    for value, is_excluded in bounds:
        value = max(-2 * LARGEST, min(2 * LARGEST, value))
        if whole:
            nearest = math.ceil(value) if sign > 0 else math.floor(value)
            allowed.append(nearest + sign * (is_excluded and nearest == value))
        else:
            exact = Decimal(repr(value))
            if is_excluded:  # Not by the least step of a float, which llguidance would round away.
                exact = exact.next_toward(sign * Decimal("Infinity"), Context(prec=12))
            rounding = ROUND_CEILING if sign > 0 else ROUND_FLOOR
            allowed.append(float(exact.quantize(_FINEST, rounding, Context(prec=60))))
    return max(allowed, key=lambda value: sign * value, default=None)


def number(kind: str, parts: Parts, budget: Budget, for_llguidance: bool) -> Json:
    node = _ranged(kind, parts, budget)
    bounds = (node["minimum"], node["maximum"]) if "minimum" in node else None
    for part in parts.having("multipleOf"):
        step, automaton = part.schema["multipleOf"], None
        key = (kind, step, bounds)
        if step == node.get("multipleOf") or (kind == "integer" and _is_multiple(1, step)):
            continue
        if for_llguidance and bounds and (bounds[1] < 0 or _NO_REAL_BOUND < bounds[0] < 0):
            parts.give_up("multipleOf", part, "this engine cannot hold negative numbers to it")
            continue
        if "multipleOf" not in node and budget.affords(key, 0):
            automaton, steps = multiples(step, bounds, whole=kind == "integer")
            budget.spend_steps(key, steps)
        if automaton and not automaton.moves:
            raise Impossible("multipleOf", part.path, "no multiple is within the bounds")
        if automaton and budget.affords(key, size := _STATE_SIZE * len(automaton.moves)):
            budget.spend_once(key, size)
            node["multipleOf"] = step
        else:
            parts.give_up("multipleOf", part, "a grammar for it would be too large")
    return node


def _is_multiple(value: float, step: float) -> bool:
    return Fraction(repr(value)) % Fraction(repr(step)) == 0


def _ranged(kind: str, parts: Parts, budget: Budget) -> Json:
    """Its bounds are inclusive, and it has both or none."""
    lowest = _bound(parts, "minimum", 1, kind == "integer")
    highest = _bound(parts, "maximum", -1, kind == "integer")
    if lowest is None and highest is None:
        return {"type": kind}
    lowest = -LARGEST if lowest is None else max(lowest, -LARGEST)
    highest = LARGEST if highest is None else min(highest, LARGEST)
    if lowest > highest:
        keyword = next(name for name in KEYWORDS["number"] if parts.mention((name,)))
        raise Impossible(keyword, parts.path, f"no {kind} is between the minimum and the maximum")
    budget.spend_once(
        (kind, lowest, highest), len(f"{Decimal(repr(lowest)):f}{Decimal(repr(highest)):f}") ** 2
    )
    return {"type": kind, "minimum": lowest, "maximum": highest}


def type_of(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return "integer" if is_whole else TYPE_NAMES[type(value)]


def identity(value: Any) -> Any:
    """Equal where JSON Schema calls two values equal: 1 and 1.0, but not 1 and true."""
    return value if type(value) in (int, float) else json.dumps(value, sort_keys=True)


def choices(parts: Parts, types: list[str] | None, budget: Budget) -> Json | None:
    """`enum` and `const`, less the values that other keywords rule out."""
    lists = [[value] for value in parts.values("const")] + parts.values("enum")
    if not lists:
        return None
    budget.spend(sum(len(values) + len(values) ** 2 // 2000 for values in lists))
    others = [set(map(identity, values)) for values in lists[1:]]
    checker = cache(lambda: strings.checker(parts, budget))
    kept = {
        identity(value): value
        for value in lists[0]
        if all(identity(value) in other for other in others)
        and (types is None or type_of(value) in types)
        and _can_be_written(value)
        and (checker()(value) if isinstance(value, str) else _is_within_limits(value, parts))
    }
    if not kept:
        keyword = "const" if parts.mention(("const",)) else "enum"
        raise Impossible(keyword, parts.path, "it allows no value")
    budget.spend(sum(len(str(key)) for key in kept) // 32)
    return {"enum": list(kept.values())}


def _can_be_written(value: Any) -> bool:
    """1e999 is read as infinity."""
    try:
        return bool(json.dumps(value, allow_nan=False))
    except ValueError:
        return False


def _is_within_limits(value: Any, parts: Parts) -> bool:
    kind = type_of(value)
    if kind in ("integer", "number"):
        lowest, highest = _bound(parts, "minimum", 1, False), _bound(parts, "maximum", -1, False)
        if not all(_is_multiple(value, step) for step in parts.values("multipleOf")):
            return False
        return (lowest is None or lowest <= value) and (highest is None or value <= highest)
    for keyword in KEYWORDS.get(kind, ()):
        for part in parts.having(keyword):
            parts.give_up(keyword, part, "it cannot stand beside `enum` or `const`")
    return True
