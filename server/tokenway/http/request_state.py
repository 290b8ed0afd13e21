"""What the server keeps of each request while it is being worked on."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from starlette.types import Message, Scope, Send

from tokenway.config.server_settings import ServerSettings
from tokenway.core.errors import Overloaded, TokenwayError, Unavailable
from tokenway.core.threads import Turns
from tokenway.gateway.callers import Caller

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
