"""Compare tokenway with vLLM's two frontends on the same scripted engine, and put it under load.

    python -m benchmarks [PART ...]

Prints Markdown and draws a chart. The models' configs and tokenizers come from ../shared.
"""

import argparse
import json
from pathlib import Path

import psutil

from benchmarks import frontends, load, report, stages

PARTS = [*frontends.PARSERS, "stages", "growth", "load"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Any of {', '.join(PARTS)}.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without-python", action="store_true", help="Its frontend is slow.")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    arguments.output.mkdir(exist_ok=True)
    names = frontends.available(with_python=not arguments.without_python)

    for part in arguments.parts or PARTS:
        if part == "load":
            table = report.table(
                ["under load", "measured"], load.measure(PARTS[0], frontends.ENGINE)
            )
        elif part == "stages":
            table = stages.measure(PARTS[0])
        elif part == "growth":
            costs = frontends.measure(PARTS[0], report.OURS, frontends.LENGTHS, arguments.rounds)
            table = report.growth_table(costs)
        else:
            costs = frontends.measure(part, names, frontends.WORKLOADS, arguments.rounds)
            (arguments.output / f"{part}.json").write_text(json.dumps(costs, indent=1))
            report.draw(costs, arguments.output / f"{part}.png")
            table = report.costs_table(costs)
        print(f"{part}\n\n{table}\n", flush=True)
    print(f"{psutil.cpu_count()} cores. The charts and all figures are in {arguments.output}.")


if __name__ == "__main__":
    main()
