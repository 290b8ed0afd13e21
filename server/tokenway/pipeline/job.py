"""All the choices of one request, as one stream."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from tokenway import metrics
from tokenway.pipeline.generation import Delta, Generation
from tokenway.pipeline.prompts import Prompt


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int


class Job:
    """Choice `i` belongs to prompt `i // n`."""

    def __init__(self, prompts: Sequence[Prompt], generations: Sequence[Generation]) -> None:
        self.prompts = prompts
        self.generations = generations
        self.n = len(generations) // len(prompts)

    def deltas(self) -> AsyncGenerator[Delta, None]:
        """Closing it aborts whatever is still running."""
        return self.generations[0].run() if len(self.generations) == 1 else self._interleave()

    async def _interleave(self) -> AsyncGenerator[Delta, None]:
        # Bounded, so that a slow reader holds the engines back and deltas do not pile up.
        arrivals: asyncio.Queue[Delta | Exception] = asyncio.Queue(len(self.generations))

        async def forward(generation: Generation) -> None:
            try:
                async with aclosing(generation.run()) as deltas:
                    async for delta in deltas:
                        await arrivals.put(delta)
            except Exception as error:
                await arrivals.put(error)

        tasks = [asyncio.create_task(forward(generation)) for generation in self.generations]
        try:
            running = len(tasks)
            while running:
                if isinstance(arrival := await arrivals.get(), Exception):
                    raise arrival
                running -= arrival.finish is not None
                yield arrival
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def collect(self) -> list[Delta]:
        """Runs to the end, and returns each choice as a single delta."""
        wholes = [Delta(index, [], [], []) for index in range(len(self.generations))]
        async with aclosing(self.deltas()) as deltas:
            async for delta in deltas:
                whole = wholes[delta.index]
                whole.events += delta.events
                whole.token_ids += delta.token_ids
                whole.logprobs += delta.logprobs
                whole.finish = delta.finish
                whole.prompt_logprobs = whole.prompt_logprobs or delta.prompt_logprobs
        return wholes

    def usage(self) -> Usage:
        """A prompt counts once, however many choices share it."""
        choices, n = self.generations, self.n
        groups = [choices[start : start + n] for start in range(0, len(choices), n)]
        return Usage(
            sum(max(choice.prompt_tokens for choice in group) for group in groups),
            sum(min(choice.cached_tokens for choice in group) for group in groups),
            sum(len(choice.reader.token_ids) for choice in choices),
            sum(choice.reader.reasoning_tokens for choice in choices),
        )

    def count(self) -> Usage:
        """Adds the usage to the metrics. For when the job is over, however it ended."""
        usage = self.usage()
        metrics.PROMPT_TOKENS.inc(usage.prompt_tokens)
        metrics.CACHED_TOKENS.inc(usage.cached_tokens)
        metrics.OUTPUT_TOKENS.inc(usage.output_tokens)
        metrics.REASONING_TOKENS.inc(usage.reasoning_tokens)
        return usage
