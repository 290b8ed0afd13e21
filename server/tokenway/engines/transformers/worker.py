"""One thread that gives the running requests a forward pass each, in turn."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tokenway.core.errors import GenerationFailed, TokenwayError

logger = logging.getLogger(__name__)

T = TypeVar("T")
_END = object()


@dataclass(eq=False)
class _Job:
    priority: int
    passes: Iterator[object]
    deliver: Callable[[object], Any]
    over: bool = False


class Worker:
    def __init__(self, most_running: int) -> None:
        self._most_running = most_running
        self._arrivals: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="transformers", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    async def close(self) -> None:
        self._arrivals.put(None)
        await asyncio.to_thread(self._thread.join)

    async def run(self, passes: Iterator[T | None], priority: int) -> AsyncGenerator[T, None]:
        """`passes` yields after every forward pass, and None where that had no result."""
        results: asyncio.Queue[Any] = asyncio.Queue()
        call_in_loop = asyncio.get_running_loop().call_soon_threadsafe
        job = _Job(priority, passes, lambda result: call_in_loop(results.put_nowait, result))
        self._arrivals.put(job)
        try:
            while (result := await results.get()) is not _END:
                if isinstance(result, TokenwayError):
                    raise result
                yield result
        finally:
            job.over = True

    def _work(self) -> None:
        running: list[_Job] = []
        waiting: list[_Job] = []
        while True:
            while not (running or waiting) or not self._arrivals.empty():
                if (arrival := self._arrivals.get()) is None:
                    return
                waiting.append(arrival)
            waiting.sort(key=lambda job: job.priority)
            while waiting and len(running) < self._most_running:
                running.append(waiting.pop(0))
            for job in running:
                if not job.over:
                    self._advance(job)
            running = [job for job in running if not job.over]

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _advance(self, job: _Job) -> None:
        try:
            result = next(job.passes, _END)
        except TokenwayError as error:
            result = error
        except Exception:  # Out of memory, say: that ends one request, not the thread.
            logger.exception("generation failed")
            result = GenerationFailed("The engine failed on this request.")
        if result is not None:
            job.over |= isinstance(result, TokenwayError) or result is _END
            job.deliver(result)
