"""Talking to one stock vLLM server."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import orjson

from tokenway.core.errors import TokenwayError
from tokenway.engines.base import EngineRequest, PoolingRequest, Step, Vector
from tokenway.engines.inbox import Inbox
from tokenway.engines.replicas.http import Body, HttpClient, Reply
from tokenway.engines.replicas.pooling_wire import pooling_calls, vectors_in
from tokenway.engines.replicas.token_stream import TokenStream
from tokenway.engines.replicas.traits import Traits
from tokenway.engines.replicas.wire import (
    BROKEN,
    TOKEN_ROUTE,
    Frontend,
    NoSuchRank,
    NotReached,
    absorb,
    broken,
    failure,
    rank_header,
    request_body,
    slim_logprob,
)
from tokenway.engines.vllm_params import SharedGrammars
from tokenway.formats.model_format import ModelFormat

_NO_TOKEN_ROUTE = f"The replica has no {TOKEN_ROUTE}. Start vLLM with --enable-scale-out."
_NO_POOLING_ROUTE = "The replica has no {}. Start vLLM's Python frontend with --runner pooling."
BAD_KEY = "The replica refuses the gateway's key. Set --upstream-api-key."


class Connection:
    def __init__(self, http: HttpClient, model: ModelFormat, on_token: Callable[[], None]) -> None:
        self._http = http
        self._size = model.vocabulary_size
        self._purpose = model.purpose
        self._on_token = on_token
        self.frontend = Frontend()
        self.traits = Traits(model, self.ask)

    async def ask(self, route: str, body: Any = None, rank: int | None = None) -> tuple[int, Any]:
        """The status, and the JSON or None. With a body, it is a POST."""
        data = None if body is None else orjson.dumps(body)
        reply = await self._http.request(route, data, rank_header(rank))
        return reply.status, _json_of(reply)

    async def push(
        self, request: EngineRequest, inbox: Inbox, tags: SharedGrammars[str] | None = None
    ) -> None:
        self.traits.check(request.sampling)
        tag = await tags.get(request.grammar) if tags and request.grammar is not None else None
        with suppress(NoSuchRank), self.traits.ranks.place(request.affinity) as rank:
            return await self._push(request, inbox, tag, rank_header(rank))
        self.traits.forget()  # It has become another engine since we looked.
        return await self._push(request, inbox, tag, "")

    async def _push(
        self, request: EngineRequest, inbox: Inbox, tag: str | None, headers: str
    ) -> None:
        route, body = request_body(request, tag, self.frontend)
        if request.sampling.prompt_logprobs is not None:
            inbox.put(await self._whole_reply(route, body, headers, request))
            return await inbox.deliver()
        stream = TokenStream(request, self._size, inbox, self._on_token, self.traits)

        def end(outcome: Reply | OSError) -> None:
            if isinstance(outcome, OSError):
                stream.fail(broken(outcome))
            elif outcome.status != 200:
                stream.fail(self._failure(outcome, route, request.adapter))
            else:
                stream.end()

        try:
            socket = await self._http.send(route, body, end, stream.feed, headers)
        except OSError as error:
            raise broken(error) from error
        del body  # The stream may run for minutes.
        try:
            inbox.on_backlog = socket.hold
            await inbox.deliver()
        finally:
            inbox.on_backlog = None
            self._http.release(socket)

    async def _whole_reply(
        self, route: str, body: Body, headers: str, request: EngineRequest
    ) -> Step:
        step = Step([])

        def read(data: bytes) -> None:
            # Prompt logprobs can be 100 MB. Unlike orjson, a hook lets the event loop have turns.
            absorb(step, json.loads(data, object_hook=slim_logprob), request, self._size)
            if not step.finish:
                raise ValueError("the reply has no finish_reason")

        try:
            await asyncio.to_thread(read, await self._post(route, body, request.adapter, headers))
        except BROKEN as error:
            raise broken(error) from error
        self._on_token()
        step.logprobs_mode = self.traits.logprobs_mode
        return step

    async def pool(self, request: PoolingRequest) -> list[Vector]:
        vectors: list[Vector] = []
        for call in pooling_calls(request, self._purpose, self.frontend.model):
            try:
                data = await self._post(call.route, call.body, request.adapter)
                vectors += vectors_in(orjson.loads(data), call.size)
            except BROKEN as error:
                raise broken(error) from error
            self._on_token()
        return vectors

    async def _post(self, route: str, body: Body, adapter: str | None, headers: str = "") -> bytes:
        reply = await self._http.request(route, body, headers)
        if reply.status != 200:
            raise self._failure(reply, route, adapter)
        return reply.body

    def _failure(self, reply: Reply, route: str, adapter: str | None) -> TokenwayError:
        if reply.status == 401:
            return NotReached(BAD_KEY)
        if reply.status == 404 and adapter:
            return NotReached(f"The replica no longer has the adapter {adapter!r}.")
        if reply.status in (403, 404):  # Without the flag, Rust says 403 and Python 404.
            generates = self._purpose == "generate"
            return NotReached(_NO_TOKEN_ROUTE if generates else _NO_POOLING_ROUTE.format(route))
        return failure(reply.status, _json_of(reply))

    def abandon_requests(self) -> None:
        """A node that vanishes closes no connection, so its streams would wait for ever."""
        self._http.close()


def _json_of(reply: Reply) -> Any:
    with suppress(ValueError):
        return orjson.loads(reply.body)
    return None
