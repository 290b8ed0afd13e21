"""Starts the frontends side by side, and has them take turns at the same workloads."""

import asyncio
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version

from packaging.version import Version

from benchmarks import frontend_cost, load
from benchmarks.report import IN_PROCESS, OURS, PYTHON, REMOTE, RUST
from tests.support.gateway import NAME, Process, serve
from tests.support.vllm import START_METHOD, Script, gateway_with_vllm, vllm_server

FASTOKENS = "vLLM Python with fastokens"
ENGINE = ["--max-num-seqs", "1024", "--max-model-len", "131072"]
PARSERS = {"deepseek-v3.2": ("deepseek_v3", "deepseek_v32"), "qwen3": ("qwen3", "hermes")}
WORKLOADS = ["streams", "small", "conversation", "messages", "responses"]
LENGTHS = ["reasoning_1k", "reasoning_16k", "argument_1k", "argument_16k", "prompt_sizes"]


def available(*, with_python: bool) -> list[str]:
    """vLLM refuses an older `fastokens`."""
    has_fastokens = Version(version("fastokens")) >= Version("0.3.6")
    return [RUST, *OURS, *[PYTHON, *[FASTOKENS] * has_fastokens] * with_python]


def start(name: str, model: str, script: Script, replica: Process | None) -> Process:
    if name == IN_PROCESS:
        return gateway_with_vllm(model, script, *ENGINE)
    if name == REMOTE:
        return serve(model, "--upstream", replica.client.url)
    reasoning, calls = PARSERS[model]
    flags = ["--reasoning-parser", reasoning, "--tool-call-parser", calls]
    flags += [*ENGINE, "--enable-auto-tool-choice"]
    environment = {"VLLM_USE_FASTOKENS": "1"} if name == FASTOKENS else {}
    environment[START_METHOD] = "spawn"  # A peer is measured as `vllm serve` runs by default.
    return vllm_server(model, script, *flags, rust=name == RUST, environment=environment)


def charged_process(name: str, server: Process) -> int:
    """The one that handles requests, once it is ready."""
    if name in OURS:
        return load.wait_until_settled(server).popen.pid
    running = [member for member in server.wait().family() if member.is_running()]
    return next((m.pid for m in running if m.name() == "vllm-rs"), server.popen.pid)


def measure(model: str, names: Sequence[str], workloads: Sequence[str], rounds: int) -> dict:
    """For each frontend, workload and figure, the median of the rounds."""
    script, figures = Script(logged=False), defaultdict(lambda: defaultdict(list))
    script.environment["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"  # Qwen3's own is too short.
    with ExitStack() as stack:
        servers: dict[str, Process] = {}
        for name in dict.fromkeys([RUST, *names]):  # It is the remote gateway's replica too.
            servers[name] = stack.enter_context(start(name, model, script, servers.get(RUST)))
        ids = {name: charged_process(name, server) for name, server in servers.items()}
        for workload in workloads:
            for name in [*names] * rounds:
                words = [servers[name].client.url, NAME, str(ids[name]), "--dialect", model]
                words += ["--script", str(script.path), "--only", workload]
                words += ["--repeats", "1", "--long-rate", "1000"]
                found = asyncio.run(frontend_cost.measure(frontend_cost.parse_arguments(words)))
                del found[workload]["cpu_runs"]
                for figure, value in found[workload].items():
                    figures[name, workload][figure].append(value)
    return {
        name: {
            workload: {k: statistics.median(v) for k, v in figures[name, workload].items()}
            for workload in workloads
        }
        for name in names
    }
