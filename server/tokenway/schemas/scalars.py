"""Strings, numbers and lists of allowed values, in the plain form."""

import json
import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

from tokenway.core.conversation import Json
from tokenway.schemas import regex
from tokenway.schemas.budget import Budget, OverLimit
from tokenway.schemas.formats import FORMATS
from tokenway.schemas.lookup import TYPE_NAMES
from tokenway.schemas.numbers import LARGEST
from tokenway.schemas.parts import Impossible, Part, Parts

KEYWORDS = {
    "object": (
        *("properties", "required", "additionalProperties", "unevaluatedProperties"),
        *("minProperties", "maxProperties"),
    ),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
_FINEST = Decimal("1e-15")


class PatternOverLimit(OverLimit):
    def __init__(self, path: str, cause: OverLimit) -> None:
        super().__init__(*cause.args)
        self.path = path


def string(parts: Parts, budget: Budget) -> Json:
    """A `format` becomes a `pattern`, and every pattern is anchored."""
    node = {"type": "string", **parts.counts("Length")}
    if (shortest := node.get("minLength")) and "maxLength" not in node:
        budget.spend_once(shortest, regex.WIDE_STATE * min(shortest, regex.LONGEST_UNROLLED))
    for keyword in ("pattern", "format"):
        for part in parts.having(keyword):
            if (pattern := _pattern(keyword, part, parts, budget)) in (None, node.get("pattern")):
                continue
            if len(node) > 1:
                cause = "a string can have a length limit, a `pattern` or a `format`, but only one"
                parts.give_up(keyword, part, cause)
            else:
                node["pattern"] = pattern
    return node


def _pattern(keyword: str, part: Part, parts: Parts, budget: Budget) -> str | None:
    value = part.schema[keyword]
    try:
        if keyword == "pattern":
            budget.check_pattern(value)
            tree = regex.parse(value)
        elif value in FORMATS:
            tree = regex.parse(FORMATS[value], anchored=True)
        else:
            raise regex.UnsupportedPattern(f"the formats are {', '.join(FORMATS)}")
        budget.spend_once(tree, regex.cost(tree))
    except regex.UnsupportedPattern as error:
        parts.give_up(keyword, part, str(error))
        return None
    except OverLimit as error:
        raise PatternOverLimit(part.path, error) from None
    return f"^{regex.source(tree)}$"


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


def number(kind: str, parts: Parts, budget: Budget) -> Json:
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
    kept = {
        identity(value): value
        for value in lists[0]
        if all(identity(value) in other for other in others)
        and (types is None or type_of(value) in types)
        and _is_within_limits(value, parts)
        and _can_be_written(value)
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
        return (lowest is None or lowest <= value) and (highest is None or value <= highest)
    for keyword in set(KEYWORDS.get(kind, ())) - {"minLength", "maxLength"}:
        for part in parts.having(keyword):
            parts.give_up(keyword, part, "it cannot stand beside `enum` or `const`")
    lengths = parts.counts("Length") if kind == "string" else None
    return not lengths or lengths.get("minLength", 0) <= len(value) <= lengths.get(
        "maxLength", len(value)
    )
