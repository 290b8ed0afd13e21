"""How a replica's engine was started. Only vLLM's development routes say so, so we try it out."""

import math
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest, TokenwayError
from tokenway.core.sampling import LOWEST_LOGPROB, Logprob, Sampling
from tokenway.engines.base import EngineRequest, Step
from tokenway.engines.replicas.routing import Ranks
from tokenway.engines.replicas.wire import BROKEN, TOKEN_ROUTE, NoSuchRank, absorb, failure
from tokenway.engines.vllm_params import sampling_params
from tokenway.formats.model_format import ModelFormat

_FRESH_SECONDS = 60
"""A proxy can put another engine behind an address without any request failing."""
_NO_RANK = 65535
_PREDICTABLE = "one two three " * 6 + "one"
_CUT_TO_ONE = Sampling(max_tokens=4, top_k=1, logprobs=2, ignore_eos=True)
_ROUNDING = 1e-3


class _Ask(Protocol):
    async def __call__(self, route: str, body: Any, rank: int | None) -> tuple[int, Any]: ...


class Traits:
    def __init__(self, model: ModelFormat, ask: _Ask) -> None:
        self._model = model
        self._ask = ask
        self.ranks = Ranks()
        self.logprobs_mode: str | None = None
        self._returns_masks = False
        self._fresh_until = -math.inf

    @property
    def are_due(self) -> bool:
        return self._model.purpose == "generate" and time.monotonic() > self._fresh_until

    def doubt(self) -> None:
        self._fresh_until = -math.inf

    def forget(self) -> None:
        """For a replica that may come back with other flags."""
        self.ranks.set(())
        self.logprobs_mode, self._returns_masks = None, False
        self.doubt()

    def check(self, sampling: Sampling) -> None:
        """vLLM's own refusal of these is a 500 without a message."""
        for param in ("top_k", "temperature") if self._returns_masks else ():
            if getattr(sampling, param) <= 0:
                raise InvalidRequest(
                    f"The replicas run with --return-sampling-mask, so `{param}` must be above 0.",
                    param,
                )

    async def learn(self) -> None:
        self._fresh_until = time.monotonic() + _FRESH_SECONDS
        try:
            await self._learn_ranks()
            await self._learn_sampler()
        except (TokenwayError, OSError):  # It is full, paused or gone.
            self.doubt()

    async def _generate(self, sampling: Sampling, rank: int | None = None) -> tuple[Step, Json]:
        """The step is empty if the replica's answer tells nothing."""
        prompt = self._model.encode_raw(_PREDICTABLE, add_bos=True)
        request = EngineRequest(f"probe-{secrets.token_hex(8)}", prompt, sampling)
        params = sampling_params(sampling) | {"detokenize": False}
        body = {"request_id": request.id, "token_ids": prompt.tolist(), "sampling_params": params}
        status, reply = await self._ask(TOKEN_ROUTE, body, rank)
        with suppress(InvalidRequest, *BROKEN):
            if status != 200:
                raise failure(status, reply)
            absorb(step := Step([]), reply, request, self._model.vocabulary_size)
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
            self.ranks.set(ranks_in(refusal.message))
        else:
            self.ranks.set(())

    async def _learn_sampler(self) -> None:
        step, choice = await self._generate(_CUT_TO_ONE)
        self.logprobs_mode = mode_of(step.logprobs or (), self._model.vocabulary_size)
        self._returns_masks = bool(choice.get("sampling_mask"))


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
