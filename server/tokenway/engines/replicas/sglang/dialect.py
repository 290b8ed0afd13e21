"""The dialect of SGLang's server."""

import asyncio
import json
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from tokenway.config.settings import PipelineSettings
from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest, TokenwayError, Unavailable
from tokenway.core.sampling import Sampling
from tokenway.engines.base import EngineRequest, PoolingRequest, Step, Vector
from tokenway.engines.control import Command, result_of
from tokenway.engines.inbox import Inbox
from tokenway.engines.replicas.dialect import (
    BROKEN,
    FRESH_SECONDS,
    Description,
    Dialect,
    EngineState,
    Misinformed,
    adapters_in,
    broken,
)
from tokenway.engines.replicas.http import HttpClient, Reply
from tokenway.engines.replicas.sglang.commands import Commands
from tokenway.engines.replicas.sglang.replies import EventStream, Output, failure
from tokenway.engines.replicas.sglang.requests import (
    Setup,
    logprobs_mode,
    refusal_of,
    request_fields,
    shortfalls_of,
    to_body,
)
from tokenway.engines.vllm_params import check_ids_have_rows
from tokenway.engines.xgrammar import shared_structural_tag
from tokenway.formats.model_format import ModelFormat

logger = logging.getLogger(__name__)

_ROUTE = "/generate"
_NO_POOLING = (
    "The replica is SGLang, which embeds and ranks by rules of its own and not by the model's "
    "files. Serve this model on vLLM."
)
_ONE_TOKEN = Sampling(max_tokens=1, top_k=1)
_HOT = 4


class SglangDialect(Dialect):
    owners = ("sglang",)

    def __init__(
        self,
        http: HttpClient,
        settings: PipelineSettings,
        model_format: ModelFormat,
        on_token: Callable[[], None],
    ) -> None:
        super().__init__(http, settings, model_format, on_token)
        self._commands = Commands(http, lambda: self._try(_ONE_TOKEN))
        self._setup = Setup()
        self._described: object = None
        """The name and the context that it had when its setup was read."""
        self._fresh_until = -math.inf

    @property
    def ranks(self) -> Sequence[int]:
        return range(self._setup.ranks)

    async def describe(self, cards: Sequence[Json]) -> Description:
        if self.model_format.purpose != "generate":
            raise Unavailable(_NO_POOLING)
        # Its scheduler tells the setup, and may be in a long prefill. So it is seldom asked.
        if (shown := (cards[0]["id"], cards[0].get("max_model_len"))) != self._described:
            await self._read_setup()
            self._described = shown
        return Description(self._setup.served, self._setup.context_length, adapters_in(cards))

    async def _read_setup(self) -> None:
        info = result_of(*await self.http.ask("/server_info"))
        old, self._setup = self._setup, self._setup.updated(info)
        if old.sends_deltas and not self._setup.sends_deltas:
            logger.warning(
                "an SGLang replica repeats its whole output with each token, which makes long "
                "replies slow. Start it with --incremental-streaming-output."
            )

    async def learn(self, seconds: float) -> None:
        if time.monotonic() < self._fresh_until:
            return
        with suppress(TokenwayError, *BROKEN):  # It is full or gone, and is asked again.
            await self._read_setup()
            plain, hot = await asyncio.gather(self._lead(1), self._lead(_HOT))
            self._setup = self._setup._replace(tempers_logprobs=hot < plain / 2)
            self._fresh_until = time.monotonic() + FRESH_SECONDS

    async def _lead(self, temperature: float) -> float:
        """By how much the likeliest token's logprob is above that of the fifth."""
        step = await self._try(Sampling(max_tokens=1, temperature=temperature, logprobs=5))
        top = (step.logprobs or ())[0].top
        return top[0][1] - top[-1][1]

    async def _try(self, sampling: Sampling) -> Step:
        prompt = self.model_format.encode_raw("one two three one two", add_bos=True)
        request = EngineRequest(f"probe-{secrets.token_hex(8)}", prompt, sampling)
        reply = await self._whole_reply(self._fields(request), request)
        return Output(request, self.model_format, None).step_of(reply)

    def doubt(self, *, is_gone: bool) -> None:
        self._fresh_until = -math.inf
        if is_gone:
            self._described, self._setup = None, self._setup._replace(tempers_logprobs=None)

    async def tokenize(self, text: str) -> list[int] | None:
        body = {"prompt": text, "add_special_tokens": False}
        status, reply = await self.http.ask("/tokenize", body)
        return reply["tokens"] if status == 200 else None

    async def engine_state(self, seconds: float) -> EngineState:
        """The scheduler answers between two steps: during a long prefill, but not when it hangs."""
        try:
            await asyncio.wait_for(self.http.request("/server_info"), seconds)
        except TimeoutError:
            return "silent"
        return "at work" if await self._commands.is_ready() else "paused"

    async def send(self, command: Command) -> Any:
        return await self._commands.carry_out(command, self._setup)

    def refusal(self, request: EngineRequest) -> InvalidRequest | None:
        return refusal_of(request.sampling, self.model_format.encoder)

    def shortfalls(self, sampling: Sampling, *, has_grammar: bool) -> dict[str, str]:
        return shortfalls_of(sampling, self._setup, has_grammar=has_grammar)

    def _fields(self, request: EngineRequest) -> Json:
        return request_fields(request, self._setup, self.model_format.encoder)

    @asynccontextmanager
    async def stream(self, request: EngineRequest, rank: int | None = None) -> AsyncIterator[Inbox]:
        check_ids_have_rows(request, self.model_format)
        if request.images:
            await self._check_typed_controls(request, rank)
        fields, has_grammar = self._fields(request), request.grammar is not None
        fields["routed_dp_rank"] = rank
        fields["return_sampling_mask"] = self.settings.upstream_sampling_masks
        if request.grammar is not None:
            tags = shared_structural_tag(self.model_format.vocabulary)
            fields["sampling_params"]["structural_tag"] = await tags.get(request.grammar)
        mode = logprobs_mode(request.sampling, self._setup, has_grammar=has_grammar)
        output, inbox = Output(request, self.model_format, mode), Inbox(request)
        try:
            if request.sampling.prompt_logprobs is not None:  # Each event would repeat them.
                reply = await self._whole_reply(fields, request)
                try:
                    inbox.put(step := await asyncio.to_thread(output.step_of, reply))
                except BROKEN as error:
                    raise broken(error) from error
                self._note(step)
                yield inbox
                return
            if request.images and request.sampling.max_tokens != 1:
                # It refuses a limit beyond the room that images leave, which only it knows.
                fields["sampling_params"]["max_new_tokens"] = None
            body = to_body(fields | {"stream": True}, request.images)
            socket = await self._open(
                _ROUTE, body, EventStream(output, inbox, self._note), _failure
            )
            del body  # The stream may run for minutes.
            with self._reading(socket, inbox):
                yield inbox
        except Misinformed:
            self._setup = self._setup._replace(ranks=1)
            self.doubt(is_gone=False)
            raise

    def _note(self, step: Step) -> None:
        self.on_token()
        if self._setup.tells_experts and step.prompt_tokens and step.routed_experts is None:
            step.routed_experts = ()

    async def _whole_reply(self, fields: Json, request: EngineRequest) -> Any:
        try:
            reply = await self.http.request(_ROUTE, to_body(fields, request.images))
            if reply.status != 200:
                raise _failure(reply)
            # It can be 100 MB. Unlike orjson, a hook in Python lets the event loop have turns.
            return await asyncio.to_thread(json.loads, reply.body, parse_float=lambda x: float(x))
        except BROKEN as error:
            raise broken(error) from error

    async def _check_typed_controls(self, request: EngineRequest, rank: int | None) -> None:
        """With images, SGLang tokenises some models' prompts again, and typed text is then markup.

        So a prompt that spells a control token is tried out first. That leaves it in the cache.
        """
        vocabulary, prompt = self.model_format.vocabulary, request.prompt

        def find_typed() -> list[str]:
            spelled = Counter(vocabulary.control_pattern.findall(vocabulary.decode(prompt)))
            own = Counter(id for id in prompt)
            return [
                text for text, count in spelled.items() if count > own[vocabulary.controls[text]]
            ]

        if not (typed := await asyncio.to_thread(find_typed)):
            return
        fields = self._fields(replace(request, sampling=_ONE_TOKEN))
        fields |= {"return_prompt_token_ids": True, "routed_dp_rank": rank}
        taken = (await self._whole_reply(fields, request))["prompt_token_ids"]
        for text in typed:
            if taken.count(id := vocabulary.controls[text]) > prompt.count(id):
                raise InvalidRequest(
                    f"In a prompt with images, SGLang would read the text {text!r} as a control "
                    "token. Leave it out, or serve the model on vLLM."
                )

    async def pool(self, request: PoolingRequest) -> list[Vector]:
        raise Unavailable(_NO_POOLING)


def _failure(reply: Reply) -> TokenwayError:
    return failure(reply.status, reply.json())
