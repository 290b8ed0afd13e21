"""What happens to every request, on any route: its id, its key, its slot, its errors, its log."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Callable
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenway.config.settings import Settings
from tokenway.core import logs, metrics
from tokenway.core.errors import Overloaded, TokenwayError, Unavailable
from tokenway.http.keys import Keys
from tokenway.http.tracing import Tracing
from tokenway.protocols.endpoints import error_body
from tokenway.protocols.long_json import dumps

logger = logging.getLogger("tokenway.access")

PROBES = frozenset({"/health", "/live"})
"""The only paths that need no key."""
_SAFE_ID = re.compile(rb"[\w.:-]{1,128}")
_CLIENT_LEFT = 499
_ALWAYS_ROOM = 128 * 1024
"""Bytes. Such bodies are bounded by their number, and large ones cannot crowd them out."""


class RequestState:
    """One request's passage. Routes find it in `scope["state"]`."""

    def __init__(self, scope: Scope, send: Send, bodies: "PendingBodies") -> None:
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        self.id = given.decode() if _SAFE_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        self.arrival = time.monotonic()
        self.owner = ""
        self.status: int | None = None
        self.notes: dict[str, Any] = {}
        self.direct_send = send
        """For a stream's frames, which need none of the layers in between."""
        self.stream_failure: Callable[[TokenwayError], bytes] | None = None
        """Once a stream is open, an error has to be one of its events."""
        self.cause: Exception | None = None
        self.is_over = False
        self.limit = asyncio.timeout(None)
        self._bodies = bodies
        self._held = 0

    def hold(self, size: int) -> None:
        """Says how many bytes of its body the request now keeps in memory."""
        counted = size if size > _ALWAYS_ROOM else 0
        self._bodies.change(counted - self._held)
        self._held = counted

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            own = self.id.encode()
            # OpenAI's SDKs read the first header, Anthropic's the second.
            message["headers"] = [*message["headers"], (b"x-request-id", own), (b"request-id", own)]
        await self.direct_send(message)

    def interrupt(self, cause: Exception) -> None:
        """Cancels the work, wherever it is, as if it had raised `cause`."""
        if self.cause is None and not self.is_over:
            self.cause = cause
            self.limit.reschedule(0)


class PendingBodies:
    def __init__(self, settings: Settings) -> None:
        self._room = max(settings.max_pending_body_bytes, settings.max_body_bytes)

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

    async def drain(self, seconds: float) -> None:
        self.draining = True
        deadline = time.monotonic() + seconds
        while self.states and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        for state in self.states:
            state.interrupt(Unavailable("The server shut down before the reply was finished."))


class RequestMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        keys: Keys,
        active: ActiveRequests,
        tracing: Tracing | None,
    ) -> None:
        self._app = app
        self._settings = settings
        self._keys = keys
        self._active = active
        self._tracing = tracing
        self._bodies = PendingBodies(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        state = scope["state"] = RequestState(scope, send, self._bodies)
        token = logs.request_id.set(state.id)
        try:
            await self._serve(state, scope, receive)
        except ClientDisconnect:
            state.status = _CLIENT_LEFT
        except TokenwayError as error:
            await self._refuse(state, error, scope, receive)
        except Exception:
            logger.exception("a request failed unexpectedly")
            await self._refuse(
                state, TokenwayError("The server failed on this request."), scope, receive
            )
        finally:
            self._record(state, scope)
            logs.request_id.reset(token)

    async def _serve(self, state: RequestState, scope: Scope, receive: Receive) -> None:
        if scope["path"] not in PROBES:
            state.owner = self._keys.owner(scope["headers"])
        if scope["method"] != "POST":
            return await self._app(scope, receive, state.send)
        states = self._active.states
        if self._active.draining:
            raise Unavailable("The server is shutting down.")
        if len(states) >= self._settings.max_concurrent_requests:
            raise Overloaded("The server is at its limit (--max-concurrent-requests). Try again.")
        try:
            async with state.limit:
                states.add(state)
                metrics.IN_FLIGHT.inc()
                await self._app(scope, receive, state.send)
        except TimeoutError as error:
            raise state.cause or error from None
        finally:
            state.is_over = True
            state.hold(0)
            states.discard(state)
            metrics.IN_FLIGHT.dec()

    async def _refuse(
        self, state: RequestState, error: TokenwayError, scope: Scope, receive: Receive
    ) -> None:
        state.notes["error"] = error.code  # The message may quote the request.
        if state.stream_failure:
            await state.send({"type": "http.response.body", "body": state.stream_failure(error)})
        elif state.status is None:
            await error_response(scope["path"], error)(scope, receive, state.send)
        state.status = error.status

    def _record(self, state: RequestState, scope: Scope) -> None:
        # The route's pattern, not the path: that is the caller's text, and has no bound.
        route = getattr(scope.get("route"), "path", "other")
        status = state.status or _CLIENT_LEFT
        metrics.REQUESTS.labels(route, status).inc()
        if route in PROBES or (route == "/metrics" and status == 200):
            return
        seconds = time.monotonic() - state.arrival
        facts = {"method": scope["method"], "route": route, "status": status, **state.notes}
        logger.info("request", extra={"fields": {**facts, "seconds": round(seconds, 4)}})
        if self._tracing:
            self._tracing.record(
                scope["headers"], time.time_ns() - int(seconds * 1e9), state.id, facts
            )


def error_response(path: str, error: TokenwayError) -> Response:
    headers = {"retry-after": "1"} if error.status in (429, 503) else {}
    if not error.should_retry:  # OpenAI's and Anthropic's SDKs obey this header.
        headers = {"x-should-retry": "false"}
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return Response(dumps(error_body(path, error)), error.status, headers, "application/json")
