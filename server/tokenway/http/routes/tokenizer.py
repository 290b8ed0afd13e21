"""The routes that render and tokenise. They need no engine, and count against no quota."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated

from fastapi import FastAPI, Query, Request, Response

from tokenway.config.server_settings import ServerSettings
from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest, Unavailable
from tokenway.gateway.answer import note_adjustments
from tokenway.gateway.catalogue import ServedModel
from tokenway.gateway.gateway import Gateway
from tokenway.gateway.prepare import Prepared, prepare
from tokenway.http.body import HttpChannel, receive
from tokenway.http.json_response import json_response
from tokenway.http.openapi import takes
from tokenway.http.request_state import STATE, RequestState
from tokenway.pipeline.checks import check_limit
from tokenway.protocols import tokenizer
from tokenway.protocols.decoding import validate
from tokenway.protocols.endpoints import CHAT, ENDPOINTS, MESSAGES, TOKENIZE, Protocol
from tokenway.protocols.messages.request import CountBody

_COUNT = MESSAGES._replace(schema=CountBody)
"""It needs no `max_tokens`."""
_TOKENIZE_CHAT = CHAT._replace(schema=tokenizer.TokenizeChatBody)
Explain = Annotated[str, Query(description="With `true`, each adjustment comes with its cause.")]


class _NoTimings:
    def first_token(self, at: float) -> None: ...

    def between_tokens(self, gaps: Sequence[float]) -> None: ...


def _explanation(prepared: Prepared) -> Json:
    """Some adjustments, such as a grammar's, are found only as the job is made. It is not run."""
    with suppress(Unavailable):
        prepared.writer(_NoTimings())
    causes = prepared.adjustments.explained()
    return {
        "model": prepared.served.name,
        "adjustments": [
            {"field": prepared.body.own_name(f), "cause": cause} for f, cause in causes
        ],
    }


def _encoding(served: ServedModel, *, is_framed: bool = False) -> object:
    return tokenizer.encoding_of(served.pipeline.model, add_special_tokens=is_framed)


def _description(served: ServedModel) -> object:
    return _encoding(served), tokenizer.tokenizer_info(served.pipeline.model, None)


def add_routes(app: FastAPI, gateway: Gateway, settings: ServerSettings) -> None:
    async def respond(
        channel: HttpChannel, protocol: Protocol, answer: Callable[[Prepared], Json]
    ) -> Response:
        def finish(prepared: Prepared) -> Response:
            reply = answer(prepared)
            note_adjustments(prepared, channel.notes)
            return json_response(reply)

        return await prepare(gateway, protocol, channel, finish)

    def find(
        request: Request, name: str | None, depends_on: Callable[[ServedModel], object]
    ) -> ServedModel:
        state: RequestState = request.scope[STATE]
        served = gateway.catalogue.find(name, state.caller, depends_on=depends_on)
        state.notes["model"] = served.name
        return served

    def add_render_route(path: str, protocol: Protocol) -> None:
        def answer(prepared: Prepared) -> Json:
            model = prepared.served.pipeline.model
            return tokenizer.all_rendered(model, prepared.prompts(), settings)

        def explained(prepared: Prepared) -> Json:
            return answer(prepared) | _explanation(prepared)

        @app.post(f"{path}/render", **takes(protocol.schema))
        async def render(request: Request, explain: Explain = "false") -> Response:
            """The ids that the engine would get for the request, and their text."""
            if explain not in ("true", "false"):
                raise InvalidRequest("`explain` is `true` or `false`.", "explain")
            channel = await receive(request, settings)
            return await respond(channel, protocol, explained if explain == "true" else answer)

    for path, protocol in ENDPOINTS.items():
        if "generate" in protocol.purposes:
            add_render_route(path, _COUNT if protocol is MESSAGES else protocol)

    @app.post("/v1/messages/count_tokens", **takes(CountBody))
    async def count_tokens(request: Request) -> Response:
        def answer(prepared: Prepared) -> Json:
            return {"input_tokens": len(prepared.prompt(must_fit=False).ids)}

        return await respond(await receive(request, settings), _COUNT, answer)

    @app.post("/tokenize", **takes(tokenizer.TokenizeBody, CHAT.schema))
    async def tokenize(request: Request) -> Response:
        def answer(prepared: Prepared) -> Json:
            body, pipeline = prepared.body, prepared.served.pipeline
            if isinstance(body, tokenizer.TokenizeBody):
                ids = tokenizer.encoded(pipeline.model, body)
            else:
                ids = prepared.prompt(must_fit=False).ids
            with_strings = body.return_token_strs
            check_limit(len(ids) * (8 + 8 * with_strings), settings, "max_reply_bytes", "prompt")
            return tokenizer.tokenized(pipeline.model, ids, pipeline.context_length, with_strings)

        channel = await receive(request, settings)
        raw = await channel.compute(0, channel.peek)
        if isinstance(raw, dict) and raw.get("messages") is not None:
            return await respond(channel, _TOKENIZE_CHAT, answer)
        if isinstance(raw, dict) and not raw.get("model"):
            encoding = partial(_encoding, is_framed=raw.get("add_special_tokens") is not False)
            channel.caller = replace(channel.caller, model=find(request, None, encoding).name)
        return await respond(channel, TOKENIZE, answer)

    @app.post("/detokenize", **takes(tokenizer.DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        def answer() -> Response:
            body = validate(tokenizer.DetokenizeBody, received.read(), settings)
            model = find(request, body.model, _encoding).pipeline.model
            return json_response(tokenizer.detokenized(model, body, settings))

        received = await receive(request, settings)
        return await received.compute(0, answer)

    @app.get("/tokenizer_info")
    async def tokenizer_info(request: Request, model: str | None = None) -> Response:
        pipeline = find(request, model, _description).pipeline
        return json_response(tokenizer.tokenizer_info(pipeline.model, pipeline.context_length))
