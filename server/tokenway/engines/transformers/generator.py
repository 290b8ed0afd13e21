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
from tokenway.engines.transformers.worker import Runner, Ticket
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


class GenerationTicket(Ticket):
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


class Generator(Runner[GenerationTicket]):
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

    def advance(self, tickets: Sequence[GenerationTicket]) -> None:
        for ticket in tickets:
            with ticket.failing_alone():
                if not ticket.is_prepared:
                    ticket.preparation = ticket.preparation or self._prepare(ticket)
                    next(ticket.preparation, None)
                if ticket.is_prepared and not ticket.state:
                    self._start(ticket, tickets)
        batches: dict[object, list[GenerationTicket]] = defaultdict(list)
        for ticket in tickets:
            if ticket.state and not ticket.is_over:
                batches[
                    ticket.adapter_key if isinstance(ticket.state, BatchedState) else ticket
                ].append(ticket)
        for batch in batches.values():
            self._pass(batch)
        self._keep_within_memory(tickets)

    def release(self, ticket: GenerationTicket) -> None:
        self._is_full = False
        if ticket.state and ticket.state.length and self._shares(ticket):
            self._cache.add(Prefix(ticket.owner, ticket.ids, ticket.state))
        ticket.state = ticket.preparation = None

    def reset_prefix_cache(self) -> None:
        self._cache.clear()

    def load_weights(self, path: str, tickets: Sequence[GenerationTicket]) -> None:
        self._network.weights.load(path)
        self._cache.clear()
        self._is_full = False
        for ticket in tickets:
            ticket.state = None

    def _prepare(self, ticket: GenerationTicket) -> Iterator[None]:
        """Yields between images."""
        request, size = ticket.request, self._network.size
        sampling = request.sampling
        banned = banned_sequences(sampling.bad_words or (), self._model_format.encoder)
        listed = (sampling.stop_token_ids, sampling.logit_bias, sampling.allowed_token_ids, *banned)
        if max(max(ids) for ids in (ticket.ids, *listed) if ids) >= size:
            raise InvalidRequest(f"This model's token ids end at {size - 1}.", "prompt")
        matcher = None if request.grammar is None else self._matchers.create(request.grammar)
        if request.images and self._processor:
            prompt, ticket.images = yield from self._processor.expand(request, self._context)
            ticket.ids, ticket.prompt_length = to_ids(prompt), len(prompt)
            ticket.step.prompt_tokens, ticket.step.prompt_ids = len(prompt), prompt
            if self._context:
                room = self._context - len(prompt)
                sampling = replace(sampling, max_tokens=min(sampling.max_tokens or room, room))
        ticket.sampler = Sampler(
            sampling, ticket.ids, size, matcher, banned, self._options.logprobs_mode
        )
        ticket.is_prepared = True

    def _shares(self, ticket: GenerationTicket) -> bool:
        """Ids do not tell two images apart."""
        return self._options.caches_prefixes and self._network.resumes and not ticket.images

    def _start(self, ticket: GenerationTicket, tickets: Sequence[GenerationTicket]) -> None:
        """Gives it the longest state that there is of it, unless it should wait."""
        running = [other for other in tickets if other.state]
        if running and self._is_full:
            return
        length, source = 0, None
        if self._shares(ticket) and not ticket.scores_prompt:
            wanted = ticket.ids[:-1]  # The last token's pass gives the logits.
            kin = [
                other for other in running if other.owner == ticket.owner and self._shares(other)
            ]
            prefixes = [
                Prefix(ticket.owner, other.ids, other.state) for other in kin if other.state
            ]
            length, source = self._cache.best_for(ticket.owner, wanted, prefixes)
            enough = min(length + _WORTH_WAITING, len(wanted))
            if length < enough and any(self._will_offer(other, ticket) >= enough for other in kin):
                return
        needed = source.size * length // source.length if source else 0
        if running and _size_of(running) + needed > self._options.cache_bytes:
            return
        ticket.state = (
            source.fork(length) if source else self._network.new_state(bool(ticket.images))
        )
        if not ticket.generated:
            ticket.step.cached_tokens, ticket.prompt_logprobs = length, []

    def _will_offer(self, other: GenerationTicket, ticket: GenerationTicket) -> int:
        """How many tokens `ticket` can take from `other`, once that has been through them."""
        shared = shared_length(other.ids, ticket.ids)
        if not self._network.rewinds:
            shared = other.prompt_length - 1 if shared >= other.prompt_length - 1 else 0
        return shared if other.state and other.state.length < shared else 0

    def _pass(self, batch: Sequence[GenerationTicket]) -> None:
        prompts = sum(len(ticket.ids) > ticket.state.length + 1 for ticket in batch if ticket.state)
        most = max(_LEAST_CHUNK, _PREFILL_CHUNK // max(1, prompts))
        chunks = [self._next_chunk(ticket, ticket.state, most) for ticket in batch if ticket.state]
        results = None
        if len(batch) > 1:
            try:
                results = self._network.forward(chunks, batch[0].adapter_key)
            except Exception:
                logger.warning("A batch failed, so its requests run singly", exc_info=True)
        for place, (ticket, chunk) in enumerate(zip(batch, chunks, strict=True)):
            with ticket.failing_alone():
                ticket.state = None  # If the pass fails, nothing may go on from what it has left.
                if results:
                    logits = results[place]
                else:
                    (logits,) = self._network.forward([chunk], ticket.adapter_key)
                ticket.state = chunk.state
                if self._saves_prompt(ticket) and chunk.state.length == ticket.prompt_length - 1:
                    saved = chunk.state.fork(chunk.state.length)
                    self._cache.add(Prefix(ticket.owner, ticket.ids[: saved.length], saved))
                ticket.take(chunk, logits, self._weight_version())

    def _saves_prompt(self, ticket: GenerationTicket) -> bool:
        """A state that cannot be rewound is copied where other choices would go on from it."""
        return self._shares(ticket) and not self._network.rewinds

    def _next_chunk(self, ticket: GenerationTicket, state: State, most: int) -> Chunk:
        start, end = state.length, min(state.length + most, len(ticket.ids))
        images = None if start else ticket.images
        if images:  # A network takes all its images in one pass.
            end = ticket.prompt_length
        elif not self._network.resumes:
            end = len(ticket.ids)
        elif self._saves_prompt(ticket) and start < ticket.prompt_length - 1:
            end = min(end, ticket.prompt_length - 1)
        return Chunk(
            state, ticket.ids[start:end], end - start if ticket.scores_prompt else 1, images
        )

    def _keep_within_memory(self, tickets: Sequence[GenerationTicket]) -> None:
        """Cached prefixes go first, and then the latest sequences. One alone always runs."""
        for ticket in tickets:
            if ticket.is_over:
                self.release(ticket)
        running = [ticket for ticket in tickets if ticket.state]
        while len(running) > 1 and _size_of(running) > self._options.cache_bytes:
            running.pop().state, self._is_full = None, True
        self._cache.shrink_to(self._options.cache_bytes - _size_of(running))


def _size_of(tickets: Sequence[GenerationTicket]) -> int:
    return sum(ticket.state.size for ticket in tickets if ticket.state)
