"""The routes that tell of the server: its models, its health and its metrics."""

import asyncio
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from tokenway.config.server_settings import ServerSettings
from tokenway.config.settings import is_pattern
from tokenway.core.conversation import Json
from tokenway.core.errors import Unavailable
from tokenway.gateway.catalogue import ServedModel
from tokenway.gateway.condition import condition_of
from tokenway.gateway.gateway import Gateway
from tokenway.gateway.status import Running, metrics_for, status_of
from tokenway.http.json_response import json_response
from tokenway.http.request import STATE, ActiveRequests, RequestState


def _card(model: ServedModel, name: str) -> Json:
    """It has OpenAI's fields, vLLM's and Anthropic's, since all their clients ask at one path."""
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "tokenway",
        "root": model.root,
        "parent": model.pipeline.settings.name if model.adapter else None,
        "max_model_len": model.pipeline.context_length,
        "type": "model",
        "display_name": name,
        "created_at": f"{datetime.fromtimestamp(model.created, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "lifecycle": "active",
        "max_input_tokens": model.pipeline.context_length,
    }


def add_routes(
    app: FastAPI, gateway: Gateway, settings: ServerSettings, active: ActiveRequests
) -> None:
    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        """Those that the key may use, under each of their names."""
        models = gateway.catalogue.visible(request.scope[STATE].caller)
        cards = [_card(m, name) for m in models for name in m.names if not is_pattern(name)]
        first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
        page = {"has_more": False, "first_id": first, "last_id": last}
        return json_response({"object": "list", "data": cards, **page})

    @app.get("/v1/models/{id:path}")
    async def get_model(request: Request, id: str) -> Response:
        model = gateway.catalogue.find(id, request.scope[STATE].caller)
        return json_response(_card(model, id or model.name))

    @app.get("/status")
    async def status(request: Request) -> Response:
        """The key's models with what was detected about them, their replicas and their load."""
        caller = request.scope[STATE].caller
        condition = await condition_of(gateway, caller)
        running = [Running(state.notes.get("model"), [*state.replicas]) for state in active.states]
        reply = await asyncio.to_thread(status_of, gateway, settings, caller, running, condition)
        return json_response({"version": app.version, "draining": active.draining, **reply})

    @app.get("/health")
    async def health(request: Request) -> Response:
        """200 only while some model can be served, or under `/models/{name}`, that one."""
        state: RequestState = request.scope[STATE]
        if active.draining:
            problem: str | None = "The server is shutting down."
        elif name := state.notes.get("model"):
            problem = gateway.catalogue.find(name, state.caller).pipeline.engine.problem()
        else:
            problem = gateway.problem()
        if problem:
            raise Unavailable(problem)
        return json_response({"status": "ok"})

    @app.get("/live")
    async def live() -> Response:
        """200 unless only a restart can help."""
        if not gateway.alive:
            raise Unavailable(gateway.problem() or "The engine has died.")
        return json_response({"status": "ok"})

    @app.get("/metrics")
    def prometheus_metrics(request: Request) -> Response:
        """Only an admin sees the series of other keys, or of models that its key may not use."""
        text = metrics_for(gateway, request.scope[STATE].caller)
        return Response(text, media_type=CONTENT_TYPE_LATEST)
