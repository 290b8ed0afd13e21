"""What the costliest requests take from a gateway: its memory, and its time for everyone else.

    python -m benchmarks.limits [--in-process] [WORDS]

Each kind runs at a usual size and at ten times that, on official vLLM with scripted tokens. WORDS
picks the kinds that have them in their name. Prints Markdown, and fails if a target is missed.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import httpx
import psutil

from tests.support import heavy, vision
from tests.support.gateway import Process, serve
from tests.support.vllm import Script, gateway_with_vllm, vllm_server

MOST_BYTES, LONGEST_STALL = 1e9, 0.25
CAP_BYTES, CAP_SECONDS = 4 << 30, 180


@contextmanager
def gateway_for(model: str, in_process: bool) -> Iterator[Process]:
    script = Script(logged=False)
    script.play(heavy.OPENINGS, tokens_per_step=8)
    with ExitStack() as running:
        if in_process:
            gateway = gateway_with_vllm(model, script)
        else:
            replica = running.enter_context(vllm_server(model, script, rust=True))
            gateway = serve(model, "--upstream", replica.wait().client.url)
        running.enter_context(gateway).wait().client.chat(max_tokens=1)
        yield gateway


def request(make: Callable, port: int, times: int) -> Callable[[], str]:
    path, body = make(times)
    return partial(heavy.send, port, path, json.dumps(body).encode())


def measure(gateway: Process, kinds: dict[str, Callable]) -> Iterator[bool]:
    """Prints a row for each run, and yields whether it met the targets."""
    idle, port = psutil.Process(gateway.popen.pid).memory_info().rss, gateway.client.port
    for name, make in kinds.items():
        for times in (1, 10):
            run = partial(make, port, times) if name in heavy.FLOODS else request(make, port, times)
            with heavy.Watch(gateway, CAP_BYTES, CAP_SECONDS) as watch:
                try:
                    outcome = run()
                except (httpx.TransportError, OSError):
                    outcome = "no reply"
            serves = (
                gateway.popen.poll() is None and gateway.client.try_chat(max_tokens=1).is_success
            )
            above = watch.peak - idle
            figures = f"{max(0, above) / 1e6:.0f} | {watch.stall * 1e3:.0f} | {watch.seconds:.1f}"
            print(f"| {name} | {times} | {outcome} | {figures} |", flush=True)
            if not serves:
                sys.exit(f"The server no longer serves:\n{gateway.log[-3000:]}")
            yield above < MOST_BYTES and watch.stall < LONGEST_STALL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--in-process", action="store_true")
    arguments = parser.parse_args()
    print("| Kind | Size | Outcome | MB above idle | Longest stall, ms | Seconds |")
    print("|---|--:|---|--:|--:|--:|")
    met = []
    for model, kinds in (
        ("deepseek-v3.2", heavy.REQUESTS | heavy.FLOODS),
        (vision.folder_with_weights(), heavy.IMAGE_REQUESTS),
    ):
        if kinds := {n: kind for n, kind in kinds.items() if any(w in n for w in arguments.words)}:
            with gateway_for(model, arguments.in_process) as gateway:
                met += measure(gateway, kinds)
    if not all(met):
        sys.exit(
            f"{met.count(False)} of {len(met)} runs took over 1 GB, or stalled for over 250 ms."
        )


if __name__ == "__main__":
    main()
