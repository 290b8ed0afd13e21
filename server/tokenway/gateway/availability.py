"""Tells the metrics and the log which models can be served."""

import asyncio
import logging

from tokenway.core import metrics
from tokenway.gateway.gateway import Gateway

logger = logging.getLogger(__name__)


async def watch_models(gateway: Gateway) -> None:
    """Returns when every engine is dead."""
    known: dict[str, bool] = {}
    while gateway.alive:
        for model in gateway.catalogue.models:
            name, engine = model.name, model.pipeline.engine
            if (is_available := engine.problem() is None) != known.get(name):
                known[name] = is_available
                metrics.MODEL_AVAILABLE.labels(name).set(is_available)
                if not engine.alive:
                    logger.error("%s needs a restart: %s", name, engine.problem())
        await asyncio.sleep(0.25)
