"""Runs the work on large requests and replies off the event loop, apart by size.

A small request so never waits behind a large one, and the largest are in memory one at a time.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from tokenway.core import memory

T = TypeVar("T")

SMALL = 32 * 1024
"""Bytes. Less is quicker done than handed to a thread."""
_WORTH_GIVING_BACK = 1 << 21
# Every busy thread takes its turn at the GIL before the event loop gets it back, so there are few.
_THREADS_BY_LARGEST = {1 << 17: 4, 1 << 19: 2, 1 << 21: 1, 1 << 23: 1, 1 << 62: 1}
_POOLS = {
    largest: ThreadPoolExecutor(threads, thread_name_prefix="by-size")
    for largest, threads in _THREADS_BY_LARGEST.items()
}


def _class_of(size: int) -> int:
    return next(largest for largest in _THREADS_BY_LARGEST if size <= largest)


class Turns:
    """One for each thread. A request that waits for a turn has not begun, and so takes no room."""

    def __init__(self) -> None:
        self._turns = {largest: asyncio.Semaphore(n) for largest, n in _THREADS_BY_LARGEST.items()}

    def for_size(self, size: int) -> AbstractAsyncContextManager[object]:
        return nullcontext() if size <= SMALL else self._turns[_class_of(size)]


async def run_by_size(size: int, work: Callable[[], T]) -> T:
    if size <= SMALL:
        return work()
    loop = asyncio.get_running_loop()
    try:
        return await loop.run_in_executor(_POOLS[_class_of(size)], work)
    finally:
        if size > _WORTH_GIVING_BACK:  # Soon, when what the work took has been freed.
            loop.call_later(0.2, loop.run_in_executor, None, memory.give_back)


@dataclass(slots=True)
class Workload:
    """The bytes that one request has read so far: its body, and what it needs from the store."""

    size: int = 0
    hold: Callable[[int], None] | None = None
    """Learns each new size, and raises if the server has no room for it."""


workload: ContextVar[Workload | None] = ContextVar("workload", default=None)
"""That of the running request. A plain call has none, and computes on its own thread."""


async def compute(work: Callable[[], T], *, reads: int = 0, is_slow: bool = False) -> T:
    """Runs a step of the running request, for which it `reads` so many more bytes."""
    if (load := workload.get()) is None:
        return work()
    load.size += reads
    if reads and load.hold:
        load.hold(load.size)
    return await run_by_size(max(load.size, SMALL + 1) if is_slow else load.size, work)
