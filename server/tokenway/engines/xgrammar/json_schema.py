"""A plain schema, less what xgrammar would hold too tightly. That is left to the check."""

from tokenway.core.conversation import Json
from tokenway.schemas import patterns, regex

_ESCAPED = '"\\' + "".join(map(chr, range(32)))
_LARGEST_STEP, _WIDEST_RANGE = 1024, 10_000
"""Of the multiples that xgrammar can hold to."""


def for_xgrammar(node: Json) -> Json:
    """For one node. Under a length limit or a pattern, xgrammar allows no escape in a string."""
    if node.get("type") == "string":
        return _string(node)
    if "multipleOf" in node and not _holds_multiples(node):
        del node["multipleOf"]
    keys = _string(node.pop("propertyNames", {}))
    if pattern := keys.get("pattern"):
        node["patternProperties"] = {pattern: node["additionalProperties"]}
        node["additionalProperties"] = False
    return node


def _string(node: Json) -> Json:
    tree = patterns.tree_of(node["pattern"]) if "pattern" in node else None
    if tree is None or not all(map(_is_held, regex.sets_in(tree))):
        return {"type": "string"}
    return {"type": "string", "pattern": patterns.anchored(regex.without_long_counts(tree))}


def _is_held(characters: regex.Characters) -> bool:
    is_late = any(high > regex.LAST_ESCAPED for _, high in characters.ranges)
    return not is_late and not any(character in characters for character in _ESCAPED)


def _holds_multiples(node: Json) -> bool:
    bounds = [node[name] for name in ("minimum", "maximum") if name in node]
    is_listed = len(bounds) == 2 and bounds[1] - bounds[0] < _WIDEST_RANGE
    return node["multipleOf"] <= _LARGEST_STEP and (is_listed or not bounds)
