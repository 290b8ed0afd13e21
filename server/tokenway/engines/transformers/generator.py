"""Generates one sequence, a forward pass at a time.

transformers' continuous batching is faster with many requests, but lacks `seed` and `min_p`.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import InvalidRequest
from tokenway.core.sampling import Logprob
from tokenway.engines.base import EngineRequest, Step
from tokenway.engines.transformers.lark import Matchers
from tokenway.engines.transformers.network import Network, SequenceState
from tokenway.engines.transformers.options import Options
from tokenway.engines.transformers.sampler import Sampler, score
from tokenway.engines.transformers.vision import Processor
from tokenway.engines.vllm_params import banned_sequences
from tokenway.formats.model_format import ModelFormat

logger = logging.getLogger(__name__)

_PREFILL_CHUNK = 256
"""Tokens; between two chunks others get their turn and a cancellation is noticed."""


class Generator:
    def __init__(
        self, settings: PipelineSettings, model_format: ModelFormat, options: Options
    ) -> None:
        self._model_format = model_format
        self._context = settings.max_model_len or model_format.context_length
        self._network = Network(settings, options)
        self._processor: Processor | None = None
        if self._network.sees and model_format.template.value.takes_images:
            try:
                self._processor = Processor(settings, model_format.vocabulary, options.processor)
            except (OSError, ValueError) as error:
                logger.warning("Only text is served, as the processor does not load: %s", error)

    @property
    def takes_images(self) -> bool:
        return self._processor is not None

    @cached_property
    def _matchers(self) -> Matchers:
        return Matchers(self._model_format, self._network.size)

    def steps(self, request: EngineRequest) -> Iterator[Step | None]:
        """Yields after every forward pass."""
        sampling, prompt, size = request.sampling, request.prompt, self._network.size
        banned = banned_sequences(sampling.bad_words or (), self._model_format.encoder)
        listed = (sampling.stop_token_ids, sampling.logit_bias, sampling.allowed_token_ids, *banned)
        if max(max(ids) for ids in (prompt, *listed) if ids) >= size:
            raise InvalidRequest(f"This model's token ids end at {size - 1}.", "prompt")
        matcher = None if request.grammar is None else self._matchers.create(request.grammar)

        step, images, chunk_size = Step(()), None, _PREFILL_CHUNK
        if request.images and self._processor:
            prompt, images = yield from self._processor.expand(request, self._context)
            step.prompt_tokens, step.prompt_ids = len(prompt), prompt
            chunk_size = len(prompt)  # A network takes all its images in one pass.
            if self._context:
                room = self._context - len(prompt)
                sampling = replace(sampling, max_tokens=min(sampling.max_tokens or room, room))
        sampler = Sampler(sampling, prompt, size, matcher, banned)

        state, count = SequenceState(request.adapter), sampling.prompt_logprobs
        prompt_logprobs: list[Logprob] = []
        for start in range(0, len(prompt), chunk_size):
            chunk = prompt[start : start + chunk_size]
            rows = 1 if count is None else len(chunk)
            logits, images = self._network.forward(state, chunk, rows, images), None
            if count is not None:
                following = prompt[start + 1 : start + 1 + chunk_size]
                prompt_logprobs += score(logits[: len(following)], following, count)
            yield None

        step.prompt_logprobs = None if count is None else prompt_logprobs
        while True:
            step.token_ids = [sampler.pick(logits[-1])]
            if sampling.logprobs is not None:
                step.logprobs = score(logits[-1:], step.token_ids, sampling.logprobs)
                step.logprobs_mode = "raw_logprobs"
            if step.token_ids[0] in sampling.stop_token_ids:
                step.finish = "stop"
            elif sampler.generated == sampling.max_tokens:
                step.finish = "length"
            yield step
            if step.finish:
                return
            logits = self._network.forward(state, step.token_ids, 1)
            step = Step(())
