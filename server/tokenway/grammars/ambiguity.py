"""Finds grammars under which each token would cost an engine more than the one before.

An engine keeps every reading of the text so far. With `s ::= "a" s? s?`, a rule could have begun at
any earlier character, and a long reply stalls the whole batch. Whether a grammar is like that
cannot be decided, so short texts are tried, with the same method of parsing (Earley's).
"""

from collections import Counter
from random import Random

from tokenway.grammars.budget import Budget
from tokenway.grammars.regex import (
    Characters,
    Choice,
    Reference,
    Regex,
    Repeat,
    Sequence,
    UnsupportedPattern,
)

_LENGTH = 40
_CANDIDATES = 4
_MOST_BEGINNINGS = 12
_Item = tuple[int, int, str]
"""A state, the place where its rule began, and that rule."""


class _Network:
    """A nondeterministic automaton. State 0 is where every tree that is added ends."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.labels: list[Characters | Reference | None] = [None]
        """What it takes to leave each state."""
        self.targets: list[list[int]] = [[]]

    def add(self, tree: Regex, after: int = 0) -> int:
        """Returns the state in which the tree begins."""
        match tree:
            case Characters() | Reference():
                return self._state(tree, [after])
            case Choice(items):
                return self._state(None, [self.add(item, after) for item in items])
            case Sequence(items):
                for item in reversed(items):
                    after = self.add(item, after)
            case Repeat(item, fewest, most):
                self.budget.spend_steps(most or fewest)
                end = after
                if most is None:
                    after = self._state(None, [end])
                    self.targets[after].append(self.add(item, after))
                for _ in range((most or fewest) - fewest):
                    after = self._state(None, [end, self.add(item, after)])
                for _ in range(fewest):
                    after = self.add(item, after)
        return after

    def _state(self, label: Characters | Reference | None, targets: list[int]) -> int:
        self.budget.spend_steps(2)
        self.labels.append(label)
        self.targets.append(targets)
        return len(self.labels) - 1


def check_ambiguity(root: Regex, bodies: dict[str, Regex], budget: Budget) -> None:
    if not bodies:
        return
    network = _Network(budget)
    starts, references = {}, {}
    for name, tree in {"": root, **bodies}.items():
        before = len(network.labels)
        starts[name] = network.add(tree)
        labels = enumerate(network.labels[before:], before)
        references[name] = [state for state, label in labels if isinstance(label, Reference)]
    for name, first in starts.items():
        # A rule is tried from its start, and from each place where it refers to one.
        for state in [first, *references[name]]:
            _try_text(network, starts, (state, 0, name))


def _try_text(network: _Network, starts: dict[str, int], first: _Item) -> None:
    """Of some characters that could come next, it takes the one that most readings can follow."""
    random, items = Random(first[0]), [first]
    callers: dict[tuple[int, str], list[_Item]] = {}
    for place in range(_LENGTH):
        seen = _settle(network, starts, items, place, callers)
        labelled = [(item, label) for item in sorted(seen) if (label := network.labels[item[0]])]
        if not (reading := [(i, label) for i, label in labelled if isinstance(label, Characters)]):
            return
        (((_, rule), count),) = Counter(item[::2] for item, _ in labelled).most_common(1)
        if count > _MOST_BEGINNINGS:
            raise UnsupportedPattern(
                f"the rule {rule[:64]!r} can begin at ever more places of one text, which would "
                "slow the engine down. Write it so that a text has one reading"
            )
        tried = [chr(label.ranges[0][0]) for _, label in random.choices(reading, k=_CANDIDATES)]
        going_on = max(([i for i, label in reading if c in label] for c in tried), key=len)
        items = [(network.targets[state][0], origin, rule) for state, origin, rule in going_on]


def _settle(
    network: _Network,
    starts: dict[str, int],
    pending: list[_Item],
    place: int,
    callers: dict[tuple[int, str], list[_Item]],
) -> set[_Item]:
    """All items that hold at this place."""
    seen: set[_Item] = set()
    while pending:
        network.budget.spend_steps()
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        state, origin, rule = item
        following = [(target, origin, rule) for target in network.targets[state]]
        if isinstance(label := network.labels[state], Reference):
            callers.setdefault((place, label.name), []).extend(following)
            pending.append((starts[label.name], place, label.name))
            if (0, place, label.name) in seen:  # It has already matched the empty text here.
                pending += following
        elif label is None:
            pending += following if state else callers.get((origin, rule), ())
    return seen
