"""Sends a job's result over HTTP, and aborts the job when nobody is there to get it."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect

from tokenway.config.server_settings import ServerSettings
from tokenway.core.threads import SMALL, run_by_size
from tokenway.engines.base import Shortcut
from tokenway.formats.reader import PlainTokens
from tokenway.gateway.answer import ReplyChannel
from tokenway.gateway.quotas import Admission
from tokenway.http.connection import LimitedConnection, Outbox
from tokenway.http.json_response import rate_limit_headers
from tokenway.http.request import HttpChannel, RequestState
from tokenway.pipeline.choice import Delta, Outlet, Pace
from tokenway.pipeline.transcript import Recorder
from tokenway.protocols.endpoints import AnyWriter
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
        self._state.hold(self._state.workload.size if size is None else size)

    def note_admitted(self, admission: Admission) -> None:
        self._state.headers |= rate_limit_headers(admission)

    async def generate(self, writer: AnyWriter, recorder: Recorder) -> Sequence[Any]:
        state = self._state
        state.replicas = writer.job.group.replicas
        notes = writer.prompt_notes() if isinstance(writer, Writer) else {}
        self._headers = [
            (f"x-tokenway-{name.replace('_', '-')}".encode(), b"%d" % count)
            for name, count in notes.items()
        ]
        self._connection.watch(lambda: state.interrupt(ClientDisconnect()))
        if isinstance(writer, Writer) and writer.body.stream:
            seconds = self._settings.heartbeat_interval
            self._stream = EventStream(
                writer, recorder, state, self._connection, self._headers, seconds
            )
            await self._stream.send_deltas()
            return ()
        return await self._collect(writer)

    async def finish(self, writer: Any, on_sent: Callable[[], None], *, is_changed: bool) -> None:
        if self._stream:
            await self._stream.send_closing()
            return
        body, send = self._body, self._state.send
        if is_changed:
            body = await run_by_size(len(body), lambda: dumps_long(writer.whole_with_tokens()))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send(
            {"type": "http.response.start", "status": 200, "headers": headers + self._headers}
        )
        if not self._connection.transport.is_closing():
            on_sent()
        await send({"type": "http.response.body", "body": body})

    def close(self) -> None:
        self._connection.watch(None)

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
class _Shortcut:
    """With many streams, a token pays for each object on its way: none is in the CPU's cache."""

    plain: PlainTokens
    pace: Pace
    frame: TextWriter
    outbox: Outbox
    transport: asyncio.Transport
    is_open: bool = True

    def take(self, token_id: int) -> bool:
        if not (self.is_open and (text := self.plain.take(token_id))):
            return False
        self.pace.note()
        self.outbox.add(self.transport, self.frame(text))
        return True


class EventStream(Outlet):
    """Its status waits for the first token or heartbeat, so that early errors can use it."""

    def __init__(
        self,
        writer: Writer[Any],
        recorder: Recorder,
        state: RequestState,
        connection: LimitedConnection,
        headers: list[tuple[bytes, bytes]],
        heartbeat_seconds: float,
    ) -> None:
        self._writer = writer
        self._recorder = recorder
        self._state = state
        self._connection = connection
        self._headers = _HEADERS + headers
        self._heartbeat_seconds = heartbeat_seconds
        self._turn = asyncio.Lock()
        self._is_open = False
        self._is_direct = False
        """Whether a delta can be written at once: nothing else is using the writer."""
        self._shortcuts: dict[int, _Shortcut] = {}
        self._quiet_ticks = 0
        self._beat: asyncio.Task[None] | None = None

    async def send_deltas(self) -> None:
        writer, connection = self._writer, self._connection
        connection.on_pause = self._close_shortcuts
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

    async def deliver(self, delta: Delta) -> None:
        is_quick = self._is_direct and len(delta.logprobs) <= _MOST_QUICK_LOGPROBS
        if not is_quick or delta.finish or self._connection.flow.write_paused:
            await self._write_in_turn(delta)
        else:
            self._write(self._writer.write(delta))

    def shortcut(self, index: int, plain: PlainTokens, pace: Pace) -> Shortcut | None:
        connection, writer = self._connection, self._writer
        is_free = self._is_direct and not (connection.flow.write_paused or writer.shows_tokens)
        if not is_free or self._quiet_ticks:
            return None
        known = self._shortcuts.get(index)
        is_alike = known and known.plain.kind is plain.kind
        frame = known.frame if known and is_alike else writer.text_writer(index, plain.kind)
        self._shortcuts[index] = _Shortcut(
            plain, pace, frame, connection.outbox, connection.transport
        )
        return self._shortcuts[index].take

    def _close_shortcuts(self) -> None:
        while self._shortcuts:
            self._shortcuts.popitem()[1].is_open = False

    def _write(self, frames: bytes) -> None:
        if frames:
            self._quiet_ticks = 0
            self._connection.outbox.add(self._connection.transport, frames)

    async def _write_in_turn(self, delta: Delta | None) -> None:
        """None stands for a heartbeat."""
        writer = self._writer
        finished = writer.job.transcripts_of([delta]) if delta and delta.finish else ()
        if finished:
            await self._recorder.record(finished)
        async with self._turn:
            self._is_direct = False
            self._close_shortcuts()
            if len(writer.job.choices) > 1:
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
            if not self._connection.transport.is_closing():
                self._recorder.note_delivered(finished)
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
        self._close_shortcuts()  # They write unseen, so the next token must come by `deliver`.
        if self._quiet_ticks >= 2 and not self._turn.locked():
            self._beat = asyncio.create_task(self._write_in_turn(None))
        self._schedule_tick()
