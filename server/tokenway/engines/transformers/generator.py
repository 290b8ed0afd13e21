"""Generates the running sequences together, and computes what they share only once."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenway.config.settings import PipelineSettings
from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest
from tokenway.core.sampling import Logprob
from tokenway.engines.base import EngineRequest, Step, WeightSpan
from tokenway.engines.transformers.lark import Matchers
from tokenway.engines.transformers.network import Chunk, Network
from tokenway.engines.transformers.options import Options, read_generation_options
from tokenway.engines.transformers.prefix_cache import Owner, Prefix, PrefixCache, shared_length
from tokenway.engines.transformers.sampler import Sampler, score
from tokenway.engines.transformers.states import BatchedState, State
from tokenway.engines.transformers.vision import Processor
from tokenway.engines.transformers.worker import Job, Runner
from tokenway.engines.vllm_params import banned_sequences
from tokenway.formats.model_format import ModelFormat
from tokenway.tokens.encoder import to_ids

logger = logging.getLogger(__name__)

_PREFILL_CHUNK = 256
"""Tokens; between two chunks others get their turn and a cancellation is noticed."""
_LEAST_CHUNK = 32
"""Prompts that share a pass divide the chunk among them, down to this."""
_WORTH_WAITING = 16
"""A prompt waits for another one to compute what they share, from this many tokens on."""


class GenerationJob(Job):
    """One sequence. Its state can be dropped at any time, and is then computed again."""

    sampler: Sampler

    def __init__(self, request: EngineRequest) -> None:
        super().__init__(request.priority, request.adapter)
        self.request = request
        self.ids = to_ids(request.prompt)
        """The prompt, and then what was sampled."""
        self.prompt_length = len(self.ids)
        self.images: Json | None = None
        self.state: State | None = None
        self.preparation: Iterator[None] | None = None
        self.is_prepared = False
        self.step = Step(())
        """What is known of the next one."""
        self.prompt_logprobs: list[Logprob] = []
        self._spans: list[WeightSpan] = []

    @property
    def owner(self) -> Owner:
        return Owner(self.request.cache_salt, self.adapter_key)

    @property
    def generated(self) -> int:
        return len(self.ids) - self.prompt_length

    @property
    def scores_prompt(self) -> bool:
        return self.request.sampling.prompt_logprobs is not None and not self.generated

    def take(self, chunk: Chunk, logits: Any, version: str) -> None:
        """Goes on from the result of a pass."""
        end, count = chunk.state.length, self.request.sampling.prompt_logprobs
        if count is not None and self.scores_prompt:
            following = self.ids[end - chunk.rows + 1 : end + 1]
            self.prompt_logprobs += score(logits[: len(following)], following, count)
            self.step.prompt_logprobs = self.prompt_logprobs
        if end == len(self.ids):
            self._sample(logits[-1], version)

    def _sample(self, logits: Any, version: str) -> None:
        step, self.step = self.step, Step(())
        sampling = self.sampler.sampling
        token = self.sampler.pick(logits)
        step.token_ids = [token]
        if sampling.logprobs is not None:
            step.logprobs = self.sampler.score_last(logits, sampling.logprobs)
            step.logprobs_mode = self.sampler.logprobs_mode
        if not self._spans or self._spans[-1].version != version:
            ended = [span._replace(end=min(span.end, self.generated)) for span in self._spans]
            self._spans = [*ended, WeightSpan(version, self.generated)]
            step.weight_versions = self._spans
        self.ids.append(token)
        if token in sampling.stop_token_ids:
            step.finish = "stop"
        elif self.generated == sampling.max_tokens:
            step.finish = "length"
        self.deliver(step)
        if step.finish:
            self.end()


class Generator(Runner[GenerationJob]):
    def __init__(
        self,
        settings: PipelineSettings,
        model_format: ModelFormat,
        options: Options,
        weight_version: Callable[[], str],
    ) -> None:
        self._options = read_generation_options(settings.engine_args)
        self._model_format = model_format
        self._context = settings.max_model_len or model_format.context_length
        self._weight_version = weight_version
        self._network = Network(settings, options)
        self.adapters = self._network.adapters
        self._cache = PrefixCache()
        self._is_full = False
        """A sequence has had to give way, so none starts until one ends."""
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

    def advance(self, jobs: Sequence[GenerationJob]) -> None:
        for job in jobs:
            with job.failing_alone():
                if not job.is_prepared:
                    job.preparation = job.preparation or self._prepare(job)
                    next(job.preparation, None)
                if job.is_prepared and not job.state:
                    self._start(job, jobs)
        batches: dict[object, list[GenerationJob]] = defaultdict(list)
        for job in jobs:
            if job.state and not job.is_over:
                batches[job.adapter_key if isinstance(job.state, BatchedState) else job].append(job)
        for batch in batches.values():
            self._pass(batch)
        self._keep_within_memory(jobs)

    def release(self, job: GenerationJob) -> None:
        self._is_full = False
        if job.state and job.state.length and self._shares(job):
            self._cache.add(Prefix(job.owner, job.ids, job.state))
        job.state = job.preparation = None

    def reset_prefix_cache(self) -> None:
        self._cache.clear()

    def load_weights(self, path: str, jobs: Sequence[GenerationJob]) -> None:
        self._network.weights.load(path)
        self._cache.clear()
        self._is_full = False
        for job in jobs:
            job.state = None

    def _prepare(self, job: GenerationJob) -> Iterator[None]:
        """Yields between images."""
        request, size = job.request, self._network.size
        sampling = request.sampling
        banned = banned_sequences(sampling.bad_words or (), self._model_format.encoder)
        listed = (sampling.stop_token_ids, sampling.logit_bias, sampling.allowed_token_ids, *banned)
        if max(max(ids) for ids in (job.ids, *listed) if ids) >= size:
            raise InvalidRequest(f"This model's token ids end at {size - 1}.", "prompt")
        matcher = None if request.grammar is None else self._matchers.create(request.grammar)
        if request.images and self._processor:
            prompt, job.images = yield from self._processor.expand(request, self._context)
            job.ids, job.prompt_length = to_ids(prompt), len(prompt)
            job.step.prompt_tokens, job.step.prompt_ids = len(prompt), prompt
            if self._context:
                room = self._context - len(prompt)
                sampling = replace(sampling, max_tokens=min(sampling.max_tokens or room, room))
        job.sampler = Sampler(sampling, job.ids, size, matcher, banned, self._options.logprobs_mode)
        job.is_prepared = True

    def _shares(self, job: GenerationJob) -> bool:
        """Ids do not tell two images apart."""
        return self._options.caches_prefixes and self._network.resumes and not job.images

    def _start(self, job: GenerationJob, jobs: Sequence[GenerationJob]) -> None:
        """Gives it the longest state that there is of it, unless it should wait."""
        running = [other for other in jobs if other.state]
        if running and self._is_full:
            return
        length, source = 0, None
        if self._shares(job) and not job.scores_prompt:
            wanted = job.ids[:-1]  # The last token's pass gives the logits.
            kin = [other for other in running if other.owner == job.owner and self._shares(other)]
            prefixes = [Prefix(job.owner, other.ids, other.state) for other in kin if other.state]
            length, source = self._cache.best_for(job.owner, wanted, prefixes)
            enough = min(length + _WORTH_WAITING, len(wanted))
            if length < enough and any(self._will_offer(other, job) >= enough for other in kin):
                return
        needed = source.size * length // source.length if source else 0
        if running and _size_of(running) + needed > self._options.cache_bytes:
            return
        job.state = source.fork(length) if source else self._network.new_state(bool(job.images))
        if not job.generated:
            job.step.cached_tokens, job.prompt_logprobs = length, []

    def _will_offer(self, other: GenerationJob, job: GenerationJob) -> int:
        """How many tokens `job` can take from `other`, if that is still on its way through them."""
        shared = shared_length(other.ids, job.ids)
        if not self._network.rewinds:
            shared = other.prompt_length - 1 if shared >= other.prompt_length - 1 else 0
        return shared if other.state and other.state.length < shared else 0

    def _pass(self, batch: Sequence[GenerationJob]) -> None:
        prompts = sum(len(job.ids) > job.state.length + 1 for job in batch if job.state)
        most = max(_LEAST_CHUNK, _PREFILL_CHUNK // max(1, prompts))
        chunks = [self._next_chunk(job, job.state, most) for job in batch if job.state]
        results = None
        if len(batch) > 1:
            try:
                results = self._network.forward(chunks, batch[0].adapter_key)
            except Exception:
                logger.warning("A batch failed, so its requests run singly", exc_info=True)
        for place, (job, chunk) in enumerate(zip(batch, chunks, strict=True)):
            with job.failing_alone():
                job.state = None  # If the pass fails, nothing may go on from what it has left.
                if results:
                    logits = results[place]
                else:
                    (logits,) = self._network.forward([chunk], job.adapter_key)
                job.state = chunk.state
                if self._saves_prompt(job) and chunk.state.length == job.prompt_length - 1:
                    saved = chunk.state.fork(chunk.state.length)
                    self._cache.add(Prefix(job.owner, job.ids[: saved.length], saved))
                job.take(chunk, logits, self._weight_version())

    def _saves_prompt(self, job: GenerationJob) -> bool:
        """A state that cannot be rewound is copied where other choices would go on from it."""
        return self._shares(job) and not self._network.rewinds

    def _next_chunk(self, job: GenerationJob, state: State, most: int) -> Chunk:
        start, end = state.length, min(state.length + most, len(job.ids))
        images = None if start else job.images
        if images:  # A network takes all its images in one pass.
            end = job.prompt_length
        elif not self._network.resumes:
            end = len(job.ids)
        elif self._saves_prompt(job) and start < job.prompt_length - 1:
            end = min(end, job.prompt_length - 1)
        return Chunk(state, job.ids[start:end], end - start if job.scores_prompt else 1, images)

    def _keep_within_memory(self, jobs: Sequence[GenerationJob]) -> None:
        """Cached prefixes go first, and then the latest sequences. One alone always runs."""
        for job in jobs:
            if job.is_over:
                self.release(job)
        running = [job for job in jobs if job.state]
        while len(running) > 1 and _size_of(running) > self._options.cache_bytes:
            running.pop().state, self._is_full = None, True
        self._cache.shrink_to(self._options.cache_bytes - _size_of(running))


def _size_of(jobs: Sequence[GenerationJob]) -> int:
    return sum(job.state.size for job in jobs if job.state)
