"""One choice, from its prompt to its finish.

It may take several engine requests. We hold the ids, so after closing a thought that is over
budget, or after losing a replica, the next request simply starts where the last one ended.
"""

import asyncio
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from tokenway.core.conversation import Json
from tokenway.core.errors import GenerationFailed, Interrupted, Overloaded
from tokenway.core.events import Event, Finish, TextKind
from tokenway.core.grammar import Grammar
from tokenway.core.sampling import Logprob, PackedLogprobs, Sampling, Span, spans_of
from tokenway.engines.base import Engine, EngineRequest, Pending, Step
from tokenway.formats.reader import PlainTokens, Reader
from tokenway.parsers.constraint import Constraint
from tokenway.pipeline.pace import Pace, Timings
from tokenway.pipeline.policy import Policy
from tokenway.pipeline.task import Task

_MOST_IDLE_TRIES = 3
"""In a row without a token. An engine that is being paused aborts a generation once each time."""
_ROOM_TRIES, _ROOM_SECONDS = 60, 0.25
"""A generation that has begun waits for room on a full engine, rather than be lost."""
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


class TextSink(Protocol):
    """Takes the place of deltas that have nothing but text."""

    is_open: bool

    def write(self, text: str) -> None: ...


class Outlet:
    """Where a job's deltas go. The loop that reads the engine calls it, so it cannot wait."""

    def deliver(self, delta: Delta) -> Pending:
        raise NotImplementedError

    def text_sink(self, index: int, kind: TextKind) -> TextSink | None:
        return None


@dataclass(slots=True)
class _Shortcut:
    """With many streams, a token pays for each object on its way: none is in the CPU's cache."""

    plain: PlainTokens
    pace: Pace
    sink: TextSink

    def take(self, token_id: int) -> bool:
        if not (self.sink.is_open and (text := self.plain.take(token_id))):
            return False
        self.pace.note()
        self.sink.write(text)
        return True


def with_later_seed(sampling: Sampling, steps: int) -> Sampling:
    if sampling.seed is None or not steps:
        return sampling
    return replace(sampling, seed=(sampling.seed + steps + 2**63) % 2**64 - 2**63)


class _RequestOver(Exception):
    """Ends an engine request: the choice has finished, or goes on with another."""


class Generation:
    def __init__(
        self,
        index: int,
        engine: Engine,
        request: EngineRequest,
        task: Task,
        reader: Reader,
        constraint: Constraint | None,
        timings: Timings,
    ) -> None:
        self.index = index
        self._engine = engine
        self._budget = task.thinking_budget
        self._task = task
        self._constraint = constraint
        self._pace = Pace(timings)
        self._outlet: Outlet
        self._needs_deltas = True
        self._length_before = 0
        """Of the output, when the running request was made."""
        self._is_first_try = True
        self.has_started = False
        self._lost: list[str | None] = []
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
        self.policy = Policy()
        self._thinks_freely = False
        """Whether the running request leaves `allowed_token_ids` for after the thought."""

    def start_over(self) -> None:
        """Throws the output away. The next has a seed that no other choice of the request has."""
        self.rejected_tokens += len(self.reader.token_ids)
        sampling = with_later_seed(self.sampling, self._task.n)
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
        if self._is_over_budget():
            self._close_thought()
        idle_tries = room_tries = 0
        while not self.finish:
            request = self._next_request()
            self.policy.begin_request(len(self.reader.token_ids))
            self._length_before, self._is_first_try = (
                len(self.reader.token_ids),
                not self.has_started,
            )
            try:
                await self._engine.push(request, self)
                raise GenerationFailed("The engine ended a generation without a reason.")
            except _RequestOver:
                pass
            except Overloaded:
                if not self.has_started or (room_tries := room_tries + 1) > _ROOM_TRIES:
                    raise
                await asyncio.sleep(_ROOM_SECONDS)
            except Interrupted as error:
                self._lost.append(error.replica)
                is_untouched = len(self.reader.token_ids) == self._length_before
                if self._constraint and not (is_untouched or self.reader.parser.thinking):
                    raise error.outcome(
                        f"{error.message} A constrained answer cannot be continued elsewhere."
                    ) from error
                if (idle_tries := idle_tries + 1 if is_untouched else 0) > _MOST_IDLE_TRIES:
                    raise error.outcome(error.message) from error
                if self._tokens_left() == 0:
                    self._finish(cut_off=True)
        if pending := outlet.deliver(self._take()):
            await pending()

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
        if self._constraint:
            request = replace(request, grammar=self.grammar(self._constraint))
        if request.sampling.allowed_token_ids:
            self._thinks_freely = self.reader.parser.thinking
        if self._thinks_freely:
            free = replace(request.sampling, allowed_token_ids=None)
            request = replace(request, sampling=free, is_watched=True)
        if self._lost:
            request = replace(request, avoid=tuple(self._lost))
        if not done:
            # Engines score a prompt only on the way to a token.
            if request.sampling.max_tokens == 0:
                request = replace(request, sampling=replace(request.sampling, max_tokens=1))
            return request
        sampling = replace(
            request.sampling,
            max_tokens=self._tokens_left(),
            min_tokens=max(0, request.sampling.min_tokens - len(done)),
            prompt_logprobs=None if self.has_started else request.sampling.prompt_logprobs,
        )
        return replace(
            request,
            id=f"{request.id}-{len(done)}",
            prompt=request.prompt + done,
            sampling=sampling,
        )

    def receive(self, step: Step) -> Pending:
        if step.prompt_tokens or step.cached_tokens or step.prompt_logprobs is not None:
            self._note_prompt(step)
        if step.logprobs or step.weight_versions:
            self.policy.note(step)
        self._pace.note(len(step.token_ids) or 1)
        self.has_started = True
        if not self._read(step):
            raise _RequestOver
        return self._outlet.deliver(self._take())

    def shortcut(self) -> _Shortcut | None:
        if self._needs_deltas or not (plain := self.reader.plain):
            return None
        sink = self._outlet.text_sink(self.index, plain.kind)
        return _Shortcut(plain, self._pace, sink) if sink else None

    def _note_prompt(self, step: Step) -> None:
        if not self._length_before:
            self.prompt_ids = step.prompt_ids or self.prompt_ids
            self.prompt_tokens = step.prompt_tokens or self.prompt_tokens
        if step.prompt_logprobs and (self._is_first_try or not self._length_before):
            self._delta.prompt_logprobs = step.prompt_logprobs
        if step.cached_tokens and not (self._lost or self._forced or self.rejected_tokens):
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
            if feed(token_id):
                self._finish(cut_off=False)
                return False
            if has_budget and self._is_over_budget():
                self._close_thought()
                return False
            if self._thinks_freely and not self.reader.parser.thinking:
                if self._tokens_left() == 0:
                    self._finish(cut_off=True)
                return False
        if step.finish:
            self._finish(cut_off=step.finish == "length")
        return not step.finish

    def _is_over_budget(self) -> bool:
        budget, reader = self._budget, self.reader
        if budget is None or not reader.parser.thinking:
            return False
        grace = _LONGEST_CHARACTER - 1 if reader.decoder.mid_character else 0
        return reader.reasoning_tokens >= budget + grace

    def _close_thought(self) -> None:
        reader, spent = self.reader, self.reader.reasoning_tokens
        closing = self._engine.model.encoder.encode(reader.parser.closing(), at_start=False)
        self._closings += 1
        self.policy.end_request(len(reader.token_ids))
        if not closing:
            raise GenerationFailed("The reasoning parser cannot close a thought.")
        for token_id in closing[: self._tokens_left()]:
            self._forced.append(len(reader.token_ids))
            self._delta.token_ids.append(token_id)
            if self._first_request.sampling.logprobs is not None:
                self._delta.logprobs.append(Logprob(token_id, 0.0))
            reader.feed(token_id)
        reader.reasoning_tokens = spent
        if self._tokens_left() == 0:
            self._finish(cut_off=True)

    def _finish(self, *, cut_off: bool) -> None:
        self._pace.record()
        self._delta.finish = self.finish = self.reader.finish(cut_off=cut_off, forced=self._forced)

    def _take(self) -> Delta:
        delta, self._delta = self._delta, Delta(self.index, [], [], [])
        delta.events = self.reader.out.take()
        if self.on_delta:
            self.on_delta(delta)
        delta.events = self._task.shown(delta.events)
        return delta
