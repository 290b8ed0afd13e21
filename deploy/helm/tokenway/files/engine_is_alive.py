"""A vLLM replica's liveness probe: python3 engine_is_alive.py PORT SECONDS.

vLLM's /health only reads a flag, and /health_generate also fails during a pause. This fails if the
engine neither answers within SECONDS nor loads anything meanwhile. It runs in vLLM's own image.
"""

import json
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil

# More than the requests that still reach a hung engine, and less than the slowest load of weights.
LOADING_BYTES_PER_SECOND = 512 * 1024
PAGE_BYTES = 4096


def get(port: int, path: str, seconds: float) -> tuple[int, bytes]:
    with closing(HTTPConnection("127.0.0.1", port, timeout=seconds)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()


def engine_processes(port: int) -> set[psutil.Process]:
    """The engine cores and their workers. A frontend reads requests even when they hang."""
    found = set()
    for server in psutil.process_iter(["cmdline"]):
        if f"--port={port}" in (server.info["cmdline"] or []):
            for child in server.children(recursive=True):
                with suppress(psutil.Error):
                    if "EngineCore" in "".join(child.cmdline()):
                        found.update([child, *child.children(recursive=True)])
    return found


def bytes_loaded(processes: set[psutil.Process]) -> int:
    """Weights that are mapped from a file, or come over a socket, are read by no call.

    They show as page faults, and as resident memory, since one fault may map megabytes.
    """
    total = 0
    for process in processes:
        with suppress(psutil.Error, OSError):
            fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
            minor_faults, major_faults = int(fields[7]), int(fields[9])
            total += (minor_faults + major_faults) * PAGE_BYTES + process.memory_info().rss
            counters = process.io_counters()
            total += max(counters.read_bytes, counters.read_chars)
    return total


def fault(port: int, seconds: float) -> str | None:
    engine = engine_processes(port)
    before = bytes_loaded(engine)
    # The engine answers between two steps, so it does during a long prefill.
    status, body = get(port, f"/health_generate?timeout_s={seconds}", seconds + 2)
    if status == 404:  # An older vLLM.
        status, _ = get(port, "/health", 2)
        return None if status == 200 else f"/health gave {status}."
    if status == 200:
        return None
    reason = json.loads(body).get("reason")
    # Both are the engine's own answers. It serves on after a trial forward pass has failed.
    if reason in ("sleeping", "probe_failed"):
        return None
    is_loading = bytes_loaded(engine) - before > LOADING_BYTES_PER_SECOND * seconds
    if reason == "probe_timeout" and is_loading:
        return None
    return f"/health_generate gave {status}: {body.decode(errors='replace')}"


if __name__ == "__main__":
    try:
        sys.exit(fault(int(sys.argv[1]), float(sys.argv[2])))
    except OSError as error:
        sys.exit(f"The server does not answer: {error}")
