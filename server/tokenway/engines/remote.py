"""One stock vLLM server: generating on it, and finding out whether it is fit to."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import aiohttp
import orjson
from yarl import URL

from tokenway import metrics
from tokenway.engines.base import EngineRequest, Step
from tokenway.engines.remote_wire import TOKEN_ROUTE, absorb, failure, request_body
from tokenway.errors import Interrupted, Overloaded, TokenwayError, Unavailable
from tokenway.formats.model import Model
from tokenway.sampling import Sampling
from tokenway.tokens.plain import PROBE

logger = logging.getLogger(__name__)

_NO_TOKEN_ROUTE = f"The replica has no {TOKEN_ROUTE}. Start vLLM with --enable-scale-out."
_BAD_KEY = "The replica refuses the gateway's key. Set --upstream-api-key."
_UNCHECKED = "The replica has not been checked yet."
_BROKEN = (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError, AttributeError)


class Replica:
    def __init__(self, http: aiohttp.ClientSession, model: Model, url: URL, address: str) -> None:
        self._http = http
        self._model = model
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
        self._rust_model: str | None = None
        self._responses: set[aiohttp.ClientResponse] = set()
        self._waiting: set[asyncio.Timeout] = set()
        self._heard = False
        self.name = str(url.with_host(address).with_user(None)).rstrip("/")
        self.problem: str | None = _UNCHECKED
        self.context_length: int | None = None
        self.in_flight = 0
        self.is_listed = True
        self.suspected = asyncio.Event()
        """Set from a failed request until the next check: the fault may be the request's own."""

    @property
    def was_checked(self) -> bool:
        return self.problem != _UNCHECKED

    @property
    def is_suspect(self) -> bool:
        return self.suspected.is_set()

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        self.in_flight += 1
        response = None
        try:
            response = await self._post(
                *request_body(request, self._model.vocabulary, self._rust_model)
            )
            self._responses.add(response)
            if response.status != 200 or request.sampling.prompt_logprobs is not None:
                yield await self._whole_reply(response, request)
                return
            step, rest = Step([]), b""
            # Whatever has arrived makes one step, so tokens merge only when we are behind.
            while data := await response.content.readany():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        absorb(step, orjson.loads(line[6:]), request)
                # The last step waits for the usage, which follows at once.
                if step.token_ids and not step.finish:
                    self._heard = True
                    yield step
                    step = Step([])
            if not step.finish:
                raise Interrupted("A replica closed the stream before its end.")
            self._heard = self._heard or bool(step.token_ids)
            yield step
        except Interrupted:
            self.suspected.set()
            raise
        except _BROKEN as error:
            self.suspected.set()
            raise Interrupted(f"A replica failed ({type(error).__name__}).") from error
        finally:
            self.in_flight -= 1
            if response is not None:
                self._responses.discard(response)
                response.release()  # Closes an unfinished stream, which aborts its generation.

    async def _post(self, route: str, body: bytes) -> aiohttp.ClientResponse:
        async with asyncio.timeout(None) as patience:
            self._waiting.add(patience)
            try:
                return await self._http.post(self._base + route, data=body, **self._options)
            finally:
                self._waiting.discard(patience)

    async def _whole_reply(self, response: aiohttp.ClientResponse, request: EngineRequest) -> Step:
        reply = None
        with suppress(ValueError):
            reply = orjson.loads(await response.read())
        if response.status in (401, 403, 404):  # Without the flag, Rust says 403 and Python 404.
            raise Interrupted(_BAD_KEY if response.status == 401 else _NO_TOKEN_ROUTE)
        if response.status != 200 or reply is None:
            raise failure(response.status, reply)
        step = Step([])
        absorb(step, reply, request)
        self._heard = True
        return step

    async def check(self, timeout: float) -> None:
        """A replica is well if it yields tokens: for its requests, or else for a probe."""
        is_busy = self._heard and self.problem is None and not self.suspected.is_set()
        self._heard = False
        if is_busy:
            return
        started = time.monotonic()
        try:
            async with asyncio.timeout(timeout):
                if self.problem is not None:
                    await self._admit()
                await self._probe()
            self._report(None)
        except Overloaded:
            self._report(None)
        except TokenwayError as error:
            self._report(error.message)
        except TimeoutError:
            if not self._heard:  # Otherwise the probe merely stands in a long queue.
                self._report(f"The replica gave no token in {time.monotonic() - started:.0f} s.")
                self._abandon_requests()
        except _BROKEN as error:
            self._report(f"The replica cannot be reached ({type(error).__name__}).")
        self.suspected.clear()
        self._heard = False

    def _report(self, problem: str | None) -> None:
        if problem != self.problem:
            level = logging.ERROR if problem else logging.INFO
            logger.log(level, "replica %s: %s", self.name, problem or "in rotation")
        self.problem = problem
        metrics.REPLICA_HEALTHY.labels(self.name).set(problem is None)

    def _abandon_requests(self) -> None:
        """A node that vanishes closes no connection, so its streams would wait for ever."""
        for response in list(self._responses):
            response.close()
        for patience in self._waiting:
            patience.reschedule(0)

    async def _probe(self) -> None:
        prompt = self._model.encode_raw("ping", add_bos=True)
        request = EngineRequest(f"probe-{secrets.token_hex(8)}", prompt, Sampling(max_tokens=1))
        async with aclosing(self.generate(request)) as steps:
            if not [id async for step in steps for id in step.token_ids]:
                raise Unavailable("The replica answers, but yields no tokens.")

    async def _admit(self) -> None:
        async with self._http.get(f"{self._base}/v1/models", **self._options) as response:
            if response.status != 200:
                refused = response.status in (401, 403)
                raise Unavailable(_BAD_KEY if refused else f"/v1/models gave {response.status}.")
            served = orjson.loads(await response.read())["data"][0]
        self.context_length = served.get("max_model_len")
        self._rust_model = served["id"] if served.get("owned_by") == "vllm-frontend-rs" else None

        # Relatives such as DeepSeek R1 and V3.2 differ only in their added tokens.
        text = "".join([*PROBE, *list(self._model.vocabulary.controls)[:2000]])
        body = orjson.dumps({"model": served["id"], "prompt": text, "add_special_tokens": False})
        async with await self._post("/tokenize", body) as response:
            if response.status != 200:
                logger.debug(
                    "replica %s cannot tokenise, so its vocabulary is unchecked", self.name
                )
                return
            theirs = orjson.loads(await response.read())["tokens"]
        if theirs != self._model.encode_raw(text, add_bos=False).tolist():
            raise Unavailable("The replica serves another vocabulary than the gateway's model has.")
