"""Score a model's tool calls on BFCL's single-turn cases, through several servers.

    python -m benchmarks.scores [MODEL] [--cases N]
    python -m benchmarks.scores MODEL --server NAME=URL --server NAME=URL

Without --server, it starts `vllm serve`, and two gateways in front of that. Otherwise it asks any
OpenAI-compatible servers, with the key in OPENAI_API_KEY, and compares the others with the first.
Prints Markdown. A second run goes on from the replies that the first one kept.
"""

import argparse
import asyncio
import hashlib
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import httpx
from jsonschema import Draft202012Validator
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from benchmarks import bfcl, intervals
from benchmarks.report import table
from tests.support.gateway import TOKENWAY, Process, free_port
from tests.support.vllm import VLLM

GATEWAYS = {"tokenway": [], "tokenway, strict level parameter": ["--tool-strict-level=parameter"]}


class Replies:
    """One server's, in a file of JSON lines. Each has either a `reply` or a `failure`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch()
        whole, end, _ = path.read_bytes().rpartition(b"\n")
        os.truncate(path, len(whole + end))  # A killed run may have left half a line.
        records = map(json.loads, whole.splitlines())
        self._records = {(each["case"], each["request"]): each for each in records}

    def get(self, case: bfcl.Case, request: dict) -> dict:
        return self._records.get((case.id, _digest(request)), {})

    def add(self, case: bfcl.Case, request: dict, outcome: dict) -> None:
        record = {"case": case.id, "request": _digest(request), **outcome}
        self._records[case.id, record["request"]] = record
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")


def _digest(request: dict) -> str:
    """So that a reply of another model, or under other settings, is not taken for this one's."""
    return hashlib.sha256(json.dumps(request).encode()).hexdigest()[:16]


class Result(NamedTuple):
    fault: str | None
    """None if the reply is right."""
    choice: dict | None = None
    """None if the request failed."""
    fits: Sequence[bool] = ()
    """For each call, whether it names a tool and fits its schema."""

    @property
    def is_right(self) -> bool:
        return self.fault is None


def judge(case: bfcl.Case, record: dict) -> Result:
    if "failure" in record:
        return Result(record["failure"])
    choice = record["reply"]["choices"][0]
    calls = [call["function"] for call in choice["message"].get("tool_calls") or ()]
    return Result(case.fault_in(calls), choice, [_fits(call, case.tools) for call in calls])


def _fits(call: dict, tools: list[dict]) -> bool:
    """By another library than the one that tokenway checks with."""
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    try:
        return Draft202012Validator(schemas[call["name"]]).is_valid(json.loads(call["arguments"]))
    except (KeyError, TypeError, ValueError):
        return False


def request_for(case: bfcl.Case, options: argparse.Namespace) -> dict:
    request = {"model": options.model, "messages": case.messages, "temperature": 0}
    request |= {"tools": case.tools} if case.tools else {}
    return request | {"max_completion_tokens": options.max_tokens} | options.extra_body


async def ask(client: httpx.AsyncClient, url: str, request: dict) -> dict:
    try:
        response = await client.post(f"{url}/chat/completions", json=request)
    except httpx.RequestError as error:
        return {"failure": repr(error)}
    try:
        if response.is_success and response.json()["choices"][0]["message"]:
            return {"reply": response.json()}
    except (LookupError, TypeError, ValueError):
        pass
    return {"failure": f"HTTP {response.status_code}: {response.text[:500]}"}


async def collect(
    cases: list[bfcl.Case],
    urls: dict[str, str],
    replies: dict[str, Replies],
    options: argparse.Namespace,
) -> None:
    """Asks for each reply that is not kept yet, and so again where a request has failed."""
    pending = iter(cases)
    progress = Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)
    )
    bar = progress.add_task("Cases", total=len(cases))

    async def work(client: httpx.AsyncClient) -> None:
        for case in pending:
            request = request_for(case, options)
            for name, url in urls.items():
                if "reply" in replies[name].get(case, request):
                    continue
                replies[name].add(case, request, outcome := await ask(client, url, request))
                if "failure" in outcome:
                    progress.console.out(f"{name} failed on {case.id}: {outcome['failure']}")
            progress.advance(bar)
            done = progress.tasks[bar].completed
            if not progress.console.is_terminal and done % 20 == 0:  # A log shows no bar.
                progress.console.out(f"{done} of {len(cases)} cases")

    key = os.environ.get("OPENAI_API_KEY") if options.server else None
    async with httpx.AsyncClient(
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=options.timeout,
        limits=httpx.Limits(max_keepalive_connections=0),  # A server may close an idle one.
    ) as client:
        with progress:
            await asyncio.gather(*(work(client) for _ in range(options.concurrency)))


def summary(results: dict[str, list[Result]]) -> str:
    first, baseline = next(iter(results.items()))
    columns = [_figures(own, first, baseline) for own in results.values()]
    rows = [[label, *(column.get(label, "") for column in columns)] for label in columns[-1]]
    return table([f"{len(baseline)} cases", *results], rows)


def _figures(results: list[Result], first: str, baseline: list[Result]) -> dict[str, str]:
    total, right = len(results), sum(result.is_right for result in results)
    low, high = intervals.of_share(right, total)
    figures = {"Right": f"{right}", "Accuracy": f"{right / total:.1%} ({low:.1%} to {high:.1%})"}
    if results is not baseline:
        changes = Counter(a.is_right - b.is_right for a, b in zip(results, baseline, strict=True))
        gained, lost = changes[1], changes[-1]
        low, high = intervals.of_paired_difference(gained, lost, total)
        figures[f"Cases gained and lost against {first}"] = f"{gained} and {lost}"
        figures["Difference in points"] = (
            f"{100 * (gained - lost) / total:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
        )
    fits = [fit for result in results for fit in result.fits]
    share = f"{sum(fits) / len(fits):.1%} ({sum(fits)} of {len(fits)})" if fits else "no calls"
    ends = Counter(r.choice.get("finish_reason") if r.choice else "failed" for r in results)
    return figures | {
        "Calls that fit their schema": share,
        "Replies cut off": f"{ends['length']}",
        "Failed requests, counted as wrong": f"{ends['failed']}",
    }


def by_category(cases: list[bfcl.Case], results: dict[str, list[Result]]) -> str:
    sizes = Counter(case.category for case in cases)
    right = [
        Counter(case.category for case, result in zip(cases, own, strict=True) if result.is_right)
        for own in results.values()
    ]
    rows = [[category, *(f"{each[category]}" for each in (sizes, *right))] for category in sizes]
    return table(["Right replies", "Cases", *results], rows)


def disagreements(cases: list[bfcl.Case], results: dict[str, list[Result]]) -> list[dict]:
    """The cases that some servers get right and others wrong."""
    return [
        {
            "case": case.id,
            "messages": case.messages,
            "tools": case.tools,
            "answer": case.answer,
            "servers": {
                name: {"fault": result.fault, "choice": result.choice}
                for name, result in zip(results, own, strict=True)
            },
        }
        for case, *own in zip(cases, *results.values(), strict=True)
        if len({result.is_right for result in own}) > 1
    ]


@contextmanager
def own_servers(model: str, parser: str) -> Iterator[dict[str, str]]:
    """On a GPU, or on one core where the scripted-vllm plugin is installed."""

    def start(*command: str, **environment: str) -> Process:
        address = ["--host", "127.0.0.1", "--port", port := free_port()]
        return running.enter_context(Process([*command, *address], port, environment))

    flags = ["--enable-auto-tool-choice", "--tool-call-parser", parser, "--enable-scale-out"]
    variables = {}
    if find_spec("scripted_vllm"):
        flags += ["--worker-cls", "benchmarks.sharing_worker.SharingWorker"]
        flags += ["--max-num-batched-tokens", "1024"]
        variables = {"SCRIPTED_VLLM_WEIGHTS": "bfloat16", "OMP_NUM_THREADS": "1"}
    with ExitStack() as running:
        print("Starting the servers.", file=sys.stderr)
        vllm = start(*VLLM, "serve", model, *flags, **variables).wait(seconds=3600)
        gateway = [*TOKENWAY, "serve", model, "--upstream", vllm.client.url]
        gateway += ["--health-timeout", "600"]  # A CPU takes long over a step.
        servers = {"vllm serve": vllm} | {n: start(*gateway, *own) for n, own in GATEWAYS.items()}
        yield {name: f"{server.wait().client.url}/v1" for name, server in servers.items()}


def named_url(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not (name and url.startswith(("http://", "https://"))):
        raise argparse.ArgumentTypeError("write it as NAME=URL, as in ours=http://host:8000/v1")
    return name, url.rstrip("/")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def json_object(text: str) -> dict:
    return {**json.loads(text)}


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", nargs="?", default="ibm-granite/granite-4.0-350m")
    add("--server", type=named_url, action="append", default=[], metavar="NAME=URL")
    add("--tool-call-parser", default="granite4", help="For the `vllm serve` that it starts.")
    add("--cases", type=count, help="The size of a sample. By default, all cases are asked.")
    add("--seed", type=int, default=0, help="Of the sample.")
    add("--max-tokens", type=count, default=4096, help="Of a reply.")
    add("--extra-body", type=json_object, default={}, help="Further fields of each request.")
    add("--concurrency", type=count, default=24)
    add("--timeout", type=count, default=1800, help="Seconds for one request.")
    add("--output", type=Path, default=Path("benchmarks/results/scores"), help="For the replies.")
    options = parser.parse_args(words)
    if len(dict(options.server)) < len(options.server):
        parser.error("each --server needs a name of its own")
    return options


def main(words: Sequence[str] | None = None) -> None:
    options = parse_arguments(words)
    cases = bfcl.shuffled(options.seed)[: options.cases]
    options.output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as running:
        urls = dict(options.server) or running.enter_context(
            own_servers(options.model, options.tool_call_parser)
        )
        replies = {name: Replies(options.output / f"{quote(name, ' ,')}.jsonl") for name in urls}
        asyncio.run(collect(cases, urls, replies, options))
    results = {
        name: [judge(case, own.get(case, request_for(case, options))) for case in cases]
        for name, own in replies.items()
    }
    differing = options.output / "disagreements.json"
    differing.write_text(json.dumps(disagreements(cases, results), indent=1))
    print(f"{options.model} on BFCL {bfcl.VERSION}, with 95% intervals\n")
    print(f"{summary(results)}\n\n{by_category(cases, results)}\n")
    print(f"The cases on which the servers disagree are in {differing}, beside all replies.")


if __name__ == "__main__":
    main()
