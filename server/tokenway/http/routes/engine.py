"""The routes that need an engine."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenway.config.server_settings import ServerSettings
from tokenway.gateway.answer import answer
from tokenway.gateway.gateway import Gateway
from tokenway.http.connection import CONNECTION
from tokenway.http.openapi import takes
from tokenway.http.reply import HttpReply
from tokenway.http.request import STATE, read_body
from tokenway.protocols.endpoints import ENDPOINTS, Protocol


def add_routes(app: FastAPI, gateway: Gateway, settings: ServerSettings) -> dict[str, ASGIApp]:
    """Returns the routes by path. FastAPI only describes them, as they send their own replies."""

    def handler(protocol: Protocol) -> Callable[[Request], Awaitable[None]]:
        async def generate(request: Request) -> None:
            state, connection = request.scope[STATE], request.scope[CONNECTION]
            reply = HttpReply(state, settings, await read_body(request, settings), connection)
            with closing(reply):
                await answer(gateway, protocol, reply)

        return generate

    bare: dict[str, ASGIApp] = {}
    for path, protocol in ENDPOINTS.items():
        described = takes(protocol.schema, generates="generate" in protocol.purposes)
        app.post(path, summary=protocol.summary, **described)(handler(protocol))
        bare[path] = partial(_call, app.routes[-1])
    return bare


async def _call(route: Any, scope: Scope, receive: Receive, send: Send) -> None:
    scope["route"] = route
    await route.endpoint(Request(scope, receive))
