"""All that the training asks of tokenway: one process, and four routes at one address."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx


@contextmanager
def serve(model: str, dtype: str, log: Path) -> Iterator[str]:
    """Starts tokenway on a free port of this machine, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "tokenway", "serve", model, "--served-model-name", "agent"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--store", "memory"]
    command += ["--record", "sessions", "--engine-control"]
    command += ["--engine", "transformers", "--dtype", dtype, "--max-num-seqs", "64"]
    command += ["--kv-cache-memory-bytes", "512M"]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while not is_healthy(url):
                if server.poll() is not None:
                    sys.exit(f"tokenway did not start. {log} says why.")
                time.sleep(1)
            yield url
        finally:
            server.terminate()


def is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False


class Gateway:
    def __init__(self, url: str) -> None:
        self.url = url
        self._http = httpx.Client(base_url=url, timeout=600)
        self._cursor = "0"

    def close_session(self, session: str, group: str, reward: float) -> None:
        fields = {"reward": reward, "group": group, "closed": True}
        self._send("PATCH", f"/sessions/{session}", json=fields)

    def new_trajectories(self) -> Iterator[dict]:
        """Those of the sessions that were closed since the last call."""
        while True:
            page = self._send("GET", "/sessions", params={"closed": True, "cursor": self._cursor})
            for session in page["data"]:
                yield from self._send("GET", f"/sessions/{session['id']}/trajectories")["data"]
            self._cursor = page["next_cursor"]
            if not page["has_more"]:
                return

    def load_weights(self, folder: Path, version: str) -> None:
        fields = {"path": str(folder.absolute()), "version": version}
        self._send("POST", "/v1/models/agent/weights", json=fields)

    def _send(self, method: str, path: str, **options) -> dict:
        response = self._http.request(method, path, **options)
        if response.is_error:
            raise RuntimeError(f"{method} {path}: {response.text}")
        return response.json()
