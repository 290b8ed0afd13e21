"""Writes that outlast their requests, so that a client that leaves cuts none short."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from tokenway.core.errors import StoreFailed
from tokenway.core.threads import Workload, workload

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class Writes:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()
        self._is_finishing = False

    def start(self, write: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        context = copy_context()
        context.run(workload.set, Workload())  # The request's own may be over.
        self._running.add(task := asyncio.create_task(write, context=context))
        task.add_done_callback(self._running.discard)
        return task

    async def insist(self, write: Callable[[], Awaitable[None]], session: str) -> None:
        """Tries until the store is back, or the server stops."""
        while True:
            with suppress(StoreFailed):
                return await write()
            if self._is_finishing:
                logger.error("the session %s may show as delivered a call that was not", session)
                return None
            await asyncio.sleep(_RETRY_SECONDS)

    async def finish(self) -> None:
        self._is_finishing = True
        await asyncio.gather(*self._running, return_exceptions=True)
