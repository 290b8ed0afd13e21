"""Talking to one stock vLLM server."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import orjson
from yarl import URL

from tokenway.core.errors import Interrupted, TokenwayError
from tokenway.engines.base import EngineRequest, PoolingRequest, Step, Vector
from tokenway.engines.upstream.pooling_wire import pooling_calls, vectors_in
from tokenway.engines.upstream.wire import (
    TOKEN_ROUTE,
    Frontend,
    absorb,
    failure,
    request_body,
    slim_logprob,
)
from tokenway.engines.vllm_params import SharedGrammars
from tokenway.formats.model_format import ModelFormat

_NO_TOKEN_ROUTE = f"The replica has no {TOKEN_ROUTE}. Start vLLM with --enable-scale-out."
_NO_POOLING_ROUTE = "The replica has no {}. Start vLLM's Python frontend with --runner pooling."
BAD_KEY = "The replica refuses the gateway's key. Set --upstream-api-key."
BROKEN = (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError, AttributeError)
_TURN_BYTES = 8192
"""How much of a stream is parsed before other requests get a turn. A request has up to 128."""


class NotReached(Interrupted):
    """The request never got to the replica's engine, so it cannot have harmed it."""


class Connection:
    def __init__(
        self,
        http: aiohttp.ClientSession,
        model: ModelFormat,
        url: URL,
        address: str,
        on_token: Callable[[], None],
    ) -> None:
        self._http = http
        self._size = model.vocabulary_size
        self._purpose = model.purpose
        self._on_token = on_token
        self._base = str(url.with_host(address)).rstrip("/")
        # The connection goes to one address, but a proxy or a certificate expects the name.
        self._options: dict[str, Any] = {
            "headers": {
                "Host": url.host_port_subcomponent or "",
                "Content-Type": "application/json",
            },
            "server_hostname": url.host if url.scheme == "https" else None,
            "allow_redirects": False,
        }
        self._responses: set[aiohttp.ClientResponse] = set()
        self._waiting: set[asyncio.Timeout] = set()
        self.frontend = Frontend()

    async def ask(self, route: str, body: Any = None) -> tuple[int, Any]:
        """The status, and the JSON or None. With a body, it is a POST."""
        method, data = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        async with self._http.request(
            method, self._base + route, data=data, **self._options
        ) as got:
            with suppress(ValueError):
                return got.status, orjson.loads(await got.read())
            return got.status, None

    async def generate(
        self, request: EngineRequest, tags: SharedGrammars[str] | None = None
    ) -> AsyncGenerator[Step, None]:
        tag = await tags.get(request.grammar) if tags and request.grammar is not None else None
        route, body = request_body(request, tag, self.frontend)
        async with self._post(route, body, request.adapter) as response:
            if request.sampling.prompt_logprobs is not None:
                yield await self._whole_reply(await response.read(), request)
                return
            step, rest = Step([]), b""
            # Whatever has arrived makes one step, so tokens merge only when we are behind.
            while data := await response.content.read(_TURN_BYTES):
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        absorb(step, orjson.loads(line[6:]), request, self._size)
                # The last step waits for the usage, which follows at once.
                if step.token_ids and not step.finish:
                    self._on_token()
                    yield step
                    step = Step([])
                if len(data) == _TURN_BYTES:
                    await asyncio.sleep(0)
            if not step.finish:
                raise Interrupted("A replica closed the stream before its end.")
            if step.token_ids:
                self._on_token()
            yield step

    async def pool(self, request: PoolingRequest) -> AsyncGenerator[list[Vector], None]:
        """Yields once."""
        vectors: list[Vector] = []
        for call in pooling_calls(request, self._purpose, self.frontend.model):
            async with self._post(call.route, call.body, request.adapter) as response:
                vectors += vectors_in(orjson.loads(await response.read()), call.size)
            self._on_token()
        yield vectors

    @asynccontextmanager
    async def _post(
        self, route: str, body: Any, adapter: str | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Gives a response whose status is 200. Whatever breaks inside is an interruption."""
        response = None
        try:
            async with asyncio.timeout(None) as patience:
                self._waiting.add(patience)
                try:
                    response = await self._http.post(self._base + route, data=body, **self._options)
                finally:
                    self._waiting.discard(patience)
            self._responses.add(response)
            if response.status != 200:
                raise self._failure(response.status, await response.read(), route, adapter)
            yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise NotReached(f"A replica cannot be reached ({type(error).__name__}).") from error
        except BROKEN as error:
            raise Interrupted(f"A replica failed ({type(error).__name__}).") from error
        finally:
            if response is not None:
                self._responses.discard(response)
                response.release()  # Closes an unfinished stream, which aborts its generation.

    def _failure(self, status: int, data: bytes, route: str, adapter: str | None) -> TokenwayError:
        if status == 401:
            return NotReached(BAD_KEY)
        if status == 404 and adapter:
            return NotReached(f"The replica no longer has the adapter {adapter!r}.")
        if status in (403, 404):  # Without the flag, Rust says 403 and Python 404.
            generates = self._purpose == "generate"
            return NotReached(_NO_TOKEN_ROUTE if generates else _NO_POOLING_ROUTE.format(route))
        reply = None
        with suppress(ValueError):
            reply = orjson.loads(data)
        return failure(status, reply)

    async def _whole_reply(self, data: bytes, request: EngineRequest) -> Step:
        step = Step([])

        def read() -> None:
            # Prompt logprobs can be 100 MB. Unlike orjson, a hook lets the event loop have turns.
            absorb(step, json.loads(data, object_hook=slim_logprob), request, self._size)

        await asyncio.to_thread(read)
        self._on_token()
        return step

    def abandon_requests(self) -> None:
        """A node that vanishes closes no connection, so its streams would wait for ever."""
        for response in list(self._responses):
            response.close()
        for patience in self._waiting:
            if not patience.expired():
                patience.reschedule(0)
