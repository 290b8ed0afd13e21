"""The Responses API's routes that make no response. Another key's is as unknown as none."""

from typing import TypeVar

from fastapi import FastAPI, Request, Response

from tokenway.config.server_settings import ServerSettings
from tokenway.core.threads import compute
from tokenway.gateway.gateway import Gateway
from tokenway.gateway.input_tokens import count_input_tokens
from tokenway.http.json_response import json_response
from tokenway.http.openapi import takes, takes_query
from tokenway.http.request import STATE, receive
from tokenway.http.routes.missing import refuse_fixed_path
from tokenway.protocols.decoding import validate
from tokenway.protocols.endpoints import RESPONSES
from tokenway.protocols.responses.stored import Page, Retrieval

Q = TypeVar("Q", bound=Retrieval)


def add_routes(app: FastAPI, gateway: Gateway, settings: ServerSettings) -> None:
    def query_of(request: Request, schema: type[Q]) -> Q:
        given = request.query_params
        include = given.getlist("include") + given.getlist("include[]")
        return validate(schema, {**given, "include": include}, settings)

    @app.post("/v1/responses/input_tokens", **takes(RESPONSES.schema))
    async def input_tokens(request: Request) -> Response:
        """The `usage.input_tokens` that the same request would have on /v1/responses."""
        count = await count_input_tokens(gateway, RESPONSES, await receive(request, settings))
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    @app.get("/v1/responses/{id}", **takes_query(Retrieval))
    async def get_response(request: Request, id: str) -> Response:
        refuse_fixed_path(request)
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
        refuse_fixed_path(request)
        await gateway.responses.delete(request.scope[STATE].caller, id)
        return json_response({"id": id, "object": "response", "deleted": True})
