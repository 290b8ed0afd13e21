"""A schema's `pattern`, as the check and as a grammar can use it."""

import re
from contextlib import suppress
from functools import lru_cache
from math import inf
from typing import NamedTuple

from tokenway.grammars import checker, regex
from tokenway.grammars.budget import Budget
from tokenway.grammars.regex import Regex, UnsupportedPattern

_UNREAD_SIZE = 1000
"""For one that only the checker reads, which may take it some tens of milliseconds."""
_DASH_AFTER_A_CLASS = re.compile(r"(\\[wdsWDS])-|\\.", re.DOTALL)


class Pattern(NamedTuple):
    source: str
    """In a spelling that the checker reads."""
    weight: float
    """What each character of a text costs to match. Backtracking has no bound."""


def read(written: str, budget: Budget) -> Pattern:
    budget.check_pattern(written)
    # In `[\w-.]`, JavaScript takes the dash for itself, and other dialects for a broken range.
    source = _DASH_AFTER_A_CLASS.sub(lambda m: rf"{m[1]}\-" if m[1] else m[0], written)
    tree = tree_of(source)
    cost = regex.cost(tree) if tree else _UNREAD_SIZE
    budget.spend_once(tree or source, cost)
    if checker.reads(source, backtracking=False):
        return Pattern(source, cost)
    if checker.reads(source, backtracking=True):
        return Pattern(source, inf)
    # Python's own spellings, such as `\Z`, come from pydantic.
    whole = regex.parse(source)
    if not regex.looks_ahead(whole) and checker.reads(own := anchored(whole), backtracking=False):
        return Pattern(own, cost)
    raise UnsupportedPattern("it is too large to check, or not in JavaScript's syntax")


@lru_cache(256)
def tree_of(source: str) -> Regex | None:
    """It matches at least what the pattern does. None if no grammar can use the pattern."""
    with suppress(UnsupportedPattern):
        return regex.without_lookaheads(regex.parse(source))
    return None


def anchored(tree: Regex) -> str:
    return f"^{regex.source(tree)}$"


def matches(source: str, text: str, budget: Budget) -> bool | None:
    """None where finding out could take any time."""
    if not ((tree := tree_of(source)) and checker.reads(source, backtracking=False)):
        return None
    budget.spend_steps(len(text) * regex.cost(tree) // 25)
    return checker.matches(source, text)
