"""The Prometheus metrics. vLLM's own join them in the default registry when it is in process."""

import os

from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)
from prometheus_client.multiprocess import MultiProcessCollector

SHARED_DIRECTORY = "PROMETHEUS_MULTIPROC_DIR"

REQUESTS = Counter("tokenway_requests_total", "Finished requests.", ["route", "status"])
IN_FLIGHT = Gauge(
    "tokenway_requests_in_flight", "POST requests being handled.", multiprocess_mode="livesum"
)
FIRST_TOKEN = Histogram(
    "tokenway_time_to_first_token_seconds",
    "From a request's arrival to a choice's first token.",
    buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180),
)
INTER_TOKEN = Histogram(
    "tokenway_inter_token_latency_seconds",
    "Between two tokens. Tokens that arrive together count once, with their average.",
    buckets=(0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 1, 5, 30),
)
PROMPT_TOKENS = Counter("tokenway_prompt_tokens_total", "Prompt tokens, cached ones included.")
CACHED_TOKENS = Counter("tokenway_cached_tokens_total", "Prompt tokens found in the prefix cache.")
OUTPUT_TOKENS = Counter("tokenway_output_tokens_total", "Output tokens, reasoning included.")
REASONING_TOKENS = Counter("tokenway_reasoning_tokens_total", "Output tokens spent on reasoning.")
MALFORMED = Counter(
    "tokenway_malformed_outputs_total", "Outputs that broke the model's format.", ["kind"]
)
ADJUSTED = Counter(
    "tokenway_adjusted_requests_total", "Requests not served exactly as written.", ["field"]
)
FAILOVERS = Counter("tokenway_failovers_total", "Generations moved to another replica.")
REPLICA_HEALTHY = Gauge(
    "tokenway_replica_healthy",
    "1 while a replica is in the rotation of every worker.",
    ["replica"],
    multiprocess_mode="livemin",
)


def forget_replica(name: str) -> None:
    REPLICA_HEALTHY.labels(name).set(0)
    if SHARED_DIRECTORY not in os.environ:  # Workers' shared files cannot drop a series.
        REPLICA_HEALTHY.remove(name)


def exposition() -> bytes:
    if SHARED_DIRECTORY not in os.environ:
        return generate_latest(REGISTRY)
    all_workers = CollectorRegistry()
    MultiProcessCollector(all_workers)  # type: ignore[no-untyped-call]
    return generate_latest(all_workers)
