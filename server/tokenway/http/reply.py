"""Sends a job's result over HTTP, and aborts the job when nobody is there to get it."""

from collections.abc import Sequence
from typing import Any

from starlette.requests import ClientDisconnect

from tokenway.config.server_settings import ServerSettings
from tokenway.core.threads import SMALL, run_by_size
from tokenway.gateway.answer import ReplyChannel, Run
from tokenway.http.body import HttpChannel
from tokenway.http.connection import LimitedConnection
from tokenway.http.event_stream import EventStream
from tokenway.http.rate_limits import rate_limit_headers
from tokenway.http.request_state import RequestState
from tokenway.protocols.long_json import dumps, dumps_long
from tokenway.protocols.writer import Writer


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
