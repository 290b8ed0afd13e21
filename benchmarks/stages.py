"""Where a remote gateway's CPU goes, in the workloads that are about requests."""

import asyncio
import sys
from tempfile import NamedTemporaryFile

import aiohttp
import numpy as np
import psutil

from benchmarks import frontends, load, report
from benchmarks.frontend_cost import Bench, agent_history, agent_turn, parse_arguments
from benchmarks.timed_gateway import STAGES, TOTALS
from tests.support import models
from tests.support.gateway import NAME, Process, free_port
from tests.support.vllm import Script

REST = "the event loop, threads, system calls and the reply"
ROUNDS = 6
"""The first only warms up."""


async def small_requests(bench: Bench, history: list) -> int:
    await bench.small_requests(count=320)
    return 320


async def unseen_prompts(bench: Bench, history: list) -> int:
    for _ in range(5):
        history[:] = agent_history(90)
        await bench.stream(messages=history, max_tokens=1)
    return 5


async def new_turns(bench: Bench, history: list) -> int:
    for number in range(90, 110):
        history += agent_turn(number)
        await bench.stream(messages=history, max_tokens=1)
    return 20


WORKLOADS = {
    "small request": small_requests,
    "unseen prompt": unseen_prompts,
    "new turn": new_turns,
}


async def milliseconds(words: list[str], totals: np.ndarray) -> np.ndarray:
    """For each workload: its stages, the rest, and the whole."""
    arguments, history, costs = parse_arguments(words), [], []
    async with aiohttp.ClientSession() as http:
        bench = Bench(http, arguments, psutil.Process(arguments.pid))
        for workload in [*WORKLOADS.values()] * ROUNDS:
            before = np.append(totals, bench.cpu())
            requests = await workload(bench, history)
            *stages, whole = (np.append(totals, bench.cpu()) - before) / requests * 1e3
            costs.append([*stages, whole - sum(stages), whole])
    return np.reshape(costs, (ROUNDS, len(WORKLOADS), -1))[1:].mean(axis=0)


def measure(model: str) -> str:
    script, port = Script(logged=False), free_port()
    script.environment["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    with frontends.start(report.RUST, model, script, None) as replica, NamedTemporaryFile() as file:
        totals = np.memmap(file.name, np.float64, "w+", shape=len(STAGES))
        command = [sys.executable, "-m", "benchmarks.timed_gateway", "serve", models.folder(model)]
        command += ["--port", port, "--served-model-name", NAME]
        command += ["--upstream", replica.wait().client.url]
        with Process(command, port, {TOTALS: file.name}) as gateway:
            words = [gateway.client.url, NAME, str(load.wait_until_settled(gateway).popen.pid)]
            words += ["--dialect", model, "--script", str(script.path)]
            costs = asyncio.run(milliseconds(words, totals))
    rows = zip([*STAGES, REST, "in all"], costs.T, strict=True)
    return report.table(
        ["CPU of a remote gateway, ms", *WORKLOADS],
        ([stage, *(f"{cost:.2f}" for cost in each)] for stage, each in rows),
    )
