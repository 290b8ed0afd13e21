"""Strings in the plain form: at most one anchored `pattern`, and lengths."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from math import inf
from typing import NamedTuple

from tokenway.core.conversation import Json
from tokenway.schemas import automata, combining, regex, regex_syntax
from tokenway.schemas.budget import Budget, OverLimit
from tokenway.schemas.formats import ANY_TEXT, COUNTED_FORMATS, FORMATS
from tokenway.schemas.parts import Impossible, Part, Parts
from tokenway.schemas.regex import Regex

_TOO_LARGE = "a grammar that holds to it as well would be too large"


class PatternOverLimit(OverLimit):
    def __init__(self, path: str, cause: OverLimit) -> None:
        super().__init__(*cause.args)
        self.path = path


class _Demand(NamedTuple):
    keyword: str
    part: Part
    tree: Regex


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except OverLimit as error:
        raise PatternOverLimit(path, error) from None


def string(parts: Parts, budget: Budget) -> Json:
    counts = parts.counts("Length")
    if not (demands := _demands(parts, budget, is_counted="maxLength" in counts)):
        if (shortest := counts.get("minLength")) and "maxLength" not in counts:
            budget.spend_once(shortest, regex.WIDE_STATE * min(shortest, regex.LONGEST_UNROLLED))
        return {"type": "string", **counts}
    with _blaming(demands[0].part.path):
        tree = _one_tree(demands, parts, budget)
        fitted = combining.within(tree, counts.get("minLength", 0), counts.get("maxLength", inf))
        if fitted and (fitted is tree or budget.affords(fitted, regex.cost(fitted))):
            tree, counts = fitted, {}
        budget.spend_once(tree, regex.cost(tree))
        node = {"type": "string", "pattern": f"^{regex.source(tree)}$"}
        return node | counts if counts and _can_count(node, counts, parts, budget) else node


@cache
def _format(source: str) -> Regex:
    return regex_syntax.parse(source, anchored=True)


def _demands(parts: Parts, budget: Budget, *, is_counted: bool = False) -> list[_Demand]:
    found = []
    for part in parts.having("pattern"):
        try:
            with _blaming(part.path):
                budget.check_pattern(part.schema["pattern"])
            found.append(_Demand("pattern", part, regex_syntax.parse(part.schema["pattern"])))
        except regex.UnsupportedPattern as error:
            parts.give_up("pattern", part, str(error))
    has_pattern = bool(found)
    for part in parts.having("format"):
        name = part.schema["format"]
        if source := (is_counted and COUNTED_FORMATS.get(name)) or FORMATS.get(name):
            found.append(_Demand("format", part, _format(source)))
        # zod names its own formats, and says what each means with a pattern beside it.
        elif name not in ANY_TEXT and not has_pattern:
            parts.give_up("format", part, f"the formats are {', '.join(FORMATS)}")
    return list({demand.tree: demand for demand in reversed(found)}.values())[::-1]


def _one_tree(demands: list[_Demand], parts: Parts, budget: Budget) -> Regex:
    trees = [demand.tree for demand in demands]
    if (tree := all_of(trees, budget)) is not None:
        return tree
    kept = next((d for d in demands if not regex.looks_ahead(d.tree)), None)
    for demand in demands:
        if demand is not kept:
            parts.give_up(demand.keyword, demand.part, _TOO_LARGE)
    return kept.tree if kept else regex.without_lookaheads(trees[0])


def all_of(trees: list[Regex], budget: Budget) -> Regex | None:
    """A tree without lookaheads for what they all match, if the budget has room for one."""
    ahead = [tree for tree in trees if regex.looks_ahead(tree)]
    if len(trees) == 1 and not ahead:
        return trees[0]
    ordered = (*ahead, *(tree for tree in trees if tree not in ahead))
    if len(ahead) > 1 or not budget.affords(ordered, 0):
        return None
    tree, steps = combining.combined(ordered)
    budget.spend_steps(ordered, steps)
    return tree if tree and budget.affords(tree, regex.cost(tree)) else None


def _can_count(node: Json, counts: Json, parts: Parts, budget: Budget) -> bool:
    key = (node["pattern"], counts.get("minLength", 0), counts.get("maxLength"))
    if budget.affords(key, 0):
        automaton, steps = combining.counted(*key)
        budget.spend_steps(key, steps)
        if automaton and not automaton.moves:
            raise Impossible("pattern", parts.path, "it matches no string of that length")
        if automaton and budget.affords(key, cost := regex.WIDE_STATE * len(automaton.moves)):
            budget.spend_once(key, cost)
            return True
    for keyword in counts:
        parts.give_up(keyword, next(parts.having(keyword)), _TOO_LARGE)
    return False


def checker(parts: Parts, budget: Budget) -> Callable[[str], bool]:
    """Tells whether a given text, such as a value of an `enum`, fits."""
    counts = parts.counts("Length")
    tests = [(demand, matches(demand.tree, budget)) for demand in _demands(parts, budget)]

    def fits(text: str) -> bool:
        if not counts.get("minLength", 0) <= len(text) <= counts.get("maxLength", inf):
            return False
        missed = [demand for demand, test in tests if not test(text)]
        if any(demand.keyword == "pattern" for demand in missed):
            return False
        for demand in missed:  # A format's pattern has only its usual spellings.
            parts.give_up("format", demand.part, "a listed value may not have it")
        return True

    return fits


def matches(tree: Regex, budget: Budget) -> Callable[[str], bool]:
    return automata.matcher(tree, budget.steps())
