"""Takes tokens straight from vLLM's engine core.

`AsyncLLM` builds several objects for every token and updates dozens of metrics on every step. This
replaces its output loop. vLLM's output processor still sees everything, so its bookkeeping and its
metrics stay right, but it is asked for no output until the end. These are internals of the
tested release.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Sequence
from typing import Any

import numpy as np
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.stats import IterationStats

from tokenway.core.sampling import Logprob
from tokenway.engines.base import EngineRequest, Step
from tokenway.engines.vllm_params import check_finish, to_logprob

logger = logging.getLogger(__name__)

_LONGEST_STEP = 64
"""Tokens. A step is parsed in one go, and many choices can get theirs at the same time."""
_METRICS_SECONDS = 0.2
"""Recording many steps in one go takes a fraction of the time of recording each as it comes."""


class Inbox:
    """One request's unread tokens, merged into few steps while the reader is behind."""

    def __init__(self, request: EngineRequest) -> None:
        self._sampling = request.sampling
        self._is_watched = request.is_watched
        self._is_awaited = True
        self._steps: deque[Step] = deque()
        self._finish: str | None = None
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self.is_done = False
        """Whether the engine has finished with the request."""

    def receive(self, output: Any) -> None:
        steps = self._steps
        if not steps or len(steps[-1].token_ids) >= _LONGEST_STEP:
            steps.append(Step([]))
        step = steps[-1]
        step.token_ids += output.new_token_ids
        if (count := self._sampling.logprobs) is not None and output.new_logprobs is not None:
            step.logprobs = _Logprobs(output.new_logprobs, count, step.logprobs)
        if (scores := output.new_prompt_logprobs_tensors) is not None:
            count, ranks = self._sampling.prompt_logprobs or 0, scores.selected_token_ranks
            step.prompt_logprobs = _Logprobs(scores, count, ranks=np.asarray(ranks))
        if output.prefill_stats is not None:
            step.cached_tokens = output.prefill_stats.num_cached_tokens
        if output.finish_reason is not None:
            self._finish, self.is_done = str(output.finish_reason), True
        if self._is_awaited or self.is_done or len(steps) > 1:
            self._is_awaited = self._is_watched
            self._wake()

    def put(self, final: Any) -> None:
        """Called by vLLM's output processor, with an error or with a last output that we have."""
        if isinstance(final, Exception):
            self._error, self.is_done = final, True
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def news(self) -> Awaitable[None] | None:
        """What to wait for before taking a step: one to come, or other requests' turns."""
        if len(self._steps) > 1:
            return asyncio.sleep(0)
        if self._steps or self._error:
            return None
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def take(self) -> Step:
        step = self._steps.popleft() if self._steps else None
        is_last = self._finish and not self._steps
        if step is None or (self._error and is_last):
            raise self._error or RuntimeError("there is nothing to take")
        if is_last:
            step.finish = check_finish(self._finish)
        return step


class _Logprobs(Sequence[Logprob]):
    """Kept as vLLM's arrays until they are read: as objects they take ten times the memory.

    Each row holds the token itself and then the likeliest ones.
    """

    def __init__(self, table: Any, count: int, earlier: Any = None, ranks: Any = None) -> None:
        self._ids: Any = np.asarray(table.logprob_token_ids)
        self._values: Any = np.asarray(table.logprobs)
        self._count = count
        self._ranks = ranks
        # The rows are as wide as any request of the batch has asked for.
        self._ids, self._values = self._ids[:, : count + 1], self._values[:, : count + 1]
        if earlier is not None:
            self._ids = np.concatenate([earlier._ids, self._ids])
            self._values = np.concatenate([earlier._values, self._values])

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, place: Any) -> Any:
        ids, values = self._ids[place].tolist(), self._values[place].tolist()
        rank = None if self._ranks is None else int(self._ranks[place])
        return to_logprob(ids[0], zip(ids, values, strict=True), self._count, rank)


class OutputLoop:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._unrecorded: list[tuple[Any, Any, int]] = []
        self.inboxes: dict[str, Inbox] = {}
        # Replacing it before it has first run. `llm.errored` goes by this task.
        llm.output_handler.cancel()
        llm.output_handler = asyncio.create_task(self._run())

    async def _run(self) -> None:
        llm = self._llm
        try:
            while True:
                batch = await llm.engine_core.get_output_async()
                if unwanted := self._process(batch):
                    await llm.engine_core.abort_requests_async(unwanted)
        except Exception as error:
            if not isinstance(error, EngineDeadError):
                logger.exception("reading vLLM's outputs failed")
            llm.output_processor.propagate_error(EngineDeadError())

    def _process(self, batch: Any) -> Any:
        llm, inboxes, outputs = self._llm, self.inboxes, batch.outputs
        for output in outputs:
            if inbox := inboxes.get(output.request_id):
                inbox.receive(output)
            if output.mm_cache_miss_hashes:
                llm.renderer.queue_mm_cache_invalidations(output.mm_cache_miss_hashes)
            # We have them; the processor would only build its own copy.
            output.new_logprobs = output.new_prompt_logprobs_tensors = None
        stats = IterationStats() if outputs and llm.collect_stats else None
        processed = llm.output_processor.process_outputs(outputs, batch.timestamp, stats)
        llm.output_processor.update_scheduler_stats(batch.scheduler_stats)
        if llm.logger_manager:
            if not self._unrecorded:
                asyncio.get_running_loop().call_later(_METRICS_SECONDS, self._record)
            self._unrecorded.append((batch.scheduler_stats, stats, batch.engine_index))
        return processed.reqs_to_abort

    def _record(self) -> None:
        steps, self._unrecorded = self._unrecorded, []
        image_cache = self._llm.renderer.stat_mm_cache()
        latest = {
            engine: scheduler_stats for scheduler_stats, _, engine in steps if scheduler_stats
        }
        for scheduler_stats, stats, engine in steps:
            if scheduler_stats is not latest.get(engine) and _only_sets_gauges(scheduler_stats):
                scheduler_stats = None
            self._llm.logger_manager.record(scheduler_stats, stats, image_cache, engine)
            image_cache = None


def _only_sets_gauges(stats: Any) -> bool:
    """True of most decoding steps, whose figures the next step overwrites."""
    return stats is None or not (
        stats.prefix_cache_stats.queries
        or stats.num_preempted_reqs
        or stats.connector_prefix_cache_stats
        or stats.kv_cache_eviction_events
        or stats.iteration_records
        or stats.spec_decoding_stats
        or stats.kv_connector_stats
        or stats.ec_connector_stats
        or stats.cudagraph_stats
        or stats.perf_stats
    )
