"""Puts the application together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from tokenway.config.server_settings import ServerSettings
from tokenway.gateway.gateway import Gateway
from tokenway.http import openapi
from tokenway.http.middleware import RequestMiddleware
from tokenway.http.request import ActiveRequests
from tokenway.http.routes import (
    control,
    engine,
    missing,
    page,
    responses,
    sessions,
    status,
    tokenizer,
    usage,
)
from tokenway.http.tracing import Tracing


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
        lifespan=lifespan,
        openapi_url=None,
        redirect_slashes=False,
    )
    if not settings.disable_fastapi_docs:
        openapi.add_routes(app, settings.root_path)
    engine.add_routes(app, gateway, settings)
    tokenizer.add_routes(app, gateway, settings)
    responses.add_routes(app, gateway, settings)
    sessions.add_routes(app, gateway, settings)
    status.add_routes(app, gateway, settings, active)
    control.add_routes(app, gateway, settings, active)
    page.add_routes(app)
    usage.add_routes(app, gateway)
    missing.add_handler(app)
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
