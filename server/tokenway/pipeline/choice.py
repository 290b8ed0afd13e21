"""One choice, from its prompt to its finish.

It may take several engine requests. We hold the ids, so after closing a thought that is over
budget, or after losing a replica, the next request simply starts where the last one ended.
"""

import asyncio
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, MutableSequence, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

from tokenway.core.conversation import Json
from tokenway.core.errors import GenerationFailed, Interrupted, InvalidRequest, Overloaded
from tokenway.core.events import Event, Finish
from tokenway.core.grammar import Grammar
from tokenway.core.sampling import (
    Experts,
    Logprob,
    PackedLogprobs,
    Sampling,
    SamplingMask,
    Span,
    spans_of,
)
from tokenway.engines.base import Engine, EngineRequest, Shortcut, Step
from tokenway.formats.reader import PlainTokens, Reader
from tokenway.parsers.constraint import Constraint
from tokenway.pipeline.policy import Policy
from tokenway.pipeline.retries import Retries
from tokenway.pipeline.task import Task
from tokenway.tokens.encoder import Ids

_WIND_UP_SECONDS = 5
_GAPS_PER_RECORD = 64
"""Recording them together keeps the histogram out of each token's way."""
_LONGEST_CHARACTER = 4


@dataclass(slots=True)
class Delta:
    """What is new in one choice."""

    index: int
    events: list[Event]
    token_ids: MutableSequence[int]
    logprobs: list[Logprob] | PackedLogprobs
    finish: Finish | None = None
    prompt_logprobs: Sequence[Logprob] | None = None
    sampling_masks: list[SamplingMask] | None = None
    """One for each token, from an engine that tells them. An empty one is unknown."""
    routed_experts: Experts | None = None
    """With the finish. A row for each position from `experts_start` to before the last token."""
    experts_start: int = 0


class Timings(Protocol):
    def first_token(self, at: float) -> None: ...

    def between_tokens(self, gaps: Sequence[float]) -> None: ...


@dataclass(slots=True)
class Pace:
    """How quickly a choice's tokens come."""

    timings: Timings = field(init=False)
    """Set before the choice runs."""
    last_arrival: float | None = None
    gaps: list[float] = field(default_factory=list)

    def note(self, tokens: int = 1) -> None:
        now, last = time.monotonic(), self.last_arrival
        self.last_arrival = now
        if last is None:
            self.timings.first_token(now)
            return
        self.gaps.append((now - last) / tokens)
        if len(self.gaps) >= _GAPS_PER_RECORD:
            self.record()

    def record(self) -> None:
        self.timings.between_tokens(self.gaps)
        self.gaps.clear()


class Outlet(ABC):
    """Where a job's deltas go."""

    @abstractmethod
    async def deliver(self, delta: Delta) -> None: ...

    def shortcut(self, index: int, plain: PlainTokens, pace: Pace) -> Shortcut | None:
        """What sends a token that is only text, in place of a delta, until the next delta."""
        return None


def with_later_seed(sampling: Sampling, steps: int) -> Sampling:
    if sampling.seed is None or not steps:
        return sampling
    return replace(sampling, seed=(sampling.seed + steps + 2**63) % 2**64 - 2**63)


class Choice:
    def __init__(
        self,
        index: int,
        engine: Engine,
        request: EngineRequest,
        task: Task,
        reader: Reader,
        constraint: Constraint | None,
    ) -> None:
        self.index = index
        self._engine = engine
        self._budget = task.thinking_budget
        self._task = task
        self._constraint = constraint
        self.pace = Pace()
        self._outlet: Outlet
        self._needs_deltas = True
        self.retries = Retries(request.group)
        self._length_before = 0
        """Of the output, when the running request was made."""
        self._is_first_try = True
        self.has_started = self._has_masks = False
        self.most_held_bytes = sys.maxsize
        """Of experts and masks, which are held until the end."""
        self._mask_bytes = 0
        self.prompt_ids = request.prompt
        self.prompt_tokens = len(request.prompt)
        self.cached_tokens = 0
        self.rejected_tokens = 0
        """Those of the outputs that `start_over` threw away."""
        self.on_delta: Callable[[Delta], None] | None = None
        """Sees every delta, hidden reasoning included."""
        self._begin(request, reader)

    def _begin(self, request: EngineRequest, reader: Reader) -> None:
        self._first_request = request
        self.sampling = request.sampling
        self.reader = reader
        self.finish: Finish | None = None
        self._delta = Delta(self.index, [], [], [])
        self._forced: list[int] = []
        self._closings = 0
        self.policy = Policy(request.sampling.routed_experts_prompt_start or 0)
        self._thinks_freely = False
        """Whether the running request leaves `allowed_token_ids` for after the thought."""

    def start_over(self, *, is_rejected: bool) -> None:
        """Throws the output away. After a rejected one comes a seed that no other choice has."""
        self.rejected_tokens += len(self.reader.token_ids) * is_rejected
        sampling = with_later_seed(self.sampling, self._task.n * is_rejected)
        request = replace(self._first_request, id=f"{self._first_request.id}r", sampling=sampling)
        self._begin(request, self.reader.again())

    @property
    def weight_versions(self) -> list[Json]:
        return self.policy.weight_versions(len(self.reader.token_ids))

    @property
    def forced_spans(self) -> list[Span]:
        """Where the output so far holds ids that the gateway wrote, and the model did not."""
        return spans_of(self._forced)

    async def run(self, outlet: Outlet) -> None:
        """Cancelling it aborts the generation, and so does whatever the outlet raises."""
        self._outlet = outlet
        self._needs_deltas = bool(
            self.on_delta
            or self._budget is not None
            or self.sampling.logprobs is not None
            or self.sampling.allowed_token_ids
            or not self._task.include_reasoning
        )
        while not self.finish:
            if self._is_over_budget():
                self._close_thought()
            if self.reader.token_ids and self._tokens_left() == 0:
                self._finish(cut_off=True)
                break
            try:
                await self._follow(self._next_request())
            except (Interrupted, Overloaded) as error:
                await self.retries.wait_or_raise(error, obstacle=self._obstacle())
        if self.policy.tells_experts:
            await self._add_experts()
        await outlet.deliver(self._take())

    async def _follow(self, request: EngineRequest) -> None:
        """Returns when the choice has finished, or is to go on with another engine request."""
        self._length_before, self._is_first_try = len(self.reader.token_ids), not self.has_started
        self.policy.begin_request(self._length_before)
        try:
            async with aclosing(self._engine.generate(request)) as steps:
                async for step in steps:
                    self._note(step)
                    if not self._read(step):
                        if not step.finish and await self._engine.wind_up(request):
                            await self._note_last_reports(steps)
                        return
                    await self._outlet.deliver(self._take())
        finally:
            self.policy.end_request(self.prompt_tokens, len(self.reader.token_ids))
        raise GenerationFailed("The engine ended a generation without a reason.")

    async def _note_last_reports(self, steps: AsyncIterator[Step]) -> None:
        with suppress(Interrupted, TimeoutError):
            async with asyncio.timeout(_WIND_UP_SECONDS):
                async for step in steps:
                    self._note_policy(step)

    async def _add_experts(self) -> None:
        """Some engines tell them only at the end. They do so again for a prompt that is cached."""
        policy, done = self.policy, self.reader.token_ids
        while policy.experts_end < self.prompt_tokens + len(done) - 1:
            sampling = Sampling(1, top_k=1, routed_experts_prompt_start=policy.experts_end)
            request = self._continuing(self._first_request, done[:-1], sampling)
            try:
                async with aclosing(self._engine.generate(request)) as steps:
                    async for step in steps:
                        self._note_policy(Step((), routed_experts=step.routed_experts))
                break
            except (Interrupted, Overloaded) as error:
                await self.retries.wait_or_raise(error)
        if policy.experts_end == self.prompt_tokens + len(done) - 1:
            start = self._task.sampling.get("routed_experts_prompt_start", policy.experts_start)
            if (rows := policy.routed_experts()) is not None:
                self._delta.routed_experts = rows[start - policy.experts_start :]
                self._delta.experts_start = start

    def _obstacle(self) -> str | None:
        """An engine starts a grammar at its beginning, and only a thought may start anywhere."""
        has_advanced = len(self.reader.token_ids) > self._length_before
        if self._constraint and has_advanced and not self.reader.parser.thinking:
            return "A constrained answer cannot be continued elsewhere."
        return None

    def _tokens_left(self) -> int | None:
        limit = self._first_request.sampling.max_tokens
        return None if limit is None else limit - len(self.reader.token_ids)

    def grammar(self, constraint: Constraint) -> Grammar:
        parser = self.reader.parser
        state = (parser.thinking, parser.answering, self._closings)
        if state not in constraint.grammars:
            constraint.grammars[state] = parser.grammar(constraint)
        return constraint.grammars[state]

    def _next_request(self) -> EngineRequest:
        request, done = self._first_request, self.reader.token_ids
        sampling = request.sampling
        if self._constraint:
            request = replace(request, grammar=self.grammar(self._constraint))
        if sampling.allowed_token_ids:
            self._thinks_freely = self.reader.parser.thinking
        if self._thinks_freely:
            sampling = replace(sampling, allowed_token_ids=None)
            request = replace(request, is_watched=True)
        if sampling.max_tokens == 0:  # Engines score a prompt only on the way to a token.
            sampling = replace(sampling, max_tokens=1)
        if done:
            sampling = replace(
                sampling,
                max_tokens=self._tokens_left(),
                min_tokens=max(0, sampling.min_tokens - len(done)),
                prompt_logprobs=None if self.has_started else sampling.prompt_logprobs,
                routed_experts_prompt_start=self.policy.experts_end or None,
            )
        return self._continuing(request, done, sampling)

    def _continuing(self, request: EngineRequest, done: Ids, sampling: Sampling) -> EngineRequest:
        return replace(
            request,
            id=f"{request.id}-{len(done)}" if done else request.id,
            prompt=request.prompt + done if done else request.prompt,
            sampling=sampling,
            group=self.retries.group,
            failures=self.retries.failures,
            find_shortcut=self._find_shortcut,
        )

    def _find_shortcut(self) -> Shortcut | None:
        is_possible = len(self.reader.token_ids) > self._length_before and not self._needs_deltas
        plain = self.reader.plain if is_possible else None
        return self._outlet.shortcut(self.index, plain, self.pace) if plain else None

    def _note(self, step: Step) -> None:
        if step.prompt_tokens or step.cached_tokens or step.prompt_logprobs is not None:
            self._note_prompt(step)
        if step.logprobs or step.weight_versions or step.routed_experts is not None:
            self._note_policy(step)
        self.pace.note(len(step.token_ids) or 1)
        if len(self.reader.token_ids) == self._length_before:
            self.has_started = True
            if step.token_ids:
                self.retries.note_tokens()
        if step.sampling_masks is not None:
            self._has_masks = self._needs_deltas = True
            if self.on_delta:  # Otherwise they pass through.
                self._mask_bytes += 4 * sum(map(len, step.sampling_masks))
                self._check_held_bytes()

    def _note_policy(self, step: Step) -> None:
        self.policy.note(step)
        if step.routed_experts:
            self._check_held_bytes()

    def _check_held_bytes(self) -> None:
        if self.policy.expert_bytes + self._mask_bytes > self.most_held_bytes:
            raise InvalidRequest(
                "The routed experts or the sampling masks have grown past this server's limit "
                "(--max-reply-bytes). Ask for fewer choices or a smaller `top_k`, or skip the "
                "prompt's experts with `routed_experts_prompt_start`."
            )

    def _note_prompt(self, step: Step) -> None:
        if not self._length_before:
            self.prompt_ids = step.prompt_ids or self.prompt_ids
            self.prompt_tokens = step.prompt_tokens or self.prompt_tokens
        if step.prompt_logprobs and (self._is_first_try or not self._length_before):
            self._delta.prompt_logprobs = step.prompt_logprobs
        if step.cached_tokens and not (self._length_before or self.rejected_tokens):
            self.cached_tokens = step.cached_tokens

    def _read(self, step: Step) -> bool:
        """Returns whether the engine request is to go on."""
        if self.sampling.max_tokens == 0:
            if step.finish:
                self._finish(cut_off=True)
            return not step.finish
        delta, feed = self._delta, self.reader.feed
        has_budget = self._budget is not None
        for place, token_id in enumerate(step.token_ids):
            delta.token_ids.append(token_id)
            if step.logprobs:
                delta.logprobs.append(step.logprobs[place])
            if self._has_masks:
                self._add_mask(step.sampling_masks[place] if step.sampling_masks else ())
            if feed(token_id):
                self._finish(cut_off=False)
                return False
            if has_budget and self._is_over_budget():
                return False
            if self._thinks_freely and not self.reader.parser.thinking:
                return False
        if step.finish:
            self._finish(cut_off=step.finish == "length")
        return not step.finish

    def _add_mask(self, mask: SamplingMask) -> None:
        """For the delta's last token. Those before it that have none were not drawn."""
        delta = self._delta
        if delta.sampling_masks is None:
            delta.sampling_masks = [[id] for id in delta.token_ids[:-1]]
        delta.sampling_masks.append(mask)

    def _is_over_budget(self) -> bool:
        budget, reader = self._budget, self.reader
        if budget is None or not reader.parser.thinking:
            return False
        grace = _LONGEST_CHARACTER - 1 if reader.decoder.mid_character else 0
        return reader.reasoning_tokens >= budget + grace

    def _close_thought(self) -> None:
        reader, spent = self.reader, self.reader.reasoning_tokens
        closing = self._engine.model_format.encoder.encode(reader.parser.closing(), at_start=False)
        self._closings += 1
        if not closing:
            raise GenerationFailed("The reasoning parser cannot close a thought.")
        for token_id in closing[: self._tokens_left()]:
            self._forced.append(len(reader.token_ids))
            self._delta.token_ids.append(token_id)
            if self._first_request.sampling.logprobs is not None:
                self._delta.logprobs.append(Logprob(token_id, 0.0))
            if self._has_masks:
                self._add_mask([token_id])
            reader.feed(token_id)
        reader.reasoning_tokens = spent

    def _finish(self, *, cut_off: bool) -> None:
        self.pace.record()
        self._delta.finish = self.finish = self.reader.finish(cut_off=cut_off, forced=self._forced)

    def _take(self) -> Delta:
        delta, self._delta = self._delta, Delta(self.index, [], [], [])
        delta.events = self.reader.out.take()
        if self.on_delta:
            self.on_delta(delta)
        delta.events = self._task.shown(delta.events)
        return delta
