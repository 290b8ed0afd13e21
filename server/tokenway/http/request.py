"""One HTTP request while it is being worked on: its state, its body, and its memory."""

import asyncio
import re
import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from fastapi import Request
from starlette.types import Message, Scope, Send

from tokenway.config.limits import Limits
from tokenway.config.server_settings import ServerSettings
from tokenway.core.errors import (
    InvalidRequest,
    Overloaded,
    RequestTimeout,
    TokenwayError,
    TooLarge,
    Unavailable,
    UnsupportedEncoding,
)
from tokenway.core.threads import Turns, Workload
from tokenway.gateway.callers import Caller
from tokenway.gateway.prepare import Channel
from tokenway.protocols.decoding import decode_json

STATE = "tokenway"
_SAFE_ID = re.compile(rb"[\w.:-]{1,128}")
_ALWAYS_ROOM = 32 * 1024
"""Bytes. Such bodies are bounded by their number, and large ones cannot crowd them out."""


class RequestState:
    """Routes find it in `scope[STATE]`."""

    def __init__(self, scope: Scope, send: Send, bodies: "PendingBodies") -> None:
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        self.id = given.decode() if _SAFE_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        self.arrival = time.monotonic()
        self.caller: Caller
        """Set for every route that needs a key."""
        self.headers: dict[str, str] = {}
        """For whatever the response turns out to be."""
        self.status: int | None = None
        self.notes: dict[str, Any] = {}
        """For the log line."""
        self.replicas: Sequence[str] = ()
        """Those that it has been sent to so far, in order."""
        self.stream_failure: Callable[[TokenwayError], bytes] | None = None
        """Once a stream is open, an error has to be one of its events."""
        self.cause: Exception | None = None
        self.is_over = False
        self.limit = asyncio.timeout(None)
        self._send = send
        self._bodies = bodies
        self.turns = bodies.turns
        self._held = 0
        self.workload = Workload(hold=self.hold)

    def hold(self, size: int) -> None:
        """Says how many bytes of its body the request now keeps in memory."""
        counted = size if size > _ALWAYS_ROOM else 0
        self._bodies.change(counted - self._held)
        self._held = counted

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            # OpenAI's SDKs read the first header, Anthropic's the second.
            own = {"x-request-id": self.id, "request-id": self.id, **self.headers}
            if adjusted := self.notes.get("adjusted"):
                # Proxies refuse long headers, and the log and the metric have the rest.
                own["x-tokenway-adjusted"] = ",".join(adjusted[:32])
            if session := self.notes.get("session"):
                own["x-tokenway-session"] = session
            message["headers"] = [
                *message["headers"],
                *((n.encode(), v.encode()) for n, v in own.items()),
            ]
        await self._send(message)

    def interrupt(self, cause: Exception) -> None:
        """Cancels the work, wherever it is, as if it had raised `cause`."""
        if self.cause is None and not self.is_over:
            self.cause = cause
            self.limit.reschedule(0)


class PendingBodies:
    def __init__(self, settings: ServerSettings) -> None:
        self._room = max(settings.max_pending_body_bytes, settings.max_body_bytes)
        self.turns = Turns()

    def change(self, size: int) -> None:
        if size > self._room:
            raise Overloaded(
                "The server holds as many large bodies as it may (--max-pending-body-bytes). "
                "Try again."
            )
        self._room -= size


class ActiveRequests:
    """The requests being worked on, and the drain that waits for them."""

    def __init__(self) -> None:
        self.states: set[RequestState] = set()
        self.draining = False

    async def wait_for_current(self) -> None:
        current = set(self.states)
        while current := current & self.states:
            await asyncio.sleep(0.25)

    async def drain(self, seconds: float) -> None:
        self.draining = True
        deadline = time.monotonic() + seconds
        while self.states and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        for state in self.states:
            state.interrupt(Unavailable("The server shut down before the reply was finished."))


async def read_body(request: Request, settings: ServerSettings) -> bytes:
    limit, state = settings.max_body_bytes, request.scope[STATE]
    too_large = f"The body is over this server's limit of {limit} bytes (--max-body-bytes)."
    if int(request.headers.get("content-length", 0)) > limit:
        raise TooLarge(too_large)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise UnsupportedEncoding("The only content encodings are gzip and deflate.")
    inflater = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)
    chunks, size, received = [], 0, 0
    try:
        async with asyncio.timeout(settings.stall_timeout):
            async for chunk in request.stream():
                received += len(chunk)
                if inflater:
                    chunk = await asyncio.to_thread(inflater.decompress, chunk, limit + 1 - size)
                chunks.append(chunk)
                size += len(chunk)
                if max(size, received) > limit:
                    raise TooLarge(too_large)
                state.hold(size)
    except zlib.error:
        raise InvalidRequest(f"The body is not valid {encoding}.") from None
    except TimeoutError:
        raise RequestTimeout("The body took too long to arrive (--stall-timeout).") from None
    return b"".join(chunks)


class HttpChannel(Channel):
    def __init__(self, state: RequestState, limits: Limits, data: bytes) -> None:
        super().__init__(None)
        self.caller, self.arrival, self.notes = state.caller, state.arrival, state.notes
        state.workload.size = len(data)
        self._state = state
        self._limits = limits
        self._data: bytes | None = data

    def peek(self) -> Any:
        """The JSON, which can then still be read."""
        if self._data is not None:
            data, self._data = self._data, None
            self._json = decode_json(data, self._limits)
        return self._json

    def read(self) -> Any:
        self.peek()
        return super().read()

    def turn(self) -> AbstractAsyncContextManager[object]:
        return self._state.turns.for_size(self._state.workload.size)


async def receive(request: Request, settings: ServerSettings) -> HttpChannel:
    return HttpChannel(request.scope[STATE], settings, await read_body(request, settings))
