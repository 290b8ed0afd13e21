"""A request's whole way, from its JSON to the end of its reply. Start reading at `answer`."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any, cast

from tokenway.core import metrics
from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest
from tokenway.gateway import quotas
from tokenway.gateway.gateway import Gateway
from tokenway.gateway.prepare import Channel, Prepared, prepare
from tokenway.gateway.stored_responses import plan_storing
from tokenway.pipeline.generation import Delta
from tokenway.pipeline.job import Job, Usage
from tokenway.protocols.endpoints import Protocol
from tokenway.protocols.responses.writer import ResponsesWriter
from tokenway.store.base import Counted, Totals


async def answer(gateway: Gateway, protocol: Protocol, channel: "ReplyChannel") -> None:
    """Whatever is to be kept is kept before the reply ends: the next request may go elsewhere."""
    to_prompt = partial(Run, gateway, channel)
    run = await prepare(gateway, protocol, channel, to_prompt, generates=True)
    channel.hold(run.held_bytes)
    await run.admit()
    try:
        unsent = await channel.generate(run)
        await run.record(unsent)
        if counted := run.count():
            await counted
        is_changed = await run.store()
        await channel.finish(run, unsent, is_changed=is_changed)
    except Exception as error:
        if counted := run.cut_short(error):
            await counted  # A retry may come at once, and to another worker.
        raise
    finally:
        run.cut_short()


class ReplyChannel(Channel, ABC):
    """One that also takes the reply back: an HTTP request, or a line of a batch."""

    can_ask_again = True
    """Whether its client could later ask for a stored response."""

    @property
    def has_left(self) -> bool:
        return False

    @property
    def has_sent_output(self) -> bool:
        return False

    def hold(self, size: int | None) -> None:
        """Says how many bytes of the request stay in memory from now on. None is all of them."""

    @abstractmethod
    async def generate(self, run: "Run") -> Sequence[Any]:
        """Runs the job, and returns the choices whose ends it has yet to send.

        A stream returns none, since it records each choice as it ends, and sends that end.
        """

    @abstractmethod
    async def finish(self, run: "Run", unsent: Sequence[Any], *, is_changed: bool) -> None:
        """Sends the rest. The reply `is_changed` if it now says that it was not stored."""


class _Timings:
    def __init__(self, model: str, arrival: float) -> None:
        self._model = model
        self._arrival = arrival

    def first_token(self, at: float) -> None:
        metrics.series(metrics.FIRST_TOKEN, self._model).observe(at - self._arrival)

    def between_tokens(self, gaps: Sequence[float]) -> None:
        metrics.observe_all(metrics.series(metrics.INTER_TOKEN, self._model), gaps)


def note_adjustments(request: Prepared, notes: Json) -> None:
    if fields := [*dict.fromkeys(map(request.body.own_name, request.adjustments.fields))]:
        notes["adjusted"] = fields
        for field in {re.sub(r"\[\d+\]", "", name) for name in fields}:
            metrics.ADJUSTED.labels(field, request.served.name).inc()


class Run:
    """A request from its prompt on. Making one only computes, so that may happen on any thread."""

    def __init__(self, gateway: Gateway, channel: ReplyChannel, request: Prepared) -> None:
        self._channel, self._notes = channel, channel.notes
        self._ledger = gateway.ledger
        self._key = request.caller.key
        self._holder = self._ledger.holders.id_of(self._key)
        self._model = request.served.name
        self._is_counted = False
        self.admission: quotas.Admission | None = None
        """None for a key without quotas."""
        responses = gateway.responses if channel.can_ask_again else None
        self._storing = plan_storing(request, responses, self._notes)
        self.writer = request.writer(_Timings(self._model, channel.arrival))
        note_adjustments(request, self._notes)
        self._keeper = request.keeper
        if self._keeper and self._keeper.session_id:
            self._notes["session"] = self._keeper.session_id
        if self._storing:
            self._storing.start(cast(ResponsesWriter, self.writer))
        # Images are kept for a failover, documents for a ranking, and an input for the store.
        images = request.conversation.images if request.conversation else ()
        held = sum(len(image.url) for image in images)
        held += self._keeper.held_bytes if self._keeper else 0
        held += len(self._storing.input) if self._storing else 0
        self.held_bytes = None if "rank" in request.protocol.purposes else held

    async def admit(self) -> None:
        """Charges the prompt and holds back the reply, so that a burst cannot all get in."""
        if not (limits := quotas.limits_of(self._holder, self._key.quota)):
            return
        job, now = self.writer.job, time.monotonic()
        choices = job.generations if isinstance(job, Job) else ()
        demand = quotas.Demand(job.usage().prompt_tokens, [c.sampling.max_tokens for c in choices])

        def give_back(counted: asyncio.Future[Counted]) -> None:
            is_admitted, readings = counted.result()
            if is_admitted:
                self._ledger.count(quotas.refund(quotas.Admission(demand, limits, readings, now)))

        counted = self._ledger.count(quotas.charge(limits, demand))
        try:
            is_admitted, readings = await asyncio.shield(counted)
        except asyncio.CancelledError:
            counted.add_done_callback(give_back)
            raise
        admission = quotas.Admission(demand, limits, readings, now)
        if not is_admitted:
            raise quotas.OverQuota(self._key.name, admission)
        self.admission = admission

    async def record(self, finished: Sequence[Delta]) -> None:
        """Await it before the client learns that these choices are over."""
        if self._keeper and finished:
            transcripts = cast(Job, self.writer.job).transcripts
            await self._keeper.keep([transcripts[delta.index] for delta in finished])

    def note_delivered(self, finished: Sequence[Delta]) -> None:
        """Their ends have been sent to a client that was still there."""
        if self._keeper:
            self._keeper.note_delivered([delta.index for delta in finished])

    async def store(self) -> bool:
        """Returns true if that failed, and so has changed the reply."""
        return self._storing is not None and not await self._storing.finish()

    def cut_short(self, error: Exception | None = None) -> Awaitable[object] | None:
        """Records and counts what is left. That is nothing once all was delivered."""
        channel, job = self._channel, self.writer.job
        # A request that the engine refused leaves no trace, however often it is sent again.
        if self._keeper and (channel.has_left or job.has_started):
            self._keeper.keep_aborted(cast(Job, job).transcripts)
        is_lost = not channel.has_sent_output and not isinstance(error, InvalidRequest)
        return self.count(client_left=channel.has_left, is_lost=is_lost)

    def count(
        self, *, client_left: bool = False, is_lost: bool = False
    ) -> Awaitable[object] | None:
        """Only the first call counts. Await its result for the quotas to know of it.

        `is_lost` says that the server failed before the client got any of the output.
        """
        if self._is_counted:
            return None
        self._is_counted, job = True, self.writer.job
        # An engine has worked on the prompt of a client that left, but not on one that it refused.
        counts = client_left or (job.has_started and not is_lost)
        usage = (job.cost() if isinstance(job, Job) else job.usage()) if counts else Usage()
        if counts:
            self._ledger.add_usage(self._holder, self._model, Totals(1, *usage[:3]))
            for counter, amount in zip(metrics.TOKENS, usage, strict=True):
                metrics.series(counter, self._model, self._key.name).inc(amount)
        self._notes.update(prompt_tokens=usage.prompt_tokens, output_tokens=usage.output_tokens)
        if replicas := job.group.replicas:
            self._notes["replica"] = ",".join(replicas)
        if finishes := job.finishes:
            self._notes["finish_reason"] = ",".join(sorted({finish.reason for finish in finishes}))
            for kind in (kind for finish in finishes for kind in finish.malformed):
                metrics.MALFORMED.labels(kind, self._model).inc()
        if self.admission is None:
            return None
        if not counts:
            return self._ledger.count(quotas.refund(self.admission))
        used = usage.prompt_tokens + usage.output_tokens
        return self._ledger.count(quotas.correction(self.admission, used))
