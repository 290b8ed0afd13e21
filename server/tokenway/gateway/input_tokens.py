"""Counts a request's input as its `usage` would."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from tokenway.config.limits import Limits
from tokenway.core.conversation import Conversation
from tokenway.core.errors import ContextOverflow
from tokenway.core.threads import compute
from tokenway.gateway.answer import ReplyChannel, answer
from tokenway.gateway.gateway import Gateway
from tokenway.gateway.meter import note_adjustments
from tokenway.gateway.prepare import Channel, Prepared, prepare
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.task import Task
from tokenway.pipeline.transcript import Recorder
from tokenway.protocols.endpoints import CHAT, Protocol


async def count_input_tokens(gateway: Gateway, protocol: Protocol, channel: Channel) -> int:
    request = await prepare(gateway, protocol, channel)
    prompts = await compute(lambda: _prompts(request), is_slow=request.is_slow)
    note_adjustments(request)
    if any(prompt.images for prompt in prompts):
        return await _count_on_engine(gateway, request, prompts[0])
    return sum(len(prompt.ids) for prompt in prompts)


def _prompts(request: Prepared) -> list[Prompt]:
    """One that overflows is counted too, since that is what a client wants to know."""
    try:
        return request.prompts()
    except ContextOverflow:
        return request.prompts(must_fit=False)


async def _count_on_engine(gateway: Gateway, request: Prepared, prompt: Prompt) -> int:
    """Only the engine knows how many tokens an image takes, so it is asked for one token."""
    task = replace(
        cast(Task, request.task),
        source=cast(Conversation, prompt.conversation),
        sampling={"max_tokens": 1},
        is_summary=False,
    )
    channel = _Counting(request, gateway.catalogue.limits)
    await answer(gateway, CHAT._replace(to_task=lambda *_: task), channel)
    return channel.tokens


class _Counting(ReplyChannel):
    """Its body only names the model, since its task is ready."""

    tokens: int

    def __init__(self, request: Prepared, limits: Limits) -> None:
        super().__init__({"model": request.served.name, "messages": [{"role": "user"}]})
        self.caller, self.notes = request.caller, request.channel.notes
        self._limits = limits

    async def generate(self, writer: Any, recorder: Recorder) -> Sequence[Any]:
        writer.job.transcripts = ()  # It is no call of a session.
        await writer.job.collect(self._limits)
        self.tokens = writer.job.usage().prompt_tokens
        return ()

    async def finish(self, writer: Any, on_sent: Callable[[], None], *, is_changed: bool) -> None:
        pass
