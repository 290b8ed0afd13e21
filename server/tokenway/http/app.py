"""Puts the application together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from tokenway.config.server_settings import ServerSettings
from tokenway.core.errors import MethodNotAllowed, NotFound
from tokenway.gateway.gateway import Gateway
from tokenway.http.json_response import error_response
from tokenway.http.middleware import NO_SUCH_ROUTE, RequestMiddleware
from tokenway.http.openapi import describe
from tokenway.http.request import ActiveRequests
from tokenway.http.routes import (
    control,
    engine,
    page,
    responses,
    sessions,
    status,
    tokenizer,
    usage,
)
from tokenway.http.tracing import Tracing


async def _no_such_route(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code == 405:
        response = error_response(path, MethodNotAllowed("This route takes another method."))
        response.headers.update(error.headers or {})
        return response
    return error_response(path, NotFound(NO_SUCH_ROUTE))


def create_app(settings: ServerSettings, gateway: Gateway, active: ActiveRequests) -> FastAPI:
    tracing = Tracing(str(settings.otlp_endpoint)) if settings.otlp_endpoint else None

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        if tracing:
            tracing.close()

    app = FastAPI(
        title="tokenway",
        version=version("tokenway"),
        redoc_url=None,
        lifespan=lifespan,
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
    )
    engine.add_routes(app, gateway, settings)
    tokenizer.add_routes(app, gateway, settings)
    responses.add_routes(app, gateway, settings)
    sessions.add_routes(app, gateway, settings)
    status.add_routes(app, gateway, settings, active)
    control.add_routes(app, gateway, settings, active)
    page.add_routes(app)
    usage.add_routes(app, gateway)
    app.openapi = cache(partial(describe, app))  # type: ignore[method-assign]
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_middleware(RequestMiddleware, settings, gateway, active, tracing)
    if settings.cors_origin:  # Outermost, since a preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origin,
            allow_methods=["GET", "POST", "PATCH", "DELETE"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app
