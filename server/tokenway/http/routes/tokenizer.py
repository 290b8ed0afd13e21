"""The routes that render and tokenise. They need no engine, and count against no quota."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, cast

from fastapi import FastAPI, Query, Request, Response

from tokenway.config.server_settings import ServerSettings
from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest
from tokenway.core.threads import compute
from tokenway.gateway.catalogue import ServedModel
from tokenway.gateway.explanation import adjustments_of, explanation_of
from tokenway.gateway.gateway import Gateway
from tokenway.gateway.meter import note_adjustments
from tokenway.gateway.prepare import Prepared, prepare
from tokenway.http.json_response import json_response
from tokenway.http.openapi import takes
from tokenway.http.request import STATE, HttpChannel, RequestState, receive
from tokenway.pipeline.checks import check_limit
from tokenway.protocols import tokenizer
from tokenway.protocols.decoding import validate
from tokenway.protocols.endpoints import (
    CHAT,
    COMPLETIONS,
    ENDPOINTS,
    GENERATE,
    MESSAGES,
    TOKENIZE,
    Protocol,
)
from tokenway.protocols.messages.request import CountBody
from tokenway.protocols.recognition import Recognition, recognise

_COUNT = MESSAGES._replace(schema=CountBody)
"""It needs no `max_tokens`."""
_TOKENIZE_CHAT = CHAT._replace(schema=tokenizer.TokenizeChatBody)
_BY_NAME = {
    "chat": CHAT,
    "responses": ENDPOINTS["/v1/responses"],
    "messages": _COUNT,
    "completions": COMPLETIONS,
}
_NAMES = ", ".join(f"`{name}`" for name in _BY_NAME)
Explain = Annotated[str, Query(description="With `true`, each adjustment comes with its cause.")]
Named = Annotated[str, Query(description=f"One of {_NAMES}. By default, the body tells.")]


def _encoding(served: ServedModel, *, is_framed: bool = False) -> object:
    return tokenizer.encoding_of(served.pipeline.model_format, add_special_tokens=is_framed)


def _description(served: ServedModel) -> object:
    return _encoding(served), tokenizer.tokenizer_info(served.pipeline.model_format, None)


def add_routes(app: FastAPI, gateway: Gateway, settings: ServerSettings) -> None:
    async def respond(
        channel: HttpChannel, protocol: Protocol, answer: Callable[[Prepared], Json]
    ) -> Response:
        def finish() -> Response:
            reply = answer(prepared)
            note_adjustments(prepared)
            return json_response(reply)

        prepared = await prepare(gateway, protocol, channel)
        return await compute(finish, is_slow=prepared.is_slow)

    def find(
        request: Request, name: str | None, depends_on: Callable[[ServedModel], object]
    ) -> ServedModel:
        state: RequestState = request.scope[STATE]
        served = gateway.catalogue.find(name, state.caller, depends_on=depends_on)
        state.notes["model"] = served.name
        return served

    def add_render_route(path: str, protocol: Protocol) -> None:
        def answer(prepared: Prepared) -> Json:
            model_format = prepared.served.pipeline.model_format
            return tokenizer.all_rendered(model_format, prepared.prompts(), settings)

        def explained(prepared: Prepared) -> Json:
            return answer(prepared) | adjustments_of(prepared)

        @app.post(f"{path}/render", **takes(protocol.schema))
        async def render(request: Request, explain: Explain = "false") -> Response:
            """The ids that the engine would get for the request, and their text."""
            if explain not in ("true", "false"):
                raise InvalidRequest("`explain` is `true` or `false`.", "explain")
            channel = await receive(request, settings)
            return await respond(channel, protocol, explained if explain == "true" else answer)

    for path, protocol in ENDPOINTS.items():
        if "generate" in protocol.purposes and protocol is not GENERATE:
            add_render_route(path, _COUNT if protocol is MESSAGES else protocol)

    @app.post("/explain", **takes(*(each.schema for each in _BY_NAME.values())))
    async def explain(request: Request, protocol: Named = "") -> Response:
        """What would become of a request in any protocol: its ids, and what is cut or adjusted."""

        def answer(prepared: Prepared) -> Json:
            return found._asdict() | explanation_of(prepared, settings)

        if protocol and protocol not in _BY_NAME:
            raise InvalidRequest(f"`protocol` is one of {_NAMES}.", "protocol")
        channel = await receive(request, settings)
        found = (
            Recognition(protocol) if protocol else await compute(lambda: recognise(channel.peek()))
        )
        return await respond(channel, _BY_NAME[found.protocol], answer)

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
                ids = tokenizer.encoded(pipeline.model_format, body)
            else:
                ids = prepared.prompt(must_fit=False).ids
            with_strings = cast(tokenizer.TokenizeBody, body).return_token_strs
            check_limit(len(ids) * (8 + 8 * with_strings), settings, "max_reply_bytes", "prompt")
            return tokenizer.tokenized(
                pipeline.model_format, ids, pipeline.context_length, with_strings
            )

        channel = await receive(request, settings)
        raw = await compute(channel.peek)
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
            model_format = find(request, body.model, _encoding).pipeline.model_format
            return json_response(tokenizer.detokenized(model_format, body, settings))

        received = await receive(request, settings)
        return await compute(answer)

    @app.get("/tokenizer_info")
    async def tokenizer_info(request: Request, model: str | None = None) -> Response:
        pipeline = find(request, model, _description).pipeline
        return json_response(
            tokenizer.tokenizer_info(pipeline.model_format, pipeline.context_length)
        )
