"""Makes one plain pattern of several, of one with lookaheads, or of one and a length."""

from functools import lru_cache
from math import inf

from tokenway.schemas import regex, regex_syntax
from tokenway.schemas.automata import Automaton, Steps, TooComplex
from tokenway.schemas.regex import Ahead, Characters, Choice, Regex, Repeat, Sequence

_EMPTY = Sequence(())
_LARGEST_TREE = 1500
_GENEROUS_LENGTH = 8
"""A limit is this many times what it loses when it is put on one part of a pattern alone."""


@lru_cache(256)
def combined(trees: tuple[Regex, ...]) -> tuple[Regex | None, int]:
    """What all the trees match, or None if that is nothing or too large, and the steps it took."""
    steps = Steps()
    try:
        both = Automaton.of(Sequence((*(Ahead(tree) for tree in trees[1:]), trees[0])), steps)
        # As it was written, a pattern is smaller than one that is read off an automaton.
        for tree in trees:
            if not regex.looks_ahead(tree) and Automaton.of(tree, steps) == both:
                return tree, steps.taken
        return (_tree_of(both, steps) if both.moves else None), steps.taken
    except TooComplex:
        return None, steps.taken


def _tree_of(automaton: Automaton, steps: Steps) -> Regex:
    """Takes the states out one by one, the one that adds least to the pattern first."""
    first, last = -1, -2
    out: dict[int, dict[int, tuple[Regex, int]]] = {first: {0: (_EMPTY, 0)}, last: {}}
    for state, moves in enumerate(automaton.moves):
        out[state] = {target: (letter, 1) for target, letter in moves.items()}
        if state in automaton.ends:
            out[state][last] = (_EMPTY, 0)
    steps.take(len(out) ** 2 // 8)
    into = {state: {source for source in out if state in out[source]} for state in out}

    def growth(state: int) -> int:
        before = [out[source][state][1] for source in into[state] - {state}]
        after = [size for target, (_, size) in out[state].items() if target != state]
        loop = out[state].get(state, (_EMPTY, 0))[1] * (len(before) * len(after) - 1)
        return sum(before) * (len(after) - 1) + sum(after) * (len(before) - 1) + loop

    while states := [state for state in out if state >= 0]:
        steps.take(2 * len(states))
        state = min(states, key=growth)
        leaving = out.pop(state)
        loop, loop_size = leaving.pop(state, (None, 0))
        for source in into[state] - {state}:
            before, before_size = out[source].pop(state)
            for target, (after, after_size) in leaving.items():
                tree = regex.joined(before, Repeat(loop, 0, None) if loop else _EMPTY, after)
                size = before_size + loop_size + after_size
                if other := out[source].get(target):
                    tree, size = Choice((other[0], tree)), size + other[1] + 1
                if size > _LARGEST_TREE:
                    raise TooComplex
                out[source][target] = (tree, size)
                into[target].add(source)
        for target in leaving:
            into[target].discard(state)
    tree = out[first][last][0]
    if regex.nesting(regex.source(tree)) > regex.DEEPEST_NESTING:
        raise TooComplex
    return tree


def lengths(tree: Regex) -> tuple[int, float]:
    """Those of the shortest and the longest string that it matches."""
    match tree:
        case Repeat(item, fewest, most):
            shortest, longest = lengths(item)
            return shortest * fewest, longest and longest * (inf if most is None else most)
        case Sequence(items):
            found = list(map(lengths, items))
            return sum(low for low, _ in found), sum(high for _, high in found)
        case Choice(items):
            found = list(map(lengths, items))
            return min(low for low, _ in found), max(high for _, high in found)
    return 1, 1


def within(tree: Regex, fewest: int, most: float) -> Regex | None:
    """The tree with a length limit put on its one repetition, if it has such a shape."""
    shortest, longest = lengths(tree)
    if fewest <= shortest and longest <= most:
        return tree
    match tree:
        case Repeat(Characters() as item, _, _):
            low, high = max(shortest, fewest), min(longest, most)
            return Repeat(item, low, None if high == inf else int(high)) if low <= high else None
        case Sequence(items) if items:
            spans = list(map(lengths, items))
            place = max(range(len(items)), key=lambda n: spans[n][1] - spans[n][0])
            del spans[place]
            low, high = sum(span[0] for span in spans), sum(span[1] for span in spans)
            is_top_near = most == inf or (high - low) * _GENEROUS_LENGTH <= most
            if is_top_near and (high == low or fewest <= shortest):
                own = within(items[place], fewest - low, most if most == inf else most - high)
                return own and Sequence((*items[:place], own, *items[place + 1 :]))
    return None


@lru_cache(64)
def counted(pattern: str, fewest: int, most: int | None) -> tuple[Automaton | None, int]:
    """For a pattern whose length only an automaton can count. None if that is too large."""
    steps = Steps()
    try:
        return Automaton.of(regex_syntax.parse(pattern), steps).counted(
            fewest, most, steps
        ), steps.taken
    except TooComplex:
        return None, steps.taken
