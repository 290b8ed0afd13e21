"""Notices an engine that has hung, which vLLM's own `errored` does not.

The engine answers a check between two steps, also while it is idle, paused or in the middle of a
chunked prefill. So silence means that one step has not ended. It may last for `--busy-timeout` if
something shows work: the engine's processes compute, as while they compile a kernel or load
weights, or a long prompt was waiting when the step began. Otherwise `--health-timeout` applies.
"""

import asyncio
import logging
import math
import multiprocessing
import time
from collections.abc import Iterator, MutableSequence, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from tokenway.config.settings import ReplicaSettings

logger = logging.getLogger(__name__)

LONG_PROMPT = 256
"""Tokens. A GPU can be at work on a prompt while its process only waits."""
_BUSY_SHARE = 0.05
"""Of one core. The threads of an engine that waits take far less."""
_TICKS = 10
"""In `--health-timeout`. Ticks are counted, since a stall of our own loop is not the engine's."""


class Prefills:
    """Until when long prompts have been waiting for their first token, in any worker."""

    def __init__(self, until: MutableSequence[float] | None = None, worker: int = 0) -> None:
        """`until` has a place for each worker, in shared memory."""
        self._until = [0.0] if until is None else until
        self._worker = worker
        self._waiting: set[int] = set()

    def begin(self, request: int) -> None:
        """`request` is its `id()`."""
        self._waiting.add(request)
        self._until[self._worker] = math.inf

    def end(self, request: int) -> None:
        if request in self._waiting:
            self._waiting.remove(request)
            if not self._waiting:
                self._until[self._worker] = time.monotonic()

    def any_since(self, moment: float) -> bool:
        return max(self._until) >= moment


@contextmanager
def started_processes() -> Iterator[list[int]]:
    """Afterwards the list has the ids of those that vLLM has started in the block."""
    ids: list[int] = []
    before = set(multiprocessing.active_children())
    yield ids
    ids += [child.pid for child in set(multiprocessing.active_children()) - before if child.pid]


class Processes:
    """Those of one engine on this host, with their descendants."""

    def __init__(self, ids: Sequence[int]) -> None:
        self._roots = []
        for id in ids:
            with suppress(psutil.Error):
                self._roots.append(psutil.Process(id))

    def _all(self) -> Iterator[Any]:
        for root in self._roots:
            with suppress(psutil.Error):
                yield from [root, *root.children(recursive=True)]

    def look(self) -> tuple[float, bool]:
        """The seconds of CPU that they have used, and whether one of them is stopped."""
        seconds, is_stopped = 0.0, False
        for process in self._all():
            with suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])  # With children that have ended.
                is_stopped |= process.status() == psutil.STATUS_STOPPED
        return seconds, is_stopped

    def kill(self) -> None:
        for process in self._all():
            with suppress(psutil.Error):
                process.kill()


class Watch:
    def __init__(
        self, llm: Any, settings: ReplicaSettings, processes: Processes, prefills: Prefills
    ) -> None:
        self._llm = llm
        self._settings = settings
        self._processes = processes
        self._prefills = prefills
        self._longest = max(settings.health_timeout, settings.busy_timeout)

    async def until_hung(self) -> float:
        """Returns for how many seconds the engine has been silent."""
        if not hasattr(self._llm, "check_health_generate"):
            logger.warning(
                "this vLLM lacks check_health_generate, so /live will not notice a hung engine: "
                "probe with a request, or run `vllm serve` and give its address to --upstream"
            )
            await asyncio.Event().wait()
        previous = time.monotonic()
        while True:
            asked, check = time.monotonic(), asyncio.create_task(self._check())
            try:
                if silence := await self._fatal_silence(check, previous):
                    return silence
            finally:
                check.cancel()
            previous = asked
            await asyncio.sleep(self._settings.health_interval)

    async def _check(self) -> None:
        # An error is an answer too. vLLM raises one for a paused engine, and for a platform that
        # cannot run the check's forward pass. A dead engine shows in `errored`.
        with suppress(Exception):
            await self._llm.check_health_generate(timeout_s=2 * self._longest)

    async def _fatal_silence(self, check: asyncio.Task[None], previous: float) -> float | None:
        """None if the check is answered. `previous` is when the one before it was sent."""
        tick = self._settings.health_timeout / _TICKS
        if (await asyncio.wait([check], timeout=tick))[0]:
            return None
        # Prompts that come later queue up behind the check, and explain nothing.
        may_prefill = self._prefills.any_since(previous)
        used, _ = await asyncio.to_thread(self._processes.look)
        ticks = idle_ticks = 1
        while idle_ticks < _TICKS and ticks * tick < self._longest:
            if (await asyncio.wait([check], timeout=tick))[0]:
                return None
            before, (used, is_stopped) = used, await asyncio.to_thread(self._processes.look)
            is_at_work = not is_stopped and (may_prefill or used - before > _BUSY_SHARE * tick)
            ticks, idle_ticks = ticks + 1, 0 if is_at_work else idle_ticks + 1
        return None if check.done() else ticks * tick
