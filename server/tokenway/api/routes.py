"""The HTTP routes."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from tokenway import metrics
from tokenway.api import tokenizer
from tokenway.api.delivery import Delivery
from tokenway.api.endpoints import CHAT, ENDPOINTS, MESSAGES, Endpoint, check_model
from tokenway.api.front_door import Traffic
from tokenway.api.intake import Intake, read_body
from tokenway.api.messages.schema import CountBody
from tokenway.api.openapi import takes
from tokenway.api.writer import dumps
from tokenway.errors import Unavailable
from tokenway.pipeline.core import Pipeline
from tokenway.pipeline.prompts import Prompt
from tokenway.settings import Settings


def _json(payload: Any) -> Response:
    return Response(dumps(payload), media_type="application/json")


def add_generation_routes(app: FastAPI, pipeline: Pipeline, settings: Settings) -> None:
    def handler(endpoint: Endpoint) -> Callable[[Request], Awaitable[Response]]:
        async def generate(request: Request) -> Response:
            visit = request.scope["visit"]
            intake = Intake(await read_body(request, settings), pipeline)
            body, task = await intake.task(endpoint)
            job = await intake.compute(pipeline.job, task, visit.owner, visit.arrival)
            return Delivery(endpoint.writer(body, job, pipeline), visit, settings)

        return generate

    for path, endpoint in ENDPOINTS.items():
        app.post(path, summary=endpoint.summary, **takes(endpoint.schema, streams=True))(
            handler(endpoint)
        )


def add_tokenizer_routes(app: FastAPI, pipeline: Pipeline, settings: Settings) -> None:
    model = pipeline.model

    async def receive(request: Request) -> Intake:
        return Intake(await read_body(request, settings), pipeline)

    async def build(
        request: Request, intake: Intake, endpoint: Endpoint, must_fit: bool, raw: Any = None
    ) -> Prompt:
        _, task = await intake.task(endpoint, raw)
        owner = request.scope["visit"].owner
        return (await intake.compute(lambda: pipeline.prompts(task, owner, must_fit=must_fit)))[0]

    @app.post("/v1/chat/completions/render", **takes(CHAT.schema))
    async def render(request: Request) -> Response:
        """The ids that the engine would get for a chat request, and their text."""
        intake = await receive(request)
        prompt = await build(request, intake, CHAT, must_fit=True)
        return await intake.compute(lambda: _json(tokenizer.rendered(model, prompt)))

    @app.post("/v1/messages/count_tokens", **takes(CountBody))
    async def count_tokens(request: Request) -> Response:
        endpoint = MESSAGES._replace(schema=CountBody)
        prompt = await build(request, await receive(request), endpoint, must_fit=False)
        return _json({"input_tokens": len(prompt.ids)})

    @app.post("/tokenize", **takes(tokenizer.TokenizeBody, CHAT.schema))
    async def tokenize(request: Request) -> Response:
        intake = await receive(request)
        raw = await intake.compute(intake.json)
        if isinstance(raw, dict) and raw.get("messages") is not None:
            ids = (await build(request, intake, CHAT, must_fit=False, raw=raw)).ids
        else:
            body = intake.body(tokenizer.TokenizeBody, raw or {})
            ids = await intake.compute(
                lambda: model.encode_raw(body.prompt, add_bos=body.add_special_tokens)
            )
        with_strings = bool(raw.get("return_token_strs"))
        return await intake.compute(
            lambda: _json(
                tokenizer.tokenized(model, ids.tolist(), pipeline.context_length, with_strings)
            )
        )

    @app.post("/detokenize", **takes(tokenizer.DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        intake = await receive(request)
        return await intake.compute(
            lambda: _json(tokenizer.detokenized(model, intake.body(tokenizer.DetokenizeBody)))
        )

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return _json(tokenizer.tokenizer_info(model, pipeline.context_length))


def add_status_routes(app: FastAPI, pipeline: Pipeline, traffic: Traffic) -> None:
    name, started = pipeline.settings.name, int(time.time())

    def card() -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "tokenway",
            "root": pipeline.settings.model,
            "max_model_len": pipeline.context_length,
        }

    @app.get("/v1/models")
    async def list_models() -> Response:
        return _json({"object": "list", "data": [card()]})

    @app.get("/v1/models/{id:path}")
    async def get_model(id: str) -> Response:
        check_model(id, name)
        return _json(card())

    @app.get("/health")
    async def health() -> Response:
        """200 only while requests can be served."""
        if (
            problem := "The server is shutting down."
            if traffic.draining
            else pipeline.engine.problem()
        ):
            raise Unavailable(problem)
        return _json({"status": "ok"})

    @app.get("/live")
    async def live() -> Response:
        """200 unless only a restart can help."""
        if not pipeline.engine.alive:
            raise Unavailable(pipeline.engine.problem() or "The engine has died.")
        return _json({"status": "ok"})

    @app.get("/metrics")
    def prometheus_metrics() -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)
