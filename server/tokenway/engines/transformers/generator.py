"""Generates one sequence, a forward pass at a time.

transformers' continuous batching is faster with many requests, but lacks `seed` and `min_p`.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import InvalidRequest
from tokenway.core.sampling import Logprob
from tokenway.engines.base import EngineRequest, Step
from tokenway.engines.transformers.adapters import Adapters
from tokenway.engines.transformers.lark import Matchers
from tokenway.engines.transformers.options import Options
from tokenway.engines.transformers.sampler import Sampler, score
from tokenway.formats.model_format import ModelFormat

_PREFILL_CHUNK = 256
"""Tokens; between two chunks others get their turn and a cancellation is noticed."""


class Generator:
    def __init__(self, settings: PipelineSettings, model: ModelFormat, options: Options) -> None:
        self._model = model
        self._network = AutoModelForCausalLM.from_pretrained(
            settings.model,
            revision=settings.revision,
            trust_remote_code=settings.trust_remote_code,
            dtype=options.dtype,
        ).to(options.device)
        self._size: int = self._network.get_output_embeddings().weight.shape[0]
        self._adapters = Adapters(self._network, settings.lora_modules)

    @cached_property
    def _matchers(self) -> Matchers:
        return Matchers(self._model, self._size)

    def _forward(self, ids: Any, cache: Any, rows: int, adapter: str | None) -> tuple[Any, Any]:
        self._adapters.switch_to(adapter)
        inputs = torch.tensor([list(ids)], device=self._network.device)
        result = self._network(inputs, cache=cache, use_cache=True, logits_to_keep=rows)
        return result.logits[0], result.cache

    def steps(self, request: EngineRequest) -> Iterator[Step | None]:
        """Yields after every forward pass."""
        sampling, prompt = request.sampling, request.prompt
        if max([*prompt, *sampling.stop_token_ids, *(sampling.logit_bias or ())]) >= self._size:
            raise InvalidRequest(f"This model's token ids end at {self._size - 1}.", "prompt")
        matcher = None if request.grammar is None else self._matchers.create(request.grammar)
        sampler = Sampler(sampling, prompt, self._size, matcher)

        cache, count = None, sampling.prompt_logprobs
        prompt_logprobs: list[Logprob] = []
        for start in range(0, len(prompt), _PREFILL_CHUNK):
            chunk = prompt[start : start + _PREFILL_CHUNK]
            rows = 1 if count is None else len(chunk)
            logits, cache = self._forward(chunk, cache, rows, request.adapter)
            if count is not None:
                following = prompt[start + 1 : start + 1 + _PREFILL_CHUNK]
                prompt_logprobs += score(logits[: len(following)], following, count)
            yield None

        step = Step((), prompt_logprobs=None if count is None else prompt_logprobs)
        while True:
            step.token_ids = [sampler.pick(logits[-1])]
            if sampling.logprobs is not None:
                step.logprobs = score(logits[-1:], step.token_ids, sampling.logprobs)
            if step.token_ids[0] in sampling.stop_token_ids:
                step.finish = "stop"
            elif sampler.generated == sampling.max_tokens:
                step.finish = "length"
            yield step
            if step.finish:
                return
            logits, cache = self._forward(step.token_ids, cache, 1, request.adapter)
            step = Step(())
