"""A client's regex, choices or grammar, measured and rewritten for every grammar library.

Whatever does not lead back to itself becomes a pattern, for which masks are quick to find.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from random import Random

from tokenway.core.grammar import Grammar, Literal, Many, Pattern, Rule, one_of, series
from tokenway.grammars import regex
from tokenway.grammars.budget import Budget
from tokenway.grammars.grammar_syntax import read_rules
from tokenway.grammars.regex import (
    Characters,
    Choice,
    Reference,
    Regex,
    Repeat,
    Sequence,
    UnsupportedPattern,
)

_DEEPEST = 64
_RULE_SIZE = 20

_LENGTH = 40
_CANDIDATES = 4
_MOST_BEGINNINGS = 12
_Item = tuple[int, int, str]
"""A state, the place where its rule began, and that rule."""


def from_choices(choices: list[str], budget: Budget) -> Grammar:
    """They cost what an `enum` does."""
    budget.spend(len(choices) + len(choices) ** 2 // 2000 + sum(map(len, choices)) // 32)
    return one_of(*(Literal(text) if text else "" for text in dict.fromkeys(choices)))


def from_regex(pattern: str, budget: Budget) -> Grammar:
    """It leaves lookaheads to the check."""
    budget.check_pattern(pattern)
    return _pattern(regex.without_lookaheads(regex.parse(pattern, anchored=True)), budget)


def from_grammar(text: str, budget: Budget) -> Grammar:
    start, written = read_rules(text, budget)
    rules = {name: _without_open_recursion(name, tree) for name, tree in written.items()}
    used = {name: set(_references(tree)) for name, tree in rules.items()}
    reached = {name: _reached(used[name], used, budget) for name in _reached({start}, used, budget)}
    recursive = {name: Rule() for name in sorted(reached) if name in reached[name]}

    def inlined(tree: Regex, depth: int = 0) -> Regex:
        budget.spend(1)
        if depth > _DEEPEST:
            raise UnsupportedPattern(f"its rules and groups are nested over {_DEEPEST} deep")
        match tree:
            case Reference(name) if name not in recursive:
                return inlined(rules[name], depth + 1)
            case Sequence(items):
                return regex.joined(*(inlined(item, depth + 1) for item in items))
            case Choice(items):
                return Choice(tuple(inlined(item, depth + 1) for item in items))
            case Repeat(item, fewest, most):
                return Repeat(inlined(item, depth + 1), fewest, most)
        return tree

    def convert(tree: Regex) -> Grammar:
        match tree:
            case Reference(name):
                budget.spend(_RULE_SIZE)
                return recursive[name]
            case Sequence(items) if _refers(tree):
                runs = [(refers, [*run]) for refers, run in groupby(items, _refers)]
                parts = [
                    p for refers, run in runs for p in (run if refers else [regex.joined(*run)])
                ]
                return series(*map(convert, parts))
            case Choice(items) if _refers(tree):
                return one_of(*map(convert, items))
            case Repeat(item, fewest, most) if _refers(tree):
                before, inner = budget.spent, convert(item)
                budget.spend((budget.spent - before + _RULE_SIZE) * (most or fewest))
                return Many(inner, fewest, most)
        return _pattern(tree, budget)

    root, bodies = inlined(Reference(start)), {name: inlined(rules[name]) for name in recursive}
    _check_ends(bodies, budget)
    for name, rule in recursive.items():
        rule.body = convert(bodies[name])
    grammar = convert(root)
    _check_ambiguity(root, bodies, budget)
    return grammar


def _pattern(tree: Regex, budget: Budget) -> Grammar:
    if (kept := regex.restrict(tree, lambda characters: characters)) is None:
        raise UnsupportedPattern("a part of it matches nothing")
    budget.spend_once(kept, regex.cost(kept))
    return Pattern(source) if (source := regex.source(kept)) else ""


def _references(tree: Regex) -> Iterator[str]:
    return (node.name for node in regex.nodes(tree) if isinstance(node, Reference))


def _refers(tree: Regex) -> bool:
    return any(_references(tree))


def _reached(names: set[str], used: dict[str, set[str]], budget: Budget) -> set[str]:
    found, pending = set(names), list(names)
    while pending:
        if (name := pending.pop()) not in used:
            raise UnsupportedPattern(f"it has no rule {name[:64]!r}")
        budget.spend_steps(1 + len(used[name]) // 4)
        pending += used[name] - found
        found |= used[name]
    return found


def _branches(tree: Regex) -> list[tuple[Regex, ...]]:
    match tree:
        case Choice(items):
            return [branch for item in items for branch in _branches(item)]
        case Repeat(item, 0, 1):
            return [*_branches(item), ()]
        case Sequence(items):
            return [items]
    return [(tree,)]


def _without_open_recursion(name: str, tree: Regex) -> Regex:
    """`e ::= e "+" e | "-" e | n` becomes `"-"* n ("+" "-"* n)*`, which is read in one way only."""
    itself = Reference(name)
    kinds: dict[tuple[bool, bool], list[Regex]] = {}
    for items in _branches(tree):
        if items != (itself,):
            begins, ends = items[:1] == (itself,), items[-1:] == (itself,)
            inner = regex.joined(*items[begins : len(items) - ends])
            kinds.setdefault((begins, ends), []).append(inner)
    if (False, False) not in kinds or len(kinds) == 1:
        return tree

    def any_number(begins: bool, ends: bool, *then: Regex) -> Regex:
        if not (found := kinds.get((begins, ends))):
            return regex.joined()
        return Repeat(regex.joined(Choice(tuple(found)), *then), 0, None)

    plain = Choice(tuple(kinds[False, False]))
    operand = regex.joined(any_number(False, True), plain, any_number(True, False))
    return regex.joined(operand, any_number(True, True, operand))


def _check_ends(bodies: dict[str, Regex], budget: Budget) -> None:
    ending: set[str] = set()

    def can_end(tree: Regex) -> bool:
        budget.spend_steps()
        match tree:
            case Reference(name):
                return name in ending
            case Sequence(items):
                return all(map(can_end, items))
            case Choice(items):
                return any(map(can_end, items))
            case Repeat(item, fewest, _):
                return not fewest or can_end(item)
        return True

    while left := [name for name in bodies if name not in ending]:
        if not (proven := [name for name in left if can_end(bodies[name])]):
            raise UnsupportedPattern(f"the rule {left[0][:64]!r} has no end")
        ending.update(proven)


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


def _check_ambiguity(root: Regex, bodies: dict[str, Regex], budget: Budget) -> None:
    """Finds grammars under which each token would cost an engine more than the one before.

    An engine keeps every reading of the text so far. With `s ::= "a" s? s?`, a rule may have begun
    at any earlier character, and a long reply stalls the whole batch. Whether a grammar is like
    that cannot be decided, so short texts are tried, with the same method of parsing (Earley's).
    """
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
