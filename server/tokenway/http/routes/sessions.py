"""The routes that read, annotate and delete recorded sessions."""

from typing import TypeVar

from fastapi import FastAPI, Request, Response

from tokenway.config.server_settings import ServerSettings
from tokenway.core.errors import InvalidRequest
from tokenway.core.threads import compute
from tokenway.gateway.gateway import Gateway
from tokenway.http.openapi import takes, takes_query
from tokenway.http.request import STATE, receive
from tokenway.protocols.decoding import validate
from tokenway.sessions.archive import Archive, Holder, Paging, Search
from tokenway.sessions.notes import SessionNotes

Q = TypeVar("Q", bound=Holder)


def _reply(json: bytes) -> Response:
    return Response(json, media_type="application/json")


def add_routes(app: FastAPI, gateway: Gateway, settings: ServerSettings) -> None:
    def query_of(request: Request, schema: type[Q]) -> Q:
        given = request.query_params
        for name in schema.model_fields:
            if len(given.getlist(name)) > 1:
                raise InvalidRequest(f"`{name}` is given twice.", name)
        return validate(schema, {name: value for name, value in given.items() if value}, settings)

    def archive_of(request: Request) -> Archive:
        gateway.recording.check_is_on()
        state = request.scope[STATE]
        models = gateway.catalogue.visible(state.caller)
        vocabularies = {model.name: model.pipeline.model_format.vocabulary for model in models}
        storage, key = gateway.recording.storage, state.caller.key
        return Archive(storage, key, settings, vocabularies)

    @app.get("/sessions", **takes_query(Search))
    async def list_sessions(request: Request) -> Response:
        """The newest first. A client whose base URL is `/sessions/{id}/v1` is recorded in one."""
        archive = archive_of(request)
        return _reply(await archive.sessions(query_of(request, Search)))

    @app.get("/sessions/{id}", **takes_query(Holder))
    async def get_session(request: Request, id: str) -> Response:
        """With its calls, but not their tokens."""
        archive = archive_of(request)
        return _reply(await archive.session(id, query_of(request, Holder)))

    @app.get("/sessions/{id}/calls/{index}", **takes_query(Holder))
    async def get_call(request: Request, id: str, index: str) -> Response:
        """With its request, ids and logprobs."""
        archive = archive_of(request)
        return _reply(await archive.call(id, index, query_of(request, Holder)))

    @app.get("/sessions/{id}/trajectories", **takes_query(Paging))
    async def list_trajectories(request: Request, id: str) -> Response:
        """One for each chain of calls that extend one another."""
        archive = archive_of(request)
        return _reply(await archive.trajectories(id, query_of(request, Paging)))

    described = takes(SessionNotes)
    described["openapi_extra"] |= takes_query(Holder)["openapi_extra"]

    @app.patch("/sessions/{id}", **described)
    async def annotate_session(request: Request, id: str) -> Response:
        """Sets its rewards, its group or its metadata."""
        archive = archive_of(request)
        body = await receive(request, settings)
        change = await compute(body.read)
        await compute(lambda: validate(SessionNotes, change, settings))
        return _reply(await archive.annotate(id, query_of(request, Holder), change))

    @app.delete("/sessions/{id}", **takes_query(Holder))
    async def delete_session(request: Request, id: str) -> Response:
        archive = archive_of(request)
        return _reply(await archive.delete(id, query_of(request, Holder)))
