"""What one request uses, for its key's quotas, the usage, the metrics and the log."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Sequence

from tokenway.core import metrics
from tokenway.gateway import quotas
from tokenway.gateway.prepare import Prepared
from tokenway.pipeline.job import Job, Usage
from tokenway.pipeline.pooling import PoolingJob
from tokenway.store.base import Counted, Totals
from tokenway.store.ledger import Ledger


class Meter:
    def __init__(self, ledger: Ledger, request: Prepared, job: Job | PoolingJob) -> None:
        self._ledger = ledger
        self._job = job
        self._notes = request.channel.notes
        self._key = request.caller.key
        self._holder = ledger.holders.id_of(self._key)
        self._model = request.served.name
        self._admission: quotas.Admission | None = None
        self._is_counted = False
        self._note_adjustments = _adjustment_noter(request)
        timings = _Timings(self._model, request.channel.arrival)
        for choice in job.choices:
            choice.pace.timings = timings

    async def admit(self) -> quotas.Admission | None:
        """Charges the prompt and holds back the reply, so that a burst cannot all get in."""
        if not (limits := quotas.limits_of(self._holder, self._key.quota)):
            return None
        job, now = self._job, time.monotonic()
        longest = [choice.sampling.max_tokens for choice in job.choices]
        demand = quotas.Demand(job.usage().prompt_tokens, longest)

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

    def count(self, cost: Usage | None) -> Awaitable[object]:
        """Only the first call counts, at once. Await its result for the quotas to know of it.

        Without a `cost`, the request is as if it had never been admitted.
        """
        was_counted, self._is_counted = self._is_counted, True
        if not was_counted:
            self._note(cost)
        if was_counted or self._admission is None:
            (done := asyncio.get_running_loop().create_future()).set_result(None)
            return done
        if cost is None:
            return self._ledger.count(quotas.refund(self._admission))
        used = cost.prompt_tokens + cost.output_tokens
        return self._ledger.count(quotas.correction(self._admission, used))

    def _note(self, cost: Usage | None) -> None:
        self._note_adjustments()  # A summary finds some only while it is made.
        if cost is not None:
            self._ledger.add_usage(self._holder, self._model, Totals(1, *cost[:3]))
            for counter, amount in zip(metrics.TOKENS, cost, strict=True):
                metrics.series(counter, self._model, self._key.name).inc(amount)
        usage = cost or Usage()
        self._notes.update(prompt_tokens=usage.prompt_tokens, output_tokens=usage.output_tokens)
        if replicas := self._job.group.replicas:
            self._notes["replica"] = ",".join(replicas)
        if finishes := self._job.finishes:
            self._notes["finish_reason"] = ",".join(sorted({finish.reason for finish in finishes}))
            for kind in (kind for finish in finishes for kind in finish.malformed):
                metrics.MALFORMED.labels(kind, self._model).inc()


class _Timings:
    def __init__(self, model: str, arrival: float) -> None:
        self._model = model
        self._arrival = arrival

    def first_token(self, at: float) -> None:
        metrics.series(metrics.FIRST_TOKEN, self._model).observe(at - self._arrival)

    def between_tokens(self, gaps: Sequence[float]) -> None:
        histogram = metrics.series(metrics.INTER_TOKEN, self._model)
        for gap in gaps:
            histogram.observe(gap)


def note_adjustments(request: Prepared) -> None:
    _adjustment_noter(request)()


def _adjustment_noter(request: Prepared) -> Callable[[], None]:
    """It notes those that are new, and does not hold the request's conversation."""
    body, adjustments = request.body, request.adjustments
    notes, model = request.channel.notes, request.served.name

    def note() -> None:
        known = notes.get("adjusted", ())
        fields = dict.fromkeys(map(body.own_name, adjustments.fields))
        if new := [field for field in fields if field not in known]:
            notes["adjusted"] = [*known, *new]
            for field in {re.sub(r"\[\d+\]", "", name) for name in new}:
                metrics.ADJUSTED.labels(field, model).inc()

    return note
