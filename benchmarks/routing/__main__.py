"""Routes the same traffic to three vLLM replicas through tokenway, smg and round-robin.

    python -m benchmarks.routing [--seeds 1] [--only WORD] [--routers smg tokenway]

The schedulers, the caches and their counters are vLLM's own; only the tokens are scripted. Steps
are paced, so that a replica takes time for its work and little CPU. smg is installed apart, and
runs with its defaults. Prints a Markdown table.
"""

import argparse
import asyncio
import random
import statistics
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.prefix_cache import words
from benchmarks.routing.routers import Smg, Tokenway
from benchmarks.routing.workloads import CACHE_TOKENS, WORKLOADS, Outcome, Traffic, heading, row
from tests.support import models
from tests.support.gateway import NAME
from tests.support.requests import assistant, system, user
from tests.support.vllm import Script, vllm_server

REPLICAS, EACH, BLOCK = 3, 8, 16
STEPS_PER_SECOND, STEP_TOKENS = 50, 512
ROUTERS = {
    "round-robin": partial(Smg, "round_robin"),
    "smg": partial(Smg, "cache_aware"),
    "tokenway": partial(Tokenway, 1),
    "tokenway, 2 gateways": partial(Tokenway, 2),
}


def text_of(text):
    return words(random.Random(text.number), text.length)


def least_prefill(workload):
    """What one replica would compute whose cache never evicts."""
    cache, total = set(), 0

    def blocks(ids):
        prefix = 0
        for end in range(BLOCK, len(ids) + 1, BLOCK):
            yield (prefix := hash((prefix, *ids[end - BLOCK : end])))

    def encode(role, text):
        return models.encode(models.SMOL, f"<|im_start|>{role}\n{text_of(text)}<|im_end|>\n")

    opener = models.encode(models.SMOL, "<|im_start|>assistant\n")
    for dialogue in workload.dialogues:
        history = encode("system", dialogue.system)
        for turn in dialogue.turns:
            history += encode("user", turn.question)
            prompt = history + opener  # Its last token is always computed.
            total += len(prompt) - BLOCK * sum(block in cache for block in blocks(prompt[:-1]))
            history += encode("assistant", turn.answer)
            cache.update(blocks(history[:-2]))  # The stop token and the line break are not.
    return total


class Run:
    """One workload through one router."""

    def __init__(self, workload, router, replicas, session):
        self._workload, self._router = workload, router
        self._replicas, self._session = replicas, session
        self._random, self._gate = random.Random(0), asyncio.Lock()
        self._changes, self._present = workload.phases(REPLICAS), ()
        self._sent = self._running = self._computed = 0
        self._phases, self._counts = [], []

    async def outcome(self):
        for url in self._replicas:
            async with self._session.post(f"{url}/reset_prefix_cache") as response:
                await response.read()
        groups = iter(self._workload.groups)

        async def work():
            for group in groups:
                await asyncio.gather(*map(self._converse, group))

        await asyncio.gather(*(work() for _ in range(self._workload.at_once)))
        await self._end_phase()
        return Outcome.of(self._computed, least_prefill(self._workload), self._phases)

    async def _converse(self, dialogue):
        messages = [system(text_of(dialogue.system))]
        for turn in dialogue.turns:
            await asyncio.sleep(turn.pause)
            messages.append(user(text_of(turn.question)))
            await self._admit()
            body = {"model": NAME, "messages": messages, "seed": turn.answer.number}
            url = f"{self._random.choice(self._router.urls)}/v1/chat/completions"
            async with self._session.post(url, json=body) as response:
                answer = (await response.json())["choices"][0]["message"]["content"]
            self._running -= 1
            assert answer == text_of(turn.answer), answer
            messages.append(assistant(answer))

    async def _admit(self):
        """The fleet changes while nothing runs, so that no router pays for a failover."""
        async with self._gate:
            if (present := self._changes.get(self._sent)) is not None:
                while self._running:
                    await asyncio.sleep(0.02)
                await self._end_phase()
                await self._router.use(present)
                self._present = present
            self._sent += 1
            self._running += 1

    async def _end_phase(self):
        await asyncio.sleep(0.5)  # vLLM counts a step after it has sent its tokens.
        before, self._counts = self._counts, [await self._counters(url) for url in self._replicas]
        phase = {}
        for number in self._present:
            new = self._counts[number] - before[number]
            self._computed += new["computed"]
            phase[number] = new["computed"] + new["generated"]
        self._phases += [phase] * bool(phase)

    async def _counters(self, url):
        totals = Counter()
        async with self._session.get(f"{url}/metrics") as response:
            for family in text_string_to_metric_families(await response.text()):
                for sample in family.samples:
                    totals[sample.name] += sample.value
        computed = totals["vllm:prompt_tokens_total"] - totals["vllm:prompt_tokens_cached_total"]
        return Counter(computed=computed, generated=totals["vllm:generation_tokens_total"])


async def measure(workload, make_router, replicas):
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with (
        aiohttp.ClientSession(connector=connector, raise_for_status=True) as session,
        make_router(replicas) as router,
    ):
        return await Run(workload, router, replicas, session).outcome()


def start_replicas(stack, script):
    flags = ["--block-size", BLOCK, "--num-gpu-blocks-override", EACH * CACHE_TOKENS // BLOCK]
    flags += ["--max-model-len", 32768, "--max-num-batched-tokens", STEP_TOKENS]
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    servers = [
        stack.enter_context(vllm_server(models.SMOL, script, *flags, environment=variables))
        for _ in range(REPLICAS)
    ]
    return [server.wait(seconds=900).client.url for server in servers]


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="gives their mean")
    parser.add_argument("--only", default="", help="a word of the workloads to run")
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    options, script = parser.parse_args(), Script(logged=False)
    with ExitStack() as stack:
        replicas = start_replicas(stack, script)
        print(heading(options.routers))
        for name in filter(lambda name: options.only in name, WORKLOADS):
            outcomes = {router: [] for router in options.routers}
            for seed in options.seeds:
                workload = WORKLOADS[name](Traffic(seed, REPLICAS, EACH))
                answers = (turn.answer for each in workload.dialogues for turn in each.turns)
                scripts = {answer.number: text_of(answer) for answer in answers}
                script.play(scripts, steps_per_second=STEPS_PER_SECOND)
                for router, found in outcomes.items():
                    found.append(asyncio.run(measure(workload, ROUTERS[router], replicas)))
                    print(row(f"{name}, seed {seed}, {router}", found[-1:]), file=sys.stderr)
            means = [map(statistics.mean, zip(*found, strict=True)) for found in outcomes.values()]
            print(row(name, means), flush=True)


if __name__ == "__main__":
    main()
