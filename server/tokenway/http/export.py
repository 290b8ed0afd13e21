"""Answers `GET /export`. The file is whole before it is sent, so a failure has its own status."""

import asyncio
import tempfile
from contextlib import closing
from functools import partial
from typing import IO

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest, NotFound, TokenwayError
from tokenway.http.request import STATE
from tokenway.sessions.export import Export, ExportQuery, page_of
from tokenway.sessions.training_files import JsonLines
from tokenway.sessions.visible import VisibleSessions

PAGE_BYTES = 2 << 20
"""Of trajectories at a time. Reading their JSON holds the GIL."""
_CHUNK_BYTES = 1 << 20
_USE_THE_COMMAND = "Choose fewer sessions, or run `tokenway export`, which has no limit."


class ExportResponse(Response):
    """It does its work when it is sent, so that `turn` lasts for as long as the file does."""

    def __init__(
        self, sessions: VisibleSessions, query: ExportQuery, most_bytes: int, turn: asyncio.Lock
    ) -> None:
        super().__init__()
        self._sessions = sessions
        self._query = query
        self._most_bytes = most_bytes
        self._turn = turn

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        async with self._turn:
            try:
                with tempfile.TemporaryFile() as output:
                    report = await self._write(request, output)
                    await _send_file(request, send, output, report)
            except OSError as error:
                cause = f"The server cannot write a temporary file: {error.strerror}."
                raise TokenwayError(f"{cause} {_USE_THE_COMMAND}") from None

    async def _write(self, request: Request, output: IO[bytes]) -> str:
        with closing(JsonLines(output)) as file:
            export = Export(self._query, partial(self._next_page, request, file), file)
            await export.run()
            self._check_size(file)
            if export.is_empty:
                raise NotFound("There is no trajectory to export.")
            await asyncio.to_thread(file.finish)
        return export.report

    async def _next_page(
        self, request: Request, file: JsonLines, id: str | None, query: Json
    ) -> Json:
        if await request.is_disconnected():
            raise ClientDisconnect
        self._check_size(file)
        request.scope[STATE].workload.size = 0  # The earlier pages are no longer in memory.
        return await page_of(self._sessions, id, query)

    def _check_size(self, file: JsonLines) -> None:
        if file.size > self._most_bytes:
            raise InvalidRequest(
                f"The export is over this server's limit of {self._most_bytes} bytes "
                f"(--max-reply-bytes). {_USE_THE_COMMAND}"
            )


async def _send_file(request: Request, send: Send, file: IO[bytes], report: str) -> None:
    headers = [
        (b"content-type", b"application/jsonl"),
        (b"content-length", b"%d" % file.tell()),
        (b"x-tokenway-export", report.encode()),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    file.seek(0)
    while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
        if await request.is_disconnected():
            raise ClientDisconnect
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body"})
