"""vLLM's own metrics: recorded cheaply, and kept right when several workers set them."""

import asyncio
from typing import Any

from vllm.v1.metrics.loggers import PrometheusStatLogger

_SECONDS = 0.2


class Statistics:
    """Records the metrics of many engine steps in one go, which takes a fraction of the time."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._steps: list[tuple[Any, Any, int]] = []

    def add(self, scheduler_stats: Any, iteration_stats: Any, engine: int) -> None:
        if not self._steps:
            asyncio.get_running_loop().call_later(_SECONDS, self._record)
        self._steps.append((scheduler_stats, iteration_stats, engine))

    def _record(self) -> None:
        steps, self._steps = self._steps, []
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


def date_gauges_by_step(llm: Any) -> None:
    """The engine sends each step's figures to one worker, and Prometheus shows the last set.

    A worker that is late would leave an idle engine with running requests until the next one
    comes. So a value is dated by the step that it is from.
    """
    decode = llm.engine_core.decoder.decode
    latest: dict[int, float] = {}  # When each engine made the last figures that this worker got.

    def decode_and_note(frames: Any) -> Any:
        batch = decode(frames)
        if batch.scheduler_stats:
            latest[batch.engine_index] = batch.timestamp
        return batch

    llm.engine_core.decoder.decode = decode_and_note
    for logger in llm.logger_manager.stat_loggers if llm.logger_manager else ():
        if isinstance(logger, PrometheusStatLogger):
            _date_after_recording(logger, latest)


def _date_after_recording(logger: Any, latest: dict[int, float]) -> None:
    record = logger.record
    gauges = [
        logger.gauge_scheduler_running,
        logger.gauge_scheduler_waiting,
        logger.gauge_kv_cache_usage,
        *logger.gauge_waiting_by_reason.values(),
    ]

    def record_and_date(stats: Any, *others: Any, engine_idx: int = 0, **options: Any) -> None:
        record(stats, *others, engine_idx=engine_idx, **options)
        for by_engine in gauges if stats else ():
            value = by_engine[engine_idx]._value
            value.set(value.get(), timestamp=latest[engine_idx])

    logger.record = record_and_date
