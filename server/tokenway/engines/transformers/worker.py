"""One thread that does all the work on a network: the requests' passes, and changes in between."""

import asyncio
import logging
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Generic, Literal, TypeVar

import torch

from tokenway.core.errors import Aborted, GenerationFailed, Paused, TokenwayError, Unavailable
from tokenway.engines.transformers.adapters import Adapters

logger = logging.getLogger(__name__)

PauseMode = Literal["abort", "wait", "keep"]


class Ticket:
    """A request, as it passes between the event loop and the thread."""

    def __init__(self, priority: int, adapter: str | None) -> None:
        self.priority = priority
        self.adapter_name = adapter
        self.adapter_key: str | None = None
        self.is_over = False
        self._loop = asyncio.get_running_loop()
        self._results: asyncio.Queue[Any] = asyncio.Queue()
        self.released: Future[None] = Future()

    def deliver(self, result: object) -> None:
        with suppress(RuntimeError):  # Its loop has closed.
            self._loop.call_soon_threadsafe(self._results.put_nowait, result)

    def end(self, error: TokenwayError | None = None) -> None:
        if not self.is_over:
            self.is_over = True
            self.deliver(error)

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        try:
            yield
        except TokenwayError as error:
            self.end(error)
        except Exception:  # Out of memory, say: that ends one request, not the thread.
            logger.exception("generation failed")
            self.end(GenerationFailed("The engine failed on this request."))

    async def results(self) -> AsyncGenerator[Any, None]:
        while (result := await self._results.get()) is not None:
            if isinstance(result, TokenwayError):
                raise result
            yield result


T = TypeVar("T", bound=Ticket)


class Runner(ABC, Generic[T]):
    adapters: Adapters

    @abstractmethod
    def advance(self, tickets: Sequence[T]) -> None:
        """Gives the tickets about one forward pass each. They come in the order of their start."""

    def release(self, ticket: T) -> None:
        """It is over, for whatever reason."""


class Worker(Generic[T]):
    def __init__(self, runner: Runner[T], most_running: int) -> None:
        self._runner = runner
        self._most_running = most_running
        self._running: list[T] = []
        self._waiting: list[T] = []
        self.pause_mode: PauseMode | None = None
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="transformers", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    @property
    def tickets(self) -> list[T]:
        """Only for the thread itself."""
        return [*self._running, *self._waiting]

    async def close(self) -> None:
        self._calls.put(None)
        await asyncio.to_thread(self._thread.join)

    async def run(self, ticket: T) -> AsyncGenerator[Any, None]:
        if self.pause_mode in ("abort", "wait"):
            raise Paused("The engine is paused. Try again when it has been resumed.")
        self._submit(lambda: self._accept(ticket))
        try:
            async for result in ticket.results():
                yield result
        finally:
            ticket.is_over = True

    async def between_passes(self, call: Callable[[], Any]) -> Any:
        """Runs it on the thread."""
        return await asyncio.wrap_future(self._submit(call))

    async def abort(self) -> None:
        await self.between_passes(self._abort)

    async def pause(self, mode: PauseMode) -> None:
        """Returns when the last pass is over."""
        self.pause_mode = mode
        if mode == "abort":
            await self.abort()
        tickets = await self.between_passes(lambda: self.tickets)
        if mode == "wait" and tickets:
            await asyncio.wait([asyncio.wrap_future(ticket.released) for ticket in tickets])

    async def resume(self) -> None:
        self.pause_mode = None
        await self.between_passes(lambda: None)  # It wakes the thread.

    def _submit(self, call: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()

        def settle() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)

        if not self.is_running:
            raise Unavailable("The transformers engine has stopped.")
        self._calls.put(settle)
        return future

    def _accept(self, ticket: T) -> None:
        self._waiting.append(ticket)
        self._waiting.sort(key=lambda ticket: ticket.priority)
        with ticket.failing_alone():
            ticket.adapter_key = self._runner.adapters.key_of(ticket.adapter_name)

    def _abort(self) -> None:
        for ticket in self.tickets:
            ticket.end(Aborted("The engine aborted the generation."))

    def _work(self) -> None:
        try:
            while self._take_calls():
                while self._waiting and len(self._running) < self._most_running:
                    self._running.append(self._waiting.pop(0))
                with torch.inference_mode():
                    self._runner.advance(self._running)
        finally:
            self._abort()

    def _take_calls(self) -> bool:
        """Returns when there is a pass to make, or false to stop."""
        while True:
            self._release()
            if self.tickets and self.pause_mode != "keep" and self._calls.empty():
                return True
            if (call := self._calls.get()) is None:
                return False
            call()

    def _release(self) -> None:
        for tickets in (self._running, self._waiting):
            for ticket in [ticket for ticket in tickets if ticket.is_over]:
                tickets.remove(ticket)
                self._runner.release(ticket)
                ticket.released.set_result(None)
