"""Questions that take two look-ups in a directory, such as "What is the city of Bob's mentor?".

The first record names the other person, and also has a tempting wrong answer. Some wordings spell
out the two steps. With those the untrained model succeeds now and then, so it can start to learn.

Each task has a new random directory, so no answer can be learnt by heart. The held-out tasks have
other people, relations, facts and wordings than the training ones.
"""

import random
import re
from itertools import cycle, islice
from typing import NamedTuple


class Topics(NamedTuple):
    names: list[str]
    relations: list[str]
    facts: dict[str, list[str]]
    wordings: list[str]


TRAINING = Topics(
    names="Alice Bob Carol David Emma Frank Grace Henry Irene Jack Karen Leo".split(),
    relations=["manager", "mentor", "assistant", "neighbor"],
    facts={
        "city": "Paris Oslo Lima Cairo Tokyo Denver Madrid Sydney".split(),
        "department": "Sales Legal Finance Research Marketing Security Design Payroll".split(),
        "sport": "tennis golf rugby hockey soccer baseball cricket squash".split(),
    },
    wordings=[
        "Look up {name}, then look up their {relation}. What is the {relation}'s {fact}?",
        "Look up {name}'s {relation}, then look up that person's {fact}.",
        "Look up {name}'s {relation}, then find that person's {fact}.",
        "What is the {fact} of {name}'s {relation}?",
    ],
)
HELD_OUT = Topics(
    names="Maria Nina Oscar Paul Rosa Sam Tina Victor Wendy Yusuf Zoe Omar".split(),
    relations=["coach", "doctor", "landlord"],
    facts={
        "language": "French German Hindi Polish Korean Arabic Dutch Greek".split(),
        "car": "Toyota Volvo Fiat Ford Honda Audi Tesla Mazda".split(),
        "instrument": "piano violin flute guitar cello trumpet harp drums".split(),
    },
    wordings=[
        "First fetch {name}, and next fetch the {relation} named there. Report that one's {fact}.",
        "{name} has a {relation}. Tell me the {relation}'s {fact}.",
        "Which {fact} is on file for {name}'s {relation}?",
    ],
)


class Task(NamedTuple):
    question: str
    directory: dict[str, dict[str, str]]
    answer: str
    choices: list[str]

    def reward(self, reply: str) -> float:
        """1 for naming the right value and no other."""
        named = [c for c in self.choices if re.search(rf"\b{c}\b", reply, re.IGNORECASE)]
        return float(named == [self.answer])


def new_task(topics: Topics, wording: str, rng: random.Random) -> Task:
    relation, fact = rng.choice(topics.relations), rng.choice(list(topics.facts))
    name, other = rng.sample(topics.names, 2)
    wrong, right = rng.sample(topics.facts[fact], 2)
    directory = {
        name: {"name": name, fact: wrong, relation: other},
        other: {"name": other, fact: right},
    }
    question = wording.format(name=name, relation=relation, fact=fact)
    return Task(question, directory, right, topics.facts[fact])


def new_tasks(topics: Topics, count: int, rng: random.Random) -> list[Task]:
    """The wordings take turns."""
    return [new_task(topics, wording, rng) for wording in islice(cycle(topics.wordings), count)]
