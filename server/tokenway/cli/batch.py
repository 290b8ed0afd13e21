"""`tokenway batch`."""

import argparse
import asyncio
import logging
import signal
import sys
from contextlib import closing

import uvloop
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tokenway.cli.flags import read_settings
from tokenway.config.layers import given_layer, validated
from tokenway.config.server_settings import ServerSettings
from tokenway.config.settings import BatchOptions, PipelineSettings
from tokenway.config.sources import Config
from tokenway.core import logs
from tokenway.gateway.batch import Batch
from tokenway.gateway.gateway import open_gateway

logger = logging.getLogger(__name__)


async def _run(batch: Batch, settings: PipelineSettings, concurrency: int) -> None:
    async with open_gateway(Config(ServerSettings(), [settings])) as gateway:
        if task := asyncio.current_task():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True)) as progress:
            bar = progress.add_task("requests", total=batch.total, completed=batch.outcomes.total())
            await batch.run(gateway, concurrency, lambda: progress.advance(bar))
        for (_, model), totals in (await gateway.ledger.usage()).items():
            logger.info("usage", extra={"fields": {"model": model, **totals._asdict()}})


def run_batch(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)
    options = validated(BatchOptions, [given_layer(vars(arguments), BatchOptions.model_fields)])
    logs.configure("info")
    with closing(Batch(arguments.input, arguments.output, settings)) as batch:
        if batch.unchecked:
            logger.warning(
                "%d results have no `origin`, so they count as done even if their request changed",
                batch.unchecked,
            )
        try:
            if batch.outcomes.total() < batch.total:
                uvloop.run(_run(batch, settings, options.concurrency))
        except asyncio.CancelledError:
            return 128 + signal.SIGTERM
        finally:
            counts = [f"{count} {outcome}" for outcome, count in batch.outcomes.items() if count]
            if left := batch.total - batch.outcomes.total():
                counts.append(f"{left} left: run the same command again to resume")
            print(", ".join(counts) or "The input holds no requests.", file=sys.stderr)
    return 0
