"""Finite automata, for what one plain pattern cannot say: lookaheads, several patterns, counts.

Every construction counts its steps, and gives up beyond a fixed number of them.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from tokenway.schemas import regex
from tokenway.schemas.regex import Ahead, Characters, Choice, Reference, Regex, Repeat, Sequence

S = TypeVar("S", bound=Hashable)
MOST_STEPS = 150_000
"""About a tenth of a second."""
_States = frozenset[int]
_Thread = tuple[int, frozenset[tuple[bool, _States]]]
"""A state, and the lookaheads that are still open: whether each is negated, and its states."""


class TooComplex(regex.UnsupportedPattern):
    def __init__(self) -> None:
        super().__init__("a grammar for it would be too large")


class Steps:
    def __init__(self, most: int = MOST_STEPS) -> None:
        self._most = most
        self.taken = 0

    def take(self, count: int = 1) -> None:
        self.taken += count
        if self.taken > self._most:
            raise TooComplex


class Network:
    """A nondeterministic automaton. State 0 is where every tree that is added ends."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.labels: list[Characters | Reference | tuple[bool, int] | None] = [None]
        """What it takes to leave each state. A pair is a lookahead and its first state."""
        self.targets: list[list[int]] = [[]]

    def add(self, tree: Regex, after: int = 0) -> int:
        """Returns the state in which the tree begins."""
        match tree:
            case Characters() | Reference():
                return self._state(tree, [after])
            case Ahead(item, is_negated):
                return self._state((is_negated, self.add(item)), [after])
            case Sequence(items):
                for item in reversed(items):
                    after = self.add(item, after)
                return after
            case Choice(items):
                return self._state(None, [self.add(item, after) for item in items])
            case Repeat(item, fewest, most):
                self.steps.take(most or fewest)
                start = after
                if most is None:
                    start = self._state(None, [after])
                    self.targets[start].append(self.add(item, start))
                for _ in range((most or fewest) - fewest):
                    start = self._state(None, [after, self.add(item, start)])
                for _ in range(fewest):
                    start = self.add(item, start)
                return start

    def _state(self, label: Characters | Reference | tuple[bool, int] | None, to: list[int]) -> int:
        self.steps.take(2)
        self.labels.append(label)
        self.targets.append(to)
        return len(self.labels) - 1

    def alphabet(self) -> list[Characters]:
        """The fewest sets of characters within which no state tells two apart."""
        sets = list({label for label in self.labels if isinstance(label, Characters)})
        ranges = [each for found in sets for each in found.ranges]
        cuts = sorted({cut for low, high in ranges for cut in (low, high + 1)})
        self.steps.take(len(cuts) * len(ranges) // 4)
        groups: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
        for low, end in pairwise(cuts):
            groups.setdefault(tuple(chr(low) in found for found in sets), []).append((low, end - 1))
        return [Characters.of(group) for marks, group in groups.items() if any(marks)]

    def settle(self, threads: Iterable[_Thread]) -> frozenset[_Thread]:
        """Follows the moves that read nothing."""
        seen, pending = set(), list(threads)
        while pending:
            self.steps.take()
            if (thread := pending.pop()) in seen:
                continue
            seen.add(thread)
            (state, looks), label = thread, self.labels[thread[0]]
            if isinstance(label, tuple):
                looks |= {(label[0], self._plain([label[1]]))}
            if not isinstance(label, Characters):
                pending += [(target, looks) for target in self.targets[state]]
        return frozenset(t for t in seen if not t[0] or isinstance(self.labels[t[0]], Characters))

    def _plain(self, states: Iterable[int]) -> _States:
        """Inside a lookahead, which holds no other."""
        return frozenset(state for state, _ in self.settle((s, frozenset()) for s in states))

    def read(self, threads: frozenset[_Thread], character: str) -> frozenset[_Thread]:
        def moved(states: Iterable[int]) -> Iterator[int]:
            for state in states:
                self.steps.take()
                if isinstance(label := self.labels[state], Characters) and character in label:
                    yield self.targets[state][0]

        following = []
        self.steps.take(len(threads))
        for state, looks in threads:
            for target in moved([state]):
                now = [(is_negated, self._plain(moved(states))) for is_negated, states in looks]
                if all(states or is_negated for is_negated, states in now):
                    following.append((target, frozenset(look for look in now if look[1])))
        return self.settle(following)

    @staticmethod
    def is_match(threads: frozenset[_Thread]) -> bool:
        return any(
            not state and all((0 in states) != is_negated for is_negated, states in looks)
            for state, looks in threads
        )


def matcher(tree: Regex, steps: Steps) -> Callable[[str], bool]:
    """Unlike Python's `re`, it cannot take exponential time."""
    network = Network(steps)
    start = network.settle([(network.add(tree), frozenset())])

    def matches(text: str) -> bool:
        threads = start
        steps.take(len(text))
        for character in text:
            threads = network.read(threads, character)
        return network.is_match(threads)

    return matches


@dataclass(frozen=True)
class Automaton:
    """Deterministic and minimal. It starts in state 0, and has no state if it matches nothing."""

    moves: list[dict[int, Characters]]
    """For each state, the characters that lead to each other one."""
    ends: frozenset[int]

    @classmethod
    def of(cls, tree: Regex, steps: Steps) -> "Automaton":
        network = Network(steps)
        start = network.settle([(network.add(tree), frozenset())])
        letters = [(letter, chr(letter.ranges[0][0])) for letter in network.alphabet()]

        def leave(threads: frozenset[_Thread]) -> list[tuple[Characters, frozenset[_Thread]]]:
            moves = ((letter, network.read(threads, sample)) for letter, sample in letters)
            return [move for move in moves if move[1]]

        return cls.explore(start, leave, network.is_match, steps)

    @classmethod
    def explore(
        cls,
        start: S,
        leave: Callable[[S], Iterable[tuple[Characters, S]]],
        is_end: Callable[[S], bool],
        steps: Steps,
    ) -> "Automaton":
        states, numbers = [start], {start: 0}
        moves: list[list[tuple[Characters, int]]] = []
        for state in states:
            moves.append([])
            for letter, target in leave(state):
                steps.take()
                if numbers.setdefault(target, len(states)) == len(states):
                    states.append(target)
                moves[-1].append((letter, numbers[target]))
        return _minimal(moves, {n for n, state in enumerate(states) if is_end(state)}, steps)

    def counted(self, fewest: int, most: int | None, steps: Steps) -> "Automaton":
        """For those of its strings that have so many characters."""

        def leave(at: tuple[int, int]) -> list[tuple[Characters, tuple[int, int]]]:
            state, count = at
            after = min(count + 1, fewest) if most is None else count + 1
            moves = self.moves[state].items() if count != most else ()
            return [(letter, (target, after)) for target, letter in moves]

        return self.explore((0, 0), leave, lambda at: at[0] in self.ends and at[1] >= fewest, steps)


def _minimal(moves: list[list[tuple[Characters, int]]], ends: set[int], steps: Steps) -> Automaton:
    sources: list[list[int]] = [[] for _ in moves]
    for state, own in enumerate(moves):
        for _, target in own:
            sources[target].append(state)
    alive, pending = set(ends), list(ends)
    while pending:
        new = set(sources[pending.pop()]) - alive
        alive |= new
        pending += new
    # States are numbered in the order in which they were found, so the start's group is 0.
    numbers: dict[Characters, int] = {}
    kept = {
        state: [(numbers.setdefault(c, len(numbers)), to) for c, to in moves[state] if to in alive]
        for state in sorted(alive)
    }
    group, count = {state: int(state in ends) for state in kept}, -1
    while count < (count := len(set(group.values()))):
        steps.take(sum(map(len, kept.values())) // 8)
        kinds: dict[object, int] = {}
        group = {
            state: kinds.setdefault((group[state], *((c, group[to]) for c, to in own)), len(kinds))
            for state, own in kept.items()
        }
    letters, merged = list(numbers), []
    for state in {group[state]: state for state in kept}.values():
        ranges: dict[int, list[tuple[int, int]]] = {}
        for letter, to in kept[state]:
            ranges.setdefault(group[to], []).extend(letters[letter].ranges)
        merged.append({to: Characters.of(found) for to, found in ranges.items()})
    return Automaton(merged, frozenset(group[state] for state in ends))
