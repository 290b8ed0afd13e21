"""A time limit on another server, which does not blame it for a pause of our own event loop.

After a long pause, as in a burst of requests, a plain timer fires before the answer is read.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_TICKS = 20
"""A pause of any length uses up one. A handshake needs several turns of the loop."""


@asynccontextmanager
async def peer_timeout(seconds: float) -> AsyncIterator[None]:
    """Raises TimeoutError, as `asyncio.timeout` does."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / _TICKS, tick, left - 1)
        else:
            deadline.reschedule(loop.time())

    async with asyncio.timeout(None) as deadline:
        timer = loop.call_later(seconds / _TICKS, tick, _TICKS - 1)
        try:
            yield
        finally:
            timer.cancel()
