"""Fills a store, and keeps what the server then says of it. To record a release, run on its commit:

python -m tests.compatibility.stores tests/compatibility/COMMIT
"""

import json
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.support.gateway import Client, in_thread
from tests.support.requests import WEATHER
from tests.support.sessions import CALL, Episode, sunset
from tests.support.valkey import ValkeyServer

NAMES = ("ann", "bob", "ops")
DECADES = 1e9
LASTING = {"stored_responses_ttl": DECADES, "replay": True, "replay_ttl": DECADES}


@contextmanager
def team(store, **options):
    """Yields a client for each name. Only ops is an admin."""
    keys = [{"name": name, "key": f"sk-{name}", "admin": name == "ops"} for name in NAMES]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump({"keys": keys}, file)
        file.flush()
        with in_thread("qwen", config=Path(file.name), store=store, **LASTING | options) as server:
            clients = {name: Client(server.port, f"sk-{name}") for name in NAMES}
            for client in clients.values():
                client.engine = server.engine
            yield clients


def fill(store):
    """Returns each key's GET requests with their replies, and histories that can go on."""
    with team(store) as clients:
        replayed = Episode(clients["ann"], is_named=False).ask(*sunset("qwen"))
    with team(store, record="all", record_ttl=DECADES) as clients:
        ann, bob = clients["ann"], clients["bob"]
        loop = Episode(ann, "run-1", tools=[WEATHER]).ask(CALL, top_logprobs=2).ask(*sunset("qwen"))
        ann.http.patch(loop.prefix, json={"reward": 0.5, "metadata": {"task": "größe"}})
        Episode(bob, "run-1").ask("One", n=2)
        logged, rewarded = (Episode(bob, is_named=False).ask(text) for text in ("Two", "Three"))
        bob.http.patch(f"/sessions/{rewarded.id}", json={"reward": 1})
        first = ann.ok("/v1/responses", input="My name is Ann.")["id"]
        second = ann.ok("/v1/responses", input="And so?", previous_response_id=first)["id"]
        paths = {name: ["/sessions", "/v1/usage"] for name in NAMES}
        paths["ann"] += [f"/v1/responses/{id}" for id in (first, second, f"{second}/input_items")]
        for session in clients["ops"].http.get("/sessions").json()["data"]:
            own = f"/sessions/{session['id']}"
            calls = [f"{own}/calls/{index}" for index in range(session["call_count"])]
            paths[session["key"]] += [own, f"{own}/trajectories", *calls]
        replies = {
            name: {path: clients[name].http.get(path).raise_for_status().json() for path in own}
            for name, own in paths.items()
        }
    histories = {"loop": loop.messages, "replayed": replayed.messages, "logged": logged.messages}
    return {"replies": replies, "histories": histories, "logged": logged.id, "response": second}


def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        said = {"sqlite": fill(f"sqlite:///{scratch}/store.db")}
        shutil.copyfile(f"{scratch}/store.db", folder / "store.db")
    with ValkeyServer("--dir", str(folder)) as valkey:
        said["valkey"] = fill(valkey.start().url)
        valkey.client.save()
    (folder / "stores.json").write_text(json.dumps(said) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
