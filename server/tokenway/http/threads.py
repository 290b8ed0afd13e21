"""Runs the work on large requests and replies off the event loop, apart by size.

A small request so never waits behind a large one, and the largest are in memory one at a time.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenway.core import memory

T = TypeVar("T")

SMALL = 32 * 1024
"""Bytes. Less is quicker done than handed to a thread."""
_WORTH_GIVING_BACK = 1 << 21
# Every busy thread takes its turn at the GIL before the event loop gets it back, so there are few.
_THREADS = {
    largest: ThreadPoolExecutor(threads, thread_name_prefix="by-size")
    for largest, threads in ((1 << 17, 4), (1 << 19, 2), (1 << 21, 1), (1 << 23, 1), (1 << 62, 1))
}


async def run_by_size(size: int, work: Callable[[], T]) -> T:
    if size <= SMALL:
        return work()
    threads = next(threads for largest, threads in _THREADS.items() if size <= largest)
    loop = asyncio.get_running_loop()
    try:
        return await loop.run_in_executor(threads, work)
    finally:
        if size > _WORTH_GIVING_BACK:  # Soon, when what the work took has been freed.
            loop.call_later(0.2, loop.run_in_executor, None, memory.give_back)
