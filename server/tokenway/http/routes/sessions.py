"""The routes that read, sum up, export, annotate and delete recorded sessions."""

import asyncio
from collections import defaultdict
from typing import Any, TypeVar, get_origin

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from tokenway.config.limits import Limits
from tokenway.config.server_settings import ServerSettings
from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest
from tokenway.core.threads import compute
from tokenway.gateway.gateway import Gateway
from tokenway.http.export import PAGE_BYTES, ExportResponse
from tokenway.http.openapi import takes, takes_query
from tokenway.http.request import STATE, receive
from tokenway.protocols.decoding import validate
from tokenway.sessions.export import ExportQuery
from tokenway.sessions.notes import Rewards, SessionNotes
from tokenway.sessions.visible import (
    CallQuery,
    OfKey,
    SessionFilter,
    SessionQuery,
    TrajectoryQuery,
    VisibleSessions,
)

Q = TypeVar("Q", bound=OfKey)


def _reply(json: bytes) -> Response:
    return Response(json, media_type="application/json")


def _takes_change(schema: type[Rewards]) -> dict[str, Any]:
    described = takes(schema)
    described["openapi_extra"] |= takes_query(OfKey)["openapi_extra"]
    return described


def add_routes(app: FastAPI, gateway: Gateway, settings: ServerSettings) -> None:
    turns: dict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)
    in_small_pages = settings.model_copy(update={"max_reply_bytes": PAGE_BYTES})

    def turn_of(request: Request) -> asyncio.Lock:
        """For a route that may read the whole store. A key's requests to it take turns."""
        return turns[request.scope["route"].path, request.scope[STATE].caller.name]

    def query_of(request: Request, schema: type[Q]) -> Q:
        given = request.query_params
        query: Json = {name: value for name, value in given.items() if value}
        for name, field in schema.model_fields.items():
            if get_origin(field.annotation) is list:
                query[name] = list(filter(None, given.getlist(name)))
            elif len(given.getlist(name)) > 1:
                raise InvalidRequest(f"`{name}` is given twice.", name)
        return validate(schema, query, settings)

    async def change_of(request: Request, schema: type[Rewards]) -> Json:
        """As it was sent, since a null removes something."""
        body = await receive(request, settings)
        change: Json = await compute(body.read)
        await compute(lambda: validate(schema, change, settings))
        return change

    def sessions_of(request: Request, limits: Limits = settings) -> VisibleSessions:
        gateway.sessions.check_is_on()
        state = request.scope[STATE]
        models = gateway.catalogue.visible(state.caller)
        vocabularies = {model.name: model.pipeline.model_format.vocabulary for model in models}
        return VisibleSessions(gateway.sessions, state.caller.key, limits, vocabularies)

    @app.get("/sessions", **takes_query(SessionQuery))
    async def list_sessions(request: Request) -> Response:
        """The newest first. A client whose base URL is `/sessions/{id}/v1` is recorded in one."""
        sessions = sessions_of(request)
        return _reply(await sessions.page(query_of(request, SessionQuery)))

    @app.get("/rewards", **takes_query(SessionFilter))
    async def sum_up_rewards(request: Request) -> Response:
        """Those of the key's sessions and calls, by the version of the weights and by group."""
        sessions, query = sessions_of(request), query_of(request, SessionFilter)
        async with turn_of(request):
            if await request.is_disconnected():
                raise ClientDisconnect
            return _reply(await sessions.rewards(query))

    @app.get("/export", **takes_query(ExportQuery))
    async def export(request: Request) -> Response:
        """The JSONL file of `tokenway export`, with its counts in `x-tokenway-export`."""
        sessions, query = sessions_of(request, in_small_pages), query_of(request, ExportQuery)
        return ExportResponse(sessions, query, settings.max_reply_bytes, turn_of(request))

    @app.get("/sessions/{id}", **takes_query(OfKey))
    async def get_session(request: Request, id: str) -> Response:
        """With its calls, but not their tokens."""
        sessions = sessions_of(request)
        return _reply(await sessions.session(id, query_of(request, OfKey)))

    @app.get("/sessions/{id}/calls/{index}", **takes_query(CallQuery))
    async def get_call(request: Request, id: str, index: str) -> Response:
        """With its request, ids and logprobs."""
        sessions = sessions_of(request)
        return _reply(await sessions.call(id, index, query_of(request, CallQuery)))

    @app.get("/sessions/{id}/trajectories", **takes_query(TrajectoryQuery))
    async def list_trajectories(request: Request, id: str) -> Response:
        """One for each chain of calls that extend one another."""
        sessions = sessions_of(request)
        return _reply(await sessions.trajectories(id, query_of(request, TrajectoryQuery)))

    @app.patch("/sessions/{id}", **_takes_change(SessionNotes))
    async def annotate_session(request: Request, id: str) -> Response:
        """Sets its rewards, its group or its metadata, or closes it. It is created if need be."""
        sessions, change = sessions_of(request), await change_of(request, SessionNotes)
        return _reply(await sessions.annotate(id, query_of(request, OfKey), change))

    @app.patch("/sessions/{id}/calls/{index}", **_takes_change(Rewards))
    async def reward_call(request: Request, id: str, index: str) -> Response:
        """Sets the rewards of one call. A trajectory has those of its last call."""
        sessions, change = sessions_of(request), await change_of(request, Rewards)
        return _reply(await sessions.reward_call(id, index, query_of(request, OfKey), change))

    @app.delete("/sessions/{id}", **takes_query(OfKey))
    async def delete_session(request: Request, id: str) -> Response:
        sessions = sessions_of(request)
        return _reply(await sessions.delete(id, query_of(request, OfKey)))
