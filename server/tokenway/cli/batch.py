"""`tokenway batch`."""

import argparse
import asyncio
import signal
import sys
from contextlib import closing

import uvloop
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tokenway.cli.flags import read_settings
from tokenway.config.settings import BatchSettings
from tokenway.core import logs
from tokenway.gateway.batch import Batch
from tokenway.pipeline.core import open_pipeline


async def _run(batch: Batch, settings: BatchSettings) -> None:
    async with open_pipeline(settings) as pipeline:
        if task := asyncio.current_task():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True)) as progress:
            bar = progress.add_task("requests", total=batch.total, completed=batch.outcomes.total())
            await batch.run(pipeline, settings.concurrency, lambda: progress.advance(bar))


def run_batch(arguments: argparse.Namespace) -> int:
    settings = read_settings(BatchSettings, arguments)
    logs.configure("info")
    with closing(Batch(arguments.input, arguments.output, settings)) as batch:
        try:
            if batch.outcomes.total() < batch.total:
                uvloop.run(_run(batch, settings))
        except asyncio.CancelledError:
            return 128 + signal.SIGTERM
        finally:
            counts = [f"{count} {outcome}" for outcome, count in batch.outcomes.items() if count]
            if left := batch.total - batch.outcomes.total():
                counts.append(f"{left} left: run the same command again to resume")
            print(", ".join(counts) or "The input holds no requests.", file=sys.stderr)
    return 0
