"""A request from its job to its completion, where its usage is counted whichever way it ended."""

import asyncio
import re
import time
from collections.abc import Awaitable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from tokenway.core import metrics
from tokenway.core.conversation import Json
from tokenway.gateway import quotas
from tokenway.gateway.keeping import Compute
from tokenway.gateway.ledger import Ledger
from tokenway.gateway.prepare import Prepared
from tokenway.gateway.store.base import Counted, Totals
from tokenway.gateway.stored_responses import StoredResponses
from tokenway.gateway.storing import plan_storing
from tokenway.pipeline.generation import Delta
from tokenway.pipeline.images import load_images
from tokenway.pipeline.job import Job, Usage
from tokenway.pipeline.task import Task
from tokenway.protocols.responses.writer import ResponsesWriter

_DOCUMENT_THREADS = ThreadPoolExecutor(4, thread_name_prefix="documents")
"""Each may wait for a process that reads a PDF."""


class _Timings:
    def __init__(self, model: str, arrival: float) -> None:
        self._model = model
        self._arrival = arrival

    def first_token(self, at: float) -> None:
        metrics.series(metrics.FIRST_TOKEN, self._model).observe(at - self._arrival)

    def between_tokens(self, gaps: Sequence[float]) -> None:
        metrics.observe_all(metrics.series(metrics.INTER_TOKEN, self._model), gaps)


async def load_attachments(request: Prepared) -> None:
    if request.documents:
        await asyncio.get_running_loop().run_in_executor(_DOCUMENT_THREADS, request.read_documents)
    if isinstance(request.task, Task):
        pipeline = request.served.pipeline
        request.task = await load_images(request.task, pipeline.settings, request.adjustments)


def note_adjustments(request: Prepared, notes: Json) -> None:
    if fields := [*dict.fromkeys(map(request.body.own_name, request.adjustments.fields))]:
        notes["adjusted"] = fields
        for field in {re.sub(r"\[\d+\]", "", name) for name in fields}:
            metrics.ADJUSTED.labels(field, request.served.name).inc()


class Run:
    """Making one only computes, so that may happen on any thread. `notes` is for the log line."""

    def __init__(
        self,
        request: Prepared,
        ledger: Ledger,
        arrival: float,
        notes: Json,
        responses: StoredResponses | None = None,
    ) -> None:
        self._key = request.caller.key
        self._holder = ledger.holders.id_of(self._key)
        self._model = request.served.name
        self._ledger = ledger
        self._notes = notes
        self._admission: quotas.Admission | None = None
        self._is_complete = False
        self.storing = plan_storing(request, responses, notes)
        self.writer = request.writer(_Timings(self._model, arrival))
        note_adjustments(request, notes)
        self.keeper = request.keeper
        if self.keeper:
            self.keeper.start(request, arrival, notes)
        if self.storing:
            self.storing.start(cast(ResponsesWriter, self.writer))

    async def admit(self) -> quotas.Admission | None:
        """Charges the prompt and holds back the reply, so that a burst cannot all get in."""
        if not (limits := quotas.limits_of(self._holder, self._key.quota)):
            return None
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
        self._admission = admission
        return admission

    async def keep(self, finished: Iterable[Delta], compute: Compute) -> None:
        """Await it before the client learns that these choices are over."""
        if self.keeper:
            transcripts = cast(Job, self.writer.job).transcripts
            await self.keeper.keep([transcripts[delta.index] for delta in finished], compute)

    def note_delivered(self, finished: Iterable[Delta]) -> None:
        """Their ends have been sent to a client that was still there."""
        if self.keeper:
            self.keeper.note_delivered([delta.index for delta in finished])

    def keep_aborted(self, compute: Compute, *, client_left: bool) -> None:
        """A request that the engine refused leaves no trace, however often it is sent again."""
        if self.keeper and (client_left or self.writer.job.has_started):
            self.keeper.keep_aborted(cast(Job, self.writer.job).transcripts, compute)

    def complete(
        self, *, client_left: bool = False, is_lost: bool = False
    ) -> Awaitable[object] | None:
        """Await the result before the reply's end is sent: the next request may go elsewhere.

        `is_lost` says that the server failed before the client got any of the output.
        """
        if self._is_complete:
            return None
        self._is_complete, job = True, self.writer.job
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
        if self._admission is None:
            return None
        if not counts:
            return self._ledger.count(quotas.refund(self._admission))
        used = usage.prompt_tokens + usage.output_tokens
        return self._ledger.count(quotas.correction(self._admission, used))
