"""The routes for stored responses. Another key's response is as unknown as one that never was."""

from typing import TypeVar

from fastapi import FastAPI, Request, Response

from tokenway.config.server_settings import ServerSettings
from tokenway.core.threads import compute
from tokenway.gateway.gateway import Gateway
from tokenway.http.json_response import json_response
from tokenway.http.openapi import takes_query
from tokenway.http.request import STATE
from tokenway.protocols.decoding import validate
from tokenway.protocols.responses.stored import Page, Retrieval

Q = TypeVar("Q", bound=Retrieval)


def add_routes(app: FastAPI, gateway: Gateway, settings: ServerSettings) -> None:
    def query_of(request: Request, schema: type[Q]) -> Q:
        given = request.query_params
        include = given.getlist("include") + given.getlist("include[]")
        return validate(schema, {**given, "include": include}, settings)

    @app.get("/v1/responses/{id}", **takes_query(Retrieval))
    async def get_response(request: Request, id: str) -> Response:
        query = query_of(request, Retrieval)
        state = request.scope[STATE]
        response = await gateway.responses.get(state.caller, id)
        if "message.output_text.logprobs" in query.include:  # They are not stored.
            state.notes["adjusted"] = ["include"]
        response["output"] = list(map(query.shown, response["output"]))
        return await compute(lambda: json_response(response))

    @app.get("/v1/responses/{id}/input_items", **takes_query(Page))
    async def list_input_items(request: Request, id: str) -> Response:
        query = query_of(request, Page)
        state = request.scope[STATE]
        page = await gateway.responses.input_items(state.caller, id, query)
        return await compute(lambda: json_response(page))

    @app.delete("/v1/responses/{id}")
    async def delete_response(request: Request, id: str) -> Response:
        await gateway.responses.delete(request.scope[STATE].caller, id)
        return json_response({"id": id, "object": "response", "deleted": True})
