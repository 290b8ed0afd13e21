import asyncio
import hashlib

import pytest

from tests.support.deployment import Deployment, model_entry
from tests.support.gateway import NAME
from tests.support.replica import FakeReplica
from tests.support.valkey import ValkeyServer
from tokenway.store.choose import create_store


@pytest.fixture(scope="session")
def shared_replica():
    with FakeReplica("qwen", "One two three four five six seven eight nine ten") as replica:
        yield replica


@pytest.fixture
def replica(shared_replica):
    """It is fast again after the test."""
    yield shared_replica
    shared_replica.delay = 0


def start_team(folder, replica, **options):
    """One gateway with models of each kind, and a key from each source."""
    (folder / "key").write_text("# The second quarter's\nsk-secret-in-a-file\n")
    config = {
        "api_key": "sk-secret-without-a-name",
        "log_level": "debug",
        "models": [
            model_entry([NAME, "claude-*"], replica),
            model_entry("other", replica),
            model_entry(["private", "its-alias"], lora_modules={"tuned": "/adapters/tuned"}),
            model_entry("embed", runner="pooling"),
        ],
        "keys": [
            {"name": "plain", "key": "sk-secret-in-plain"},
            {"name": "by-variable", "key_env": "TEAM_KEY"},
            {"name": "by-file", "key_file": str(folder / "key")},
            {"name": "by-hash", "key_sha256": hashlib.sha256(b"sk-secret-hashed").hexdigest()},
        ],
    }
    environment = {"TEAM_KEY": "sk-secret-in-a-variable\n"}
    return Deployment(folder / "team.yaml", config | options, environment=environment)


@pytest.fixture(scope="session")
def team_in_memory(shared_replica, tmp_path_factory):
    with start_team(tmp_path_factory.mktemp("team"), shared_replica) as deployment:
        yield deployment.wait()


@pytest.fixture(scope="module")
def team(team_in_memory):
    """A file that gives this name parameters must not thereby restart the shared server."""
    return team_in_memory


@pytest.fixture(scope="module")
def team_with_file(shared_replica, tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    with start_team(folder, shared_replica, store=f"sqlite:///{folder}/store.db") as deployment:
        yield deployment.wait()


@pytest.fixture(scope="module")
def shared_valkey():
    with ValkeyServer() as server:
        yield server.start()


@pytest.fixture
def valkey(shared_valkey):
    shared_valkey.client.flushall()
    return shared_valkey


@pytest.fixture(params=["sqlite", pytest.param("valkey", marks=pytest.mark.deploy)])
def url(request, tmp_path):
    if request.param == "valkey":
        return request.getfixturevalue("valkey").url
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def connect(run):
    stores = []

    def connect(url):
        stores.append(store := create_store(url))
        run(store.open())
        return store

    yield connect
    for store in stores:
        run(store.close())
