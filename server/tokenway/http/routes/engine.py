"""The routes that need an engine."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenway.config.server_settings import ServerSettings
from tokenway.gateway.gateway import Gateway
from tokenway.gateway.run import Run
from tokenway.http.body import read_body
from tokenway.http.job_response import JobResponse
from tokenway.http.openapi import takes
from tokenway.http.rate_limits import rate_limit_headers
from tokenway.http.request_state import STATE, RequestState
from tokenway.protocols.endpoints import ENDPOINTS, Protocol


def add_routes(app: FastAPI, gateway: Gateway, settings: ServerSettings) -> dict[str, ASGIApp]:
    """Returns the routes by path, without FastAPI's layers, of which they need none."""

    def handler(protocol: Protocol) -> Callable[[Request], Awaitable[Response]]:
        async def generate(request: Request) -> Response:
            state: RequestState = request.scope[STATE]
            body = await read_body(request, settings)
            run = await body.process(
                gateway,
                partial(gateway.prepare, protocol, caller=state.caller, notes=state.notes),
                partial(
                    Run,
                    ledger=gateway.ledger,
                    arrival=state.arrival,
                    notes=state.notes,
                    responses=gateway.responses,
                ),
                runs="generate" in protocol.purposes,
            )
            # Images are kept for a failover, documents for the reply, and an input for the store.
            kept = body.image_bytes + (len(run.storing.input) if run.storing else 0)
            kept += run.keeper.held_bytes if run.keeper else 0
            state.hold(body.size if "rank" in protocol.purposes else kept)
            if admission := await run.admit():
                state.headers |= rate_limit_headers(admission)
            return JobResponse(run, state, settings)

        return generate

    bare: dict[str, ASGIApp] = {}
    for path, protocol in ENDPOINTS.items():
        described = takes(protocol.schema, generates="generate" in protocol.purposes)
        app.post(path, summary=protocol.summary, **described)(handler(protocol))
        bare[path] = partial(_answer, app.routes[-1])
    return bare


async def _answer(route: Any, scope: Scope, receive: Receive, send: Send) -> None:
    scope["route"] = route
    response = await route.endpoint(Request(scope, receive))
    await response(scope, receive, send)
