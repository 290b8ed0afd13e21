"""The traffic that both the real replicas and the simulated ones get. Lengths are in tokens."""

import random
from itertools import count
from typing import NamedTuple


class Text(NamedTuple):
    """Texts with different numbers have nothing in common."""

    number: int
    length: int


class Turn(NamedTuple):
    pause: float
    """Seconds before it, as while a tool runs."""
    question: Text
    answer: Text


class Dialogue(NamedTuple):
    system: Text
    turns: list[Turn]


class Workload(NamedTuple):
    groups: list[list[Dialogue]]
    """The dialogues of a group start together."""
    at_once: int
    """Groups. When one ends, the next starts."""
    has_churn: bool = False

    @property
    def dialogues(self):
        return [dialogue for group in self.groups for dialogue in group]

    @property
    def requests(self):
        return sum(len(dialogue.turns) for dialogue in self.dialogues)

    def phases(self, replicas):
        """From which request on which replicas are there. With churn, a third joins, and then
        another third leaves."""
        if not self.has_churn:
            return {0: range(replicas)}
        third = max(1, replicas // 3)
        return {
            0: range(replicas - third),
            self.requests // 3: range(replicas),
            2 * self.requests // 3: range(third, replicas),
        }


class Traffic:
    """Makes workloads for `replicas`, which each have about `each` dialogues at a time."""

    def __init__(self, seed, replicas, each=8, waves=2):
        self._random, self._numbers = random.Random(seed), count(seed << 32)
        self._at_once, self._waves = replicas * each, waves

    def _text(self, least, most=None):
        return Text(next(self._numbers), self._random.randint(least, most or least))

    def _dialogue(self, system, task, turns):
        questions = [task, *(self._text(100, 700) for _ in range(turns - 1))]
        pause = self._random.expovariate
        return Dialogue(system, [Turn(pause(4), each, self._text(20, 80)) for each in questions])

    def _agents(self, at_once, waves, task=None):
        system, turns = self._text(2000), self._random.randint
        groups = [
            [self._dialogue(system, task or self._text(100, 500), turns(4, 10))]
            for _ in range(waves * at_once)
        ]
        return Workload(groups, at_once)

    def agents(self):
        return self._agents(self._at_once, self._waves)

    def twins(self):
        return self._agents(self._at_once, self._waves, self._text(300))

    def rollouts(self, size=8):
        system, at_once, groups = self._text(500), max(1, 2 * self._at_once // size), []
        for _ in range(self._waves * at_once):
            task, turns = self._text(1000, 3000), self._random.randint
            groups.append([self._dialogue(system, task, turns(2, 4)) for _ in range(size)])
        return Workload(groups, at_once)

    def long_and_short(self):
        system, count, turns = self._text(30), 2 * self._waves * self._at_once, self._random.randint
        dialogues = [
            self._dialogue(system, self._text(100, 500), turns(1, 5)) for _ in range(count)
        ]
        for place in self._random.sample(range(count), count // 12):
            dialogues[place] = self._dialogue(system, self._text(12_000, 20_000), 1)
        return Workload([[dialogue] for dialogue in dialogues], self._at_once)

    def churn(self):
        return self.agents()._replace(has_churn=True)

    def too_many(self):
        return self._agents(4 * self._at_once, 1)


WORKLOADS = {
    "agents with one system text": Traffic.agents,
    "agents with one first message too": Traffic.twins,
    "groups of 8 rollouts": Traffic.rollouts,
    "a few long prompts among short ones": Traffic.long_and_short,
    "a replica joins, and one leaves": Traffic.churn,
    "more agents than the caches hold": Traffic.too_many,
}
CACHE_TOKENS = 6144
"""For each dialogue that a replica has at a time. Every workload but one fits, and all evict."""


class Outcome(NamedTuple):
    prefill: float
    """The prompt tokens that were computed, over the least possible."""
    busiest: float
    """The tokens that the busiest replica computed and generated, over its even share."""

    @classmethod
    def of(cls, computed, least, phases):
        """Each of `phases` has the work of the replicas that were there, by their numbers."""
        replicas = {replica for phase in phases for replica in phase}

        def load(replica):
            present = [phase for phase in phases if replica in phase]
            share = sum(sum(phase.values()) / len(phase) for phase in present)
            return sum(phase[replica] for phase in present) / share

        return cls(computed / least, max(map(load, replicas)))


def heading(routers):
    names = " | ".join(routers)
    return f"| Prefill / busiest replica | {names} |\n|---{'|--:' * len(routers)}|"


def row(name, outcomes):
    cells = " | ".join(f"{prefill:.3f} / {busiest:.2f}" for prefill, busiest in outcomes)
    return f"| {name} | {cells} |"
