"""All the choices of one request, as one stream."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tokenway.config.limits import Limits
from tokenway.core.errors import InvalidOutput, InvalidRequest, ReplicaLost
from tokenway.core.events import CallStart, Event, Finish
from tokenway.core.sampling import PackedLogprobs
from tokenway.engines.base import RequestGroup
from tokenway.parsers.constraint import Constraint
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.choice import Choice, Delta, Outlet
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.task import Task
from tokenway.pipeline.transcript import Transcript
from tokenway.pipeline.value_checks import CheckedOutlet, Demands
from tokenway.tokens.encoder import to_ids

T = TypeVar("T")

_LONGEST_MERGED_TEXT = 2048
_ID_BYTES = 7
TOKEN_BYTES = 16
LOGPROB_BYTES = 80
NUMBER_BYTES = 22
_PROMPT_LOGPROB_BYTES = 160
"""A replica sends them all at once, so they are in memory as text and as objects together."""
_SCHEMA_PART_BYTES = 256
"""More than its text: vLLM's frontend also parses the grammar of every choice."""
_LISTS = ("logit_bias", "stop_token_ids", "allowed_token_ids")


class Usage(NamedTuple):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class Job:
    """Choice `i` belongs to prompt `i // n`."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        choices: Sequence[Choice],
        group: RequestGroup,
        echo: str = "",
        demands: Demands | None = None,
    ) -> None:
        self._demands = demands
        self.prompts = prompts
        self.choices = choices
        self.group = group
        self.echo = echo
        """What the content of each choice of a conversation is to begin with."""
        self.n = len(choices) // len(prompts)
        self.transcripts: Sequence[Transcript] = ()
        """One for each choice, if the request is replayed or recorded."""

    @property
    def has_started(self) -> bool:
        return any(choice.has_started for choice in self.choices)

    @property
    def finishes(self) -> list[Finish]:
        return [choice.finish for choice in self.choices if choice.finish]

    def transcripts_of(self, deltas: Sequence[Delta]) -> list[Transcript]:
        return [self.transcripts[delta.index] for delta in deltas] if self.transcripts else []

    async def run(self, outlet: Outlet) -> None:
        """The choices deliver side by side. Cancelling it aborts those still running."""
        # Even one has its own task, so that a token does not wake every frame of the request.
        await in_tasks(partial(self._sample, outlet), self.choices)

    async def collect(self, limits: Limits) -> list[Delta]:
        """Runs to the end, and returns each choice as a single delta."""
        collector = _Collector(len(self.choices), limits.max_reply_bytes)
        if len(self.choices) == 1:
            await self._sample_buffered(collector, self.choices[0])
        else:
            await in_tasks(partial(self._sample_buffered, collector), self.choices)
        return collector.wholes

    def _checked(self, outlet: Outlet, choice: Choice) -> Outlet:
        """One that raises `InvalidOutput` for what the request cannot use."""
        return CheckedOutlet(outlet, self._demands, choice.reader) if self._demands else outlet

    async def _sample(self, outlet: Outlet, choice: Choice) -> None:
        try:
            await choice.run(self._checked(outlet, choice))
        except InvalidOutput as error:
            choice.finish = None
            if self.transcripts:
                self.transcripts[choice.index].invalid = error.message
            raise

    async def _sample_buffered(self, collector: "_Collector", choice: Choice) -> None:
        while True:
            try:
                return await self._sample(collector, choice)
            except (InvalidOutput, ReplicaLost) as error:
                if not choice.retries.may_start_over(error):
                    raise
                is_rejected = isinstance(error, InvalidOutput)
            if self.transcripts:
                self.transcripts[choice.index].start_over()
            choice.start_over(is_rejected=is_rejected)
            collector.start_over(choice.index)

    def usage(self) -> Usage:
        """A prompt counts once, however many choices share it."""
        prompt = cached = output = reasoning = 0
        for start in range(0, len(self.choices), self.n):
            choices = self.choices[start : start + self.n]
            longest, least_cached = 0, choices[0].cached_tokens
            for choice in choices:
                longest = max(longest, choice.prompt_tokens)
                least_cached = min(least_cached, choice.cached_tokens)
                output += len(choice.reader.token_ids)
                reasoning += choice.reader.reasoning_tokens
            prompt, cached = prompt + longest, cached + least_cached
        return Usage(prompt, cached, output, reasoning)

    def cost(self) -> Usage:
        """The usage, and the outputs that were thrown away, which the reply does not show."""
        usage = self.usage()
        rejected = sum(choice.rejected_tokens for choice in self.choices)
        return usage._replace(output_tokens=usage.output_tokens + rejected) if rejected else usage


async def in_tasks(run: Callable[[T], Coroutine[Any, Any, None]], items: Sequence[T]) -> None:
    """Side by side. The first error cancels the others."""
    try:
        async with asyncio.TaskGroup() as group:
            for item in items:
                group.create_task(run(item))
                await asyncio.sleep(0)  # A start takes up to some milliseconds of the loop.
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class _Collector(Outlet):
    def __init__(self, choices: int, most_bytes: int) -> None:
        self.wholes = [Delta(index, [], to_ids(), PackedLogprobs()) for index in range(choices)]
        self._most_bytes = most_bytes
        self._size = 0

    def start_over(self, index: int) -> None:
        self._size -= reply_bytes(self.wholes[index])
        self.wholes[index] = Delta(index, [], to_ids(), PackedLogprobs())

    async def deliver(self, delta: Delta) -> None:
        self._size += reply_bytes(delta)
        if self._size > self._most_bytes:
            raise InvalidRequest(
                f"The reply has grown past this server's limit of {self._most_bytes} "
                "bytes (--max-reply-bytes). Stream it, or ask for fewer logprobs.",
                "stream",
            )
        whole = self.wholes[delta.index]
        _merge(whole.events, delta.events)
        whole.token_ids.extend(delta.token_ids)
        if delta.logprobs:
            whole.logprobs.extend(delta.logprobs)
        if delta.sampling_masks is not None:
            if whole.sampling_masks is None:  # A replica that tells none may have begun.
                whole.sampling_masks = [()] * (len(whole.token_ids) - len(delta.token_ids))
            whole.sampling_masks += map(to_ids, delta.sampling_masks)
        whole.finish, whole.routed_experts = delta.finish, delta.routed_experts
        whole.experts_start = delta.experts_start
        whole.prompt_logprobs = whole.prompt_logprobs or delta.prompt_logprobs


def reply_bytes(delta: Delta) -> int:
    """About what the delta takes as JSON."""
    size = TOKEN_BYTES * len(delta.token_ids)
    for entries in (delta.logprobs, delta.prompt_logprobs):
        if entries:
            size += LOGPROB_BYTES * len(entries) * (1 + len(entries[0].top))
    if delta.sampling_masks:
        size += _ID_BYTES * sum(map(len, delta.sampling_masks))
    if delta.routed_experts is not None:
        size += delta.routed_experts.nbytes * 4 // 3  # In base64.
    return size


def _merge(events: list[Event], more: list[Event]) -> None:
    """An event for each token would take twenty times the memory of the text."""
    for event in more:
        last = events[-1] if events else None
        if (
            last is None
            or isinstance(last, CallStart)
            or type(event) is not type(last)
            or len(last.text) > _LONGEST_MERGED_TEXT
        ):
            events.append(event)
        else:
            events[-1] = replace(last, text=last.text + event.text)


def check_sizes(
    task: Task, prompts: Sequence[Prompt], constraint: Constraint | None, limits: Limits
) -> None:
    tokens = task.n * sum(len(prompt.ids) for prompt in prompts)
    images = sum(len(image.url) for prompt in prompts for image in prompt.images)
    listed = sum(len(task.sampling.get(name, ())) for name in _LISTS)
    listed += sum(map(len, task.sampling.get("bad_words", ()))) // 4
    grammar = _SCHEMA_PART_BYTES * constraint.size if constraint else 0
    sent = _ID_BYTES * tokens + task.n * (images + len(prompts) * (grammar + 16 * listed))
    check_limit(sent, limits, "max_request_bytes", "n")
    if (count := task.sampling.get("prompt_logprobs")) is not None:
        scored = _PROMPT_LOGPROB_BYTES * tokens * (count + 1)
        check_limit(scored, limits, "max_reply_bytes", "logprobs")
