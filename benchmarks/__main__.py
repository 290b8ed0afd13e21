"""Compare tokenway with vLLM's two frontends on the same scripted engine, and put it under load.

    python -m benchmarks [MODEL]

MODEL is a folder with DeepSeek-V3.2's config and tokenizer. Prints Markdown and draws a chart.
"""

import argparse
import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import psutil
from packaging.version import Version

from benchmarks import frontend_cost, load, report
from benchmarks.report import IN_PROCESS, PYTHON, REMOTE, RUST
from tests.support.gateway import NAME, Process, serve
from tests.support.vllm import Script, gateway_with_vllm, vllm_server

FASTOKENS = "vLLM Python with fastokens"
ENGINE = ["--max-num-seqs", "1024"]
PARSERS = ["--reasoning-parser", "deepseek_v3", "--tool-call-parser", "deepseek_v32"]
SHARED_WORKLOADS = ["streams", "small", "conversation"]
LENGTH_WORKLOADS = ["reasoning_1k", "reasoning_16k", "argument_1k", "argument_16k", "prompt_sizes"]


@contextmanager
def frontend(name: str, model: str, script: Script) -> Iterator[tuple[Process, int]]:
    """A running server, and the id of the one process that handles its requests."""
    if name == IN_PROCESS:
        with gateway_with_vllm(model, script, "--", *ENGINE) as gateway:
            yield gateway.wait(), gateway.popen.pid
    elif name == REMOTE:
        with (
            vllm_server(model, script, *ENGINE, rust=True) as replica,
            serve(model, "--upstream", replica.wait().client.url) as gateway,
        ):
            yield load.wait_until_settled(gateway), gateway.popen.pid
    else:
        flags = [*ENGINE, *PARSERS, "--enable-auto-tool-choice"]
        environment = {"VLLM_USE_FASTOKENS": "1"} if name == FASTOKENS else {}
        with vllm_server(
            model, script, *flags, rust=name == RUST, environment=environment
        ) as server:
            family = server.wait().family()
            rust = [
                member.pid
                for member in family
                if member.is_running() and member.name() == "vllm-rs"
            ]
            yield server, rust[0] if name == RUST else server.popen.pid


def measure(name: str, arguments: argparse.Namespace) -> dict:
    script = Script(logged=False)
    workloads = SHARED_WORKLOADS + (LENGTH_WORKLOADS if name in (IN_PROCESS, REMOTE) else [])
    with frontend(name, arguments.model, script) as (server, pid):
        words = [server.client.url, NAME, str(pid), "--script", str(script.path)]
        words += ["--repeats", str(arguments.repeats), "--long-rate", "1000", "--only", *workloads]
        return asyncio.run(frontend_cost.measure(frontend_cost.parse_arguments(words)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="deepseek-v3.2")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"))
    arguments = parser.parse_args()
    if Path(arguments.model).is_dir():
        arguments.model = str(Path(arguments.model).resolve())

    names = [PYTHON, RUST, IN_PROCESS, REMOTE]
    if Version(version("fastokens")) >= Version("0.3.6"):
        names.insert(1, FASTOKENS)
    else:
        print(
            f"No column for VLLM_USE_FASTOKENS=1: vLLM refuses fastokens {version('fastokens')}.\n"
        )
    costs = {name: measure(name, arguments) for name in names}
    arguments.output.mkdir(exist_ok=True)
    (arguments.output / "costs.json").write_text(json.dumps(costs, indent=1))
    report.draw(costs, arguments.output / "costs.png")
    print(report.costs_table(costs), report.growth_table(costs), sep="\n\n", flush=True)
    print()
    print(report.table(["under load", "measured"], load.measure(arguments.model, ENGINE)))
    print(f"\n{psutil.cpu_count()} cores. The chart and all figures are in {arguments.output}.")


if __name__ == "__main__":
    main()
