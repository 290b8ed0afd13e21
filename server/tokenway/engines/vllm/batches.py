"""Gets the engine core's batches with one wake-up each, in place of vLLM's two and its futures.

vLLM's own task still decodes them, and answers utility calls. It is only given another socket to
read and another queue to fill. These are internals of the tested release.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import zmq

_EVENTS, _READABLE, _AT_ONCE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)


class Batches:
    def __init__(self, core: Any, on_batch: Callable[[Any, bool], None]) -> None:
        """`on_batch` also learns whether the next batch has arrived already."""
        self._core = core
        self._on_batch = on_batch
        self._socket: Any = zmq.Socket.shadow(core.resources.output_socket)
        self._loop = asyncio.get_running_loop()
        self._readable: asyncio.Future[None] | None = None
        self._has_more = True
        self.failure: asyncio.Future[Exception] = self._loop.create_future()
        """What has ended the reading."""

    async def start(self) -> None:
        """vLLM's task must have run by now, and no call to the engine may be under way."""
        core, resources = self._core, self._core.resources
        resources.output_queue_task.cancel()
        await asyncio.wait([resources.output_queue_task])
        own_socket, resources.output_socket = resources.output_socket, self
        core.outputs_queue, resources.output_queue_task = self, None
        core._ensure_output_queue_task()
        resources.output_socket = own_socket
        # This replaces the reader of vLLM's socket, which removes it when it is closed.
        self._loop.add_reader(own_socket.FD, self._on_signal)

    def _on_signal(self) -> None:
        # The descriptor only says that something has changed, until the socket is asked what.
        self._has_more = bool(self._socket.getsockopt(_EVENTS) & _READABLE)
        if self._has_more and self._readable and not self._readable.done():
            self._readable.set_result(None)

    async def recv_multipart(self, copy: bool) -> list[zmq.Frame]:
        while True:
            if not self._has_more:
                self._readable = self._loop.create_future()
                await self._readable
            try:
                frames = [self._socket.recv(_AT_ONCE, copy=False)]
            except zmq.Again:
                self._has_more = False
                continue
            while frames[-1].more:
                frames.append(self._socket.recv(_AT_ONCE, copy=False))
            self._has_more = bool(self._socket.getsockopt(_EVENTS) & _READABLE)
            return frames

    def put_nowait(self, batch: Any) -> None:
        if not isinstance(batch, Exception):
            self._on_batch(batch, self._has_more)
        elif not self.failure.done():
            self.failure.set_result(batch)
