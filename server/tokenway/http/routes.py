"""The HTTP routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from tokenway.config.settings import Settings
from tokenway.core import metrics
from tokenway.core.errors import Unavailable
from tokenway.http.body import Intake, read_body
from tokenway.http.job_response import JobResponse
from tokenway.http.middleware import ActiveRequests
from tokenway.http.openapi import takes
from tokenway.http.threads import run_by_size
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.core import Pipeline
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.task import RawPrompts, Task
from tokenway.protocols import tokenizer
from tokenway.protocols.endpoints import CHAT, ENDPOINTS, MESSAGES, Endpoint, check_model
from tokenway.protocols.long_json import dumps_long
from tokenway.protocols.messages.request import CountBody
from tokenway.protocols.writer import Writer


def _json(payload: Any) -> Response:
    return Response(dumps_long(payload), media_type="application/json")


def add_generation_routes(app: FastAPI, pipeline: Pipeline, settings: Settings) -> None:
    def handler(endpoint: Endpoint) -> Callable[[Request], Awaitable[Response]]:
        async def generate(request: Request) -> Response:
            state = request.scope["state"]

            def start(body: Any, task: Task) -> Writer[Any]:
                job = pipeline.job(task, state.owner, state.arrival)
                body.forget_input()
                return endpoint.writer(body, job, pipeline)

            intake = Intake(await read_body(request, settings), pipeline)
            writer = await intake.prepare(partial(intake.task, endpoint), start)
            state.hold(intake.image_bytes)  # They are kept for a failover.
            return JobResponse(writer, state, settings)

        return generate

    for path, endpoint in ENDPOINTS.items():
        app.post(path, summary=endpoint.summary, **takes(endpoint.schema, streams=True))(
            handler(endpoint)
        )


def add_tokenizer_routes(app: FastAPI, pipeline: Pipeline, settings: Settings) -> None:
    model = pipeline.model

    async def receive(request: Request) -> Intake:
        return Intake(await read_body(request, settings), pipeline)

    def prompt_of(request: Request, task: Task, *, must_fit: bool) -> Prompt:
        return pipeline.prompts(task, request.scope["state"].owner, must_fit=must_fit)[0]

    @app.post("/v1/chat/completions/render", **takes(CHAT.schema))
    async def render(request: Request) -> Response:
        """The ids that the engine would get for a chat request, and their text."""

        def answer(body: Any, task: Task) -> Response:
            return _json(tokenizer.rendered(model, prompt_of(request, task, must_fit=True)))

        intake = await receive(request)
        return await intake.prepare(partial(intake.task, CHAT), answer)

    @app.post("/v1/messages/count_tokens", **takes(CountBody))
    async def count_tokens(request: Request) -> Response:
        def answer(body: Any, task: Task) -> Response:
            return _json({"input_tokens": len(prompt_of(request, task, must_fit=False).ids)})

        intake = await receive(request)
        return await intake.prepare(
            partial(intake.task, MESSAGES._replace(schema=CountBody)), answer
        )

    @app.post("/tokenize", **takes(tokenizer.TokenizeBody, CHAT.schema))
    async def tokenize(request: Request) -> Response:
        def read(raw: Any) -> tuple[bool, Task]:
            if isinstance(raw, dict) and raw.get("messages") is not None:
                task = intake.task(CHAT, raw)[1]
            else:
                body = intake.body(tokenizer.TokenizeBody, raw or {})
                task = Task(RawPrompts([body.prompt], body.add_special_tokens))
            return bool(raw.get("return_token_strs")), task

        def answer(with_strings: bool, task: Task) -> Response:
            if isinstance(source := task.source, RawPrompts):
                ids = model.encode_raw(str(source.prompts[0]), add_bos=source.add_bos)
            else:
                ids = prompt_of(request, task, must_fit=False).ids
            check_limit(len(ids) * (8 + 8 * with_strings), settings, "max_reply_bytes", "prompt")
            return _json(tokenizer.tokenized(model, ids, pipeline.context_length, with_strings))

        intake = await receive(request)
        return await intake.prepare(read, answer)

    @app.post("/detokenize", **takes(tokenizer.DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        def answer() -> Response:
            body = intake.body(tokenizer.DetokenizeBody, intake.json())
            return _json(tokenizer.detokenized(model, body, settings))

        intake = await receive(request)
        return await run_by_size(intake.size, answer)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return _json(tokenizer.tokenizer_info(model, pipeline.context_length))


def add_status_routes(app: FastAPI, pipeline: Pipeline, active: ActiveRequests) -> None:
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
            if active.draining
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
