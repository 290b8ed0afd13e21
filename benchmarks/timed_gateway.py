"""The `tokenway` command, with a timer around each stage of a request."""

import os
import threading
import time
from collections.abc import Callable
from pkgutil import resolve_name

import numpy as np

STAGES = {
    "reading HTTP": ["http.connection:LimitedConnection.data_received"],
    "parsing JSON": ["http.request:decode_json"],
    "limits and validation": ["gateway.prepare:validate"],
    "converting to a task": ["gateway.prepare:_convert"],
    "guarding typed text": ["tokens.guard:Guard.conversation"],
    "rendering": ["formats.model_format:ModelFormat.write_guarded"],
    "splitting and tokenising": ["formats.model_format:ModelFormat.encode"],
    "checks, sampling and parsers' set-up": ["gateway.prepare:Prepared.writer"],
    "JSON to and from the replica": [
        "engines.replicas.vllm.dialect:request_body",
        "engines.replicas.http:Socket.data_received",
    ],
    "parsing the output": ["pipeline.choice:Choice._read"],
    "usage, metrics and the log": [
        "gateway.meter:Meter.count",
        "http.middleware:RequestMiddleware._record",
    ],
}
TOTALS = "STAGE_TOTALS"
"""The variable that names a file, in which the gateway adds up each stage's seconds."""


def main() -> None:
    totals = memoryview(np.memmap(os.environ[TOTALS], np.float64))
    inner = threading.local()

    def timed(place: int, function: Callable) -> Callable:
        def run(*arguments, **options):
            outer, inner.seconds = getattr(inner, "seconds", 0.0), 0.0
            start = time.thread_time()
            try:
                return function(*arguments, **options)
            finally:
                spent = time.thread_time() - start
                totals[place] += spent - inner.seconds
                inner.seconds = outer + spent

        return run

    for place, names in enumerate(STAGES.values()):
        for name in names:
            module, _, path = name.partition(":")
            owner_path, _, attribute = path.rpartition(".")
            owner = resolve_name(f"tokenway.{module}:{owner_path}")
            setattr(owner, attribute, timed(place, getattr(owner, attribute)))
    resolve_name("tokenway.cli.main:main")()


if __name__ == "__main__":
    main()
