"""The Prometheus metrics. vLLM's own join them in the default registry when it is in process."""

import math
import os
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain
from typing import TypeVar

from prometheus_client import (
    REGISTRY,
    Counter,
    Gauge,
    Histogram,
    Metric,
    generate_latest,
)
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

M = TypeVar("M", Counter, Histogram)
View = Callable[[dict[str, str]], dict[str, str] | None]
"""From a series' labels to those that it is shown with, or to None if it is left out."""

SHARED_DIRECTORY = "PROMETHEUS_MULTIPROC_DIR"

_PER_CALLER = ["model", "key"]

REQUESTS = Counter(
    "tokenway_requests_total", "Finished requests.", ["route", "status", *_PER_CALLER]
)
IN_FLIGHT = Gauge(
    "tokenway_requests_in_flight", "POST requests being handled.", multiprocess_mode="livesum"
)
FIRST_TOKEN = Histogram(
    "tokenway_time_to_first_token_seconds",
    "From a request's arrival to a choice's first token.",
    ["model"],
    buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180),
)
INTER_TOKEN = Histogram(
    "tokenway_inter_token_latency_seconds",
    "Between two tokens. Tokens that arrive together count once, with their average.",
    ["model"],
    buckets=(0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 1, 5, 30),
)
PROMPT_TOKENS = Counter(
    "tokenway_prompt_tokens_total", "Prompt tokens, cached ones included.", _PER_CALLER
)
CACHED_TOKENS = Counter(
    "tokenway_cached_tokens_total", "Prompt tokens found in the prefix cache.", _PER_CALLER
)
OUTPUT_TOKENS = Counter(
    "tokenway_output_tokens_total", "Output tokens, reasoning included.", _PER_CALLER
)
REASONING_TOKENS = Counter(
    "tokenway_reasoning_tokens_total", "Output tokens spent on reasoning.", _PER_CALLER
)
TOKENS = (PROMPT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS, REASONING_TOKENS)
MALFORMED = Counter(
    "tokenway_malformed_outputs_total", "Outputs that broke the model's format.", ["kind", "model"]
)
ADJUSTED = Counter(
    "tokenway_adjusted_requests_total",
    "Requests not served exactly as written.",
    ["field", "model"],
)
FAILOVERS = Counter("tokenway_failovers_total", "Generations moved to another replica.", ["model"])
STORE_REFUSALS = Counter(
    "tokenway_store_refusals_total",
    "What was not kept, since the key's share of the store or the store itself is full.",
    ["kind", "key"],
)
ROLLED_OVER = Counter(
    "tokenway_rolled_over_sessions_total",
    "Sessions that --record all had logged unasked, and that made way for newer ones.",
)
RELOADS = Counter(
    "tokenway_reloads_total", "Readings of the configuration after the start.", ["result"]
)


def _in_every_worker(name: str, description: str, *labels: str) -> Gauge:
    return Gauge(name, description, labels, multiprocess_mode="livemin")


REPLICA_HEALTHY = _in_every_worker(
    "tokenway_replica_healthy",
    "1 while a replica is in the rotation of every worker.",
    "replica",
    "model",
)
MODEL_AVAILABLE = _in_every_worker(
    "tokenway_model_available", "1 while every worker can serve a model.", "model"
)
STORE_UP = _in_every_worker(
    "tokenway_store_up",
    "1 while every worker reaches the store. At 0, quotas apply per process.",
    "kind",
)

_retained: list[Collector] = []


def start_series(model: str) -> None:
    """So that a query finds zeros, not nothing, before a model's first request."""
    for counter in TOKENS:
        counter.labels(model, "")
    for metric in (FIRST_TOKEN, INTER_TOKEN, FAILOVERS):
        metric.labels(model)


def start_key_series(key: str) -> None:
    """An alert on an increase would miss a series that starts at 1."""
    for kind in ("session", "response"):
        STORE_REFUSALS.labels(kind, key)


@lru_cache(4096)
def series(metric: M, *labels: object) -> M:
    """As `labels`, which takes several times as long. It is for series that are never removed."""
    return metric.labels(*labels)


def forget(gauge: Gauge, *labels: str) -> None:
    if SHARED_DIRECTORY in os.environ:  # Workers' shared files cannot drop a series.
        gauge.labels(*labels).set(math.nan)
    else:
        gauge.remove(*labels)


def retain(prefix: str) -> None:
    """Takes metrics out of the default registry, where vLLM's next engine would remove them."""
    for collector, names in list(REGISTRY._collector_to_names.items()):
        if any(name.startswith(prefix) for name in names):
            REGISTRY.unregister(collector)
            _retained.append(collector)


class _Selection(Collector):
    def __init__(self, view: View) -> None:
        self._view = view

    def collect(self) -> Iterable[Metric]:
        sources: list[Collector] = [REGISTRY, *_retained]
        if SHARED_DIRECTORY in os.environ:
            sources = [MultiProcessCollector(None)]  # type: ignore[no-untyped-call]
        families: dict[str, Metric] = {}
        for family in chain.from_iterable(source.collect() for source in sources):
            samples, family.samples = family.samples, []
            families.setdefault(family.name, family).samples += self._shown(samples)
        return families.values()

    def _shown(self, samples: Iterable[Sample]) -> Iterable[Sample]:
        """Series that the view gives the same labels become one."""
        shown: dict[object, Sample] = {}
        for sample in samples:
            if (labels := self._view(sample.labels)) is None or math.isnan(sample.value):
                continue
            series, value = (sample.name, frozenset(labels.items())), sample.value
            if like := shown.get(series):
                is_time = sample.name.endswith("_created")
                value = min(value, like.value) if is_time else value + like.value
            shown[series] = sample._replace(labels=labels, value=value)
        return shown.values()


def samples(*names: str) -> list[Sample]:
    """The series of these names, over all workers."""
    families = _Selection(lambda labels: labels).collect()
    return [sample for family in families for sample in family.samples if sample.name in names]


def exposition(view: View) -> bytes:
    return generate_latest(_Selection(view))
