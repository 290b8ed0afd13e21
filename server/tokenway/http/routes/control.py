"""The routes of `--engine-control`, with which a trainer pauses engines and gives them weights."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Request, Response
from pydantic import Field

from tokenway.config.server_settings import ServerSettings
from tokenway.core.conversation import Json
from tokenway.core.errors import Forbidden, InvalidRequest, NotFound, TokenwayError
from tokenway.core.threads import compute
from tokenway.engines.control import (
    CHANGING_ROUTES,
    FIRST_VERSION,
    LOAD_ADAPTER,
    NO_VERSION,
    READING_ROUTES,
    UNLOAD_ADAPTER,
    Command,
)
from tokenway.gateway.catalogue import ServedModel
from tokenway.gateway.gateway import Gateway
from tokenway.http.json_response import json_response
from tokenway.http.openapi import takes
from tokenway.http.request import STATE, ActiveRequests, RequestState, read_body
from tokenway.protocols.decoding import decode_json, validate
from tokenway.protocols.fields import Body

T = TypeVar("T")

_ABORT = "/abort_requests"
_WEIGHTS = re.compile(r"/v1/models/.+/weights")
_VERSION_FIELDS = {
    "/finish_weight_update": "weight_version",
    "/update_weight_version": "new_version",
}
Name = Annotated[str, Field(min_length=1, max_length=256)]
Folder = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


class WeightsBody(Body):
    path: Folder
    """A folder of .safetensors files, which the gateway and the engines can read."""
    version: Name | int | None = None
    """What the tokens that it samples are labelled with. By default, the time."""


class _Version(Body):
    weight_version: Name | None = None
    new_version: Name | None = None


class _Unloading(Body):
    lora_name: Name


class _Loading(_Unloading):
    unsupported = {}
    lora_path: Folder
    load_inplace: bool = False
    is_3d_lora_weight: bool = False


class _Aborting(Body):
    request_ids: list[str] | None = None


class AbortedByAdmin(TokenwayError):
    status = 409
    code = "request_aborted"
    should_retry = False


def is_control(route: str) -> bool:
    """These need no place among the running requests, which may all be waiting for /resume."""
    return route in CHANGING_ROUTES or route == _ABORT or bool(_WEIGHTS.fullmatch(route))


def _version(given: object, field: str) -> str:
    if given in (FIRST_VERSION, NO_VERSION):
        raise InvalidRequest(f"The version {given!r} is reserved. Choose another name.", field)
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}" if given is None else str(given)


def add_routes(
    app: FastAPI, gateway: Gateway, settings: ServerSettings, active: ActiveRequests
) -> None:
    under_way: set[asyncio.Task[Any]] = set()

    def admit(request: Request, name: str | None = None) -> ServedModel:
        state: RequestState = request.scope[STATE]
        if not settings.engine_control:
            raise NotFound("This route is off. Start the server with --engine-control.")
        if not state.caller.key.is_admin:
            raise Forbidden("Only a key with `admin: true` may control an engine.")
        if not gateway.callers and "origin" in request.headers:  # Any web page can reach loopback.
            raise Forbidden("Without keys, a browser may not control an engine.")
        served = gateway.catalogue.find(name, state.caller)
        if served.adapter:
            raise InvalidRequest(f"{served.name!r} is an adapter. Name its model.", "model")
        state.notes["model"] = served.name
        return served

    async def body_of(request: Request) -> Json:
        data = await read_body(request, settings)
        body = await compute(lambda: decode_json(data or b"{}", settings), reads=len(data))
        if not isinstance(body, dict):
            raise InvalidRequest("The body must be a JSON object.")
        return body

    async def to_the_end(work: Coroutine[Any, Any, T]) -> T:
        """A client that leaves must not leave an engine paused, or with half its weights."""
        under_way.add(task := asyncio.create_task(work))
        task.add_done_callback(under_way.discard)
        return await asyncio.shield(task)

    def checked(route: str, body: Json, served: ServedModel) -> Json:
        if field := _VERSION_FIELDS.get(route):  # Or a replica that missed it could not be told.
            given = getattr(validate(_Version, body, settings), field)
            return body | {field: _version(given, field)}
        if route in (LOAD_ADAPTER, UNLOAD_ADAPTER):
            adapter = validate(_Loading if route == LOAD_ADAPTER else _Unloading, body, settings)
            gateway.catalogue.check_adapter_name(adapter.lora_name, served)
            return adapter.model_dump(exclude={"model"})
        return body

    def handler(route: str) -> Callable[[Request], Awaitable[Response]]:
        async def control(request: Request) -> Response:
            """As in vLLM, for all of a model's replicas at once. It needs an admin's key."""
            served = admit(request)
            body = checked(route, await body_of(request), served)
            command = Command(route, str(request.query_params), body)
            result = await to_the_end(served.pipeline.engine.control(command))
            if route in (LOAD_ADAPTER, UNLOAD_ADAPTER) and settings.workers > 1:
                # Each of the other workers learns of it at its next check.
                await asyncio.sleep(served.pipeline.settings.health_interval + 1)
            if isinstance(result, dict):
                return json_response(result)
            return Response(result, media_type="text/plain")

        return control

    shown: Json = {"include_in_schema": settings.engine_control, "tags": ["engine control"]}
    for route in (*READING_ROUTES, *CHANGING_ROUTES):
        method = "GET" if route in READING_ROUTES else "POST"
        app.add_api_route(route, handler(route), methods=[method], summary=route[1:], **shown)

    @app.post("/v1/models/{name:path}/weights", **takes(WeightsBody), **shown)
    async def load_weights(request: Request, name: str) -> Response:
        """Loads a checkpoint on every replica, or in process, and cuts no stream."""
        served = admit(request, name)
        body = validate(WeightsBody, await body_of(request), settings)
        version = _version(body.version, "version")
        where = await to_the_end(served.pipeline.engine.load_weights(body.path, version))
        return json_response({"model": served.name, "version": version, **where})

    @app.post(_ABORT, **shown)
    async def abort_requests(request: Request) -> Response:
        """Ends the model's requests with these values of `x-request-id`, or else all of them."""
        engine = admit(request).pipeline.engine
        ids = set(validate(_Aborting, await body_of(request), settings).request_ids or ())
        if settings.workers > 1:
            raise InvalidRequest("It needs --workers 1: each worker knows only its own requests.")
        # Here and not in the engine, since a generation that an engine aborts is continued.
        names = {engine.settings.name, *engine.adapters}
        running = [state for state in active.states if state.notes.get("model") in names]
        chosen = [state for state in running if not ids or state.id in ids]
        for state in chosen:
            state.interrupt(AbortedByAdmin("An admin has aborted the request."))
        return json_response({"status": "aborted", "aborted": len(chosen)})
