"""All the choices of one request, as one stream."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenway.config.limits import Limits
from tokenway.core.errors import InvalidRequest
from tokenway.core.events import CallStart, Event, Finish
from tokenway.core.sampling import PackedLogprobs
from tokenway.engines.base import RequestGroup
from tokenway.pipeline.generation import Delta, Generation, Outlet
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.sizes import LOGPROB_BYTES, TOKEN_BYTES
from tokenway.pipeline.transcript import Transcript
from tokenway.tokens.encoder import to_ids

_LONGEST_MERGED_TEXT = 2048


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
        generations: Sequence[Generation],
        group: RequestGroup,
        echo: str = "",
    ) -> None:
        self.prompts = prompts
        self.generations = generations
        self.group = group
        self.echo = echo
        """What the content of each choice of a conversation is to begin with."""
        self.n = len(generations) // len(prompts)
        self.transcripts: Sequence[Transcript] = ()
        """One for each choice, if the request is replayed or recorded."""

    @property
    def has_started(self) -> bool:
        return any(generation.has_started for generation in self.generations)

    @property
    def finishes(self) -> list[Finish]:
        return [generation.finish for generation in self.generations if generation.finish]

    async def run(self, outlet: Outlet) -> None:
        """The choices deliver side by side. Cancelling it aborts those still running."""
        if len(self.generations) == 1:
            return await self.generations[0].run(outlet)
        try:
            async with asyncio.TaskGroup() as group:
                for generation in self.generations:
                    group.create_task(generation.run(outlet))
                    await asyncio.sleep(0)  # A start takes up to some milliseconds of the loop.
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def collect(self, limits: Limits) -> list[Delta]:
        """Runs to the end, and returns each choice as a single delta."""
        collector = _Collector(len(self.generations), limits.max_reply_bytes)
        await self.run(collector)
        return collector.wholes

    def usage(self) -> Usage:
        """A prompt counts once, however many choices share it."""
        prompt = cached = output = reasoning = 0
        for start in range(0, len(self.generations), self.n):
            choices = self.generations[start : start + self.n]
            longest, least_cached = 0, choices[0].cached_tokens
            for choice in choices:
                longest = max(longest, choice.prompt_tokens)
                least_cached = min(least_cached, choice.cached_tokens)
                output += len(choice.reader.token_ids)
                reasoning += choice.reader.reasoning_tokens
            prompt, cached = prompt + longest, cached + least_cached
        return Usage(prompt, cached, output, reasoning)


class _Collector(Outlet):
    def __init__(self, choices: int, most_bytes: int) -> None:
        self.wholes = [Delta(index, [], to_ids(), PackedLogprobs()) for index in range(choices)]
        self._most_bytes = most_bytes
        self._size = 0

    def deliver(self, delta: Delta) -> None:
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
        whole.finish = delta.finish
        whole.prompt_logprobs = whole.prompt_logprobs or delta.prompt_logprobs


def reply_bytes(delta: Delta) -> int:
    """About what the delta takes as JSON."""
    size = TOKEN_BYTES * len(delta.token_ids)
    for entries in (delta.logprobs, delta.prompt_logprobs):
        if entries:
            size += LOGPROB_BYTES * len(entries) * (1 + len(entries[0].top))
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
