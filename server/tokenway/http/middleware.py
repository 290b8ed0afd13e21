"""What happens to every request, on any route: its id, its key, its slot, its errors, its log."""

import logging
import time
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenway.config.server_settings import ServerSettings
from tokenway.core import logs, metrics
from tokenway.core.errors import Overloaded, TokenwayError, Unavailable
from tokenway.core.threads import workload
from tokenway.gateway.gateway import Gateway
from tokenway.http.addresses import address_of
from tokenway.http.json_response import error_response
from tokenway.http.request import STATE, ActiveRequests, PendingBodies, RequestState
from tokenway.http.routes import control, page
from tokenway.http.routes.missing import no_such_route
from tokenway.http.tracing import Tracing
from tokenway.sessions.session import check_id

logger = logging.getLogger("tokenway.access")

PROBES = frozenset({"/health", "/live"})
"""These and the page's files are the only paths that need no key."""
_POLLED = frozenset({"/metrics", "/status", page.FILE_ROUTE})
"""They are logged only when they fail."""
_CLIENT_LEFT = 499


class RequestMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        settings: ServerSettings,
        gateway: Gateway,
        active: ActiveRequests,
        tracing: Tracing | None,
    ) -> None:
        self._app = app
        self._settings = settings
        self._gateway = gateway
        self._active = active
        self._tracing = tracing
        self._bodies = PendingBodies(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        state = scope[STATE] = RequestState(scope, send, self._bodies)
        token, outer_workload = logs.request_id.set(state.id), workload.set(state.workload)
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
            state.hold(0)
            self._record(state, scope)
            workload.reset(outer_workload)
            logs.request_id.reset(token)

    async def _serve(self, state: RequestState, scope: Scope, receive: Receive) -> None:
        path, routes = scope["raw_path"].decode("latin-1"), scope["app"].routes
        route, model, session = address_of(path, self._settings.root_path, routes)
        scope["path"] = route  # First, so that errors have the route's shape.
        is_probe = route in PROBES and not path.endswith("/")
        # Without a key, a model's own probe would tell anyone which models there are.
        if model or not (is_probe or page.has_path(route)):
            state.caller = self._gateway.callers.identify(_offered_keys(scope))
            state.notes["key"] = state.caller.name
        if model:
            served = self._gateway.catalogue.find(model, state.caller)
            # In /models/a/v1/tokenize, `a/v1` is a slip, and no name for a model with the alias *.
            if "/" in model and model not in served.names:
                raise no_such_route(scope["method"], path)
            state.notes["model"] = served.name
            state.caller = replace(state.caller, model=served.name)
        if session is not None:
            self._gateway.sessions.check_is_on()
            check_id(session)
            state.caller = replace(state.caller, session=session)
        if scope["method"] != "POST" or control.is_control(route):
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
        route, status, notes = _route_of(scope), state.status or _CLIENT_LEFT, state.notes
        caller = (notes.get("model", ""), notes.get("key", ""))
        metrics.series(metrics.REQUESTS, route, status, *caller).inc()
        if route in PROBES or (route in _POLLED and status < 400):
            return
        seconds = time.monotonic() - state.arrival
        facts = {"method": scope["method"], "route": route, "status": status, **notes}
        logger.info("request", extra={"fields": {**facts, "seconds": round(seconds, 4)}})
        if self._tracing:
            self._tracing.record(
                scope["headers"], time.time_ns() - int(seconds * 1e9), state.id, facts
            )


def _offered_keys(scope: Scope) -> Iterator[bytes]:
    for name, value in scope["headers"]:
        if name == b"x-api-key":
            yield value.strip()
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            yield value[7:].strip()
        elif name == b"authorization" and value[:6].lower() == b"basic ":
            with suppress(ValueError):  # For clients that take only a URL, as TRL's does.
                yield b64decode(value[6:]).partition(b":")[2]


def _route_of(scope: Scope) -> str:
    """Its pattern, not the path: that is the caller's text, and has no bound."""
    if route := scope.get("route"):
        return str(getattr(route, "path", "other"))
    routes = (route for route in scope["app"].routes if route.matches(scope)[0] != Match.NONE)
    return getattr(next(routes, None), "path", "other")
