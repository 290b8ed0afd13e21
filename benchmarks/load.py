"""How the gateway holds up: large prompts, many streams, many requests, more workers."""

import asyncio
import json
import resource
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import pairwise

import aiohttp
import psutil

from benchmarks.frontend_cost import agent_history, prose, source
from benchmarks.process_stats import cpu_seconds, peak_rss
from tests.support.gateway import Process, serve, wait_for
from tests.support.requests import THINK, user
from tests.support.vllm import Script, gateway_with_vllm, vllm_server

CHAT = "/v1/chat/completions"
STREAMS = 5000
Rows = list[tuple[str, str]]


def run(gateway: Process, work: Callable[[aiohttp.ClientSession], Awaitable[Rows]]) -> Rows:
    async def connected() -> Rows:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(gateway.client.url, connector=connector) as http:
            return await work(http)

    return asyncio.run(connected())


async def stream(http: aiohttp.ClientSession, tokens: int) -> list[float] | None:
    """When each event came, or None if the stream did not end well."""
    body = {"messages": [user(prose(32))], "stream": True, "max_tokens": tokens, **THINK}
    async with http.post(CHAT, json=body) as response:
        events = [(time.perf_counter(), line) async for line in response.content if line.strip()]
    is_whole = len(events) > 2 and b'"finish_reason":"length"' in events[-2][1]
    return [at for at, _ in events] if is_whole else None


async def post(http: aiohttp.ClientSession, path: str, body: bytes) -> int:
    async with http.post(path, data=body) as response:
        await response.read()
        return response.status


async def large_prompts(http: aiohttp.ClientSession) -> Rows:
    """They are too long for the context, which is known only once each has been tokenised."""
    texts = ("".join(source(100_000) for _ in range(20)) for _ in range(20))
    bodies = [json.dumps({"messages": [user(text)]}).encode() for text in texts]
    running = asyncio.create_task(stream(http, 300))
    await asyncio.sleep(0.5)
    arrivals, waits = asyncio.gather(*(post(http, CHAT, body) for body in bodies)), []
    while not arrivals.done():
        start = time.perf_counter()
        async with http.get("/live", raise_for_status=True):
            waits.append(time.perf_counter() - start)
        await asyncio.sleep(0.01)
    if set(await arrivals) != {400} or running.done():
        raise RuntimeError("the prompts were not all tokenised while the stream ran")
    gap = max(later - earlier for earlier, later in pairwise(await running))
    return [
        ("slowest `/live` while twenty 2 MB prompts arrive", f"{max(waits) * 1e3:.0f} ms"),
        ("longest gap meanwhile in a stream paced at 50 ms", f"{gap * 1e3:.0f} ms"),
    ]


async def many_streams(http: aiohttp.ClientSession, process: psutil.Process) -> Rows:
    results = await asyncio.gather(*(stream(http, 40) for _ in range(STREAMS)))
    whole = [times for times in results if times]
    last_start = max(times[0] for times in whole)
    together = sum(times[-1] > last_start for times in whole)
    return [
        (
            f"errors in {STREAMS:,} streams",
            f"{STREAMS - len(whole)}, with {together:,} open at once",
        ),
        ("highest RSS until then", f"{peak_rss(process) >> 20} MB"),
    ]


async def many_requests(http: aiohttp.ClientSession, process: psutil.Process) -> Rows:
    async def client() -> None:
        for _ in range(125):
            body = json.dumps({"messages": [user(prose(32))], "max_tokens": 4}).encode()
            if await post(http, CHAT, body) != 200:
                raise RuntimeError("a request failed")

    sizes = [process.memory_info().rss >> 20]
    for _ in range(5):
        await asyncio.gather(*(client() for _ in range(32)))
        sizes.append(process.memory_info().rss >> 20)
    return [("RSS after every 4,000 of 20,000 requests", f"{', '.join(map(str, sizes))} MB")]


async def cores_used(http: aiohttp.ClientSession, gateway: Process, workers: int) -> Rows:
    """On the render route, so that no engine competes for the cores."""
    body = json.dumps({"messages": agent_history(90)}).encode()

    def cpu() -> float:
        return sum(
            sum(member.cpu_times()[:2]) for member in gateway.family() if member.is_running()
        )

    async def client() -> None:
        for _ in range(30):
            if await post(http, f"{CHAT}/render", body) != 200:
                raise RuntimeError("a request failed")

    before, start = cpu(), time.perf_counter()
    await asyncio.gather(*(client() for _ in range(32)))
    seconds = time.perf_counter() - start
    figures = f"{(cpu() - before) / seconds:.2f} cores, {32 * 30 / seconds:.0f} prompts/s"
    return [(f"`--workers {workers}`, rendering long prompts", figures)]


async def one_engine(http: aiohttp.ClientSession, gateway: Process) -> Rows:
    """The busiest worker is what caps a host that has cores to spare for the engine."""
    workers = gateway.workers()

    async def client(streams: int) -> None:
        for _ in range(streams):
            if not await stream(http, 64):
                raise RuntimeError("a stream failed")

    await asyncio.gather(*(client(1) for _ in range(128)))
    before = list(map(cpu_seconds, workers))
    await asyncio.gather(*(client(8) for _ in range(128)))
    used = [cpu_seconds(worker) - then for worker, then in zip(workers, before, strict=True)]
    per_token = 1e6 / (128 * 8 * 64)
    memory = (
        sum(member.memory_full_info().pss for member in gateway.family() if member.is_running())
        >> 20
    )
    figures = (
        f"{max(used) * per_token:.0f} µs a token in the busiest worker, "
        f"{sum(used) * per_token:.0f} µs in all; {memory} MB with the engine"
    )
    return [(f"`--workers {len(workers)}`, vLLM in process, 128 streams", figures)]


def wait_until_settled(gateway: Process, workers: int = 1) -> Process:
    """Each worker serves, and has loaded `fastokens`, whose work is no request's."""
    gateway.wait()
    wait_for(lambda: len(gateway.workers()) == workers, 120)
    wait_for(lambda: all(member.cpu_percent(0.2) < 10 for member in gateway.workers()), 60)
    return gateway


def measure(model: str, engine_flags: list[str]) -> Rows:
    script = Script(logged=False)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with vllm_server(
        model, script, "--max-num-seqs", STREAMS + 100, "--max-num-batched-tokens", 16384, rust=True
    ) as replica:
        upstream = ("--upstream", replica.wait().client.url)
        start = time.perf_counter()
        with serve(model, *upstream) as gateway:
            process = psutil.Process(gateway.wait().popen.pid)
            rows = [("ready after", f"{time.perf_counter() - start:.1f} s")]
            wait_until_settled(gateway)
            script.play()
            rows += run(gateway, lambda http: many_requests(http, process))
            script.play(steps_per_second=1)
            rows += run(gateway, partial(many_streams, process=process))
            script.play(steps_per_second=20)
            rows += run(gateway, large_prompts)
            rows.append(("highest RSS in all of this", f"{peak_rss(process) >> 20} MB"))
        for workers in (1, 2):
            with serve(model, *upstream, "--workers", workers) as gateway:
                wait_until_settled(gateway, workers)
                rows += run(gateway, partial(cores_used, gateway=gateway, workers=workers))
    return rows + measure_in_process(model, engine_flags)


def measure_in_process(model: str, engine_flags: list[str]) -> Rows:
    script, rows = Script(logged=False), []
    script.play(steps_per_second=50)
    for workers in (1, 2):
        with gateway_with_vllm(model, script, "--workers", workers, *engine_flags) as gateway:
            rows += run(wait_until_settled(gateway, workers), partial(one_engine, gateway=gateway))
    return rows
