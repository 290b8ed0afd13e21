"""One OpenTelemetry span per request."""

from collections.abc import Iterable
from typing import Any

from tokenway.core.errors import SetupError

_ATTRIBUTES = {
    "method": "http.request.method",
    "route": "http.route",
    "status": "http.response.status_code",
    "error": "error.type",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
}


class Tracing:
    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise SetupError("--otlp-endpoint needs tokenway's `otel` extra.") from None
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._provider = TracerProvider(resource=Resource.create({"service.name": "tokenway"}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("tokenway")

    def record(
        self,
        headers: Iterable[tuple[bytes, bytes]],
        start_ns: int,
        request_id: str,
        facts: dict[str, Any],
    ) -> None:
        from opentelemetry import propagate, trace

        parent = propagate.extract({k.decode("latin-1"): v.decode("latin-1") for k, v in headers})
        attributes = {name: facts[key] for key, name in _ATTRIBUTES.items() if key in facts}
        span = self._tracer.start_span(
            f"{facts['method']} {facts['route']}",
            parent,
            trace.SpanKind.SERVER,
            {**attributes, "tokenway.request_id": request_id},
            start_time=start_ns,
        )
        if facts["status"] >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
