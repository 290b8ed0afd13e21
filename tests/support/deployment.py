"""A gateway process whose file a test edits, as its operator would."""

import json
import signal
from contextlib import contextmanager
from copy import deepcopy
from itertools import count

import yaml

from tests.support import models
from tests.support.gateway import NAME, Client, serve_config, wait_for
from tests.support.requests import user

ADMIN = {"name": "ops", "key": "sk-secret-of-ops", "admin": True}
PATIENCE = 60
_numbers = count()


def model_entry(name=NAME, replica=None, **fields):
    engine = {"upstream": [replica.url]} if replica else {"engine": "none"}
    return {"model": models.folder("qwen"), "served_model_name": name, **engine, **fields}


def new_key(**fields):
    """An entry whose name has no counts yet."""
    name = f"team-{next(_numbers)}"
    return {"name": name, "key": f"sk-secret-of-{name}", **fields}


def usage_of(client, **period):
    """By the key's name and the model's."""
    rows = client.http.get("/v1/usage", params=period).raise_for_status().json()["data"]
    return {(row.pop("key"), row.pop("model")): row for row in rows}


@contextmanager
def open_stream(client, **body):
    """Yields the lines of a chat stream that has begun. Leaving the block aborts it."""
    body = {"model": NAME, "messages": [user("Hi")], **body}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with client.http.stream("POST", "/v1/chat/completions", json=body) as response:
        assert response.status_code == 200
        yield response.iter_lines()


class Deployment:
    """Call `wait()` on it. The key `ADMIN` is added to those of `config`."""

    def __init__(self, path, config, *flags, environment=None):
        self.path = path
        self.config = deepcopy(config) | {"keys": [ADMIN, *config.get("keys", ())]}
        self.workers = config.get("workers", 1)
        self.process = serve_config(path, self.config, *flags, environment=environment)
        self._clients = []
        self.admin = self.client(ADMIN)

    def wait(self):
        self.process.wait("/live")
        wait_for(lambda: len(self.process.listeners()) == self.workers, PATIENCE)
        return self

    def client(self, entry):
        """With several workers it connects anew for each request, which any of them may get."""
        self._clients.append(client := Client(self.process.client.port, entry["key"]))
        client.name = entry["name"]
        if self.workers > 1:
            client.http.headers["connection"] = "close"
        return client

    def add_key(self, entry):
        self.reload(keys=[*self.config["keys"], entry])
        return self.client(entry)

    def logged(self, message="", **fields):
        """The entries of the log whose message starts so, and that have these fields."""
        entries = map(json.loads, self.process.log.split("\n")[:-1])
        return [
            entry
            for entry in entries
            if entry["message"].startswith(message) and fields.items() <= entry.items()
        ]

    @contextmanager
    def until_logged(self, message):
        """After the block, waits until every worker has logged that once more."""
        before = len(self.logged(message))
        yield
        wait_for(lambda: len(self.logged(message)) >= before + self.workers, PATIENCE)

    def write(self, text=None):
        """In one step, so that no reload finds half a file."""
        draft = self.path.with_suffix(".draft")
        draft.write_text(yaml.safe_dump(self.config) if text is None else text)
        draft.replace(self.path)

    def hang_up(self):
        self.process.popen.send_signal(signal.SIGHUP)

    def reload(self, **changes):
        self.config |= changes
        with self.until_logged("reloaded"):
            self.write()
            if self.workers == 1:  # One of several might see the file first, and reload twice.
                self.hang_up()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.__exit__()
        for client in self._clients:
            client.http.close()
