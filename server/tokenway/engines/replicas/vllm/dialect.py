"""The dialect of `vllm serve`, with its Python or its Rust frontend."""

import asyncio
import json
import math
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import orjson

from tokenway.config.settings import PipelineSettings
from tokenway.core.conversation import Json
from tokenway.core.errors import CommandFailed, InvalidRequest, TokenwayError
from tokenway.core.sampling import LOWEST_LOGPROB, Logprob, Sampling
from tokenway.engines.base import EngineRequest, PoolingRequest, Step, Vector
from tokenway.engines.control import LOAD_ADAPTER, UNLOAD_ADAPTER, Command, result_of
from tokenway.engines.inbox import Inbox
from tokenway.engines.replicas.dialect import (
    BAD_KEY,
    BROKEN,
    FRESH_SECONDS,
    Description,
    Dialect,
    EngineState,
    NotReached,
    adapters_in,
    broken,
)
from tokenway.engines.replicas.http import Body, HttpClient, Reply
from tokenway.engines.replicas.identity import Served
from tokenway.engines.replicas.vllm.wire import (
    TOKEN_ROUTE,
    Frontend,
    NoSuchRank,
    TokenStream,
    absorb,
    failure,
    pooling_calls,
    rank_header,
    request_body,
    slim_logprob,
    vectors_in,
)
from tokenway.engines.vllm_params import check_for_vllm, sampling_params
from tokenway.engines.xgrammar import shared_structural_tag
from tokenway.formats.model_format import ModelFormat

_RUST = "vllm-frontend-rs"
_NO_TOKEN_ROUTE = f"The replica has no {TOKEN_ROUTE}. Start vLLM with --enable-scale-out."
_NO_POOLING_ROUTE = "The replica has no {}. Start vLLM's Python frontend with --runner pooling."
_STATES: dict[object, EngineState] = {"sleeping": "paused", "probe_timeout": "silent"}


class VllmDialect(Dialect):
    owners = ("vllm", _RUST)

    def __init__(
        self,
        http: HttpClient,
        settings: PipelineSettings,
        model_format: ModelFormat,
        on_token: Callable[[], None],
    ) -> None:
        super().__init__(http, settings, model_format, on_token)
        self._size = model_format.vocabulary_size
        self._frontend = Frontend()
        self._context_length: int | None = None
        self._traits = Traits(model_format, http)

    @property
    def ranks(self) -> Sequence[int]:
        return () if self._traits.has_stuck_rank else self._traits.ranks

    async def describe(self, cards: Sequence[Json]) -> Description:
        card = cards[0]
        served = Served(str(card["id"]), str(card.get("root") or card["id"]))
        self._frontend = Frontend(served.id, card.get("owned_by") == _RUST)
        self._context_length = card.get("max_model_len")
        return Description(served, self._context_length, adapters_in(cards))

    async def tokenize(self, text: str) -> list[int] | None:
        body = {"model": self._frontend.model, "prompt": text, "add_special_tokens": False}
        status, reply = await self.http.ask("/tokenize", body)
        return reply["tokens"] if status == 200 else None

    async def engine_state(self, seconds: float) -> EngineState:
        """The engine answers between two steps: during a long prefill, but not when it hangs."""
        status, reason = await self._ask_every_rank(seconds)
        return "at work" if status == 200 else _STATES.get(reason, "unknown")

    async def _ask_every_rank(self, seconds: float) -> tuple[int, str | None]:
        status, reply = await self.http.ask(f"/health_generate?timeout_s={seconds:.3f}")
        return status, reply.get("reason") if isinstance(reply, dict) else None

    async def send(self, command: Command) -> Any:
        body = command.post_body
        reply = await self.http.request(
            command.target, None if body is None else orjson.dumps(body)
        )
        result = reply.json() or reply.body.decode(errors="replace") or None
        # An adapter that is unknown is a 404 too, but one with a message of its own.
        if reply.status in (403, 404) and "adapter" not in str(result).lower():
            is_adapter = command.route in (LOAD_ADAPTER, UNLOAD_ADAPTER)
            switch = "VLLM_ALLOW_RUNTIME_LORA_UPDATING" if is_adapter else "VLLM_SERVER_DEV_MODE"
            raise CommandFailed(f"The replica has no {command.route}. Start vLLM with {switch}=1.")
        return result_of(reply.status, result)

    async def wind_up(self, request: EngineRequest) -> bool:
        """Its last event has the versions and the experts, but not if the connection is closed."""
        if not self._traits.takes_commands:
            return False
        ids = [request.id, f"generate-tokens-{request.id}"]  # As each frontend knows it.
        with suppress(OSError):
            status, _ = await self.http.ask("/abort_requests", {"request_ids": ids})
            return status == 200
        return False

    async def learn(self, seconds: float) -> None:
        if len(self._traits.ranks) > 1:  # The tokens of one rank say nothing of another.
            with suppress(OSError):
                _, reason = await self._ask_every_rank(seconds)
                self._traits.has_stuck_rank = reason not in (None, "sleeping")
        if self._traits.are_due:
            await self._traits.learn()

    def doubt(self, *, is_gone: bool) -> None:
        if is_gone:
            self._traits.forget()
        self._traits.doubt()

    @asynccontextmanager
    async def stream(self, request: EngineRequest, rank: int | None = None) -> AsyncIterator[Inbox]:
        traits, inbox, tag = self._traits, Inbox(request), None
        check_for_vllm(request, self.model_format, self._context_length)
        traits.check(request.sampling)
        if request.grammar is not None:
            tag = await shared_structural_tag(self.model_format.vocabulary).get(request.grammar)
        route, body = request_body(request, tag, self._frontend)
        if request.sampling.prompt_logprobs is not None:  # A stream has no field for them.
            inbox.put(await self._whole_reply(route, body, rank_header(rank), request))
            yield inbox
            return
        stream = TokenStream(request, self._size, inbox, self.on_token, traits.complete)
        to_error = partial(self._failure, route=route, adapter=request.adapter)
        socket = await self._open(route, body, stream, to_error, rank_header(rank))
        del body  # The stream may run for minutes.
        with self._reading(socket, inbox):
            yield inbox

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
        self.on_token()
        self._traits.complete(step)
        return step

    async def pool(self, request: PoolingRequest) -> list[Vector]:
        vectors: list[Vector] = []
        for call in pooling_calls(request, self.model_format.purpose, self._frontend.model):
            try:
                data = await self._post(call.route, call.body, request.adapter)
                vectors += vectors_in(orjson.loads(data), call.size)
            except BROKEN as error:
                raise broken(error) from error
            self.on_token()
        return vectors

    async def _post(self, route: str, body: Body, adapter: str | None, headers: str = "") -> bytes:
        reply = await self.http.request(route, body, headers)
        if reply.status != 200:
            raise self._failure(reply, route, adapter)
        return reply.body

    def _failure(self, reply: Reply, route: str, adapter: str | None) -> TokenwayError:
        if reply.status == 401:
            return NotReached(BAD_KEY)
        if reply.status == 404 and adapter:
            return NotReached(f"The replica no longer has the adapter {adapter!r}.")
        if reply.status in (403, 404):  # Without the flag, Rust says 403 and Python 404.
            generates = self.model_format.purpose == "generate"
            return NotReached(_NO_TOKEN_ROUTE if generates else _NO_POOLING_ROUTE.format(route))
        if isinstance(error := failure(reply.status, reply.json()), NoSuchRank):
            self._traits.forget()
        return error


_NO_RANK = 65535
_PREDICTABLE = "one two three " * 6 + "one"
_CUT_TO_ONE = Sampling(max_tokens=4, top_k=1, logprobs=2, ignore_eos=True)
_ROUNDING = 1e-3


class Traits:
    """How a replica's engine was started. Only development routes say so, so we try it out."""

    def __init__(self, model_format: ModelFormat, http: HttpClient) -> None:
        self._model_format = model_format
        self._http = http
        self.ranks: Sequence[int] = ()
        self.has_stuck_rank = False
        """vLLM's own choice avoids it, as its queue grows."""
        self.logprobs_mode: str | None = None
        self._returns_masks = self._returns_experts = self.takes_commands = False
        self._fresh_until = -math.inf

    @property
    def are_due(self) -> bool:
        return self._model_format.purpose == "generate" and time.monotonic() > self._fresh_until

    def doubt(self) -> None:
        self._fresh_until = -math.inf

    def forget(self) -> None:
        """For a replica that may come back with other flags."""
        self.ranks = ()
        self.logprobs_mode = None
        self._returns_masks = self._returns_experts = self.takes_commands = False
        self.doubt()

    def check(self, sampling: Sampling) -> None:
        """vLLM's own refusal of these is a 500 without a message."""
        for param in ("top_k", "temperature") if self._returns_masks else ():
            if getattr(sampling, param) <= 0:
                raise InvalidRequest(
                    f"The replicas run with --return-sampling-mask, so `{param}` must be above 0.",
                    param,
                )

    def complete(self, step: Step) -> None:
        """Adds what the replica's replies do not say."""
        if step.logprobs:
            step.logprobs_mode = self.logprobs_mode
        if self._returns_experts and step.routed_experts is None:
            step.routed_experts = ()

    async def learn(self) -> None:
        self._fresh_until = time.monotonic() + FRESH_SECONDS
        try:
            await self._learn_ranks()
            await self._learn_sampler()
            self.takes_commands = (await self._http.ask("/is_paused"))[0] == 200
        except (TokenwayError, OSError):  # It is full, paused or gone.
            self.doubt()

    async def _generate(self, sampling: Sampling, rank: int | None = None) -> tuple[Step, Json]:
        """The step is empty if the replica's answer tells nothing."""
        prompt = self._model_format.encode_raw(_PREDICTABLE, add_bos=True)
        request = EngineRequest(f"probe-{secrets.token_hex(8)}", prompt, sampling)
        params = sampling_params(sampling) | {"detokenize": False}
        body = {"request_id": request.id, "token_ids": prompt.tolist(), "sampling_params": params}
        status, reply = await self._http.ask(TOKEN_ROUTE, body, rank_header(rank))
        with suppress(InvalidRequest, *BROKEN):
            if status != 200:
                raise failure(status, reply)
            absorb(step := Step([]), reply, request, self._model_format.vocabulary_size)
            return step, reply["choices"][0]
        return Step([]), {}

    async def _learn_ranks(self) -> None:
        """The refusal of a rank lists those that the header takes.

        /metrics would not do: it may be off, and with --data-parallel-hybrid-lb its numbers are
        not those that the Python frontend takes.
        """
        try:
            await self._generate(Sampling(max_tokens=1, top_k=1), _NO_RANK)
        except NoSuchRank as refusal:
            self.ranks = ranks_in(refusal.message)
        else:
            self.ranks = ()

    async def _learn_sampler(self) -> None:
        step, choice = await self._generate(_CUT_TO_ONE)
        self.logprobs_mode = mode_of(step.logprobs or (), self._model_format.vocabulary_size)
        self._returns_masks = bool(choice.get("sampling_mask"))
        self._returns_experts = step.routed_experts is not None


def ranks_in(refusal: str) -> Sequence[int]:
    if counted := re.search(r"out of range \[0, (\d+)\)", refusal):
        return range(int(counted[1]))
    listed = re.search(r"connected ranks: \[(\d+(?:, \d+)*)\]", refusal)
    return [int(rank) for rank in listed[1].split(",")] if listed else []


def mode_of(entries: Sequence[Logprob], vocabulary_size: int) -> str | None:
    """From the two likeliest tokens at some easy places, sampled with `top_k` 1.

    Processing leaves one token, whose logprob is then 0. Raw logprobs are those of probabilities,
    which logits have no reason to be. A tie says nothing, since `top_k` keeps both tokens.
    """
    pairs = [(entry.top[0][1], entry.top[1][1]) for entry in entries if len(entry.top) == 2]
    cut = [best for best, second in pairs if second == LOWEST_LOGPROB < best]
    whole = [(best, second) for best, second in pairs if LOWEST_LOGPROB < second < best]
    if bool(cut) == bool(whole):
        return None
    if cut:
        are_certain = all(abs(best) < _ROUNDING for best in cut)
        return "processed_logprobs" if are_certain else "processed_logits"
    totals = [best + math.log1p(math.exp(second - best)) for best, second in whole]
    if max(totals) > _ROUNDING or min(totals) < -math.log(vocabulary_size):
        return "raw_logits"
    return "raw_logprobs" if max(totals) > math.log(0.5) else None
