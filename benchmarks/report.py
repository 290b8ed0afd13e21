"""The measured costs as tables and a chart."""

import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

PYTHON, RUST = "vLLM Python", "vLLM Rust"
IN_PROCESS, REMOTE = "tokenway in process", "tokenway remote"
OURS = (IN_PROCESS, REMOTE)
ROWS = {
    "per streamed token, 64 streams": ("streams", "cpu_us_per_token", "µs"),
    "per small request": ("small", "cpu_ms_per_request", "ms"),
    "new turn on a 100k-token history": ("conversation", "turn_cpu_ms", "ms"),
    "new turn on Messages": ("messages", "turn_cpu_ms", "ms"),
    "new turn on Responses": ("responses", "turn_cpu_ms", "ms"),
    "unseen 90k-token prompt": ("conversation", "cold_cpu_ms", "ms"),
}


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def mean_ratio(costs: list[float], baseline: list[float]) -> list[float]:
    """The geometric mean of the rounds' ratios, and the ends of its 95% confidence interval."""
    logs = [math.log(a / b) for a, b in zip(costs, baseline, strict=True)]
    mean, margin = statistics.mean(logs), 2 * statistics.stdev(logs) / math.sqrt(len(logs))
    return [math.exp(value) for value in (mean, mean - margin, mean + margin)]


def ratio(costs: dict, name: str, row: str) -> float:
    workload, figure, _ = ROWS[row]
    return costs[name][workload][figure] / costs[RUST][workload][figure]


def costs_table(costs: dict) -> str:
    rows = [
        [
            row,
            *(
                f"{ratio(costs, n, row):.2f} ({costs[n][workload][figure]:.3g} {unit})"
                for n in costs
            ),
        ]
        for row, (workload, figure, unit) in ROWS.items()
    ]
    # A frontend that lags merges tokens and looks cheap; one that does not parse, too.
    for label, figure in (
        ("events per token", "events_per_token"),
        ("reasoning characters parsed", "reasoning_chars"),
    ):
        rows.append([label, *(f"{costs[name]['streams'][figure]:.4g}" for name in costs)])
    return table(["CPU, as a ratio to vLLM Rust", *costs], rows)


def growth_table(costs: dict) -> str:
    def growth(name: str, kind: str) -> str:
        short, long = (costs[name][f"{kind}_{size}"] for size in ("1k", "16k"))
        change = long["cpu_us_per_token"] / short["cpu_us_per_token"]
        return f"{change:.2f} ({long['events_per_token']:.2f} events per token)"

    names = OURS
    rows = [
        ["per reasoning token, 16k against 1k", *(growth(name, "reasoning") for name in names)],
        ["per argument token, 16k against 1k", *(growth(name, "argument") for name in names)],
        [
            "a prompt ten times as long",
            *(f"{costs[name]['prompt_sizes']['growth']:.1f}" for name in names),
        ],
    ]
    return table(["CPU, as a ratio", *names], rows)


def draw(costs: dict, path: Path) -> None:
    figure = Figure(figsize=(9, 6.3), layout="constrained")
    names = list(costs)[::-1]
    colours = ["#1f77b4" if name.startswith("tokenway") else "#999999" for name in names]
    for axes, row in zip(figure.subplots(3, 2, sharey=True).flat, ROWS, strict=True):
        bars = axes.barh(names, [ratio(costs, name, row) for name in names], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=row, xticks=[])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Frontend CPU as a ratio to vLLM's Rust frontend (less is better)")
    figure.savefig(path, dpi=110)
