"""Writes a job's deltas to the client as they come, and heartbeats while none do."""

import asyncio
from functools import partial
from typing import Any, cast

from tokenway.core.events import TextKind
from tokenway.engines.base import Pending
from tokenway.gateway.run import Run
from tokenway.http.connection import LimitedConnection
from tokenway.http.request_state import RequestState
from tokenway.http.threads import run_by_size
from tokenway.pipeline.generation import Delta, Outlet
from tokenway.protocols.writer import Writer

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_MOST_QUICK_LOGPROBS = 4
"""A delta with more can take milliseconds to write, and many choices can have one at a time."""


class EventStream(Outlet):
    """Its status waits for the first token or heartbeat, so that early errors can use it."""

    def __init__(
        self,
        run: Run,
        state: RequestState,
        connection: LimitedConnection,
        headers: list[tuple[bytes, bytes]],
        heartbeat_seconds: float,
    ) -> None:
        self._run = run
        self._writer = cast(Writer[Any], run.writer)
        self._state = state
        self._connection = connection
        self._headers = _HEADERS + headers
        self._heartbeat_seconds = heartbeat_seconds
        self._turn = asyncio.Lock()
        self._is_open = False
        self._is_direct = False
        """Whether a delta can be written at once: nothing else is using the writer."""
        self._quiet_ticks = 0
        self._beat: asyncio.Task[None] | None = None

    async def send(self) -> None:
        run, writer = self._run, self._writer
        self._schedule_tick()
        try:
            await writer.job.run(self)
        finally:
            self._timer.cancel()
            if self._beat:
                self._beat.cancel()
        if counted := run.complete():
            await counted
        if run.storing:
            await run.storing.finish()
        closing = await run_by_size(writer.closing_size(), writer.closing)
        await self._state.send({"type": "http.response.body", "body": closing})

    def deliver(self, delta: Delta) -> Pending:
        is_quick = self._is_direct and len(delta.logprobs) <= _MOST_QUICK_LOGPROBS
        if not is_quick or delta.finish or self._connection.flow.write_paused:
            return partial(self._write_in_turn, delta)
        self.takes_text = not self._writer.shows_tokens
        if frames := self._writer.write(delta):
            self._quiet_ticks = 0
            self._connection.write_chunk(frames)
        return None

    def deliver_text(self, index: int, kind: TextKind, text: str) -> None:
        self._quiet_ticks = 0
        self._connection.write_chunk(self._writer.write_text(index, kind, text))
        if self._connection.flow.write_paused:
            self.takes_text = False

    async def _write_in_turn(self, delta: Delta | None) -> None:
        """None stands for a heartbeat."""
        writer = self._writer
        if delta and delta.finish:
            await self._run.keep([delta], run_by_size)
        async with self._turn:
            self._is_direct = self.takes_text = False
            if len(writer.job.generations) > 1:
                await asyncio.sleep(0)  # Other requests get their turns between two choices.
            await self._connection.flow.drain()
            frames = b"" if self._is_open else await self._open()
            if delta:
                size = writer.size_of(delta) if writer.has_large_deltas else 0
                frames += await run_by_size(size, partial(writer.write, delta))
            else:
                frames += writer.heartbeat()
            if frames:
                self._quiet_ticks = 0
                self._connection.write_chunk(frames)
            self._is_direct = not writer.has_large_deltas
            self.takes_text = self._is_direct and not writer.shows_tokens

    async def _open(self) -> bytes:
        await self._state.send(
            {"type": "http.response.start", "status": 200, "headers": self._headers}
        )
        self._is_open, self._state.stream_failure = True, self._writer.failure
        return self._writer.opening()

    def _schedule_tick(self) -> None:
        """A timer twice an interval costs nothing per token, unlike a timeout around each one."""
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._heartbeat_seconds / 2, self._tick)

    def _tick(self) -> None:
        self._quiet_ticks += 1
        if self._quiet_ticks >= 2 and not self._turn.locked():
            self._beat = asyncio.create_task(self._write_in_turn(None))
        self._schedule_tick()
