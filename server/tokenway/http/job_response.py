"""Sends a job's result, and aborts the job when nobody is there to get it."""

import asyncio
from collections.abc import Awaitable
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tokenway.config.server_settings import ServerSettings
from tokenway.core.errors import InvalidRequest
from tokenway.gateway.run import Run
from tokenway.http.request_state import RequestState
from tokenway.http.threads import SMALL, run_by_size
from tokenway.protocols.long_json import dumps, dumps_long
from tokenway.protocols.writer import Writer

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class JobResponse(Response):
    """A stream's status waits for the first token or heartbeat, so early errors can use it."""

    def __init__(self, run: Run, state: RequestState, settings: ServerSettings) -> None:
        self.background = None
        notes = run.writer.prompt_notes() if isinstance(run.writer, Writer) else {}
        self.raw_headers = [
            (f"x-tokenway-{name.replace('_', '-')}".encode(), b"%d" % count)
            for name, count in notes.items()
        ]
        state.replicas = run.writer.job.group.replicas
        self._run = run
        self._writer: Any = run.writer
        self._state = state
        self._settings = settings
        self._is_open = False
        self._is_sending = False
        self._quiet_ticks = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        # The body has been read, so all that can come now is the client's leaving.
        listener = asyncio.ensure_future(receive())
        listener.add_done_callback(self._on_leaving)
        try:
            # In a task of its own, so that a token does not resume every layer of the framework.
            is_streamed = isinstance(self._writer, Writer) and self._writer.body.stream
            await asyncio.create_task(self._stream() if is_streamed else self._reply())
        except Exception as error:
            if counted := self._cut_short(error):
                await counted  # A retry may come at once, and to another worker.
            raise
        finally:
            listener.remove_done_callback(self._on_leaving)
            listener.cancel()
            self._cut_short(self._state.cause)

    def _cut_short(self, cause: Exception | None) -> Awaitable[object] | None:
        """It does nothing to a run that is complete."""
        client_left = isinstance(cause, ClientDisconnect)
        self._run.keep_aborted(run_by_size, client_left=client_left)
        return self._run.complete(
            client_left=client_left,
            is_lost=not self._is_open and not isinstance(cause, InvalidRequest),
        )

    def _on_leaving(self, listener: object) -> None:
        self._state.interrupt(ClientDisconnect())

    async def _reply(self) -> None:
        writer = self._writer
        choices = await writer.job.collect(self._settings)
        await self._run.keep(choices, run_by_size)
        await self._complete()
        size = sum(map(writer.size_of, choices))
        write = dumps if size <= SMALL else dumps_long
        body = await run_by_size(size, lambda: write(writer.reply(choices)))
        if self._run.storing and not await self._run.storing.finish():
            body = await run_by_size(size, lambda: write(writer.whole_with_tokens()))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send(
            {"type": "http.response.start", "status": 200, "headers": headers + self.raw_headers}
        )
        await self._send({"type": "http.response.body", "body": body})

    async def _stream(self) -> None:
        writer, send = self._writer, self._state.direct_send
        self._schedule_tick()
        try:
            async with aclosing(writer.job.deltas()) as deltas:
                async for delta in deltas:
                    if delta.finish:
                        await self._run.keep([delta], run_by_size)
                    frames = b"" if self._is_open else await self._open()
                    if writer.has_large_deltas:
                        self._is_sending = True  # A heartbeat would use the writer meanwhile.
                        frames += await run_by_size(
                            writer.size_of(delta), partial(writer.write, delta)
                        )
                        self._is_sending = False
                    else:
                        frames += writer.write(delta)
                    if frames:
                        self._quiet_ticks, self._is_sending = 0, True
                        await send(
                            {"type": "http.response.body", "body": frames, "more_body": True}
                        )
                        self._is_sending = False
        finally:
            self._timer.cancel()
        await self._complete()
        if self._run.storing:
            await self._run.storing.finish()
        closing = await run_by_size(writer.closing_size(), writer.closing)
        await send({"type": "http.response.body", "body": closing})

    async def _complete(self) -> None:
        if counted := self._run.complete():
            await counted

    async def _open(self) -> bytes:
        self._is_open = True
        self._state.stream_failure = self._writer.failure
        headers = _STREAM_HEADERS + self.raw_headers
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        return bytes(self._writer.opening())

    def _schedule_tick(self) -> None:
        """A timer twice an interval costs nothing per token, unlike a timeout around each one."""
        self._timer: asyncio.Handle | asyncio.Task[None] = asyncio.get_running_loop().call_later(
            self._settings.heartbeat_interval / 2, self._tick
        )

    def _tick(self) -> None:
        self._quiet_ticks += 1
        if not self._is_sending and self._quiet_ticks >= 2:
            self._timer = asyncio.create_task(self._beat())
        else:
            self._schedule_tick()

    async def _beat(self) -> None:
        self._quiet_ticks = 0
        self._schedule_tick()
        frames = (b"" if self._is_open else await self._open()) + self._writer.heartbeat()
        await self._state.direct_send(
            {"type": "http.response.body", "body": frames, "more_body": True}
        )
