"""Sends a job's result, and aborts the job when nobody is there to get it."""

from collections.abc import Awaitable
from typing import Any

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tokenway.config.server_settings import ServerSettings
from tokenway.core.errors import InvalidRequest
from tokenway.gateway.run import Run
from tokenway.http.connection import CONNECTION, LimitedConnection
from tokenway.http.event_stream import EventStream
from tokenway.http.request_state import RequestState
from tokenway.http.threads import SMALL, run_by_size
from tokenway.protocols.long_json import dumps, dumps_long
from tokenway.protocols.writer import Writer


class JobResponse(Response):
    def __init__(self, run: Run, state: RequestState, settings: ServerSettings) -> None:
        self.background = None
        notes = run.writer.prompt_notes() if isinstance(run.writer, Writer) else {}
        self.raw_headers = [
            (f"x-tokenway-{name.replace('_', '-')}".encode(), b"%d" % count)
            for name, count in notes.items()
        ]
        state.replicas = run.writer.job.group.replicas
        self._run = run
        self._state = state
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        run, state, connection = self._run, self._state, scope[CONNECTION]
        connection.watch(self._on_leaving)
        try:
            if isinstance(run.writer, Writer) and run.writer.body.stream:
                seconds = self._settings.heartbeat_interval
                await EventStream(run, state, connection, self.raw_headers, seconds).send()
            else:
                await self._reply(send, connection)
        except Exception as error:
            if counted := self._cut_short(error):
                await counted  # A retry may come at once, and to another worker.
            raise
        finally:
            connection.watch(None)
            self._cut_short(state.cause)

    def _cut_short(self, cause: Exception | None) -> Awaitable[object] | None:
        """It does nothing to a run that is complete."""
        client_left = isinstance(cause, ClientDisconnect)
        is_streaming = self._state.stream_failure is not None
        self._run.keep_aborted(run_by_size, client_left=client_left)
        return self._run.complete(
            client_left=client_left,
            is_lost=not is_streaming and not isinstance(cause, InvalidRequest),
        )

    def _on_leaving(self) -> None:
        self._state.interrupt(ClientDisconnect())

    async def _reply(self, send: Send, connection: LimitedConnection) -> None:
        writer: Any = self._run.writer
        choices = await writer.job.collect(self._settings)
        await self._run.keep(choices, run_by_size)
        if counted := self._run.complete():
            await counted
        size = sum(map(writer.size_of, choices))
        write = dumps if size <= SMALL else dumps_long
        body = await run_by_size(size, lambda: write(writer.reply(choices)))
        if self._run.storing and not await self._run.storing.finish():
            body = await run_by_size(size, lambda: write(writer.whole_with_tokens()))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send(
            {"type": "http.response.start", "status": 200, "headers": headers + self.raw_headers}
        )
        if not connection.transport.is_closing():
            self._run.note_delivered(choices)
        await send({"type": "http.response.body", "body": body})
