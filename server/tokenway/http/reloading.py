"""Reads the configuration again, on SIGHUP or when one of its files changes."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace

from tokenway.config.limits import Limits
from tokenway.config.server_settings import AccessSettings, ServerSettings
from tokenway.config.sources import Config, Sources, stamps_of
from tokenway.core import memory, metrics
from tokenway.core.errors import SetupError
from tokenway.engines.base import Engine
from tokenway.gateway.gateway import Gateway
from tokenway.http.request import ActiveRequests

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 30
"""A reload can fail for a cause outside its files: the hub, or a secret that is not there yet."""


class Reloader:
    def __init__(
        self, sources: Sources, config: Config, gateway: Gateway, active: ActiveRequests
    ) -> None:
        self._sources = sources
        self._started_with = config.server
        self._stamps = config.stamps
        self._gateway = gateway
        self._active = active
        self._failure: str | None = None
        self._tried_at = 0.0
        self._notes = config.notes
        for result in ("done", "failed"):  # Or an alert on the increase would miss the first.
            metrics.RELOADS.labels(result)

    async def run(self, asked: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as retirements:
            seen = self._stamps
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(asked.wait(), _POLL_SECONDS)
                # A file must be the same twice, since half of one may be valid too.
                before, seen = seen, stamps_of(self._stamps)
                is_new = asked.is_set() or before == seen != self._stamps
                is_retry = self._failure and time.monotonic() > self._tried_at + _RETRY_SECONDS
                if is_new or (is_retry and before == seen):
                    asked.clear()
                    self._stamps, self._tried_at = seen, time.monotonic()
                    for engine in await self._try(is_new=is_new):
                        retirements.create_task(self._retire(engine))

    async def _try(self, *, is_new: bool) -> list[Engine]:
        if not self._stamps:
            logger.info("SIGHUP: there is no --config or --api-key-file to reload")
            return []
        try:
            unused = await self._reload()
        except Exception as error:  # A plugin's too: nothing in a file may end a running server.
            message = error.message if isinstance(error, SetupError) else type(error).__name__
            if is_new or message != self._failure:
                metrics.RELOADS.labels("failed").inc()
                logger.error(
                    "the reload failed, and the old configuration stays in force: %s",
                    message,
                    exc_info=not isinstance(error, SetupError),
                )
            self._failure = message
            return []
        self._failure = None
        metrics.RELOADS.labels("done").inc()
        return unused

    async def _reload(self) -> list[Engine]:
        config, old = await asyncio.to_thread(self._sources.load), self._started_with
        if self._gateway.callers and not config.keys:
            raise SetupError("It has no keys, so anyone would be served. Restart if that is meant.")
        for name in ServerSettings.model_fields.keys() - AccessSettings.model_fields.keys():
            if getattr(config.server, name) != getattr(old, name):
                logger.warning("the new `%s` needs a restart", name)
        limits = {name: getattr(old, name) for name in Limits.model_fields}
        models = [model.model_copy(update=limits) for model in config.models]
        unused = await self._gateway.reload(replace(config, models=models))
        for note in config.notes:
            if note not in self._notes:
                logger.info(note)
        self._stamps, self._notes = config.stamps, config.notes
        served = self._gateway.catalogue.models
        logger.info("reloaded: %d models and %d keys", len(served), len(config.keys))
        return unused

    async def _retire(self, engine: Engine) -> None:
        try:
            await self._active.wait_for_current()
        finally:
            await engine.close()
        await asyncio.to_thread(memory.give_back)
