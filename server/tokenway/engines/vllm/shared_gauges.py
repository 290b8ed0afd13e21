"""Keeps vLLM's gauges right when several workers set them.

The engine sends each step's figures to one worker, and Prometheus shows the value that was set
last. A worker that is late would leave an idle engine with running requests until the next one
comes. So a value is dated by the step that it is from.
"""

from typing import Any

from vllm.v1.metrics.loggers import PrometheusStatLogger


def date_gauges_by_step(llm: Any) -> None:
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
