"""Sends a job's result over HTTP, and aborts the job when nobody is there to get it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from starlette.requests import ClientDisconnect

from tokenway.config.server_settings import ServerSettings
from tokenway.core.events import TextKind
from tokenway.core.threads import SMALL, run_by_size
from tokenway.engines.base import Pending
from tokenway.gateway.answer import ReplyChannel, Run
from tokenway.http.body import HttpChannel
from tokenway.http.connection import LimitedConnection, Outbox
from tokenway.http.rate_limits import rate_limit_headers
from tokenway.http.request_state import RequestState
from tokenway.pipeline.generation import Delta, Outlet
from tokenway.protocols.long_json import dumps, dumps_long
from tokenway.protocols.writer import TextWriter, Writer


class HttpReply(HttpChannel, ReplyChannel):
    def __init__(
        self,
        state: RequestState,
        settings: ServerSettings,
        data: bytes,
        connection: LimitedConnection,
    ) -> None:
        super().__init__(state, settings, data)
        self._settings = settings
        self._connection = connection
        self._stream: EventStream | None = None

    @property
    def has_left(self) -> bool:
        return isinstance(self._state.cause, ClientDisconnect)

    @property
    def has_sent_output(self) -> bool:
        return self._state.stream_failure is not None

    def hold(self, size: int | None) -> None:
        self._state.hold(self.size if size is None else size)

    async def generate(self, run: Run) -> Sequence[Any]:
        state, writer = self._state, run.writer
        state.replicas = writer.job.group.replicas
        if run.admission:
            state.headers |= rate_limit_headers(run.admission)
        notes = writer.prompt_notes() if isinstance(writer, Writer) else {}
        self._headers = [
            (f"x-tokenway-{name.replace('_', '-')}".encode(), b"%d" % count)
            for name, count in notes.items()
        ]
        self._connection.watch(lambda: state.interrupt(ClientDisconnect()))
        if isinstance(writer, Writer) and writer.body.stream:
            seconds = self._settings.heartbeat_interval
            self._stream = EventStream(run, state, self._connection, self._headers, seconds)
            await self._stream.send_deltas()
            return ()
        return await self._collect(writer)

    async def finish(self, run: Run, unsent: Sequence[Any], *, is_changed: bool) -> None:
        if self._stream:
            await self._stream.send_closing()
            return
        writer: Any = run.writer
        body, send = self._body, self._state.send
        if is_changed:
            body = await run_by_size(len(body), lambda: dumps_long(writer.whole_with_tokens()))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send(
            {"type": "http.response.start", "status": 200, "headers": headers + self._headers}
        )
        if not self._connection.transport.is_closing():
            run.note_delivered(unsent)
        await send({"type": "http.response.body", "body": body})

    def close(self) -> None:
        self._connection.watch(None)
        self._stream = None  # It holds the run, which holds this, and so would wait to be freed.

    async def _collect(self, writer: Any) -> Sequence[Any]:
        choices: list[Any] = await writer.job.collect(self._settings)
        size = sum(map(writer.size_of, choices))
        write = dumps if size <= SMALL else dumps_long
        self._body = await run_by_size(size, lambda: write(writer.reply(choices)))
        return choices


_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_MOST_QUICK_LOGPROBS = 4
"""A delta with more can take milliseconds to write, and many choices can have one at a time."""


@dataclass(slots=True)
class _TextSink:
    frame: TextWriter
    outbox: Outbox
    transport: asyncio.Transport
    is_open: bool = True

    def write(self, text: str) -> None:
        self.outbox.add(self.transport, self.frame(text))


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
        self._sinks: dict[tuple[int, TextKind], _TextSink] = {}
        self._quiet_ticks = 0
        self._beat: asyncio.Task[None] | None = None

    async def send_deltas(self) -> None:
        writer, connection = self._writer, self._connection
        connection.on_pause = self._close_sinks
        self._schedule_tick()
        try:
            await writer.job.run(self)
        finally:
            connection.on_pause = None
            connection.outbox.flush()
            self._timer.cancel()
            if self._beat:
                self._beat.cancel()

    async def send_closing(self) -> None:
        writer = self._writer
        closing = await run_by_size(writer.closing_size(), writer.closing)
        await self._state.send({"type": "http.response.body", "body": closing})

    def deliver(self, delta: Delta) -> Pending:
        is_quick = self._is_direct and len(delta.logprobs) <= _MOST_QUICK_LOGPROBS
        if not is_quick or delta.finish or self._connection.flow.write_paused:
            return partial(self._write_in_turn, delta)
        self._write(self._writer.write(delta))
        return None

    def text_sink(self, index: int, kind: TextKind) -> _TextSink | None:
        connection, writer = self._connection, self._writer
        is_free = self._is_direct and not (connection.flow.write_paused or writer.shows_tokens)
        if not is_free or self._quiet_ticks:
            return None
        if (sink := self._sinks.get((index, kind))) is None:
            frame = writer.text_writer(index, kind)
            sink = self._sinks[index, kind] = _TextSink(
                frame, connection.outbox, connection.transport
            )
        return sink

    def _close_sinks(self) -> None:
        while self._sinks:
            self._sinks.popitem()[1].is_open = False

    def _write(self, frames: bytes) -> None:
        if frames:
            self._quiet_ticks = 0
            self._connection.outbox.add(self._connection.transport, frames)

    async def _write_in_turn(self, delta: Delta | None) -> None:
        """None stands for a heartbeat."""
        writer = self._writer
        if delta and delta.finish:
            await self._run.record([delta])
        async with self._turn:
            self._is_direct = False
            self._close_sinks()
            if len(writer.job.generations) > 1:
                await asyncio.sleep(0)  # Other requests get their turns between two choices.
            await self._connection.flow.drain()
            frames = b"" if self._is_open else await self._open()
            if delta:
                size = writer.size_of(delta) if writer.has_large_deltas else 0
                frames += await run_by_size(size, partial(writer.write, delta))
            else:
                frames += writer.heartbeat()
            self._write(frames)
            self._connection.outbox.flush()  # So that the next `drain` knows of these bytes.
            if delta and delta.finish and not self._connection.transport.is_closing():
                self._run.note_delivered([delta])
            self._is_direct = not writer.has_large_deltas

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
        self._close_sinks()  # They write unseen, so the next token has to come through `deliver`.
        if self._quiet_ticks >= 2 and not self._turn.locked():
            self._beat = asyncio.create_task(self._write_in_turn(None))
        self._schedule_tick()
