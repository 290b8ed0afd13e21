"""Runs the gateway's own router against simulated replicas, of any number.

    python -m benchmarks.routing.simulation [--replicas 256] [--gateways 8]

Each turn goes to a gateway chosen at random, and gateways share nothing. A replica computes its
prompts in turn, decodes more slowly the more it runs, and evicts what was unused for longest.
"""

import argparse
import heapq
import random
import time
from collections import OrderedDict
from itertools import count

from benchmarks.routing.workloads import CACHE_TOKENS, WORKLOADS, Outcome, Traffic, heading, row
from tokenway.core.conversation import Conversation, Message
from tokenway.core.sampling import Sampling
from tokenway.engines.base import EngineRequest
from tokenway.engines.routing.ranks import Rank, Ticket
from tokenway.engines.routing.router import Router
from tokenway.pipeline.affinity import affinity_of
from tokenway.pipeline.prompts import Prompt
from tokenway.tokens.encoder import to_ids

PREFILL_PER_SECOND, STEP_SECONDS = 20_000, 0.02
SLOWING_BATCH = 32
"""With so many requests, a step takes twice as long."""


class Replica:
    def __init__(self, capacity):
        self.room = capacity
        self.cache = OrderedDict()
        """Texts. Each only ever follows the same ones, so it stands for its whole prefix."""
        self.running = self.free_at = 0

    def cached_tokens(self, texts):
        tokens = 0
        for text in texts:
            if text not in self.cache:
                break
            tokens += text.length
        return tokens

    def keep(self, texts):
        for text in reversed(texts):
            self.room -= 0 if self.cache.pop(text, False) else text.length
            self.cache[text] = True
        while self.room < 0:
            self.room += self.cache.popitem(last=False)[0].length


class RoundRobin:
    """In place of a `Router`."""

    def __init__(self):
        self._turn = count()

    def place(self, request, ranks):
        return Ticket(ranks[next(self._turn) % len(ranks)])


class Simulation:
    def __init__(self, workload, replicas, gateways=1, *, each=8, router=Router, is_raw=False):
        """With `is_raw`, clients send ids and no messages."""
        self._workload, self._is_raw = workload, is_raw
        self._replicas = [Replica(each * CACHE_TOKENS) for _ in range(replicas)]
        self._gateways = [
            (router(), [Rank(b"replica %d" % number, number) for number in range(replicas)])
            for _ in range(gateways)
        ]
        self._random, self._order = random.Random(0), count()
        self._waiting, self._events, self._now = iter(workload.groups), [], 0.0
        self._changes, self._present, self._phases = workload.phases(replicas), range(0), []
        self._sent = self._computed = 0

    def run(self):
        for _ in range(self._workload.at_once):
            self._start_group()
        while self._events:
            self._now, _, process = heapq.heappop(self._events)
            if (seconds := next(process, None)) is not None:
                self._resume(process, seconds)
        dialogues = self._workload.dialogues
        new = {text for d in dialogues for text in (d.system, *(t.question for t in d.turns))}
        return Outcome.of(self._computed, sum(text.length for text in new), self._phases)

    def _resume(self, process, seconds):
        heapq.heappush(self._events, (self._now + seconds, next(self._order), process))

    def _start_group(self):
        running = list(next(self._waiting, ()))
        for dialogue in running:
            self._resume(self._converse(dialogue, running), 0)

    def _converse(self, dialogue, group):
        """Yields the seconds that it waits."""
        texts, messages, ids = [], [], to_ids()

        def add(role, text):
            texts.append(text)
            messages.append(Message(role, (str(text.number),)))
            ids.frombytes(random.Random(text.number).randbytes(text.length * ids.itemsize))

        add("system", dialogue.system)
        for turn in dialogue.turns:
            yield turn.pause
            add("user", turn.question)
            prompt = Prompt(ids, None if self._is_raw else Conversation(tuple(messages)))
            request = EngineRequest("", ids, Sampling(None), affinity=affinity_of(prompt, None))
            yield from self._generate(request, texts, turn.answer)
            add("assistant", turn.answer)
        group.remove(dialogue)
        if not group:
            self._start_group()

    def _generate(self, request, texts, answer):
        if self._sent in self._changes:
            self._present = self._changes[self._sent]
            self._phases.append(dict.fromkeys(self._present, 0))
        self._sent += 1
        router, ranks = self._random.choice(self._gateways)
        with router.place(request, ranks[self._present.start : self._present.stop]) as ticket:
            replica = self._replicas[ticket.rank.number]
            computed = len(request.prompt) - replica.cached_tokens(texts)
            self._computed += computed
            self._phases[-1][ticket.rank.number] += computed + answer.length
            replica.keep(texts)
            replica.running += 1
            replica.free_at = max(replica.free_at, self._now) + computed / PREFILL_PER_SECOND
            yield replica.free_at - self._now
            ticket.begin()
            yield answer.length * STEP_SECONDS * (1 + replica.running / SLOWING_BATCH)
        replica.running -= 1
        replica.keep([*texts, answer])


def microseconds(tokens, replicas, rounds=200):
    """What the router takes for a further turn of so many tokens."""
    router, ranks = Router(), [Rank(b"replica %d" % number) for number in range(replicas)]
    ids = to_ids(range(tokens))
    affinity = affinity_of(Prompt(ids), None)
    request, began = EngineRequest("", ids, Sampling(None), affinity=affinity), time.process_time()
    for _ in range(rounds):
        with router.place(request, ranks):
            pass
    return 1e6 * (time.process_time() - began) / rounds


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--replicas", type=int, default=256)
    parser.add_argument("--gateways", type=int, default=8)
    parser.add_argument("--each", type=int, default=8, help="dialogues at a time for a replica")
    parser.add_argument("--only", default="", help="a word of the workloads to run")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    replicas, gateways, each = options.replicas, options.gateways, options.each
    routers = {
        "round-robin": (gateways, RoundRobin),
        "tokenway, 1 gateway": (1, Router),
        f"tokenway, {gateways} gateways": (gateways, Router),
    }
    print(heading(routers))
    for name in filter(lambda name: options.only in name, WORKLOADS):
        workload = WORKLOADS[name](Traffic(options.seed, replicas, each))
        outcomes = [
            Simulation(workload, replicas, number, each=each, router=router).run()
            for number, router in routers.values()
        ]
        print(row(name, outcomes), flush=True)
    print(f"\n| The router's time, in µs | 3 replicas | {replicas} replicas |\n|---|--:|--:|")
    for tokens in (100, 100_000):
        times = " | ".join(f"{microseconds(tokens, size):.0f}" for size in (3, replicas))
        print(f"| {tokens:,} tokens | {times} |")


if __name__ == "__main__":
    main()
