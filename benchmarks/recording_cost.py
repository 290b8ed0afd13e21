"""What recording adds to a gateway's CPU on a 30-step tool loop, and how the store grows.

    python -m benchmarks.recording_cost [--rounds N]

Prints Markdown, and fails if recording adds 25%, or if late steps store more than early ones.
"""

import argparse
import random
import secrets
import sqlite3
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.frontend_cost import prose, source
from benchmarks.process_stats import cpu_seconds
from benchmarks.report import mean_ratio, table
from tests.support import models
from tests.support.gateway import Process, events_of, serve
from tests.support.replies import joined, summary
from tests.support.requests import THINK, assistant, dsml, result, system, tool, user
from tests.support.valkey import ValkeyServer
from tests.support.vllm import Script, vllm_server

MODEL = "deepseek-v3.2"
STEPS = 30
SYSTEM_WORDS, THOUGHT_WORDS, COMMAND_WORDS, RESULT_CHARACTERS = 2000, 100, 20, 2400
SHELL = tool("shell", "Run a command.", command="string")
MOST_RATIO = 1.25
MOST_GROWTH = 1.15
"""Of the last 30 steps to the first. A store that kept each history again would give 7."""
SETTLE_SECONDS = 0.15
"""The ledger's last write belongs to the requests before it."""


class Variant(NamedTuple):
    store: str | None
    """None is the gateway that records nothing."""
    asks_logprobs: bool
    is_streamed: bool


class Agent:
    """It sends reasoning back, so that its prompts are the same whether it is recorded or not."""

    def __init__(self, gateway: Process, script: Script, variant: Variant) -> None:
        self._client, self._script, self._variant = gateway.client, script, variant
        self._prefix = f"/sessions/{secrets.token_hex(8)}" if variant.store else ""
        self._messages = [system(prose(SYSTEM_WORDS)), user("Make the tests pass.")]
        self._steps = 0

    def work(self) -> None:
        self._script.play({seed: _turn() for seed in range(STEPS)})
        for seed in range(STEPS):
            choice, id = self._ask(seed), f"call_{len(self._messages)}"
            [(name, arguments)] = choice["calls"]
            call = {"id": id, "function": {"name": name, "arguments": arguments}}
            turn = assistant(choice["content"], call) | {"reasoning": choice["reasoning"]}
            self._messages += [turn, result(source(RESULT_CHARACTERS), id)]
        self._steps += STEPS

    def trajectory(self) -> dict:
        """A loop that was not recorded whole would look cheap."""
        [only] = self._client.http.get(f"{self._prefix}/trajectories").json()["data"]
        if len(only["calls"]) != self._steps:
            sys.exit(f"{len(only['calls'])} of {self._steps} steps were recorded.")
        return only

    def counted_bytes(self) -> int:
        return self._client.http.get(self._prefix).json()["bytes"]

    def _ask(self, seed: int) -> dict:
        body = {"messages": self._messages, "tools": [SHELL], "seed": seed, **THINK}
        body |= {"logprobs": self._variant.asks_logprobs, "stream": self._variant.is_streamed}
        if self._variant.is_streamed:
            body["stream_options"] = {"include_usage": True}
        response = self._client.post(f"{self._prefix}/v1/chat/completions", **body)
        is_streamed = self._variant.is_streamed
        reply = joined(events_of(response)) if is_streamed else summary(response.json())
        return reply["choices"][0]


def _turn() -> str:
    return f"{prose(THOUGHT_WORDS)}</think>{dsml('shell', command=prose(COMMAND_WORDS))}"


def cost(gateway: Process, script: Script, variant: Variant) -> float:
    """Seconds of the gateway's CPU for one loop."""
    agent, process = Agent(gateway, script, variant), psutil.Process(gateway.popen.pid)
    before = cpu_seconds(process)
    agent.work()
    time.sleep(SETTLE_SECONDS)
    seconds = cpu_seconds(process) - before
    if variant.store:
        agent.trajectory()
    return seconds


def measure(gateways: dict[str | None, Process], script: Script, rounds: int) -> dict:
    """Each variant's cost in each round. They take turns, so a busy machine slows all alike."""
    costs = defaultdict(list)
    for _ in range(rounds):
        for is_streamed in (False, True):
            variants = [Variant(store, True, is_streamed) for store in gateways]
            variants += [Variant(store, False, is_streamed) for store in gateways if store]
            for variant in random.sample(variants, len(variants)):
                costs[variant].append(cost(gateways[variant.store], script, variant))
    return costs


def report_costs(costs: dict) -> bool:
    rows, is_met = [], True
    for variant in sorted((each for each in costs if each.store), key=lambda each: each[::-1]):
        baseline = costs[Variant(None, True, variant.is_streamed)]
        mean, low, high = mean_ratio(costs[variant], baseline)
        is_met &= mean < MOST_RATIO
        rows.append(
            [
                "streamed" if variant.is_streamed else "buffered",
                "yes" if variant.asks_logprobs else "no",
                variant.store,
                *(f"{statistics.median(each) * 1e3:.0f}" for each in (baseline, costs[variant])),
                f"{mean:.2f} ({low:.2f} to {high:.2f})",
            ]
        )
    head = ["Replies", "Recorded client asks for logprobs", "Store"]
    print(table([*head, "Not recorded, ms", "Recorded, ms", "Ratio"], rows), end="\n\n")
    return is_met


def sqlite_bytes(path: Path) -> int:
    with closing(sqlite3.connect(path)) as database:
        pages, size = (database.execute(f"PRAGMA page_{n}").fetchone() for n in ("count", "size"))
        return pages[0] * size[0]


def valkey_bytes(valkey: ValkeyServer) -> int:
    client = valkey.client
    return sum(client.memory_usage(key, samples=0) or 0 for key in client.scan_iter())


def growth(agent: Agent, store_bytes: Callable[[], int]) -> Iterator[tuple[int, int, int]]:
    """The tokens, and the bytes by the session's count and by the store's, every 30 steps."""
    yield 0, 0, store_bytes()
    for _ in range(4):
        agent.work()
        yield len(agent.trajectory()["token_ids"]), agent.counted_bytes(), store_bytes()


def report_growth(sizes: dict[str, list[tuple[int, int, int]]]) -> bool:
    rows, is_met = [], True
    for store, totals in sizes.items():
        per_token = []
        for number, (before, after) in enumerate(pairwise(totals)):
            tokens, counted, stored = (b - a for a, b in zip(before, after, strict=True))
            per_token.append(stored / tokens)
            steps = f"{number * STEPS + 1} to {(number + 1) * STEPS}"
            figures = (f"{figure:,}" for figure in (tokens, counted, stored))
            rows.append([store, steps, *figures, f"{per_token[-1]:.1f}"])
        is_met &= per_token[-1] / per_token[0] < MOST_GROWTH
    head = ["Store", "Steps", "New tokens", "Bytes counted", "Bytes in the store", "Per token"]
    print(table(head, rows), end="\n\n", flush=True)
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = max(2, parser.parse_args().rounds)
    script, file = Script(logged=False), models.scratch() / "sessions.db"
    with ExitStack() as running:
        valkey = running.enter_context(ValkeyServer()).start()
        replica = running.enter_context(vllm_server(MODEL, script, rust=True)).wait()
        flags = {
            None: [],
            "SQLite file": ["--record", "sessions", "--store", f"sqlite:///{file}"],
            "Valkey": ["--record", "sessions", "--store", valkey.url],
        }
        gateways = {
            store: running.enter_context(serve(MODEL, "--upstream", replica.client.url, *own))
            for store, own in flags.items()
        }
        # These loops also warm the gateways up.
        Agent(gateways[None].wait(), script, Variant(None, True, True)).work()
        meters = {"SQLite file": lambda: sqlite_bytes(file), "Valkey": lambda: valkey_bytes(valkey)}
        sizes = {}
        for store, meter in meters.items():
            agent = Agent(gateways[store].wait(), script, Variant(store, True, True))
            sizes[store] = list(growth(agent, meter))
        is_linear = report_growth(sizes)
        is_cheap = report_costs(measure(gateways, script, rounds))
    if not is_linear:
        sys.exit("Late steps store more for each token than early ones.")
    if not is_cheap:
        sys.exit("Recording adds 25% or more.")


if __name__ == "__main__":
    main()
