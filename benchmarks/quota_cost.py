"""What quotas add to the CPU that a gateway spends on a small request, on either store.

    python -m benchmarks.quota_cost [--rounds N]

Prints Markdown, and fails if quotas with room left add 10% on a busy gateway.
"""

import argparse
import asyncio
import random
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack
from typing import NamedTuple

import aiohttp
import psutil

from benchmarks.frontend_cost import SEED, TOOL, prose
from benchmarks.process_stats import cpu_seconds
from benchmarks.report import mean_ratio, table
from tests.support import models
from tests.support.gateway import Process, serve_config
from tests.support.requests import THINK, user
from tests.support.valkey import ValkeyServer
from tests.support.vllm import Script, vllm_server

MODEL = "deepseek-v3.2"
MOST_RATIO = 1.1
AMPLE = {"requests_per_minute": 10**6, "tokens_per_minute": 10**9, "tokens_per_day": 10**11}
SETTLE_SECONDS = 0.15
"""The ledger's last write belongs to the requests before it."""


class Load(NamedTuple):
    name: str
    clients: int
    requests_each: int
    pause: float = 0
    is_near_limit: bool = False


BUSY = Load("busy, far from the limit", 8, 12)
# In these two, the gateway asks the store before it lets each request in.
NEAR = Load("busy, the last 96 requests of a minute's quota", 8, 12, is_near_limit=True)
QUIET = Load("one request at a time, 0.3 s apart", 1, 4, pause=0.3)


def keys(rounds: int) -> list[dict]:
    """A key that is near its limit is used up by one round."""
    near = AMPLE | {"requests_per_minute": NEAR.clients * NEAR.requests_each}
    quotas = {"free": {}, "ample": AMPLE} | {f"near-{number}": near for number in range(rounds)}
    return [{"name": name, "key": name, **quota} for name, quota in quotas.items()]


async def cost(gateway: Process, key: str, load: Load) -> float:
    """Seconds of the gateway's CPU for each request."""

    async def client(http: aiohttp.ClientSession) -> None:
        for _ in range(load.requests_each):
            await asyncio.sleep(load.pause)
            body = {"messages": [user(prose(32))], "tools": [TOOL], "seed": SEED, **THINK}
            async with http.post("/v1/chat/completions", json=body | {"max_tokens": 32}) as reply:
                await reply.read()

    process, headers = psutil.Process(gateway.popen.pid), {"Authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(
        gateway.client.url, headers=headers, raise_for_status=True
    ) as http:
        before = cpu_seconds(process)
        await asyncio.gather(*(client(http) for _ in range(load.clients)))
        await asyncio.sleep(SETTLE_SECONDS)
        return (cpu_seconds(process) - before) / (load.clients * load.requests_each)


def measure(plain: Process, stores: dict[str, Process], load: Load, rounds: int) -> dict:
    """Each variant's cost in each round.

    A machine's speed drifts within seconds, so a gateway's two keys come right after each other.
    """
    costs = defaultdict(list)
    for number in range(rounds):
        limited = f"near-{number}" if load.is_near_limit else "ample"
        turns = [[("plain", plain, "unused")]]
        for store, gateway in stores.items():
            pair = [((store, "free"), gateway, "free"), ((store, "limited"), gateway, limited)]
            turns.append(pair[::-1] if number % 2 else pair)
        for turn in random.sample(turns, len(turns)):
            for variant, gateway, key in turn:
                costs[variant].append(asyncio.run(cost(gateway, key, load)))
    return costs


def start(running: ExitStack, rounds: int) -> tuple[Process, dict[str, Process]]:
    """A gateway without keys, and one with keys on each store."""
    script, folder = Script(logged=False), models.scratch()
    script.play({SEED: f"{prose(7)}</think>{prose(7)}"})
    valkey = running.enter_context(ValkeyServer()).start()
    replica = running.enter_context(vllm_server(MODEL, script, rust=True)).wait()

    def gateway(name: str, **config: object) -> Process:
        config |= {"model": models.folder(MODEL), "upstream": replica.client.url}
        return running.enter_context(serve_config(folder / f"{name}.yaml", config)).wait()

    urls = {"SQLite file": f"sqlite:///{folder}/store.db", "Valkey": valkey.url}
    stores = {name: gateway(name, store=url, keys=keys(rounds)) for name, url in urls.items()}
    return gateway("plain"), stores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=120)
    rounds, rows, is_met = parser.parse_args().rounds, [], True
    with ExitStack() as running:
        plain, stores = start(running, rounds)
        measure(plain, stores, BUSY, 2)  # Warm up.
        for load in (BUSY, NEAR, QUIET):
            costs = measure(plain, stores, load, rounds if load is BUSY else max(2, rounds // 6))
            for store in stores:
                limited = costs[store, "limited"]
                ratios = [mean_ratio(limited, costs[base]) for base in ((store, "free"), "plain")]
                cells = [f"{mean:.2f} ({low:.2f} to {high:.2f})" for mean, low, high in ratios]
                rows.append([load.name, store, f"{statistics.median(limited) * 1e3:.2f}", *cells])
                is_met &= load is not BUSY or ratios[0][0] < MOST_RATIO
        for store, gateway in stores.items():
            if "the store is down" in gateway.log:  # It would then have looked cheap.
                sys.exit(f"{store} failed during the run:\n{gateway.log[-3000:]}")
    head = ["Load", "Store", "CPU, ms", "To a key without quotas", "To a gateway without keys"]
    print(table(head, rows))
    if not is_met:
        sys.exit("Quotas add 10% or more.")


if __name__ == "__main__":
    main()
