"""The routes that need an engine."""

from contextlib import closing
from dataclasses import dataclass

from fastapi import FastAPI, Request
from starlette.types import Receive, Scope, Send

from tokenway.config.server_settings import ServerSettings
from tokenway.gateway.answer import answer
from tokenway.gateway.gateway import Gateway
from tokenway.http.connection import CONNECTION
from tokenway.http.openapi import takes
from tokenway.http.reply import HttpReply
from tokenway.http.request import STATE, read_body
from tokenway.protocols.endpoints import ENDPOINTS, Protocol


@dataclass(frozen=True)
class _Endpoint:
    """A plain ASGI application, since it sends its own reply."""

    gateway: Gateway
    settings: ServerSettings
    protocol: Protocol

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await read_body(Request(scope, receive), self.settings)
        with closing(HttpReply(scope[STATE], self.settings, body, scope[CONNECTION])) as reply:
            del body  # The reply lets go of it once it is parsed.
            await answer(self.gateway, self.protocol, reply)


def add_routes(app: FastAPI, gateway: Gateway, settings: ServerSettings) -> None:
    def generate() -> None:
        pass  # FastAPI describes only routes of its own. The one before it takes every request.

    for path, protocol in ENDPOINTS.items():
        app.add_route(path, _Endpoint(gateway, settings, protocol), ["POST"])  # type: ignore[arg-type]
        described = takes(protocol.schema, generates="generate" in protocol.purposes)
        app.post(path, summary=protocol.summary, **described)(generate)
