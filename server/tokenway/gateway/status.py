"""What `/status` and `/metrics` tell a caller of the server and of the models that it may use."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tokenway.config.server_settings import ServerSettings
from tokenway.core import metrics
from tokenway.core.conversation import Json
from tokenway.engines.base import ReplicaState
from tokenway.formats import report
from tokenway.formats.model_format import ModelFormat
from tokenway.gateway.callers import Caller
from tokenway.gateway.catalogue import ServedModel
from tokenway.gateway.condition import Condition
from tokenway.gateway.gateway import Gateway

_IN_FLIGHT = "tokenway_requests_in_flight"
_HEALTHY = "tokenway_replica_healthy"
_FAILOVERS = "tokenway_failovers_total"
_TIMINGS = {
    "first_token_seconds": "tokenway_time_to_first_token_seconds",
    "inter_token_seconds": "tokenway_inter_token_latency_seconds",
}
_TOTALS = [
    _IN_FLIGHT,
    _FAILOVERS,
    *(n + end for n in _TIMINGS.values() for end in ("_sum", "_count")),
]
_OUT_ELSEWHERE = "Another worker has it out of rotation. The log says why."
_reports: WeakKeyDictionary[ModelFormat, Json] = WeakKeyDictionary()
"""Making one renders many conversations."""


class Running(NamedTuple):
    """A request that this worker has in hand."""

    model: str | None
    replicas: Sequence[str]


def status_of(
    gateway: Gateway,
    settings: ServerSettings,
    caller: Caller,
    running: Sequence[Running],
    condition: Condition,
) -> Json:
    """It reads every worker's metrics, so call it off the event loop."""
    totals: dict[tuple[str, str], float] = defaultdict(float)
    health: dict[str, dict[str, bool]] = defaultdict(dict)
    for sample in metrics.samples(_HEALTHY, *_TOTALS):
        model = sample.labels.get("model", "")
        if sample.name == _HEALTHY:
            health[model][sample.labels["replica"]] = bool(sample.value)
        else:
            totals[sample.name, model] += sample.value
    models = [
        {
            **_facts(model),
            "paused": condition.paused.get(model.pipeline.engine),
            **_load(model.name, totals, running),
            "replicas": _replicas(model, health[model.pipeline.settings.name], running),
        }
        for model in gateway.catalogue.visible(caller)
    ]
    key = caller.key
    return {
        "state": condition.state(models),
        "key": {"name": key.name, "admin": key.is_admin, **key.quota._asdict()},
        "needs_key": bool(gateway.callers),
        "store_up": condition.is_store_up,
        "store_problem": condition.store_problem,
        "record": settings.record,
        "workers": settings.workers,
        "requests_in_flight": int(totals[_IN_FLIGHT, ""]),
        "max_concurrent_requests": settings.max_concurrent_requests * settings.workers,
        "models": models,
    }


def _facts(served: ServedModel) -> Json:
    pipeline, model_format = served.pipeline, served.pipeline.model_format
    if model_format not in _reports:
        _reports[model_format] = {
            "detected": report.findings(model_format),
            "warnings": report.warnings(model_format),
        }
    if "encoder" in (
        detected := _reports[model_format]["detected"]
    ):  # It changes soon after the start.
        detected["encoder"] = model_format.encoder.plain.library
    return {
        "id": served.name,
        "aliases": served.names[1:],
        "root": served.root,
        "parent": pipeline.settings.name if served.adapter else None,
        "purpose": served.purpose,
        "max_model_len": pipeline.context_length,
        "strict": pipeline.settings.strict,
        "problem": pipeline.engine.problem(),
        **_reports[model_format],
    }


def _load(name: str, totals: Mapping[tuple[str, str], float], running: Sequence[Running]) -> Json:
    def mean(series: str) -> float | None:
        count = totals[f"{series}_count", name]
        return totals[f"{series}_sum", name] / count if count else None

    return {
        "running": sum(request.model == name for request in running),
        "failovers": int(totals[_FAILOVERS, name]),
        **{field: mean(series) for field, series in _TIMINGS.items()},
    }


def _replicas(
    served: ServedModel, health: Mapping[str, bool], running: Sequence[Running]
) -> list[Json]:
    """A replica's name has no user or password, and a query could hold a token."""
    latest = [r.replicas[-1] for r in running if r.replicas and r.model == served.name]

    def shown(replica: ReplicaState) -> Json:
        problem = replica.problem or (None if health.get(replica.name, True) else _OUT_ELSEWHERE)
        return {
            "url": replica.name.partition("?")[0],
            "healthy": problem is None,
            "problem": problem,
            "paused": replica.is_paused and problem is None,
            "weight_version": replica.weight_version,
            "running": latest.count(replica.name),
        }

    return list(map(shown, sorted(served.pipeline.engine.replicas(), key=lambda r: r.name)))


def metrics_for(gateway: Gateway, caller: Caller) -> bytes:
    viewer = Caller(model=caller.model) if caller.key.is_admin else caller
    # Workers' shared files cannot drop a series, so a removed model's are left out here.
    models = {"", *(model.name for model in gateway.catalogue.visible(viewer))}

    def shown_as(labels: dict[str, str]) -> dict[str, str] | None:
        if labels.get("model", "") not in models:
            return None
        if caller.key.is_admin:
            return labels
        if labels.get("model_name", "") not in models:  # As vLLM calls it.
            return None
        if labels.get("key", "") in ("", caller.name):
            return labels
        # Without named keys there can be no admin, and Prometheus still needs the totals.
        return None if gateway.callers.has_named_keys else labels | {"key": ""}

    return metrics.exposition(shown_as)
