"""What `docker-compose config` makes of the Compose file."""

import re

import pytest
import yaml

from tests.deploy.tools import CHART, COMPOSE, attempt, services, stages
from tests.support.models import SMOL
from tokenway.cli.main import parse_arguments, sources_of
from tokenway.config.layers import MODEL_FIELDS, SERVER_FIELDS

pytestmark = pytest.mark.deploy


def config_of(service, monkeypatch):
    """What tokenway would read in that container."""
    stage = stages()[service["build"]["target"]]
    (folder,) = (each["source"] for each in service["volumes"] if each["target"] == "/config")
    for variable, value in (stage.environment | service["environment"]).items():
        if variable.startswith("TOKENWAY_"):
            name = variable.removeprefix("TOKENWAY_").lower()
            assert name in MODEL_FIELDS | SERVER_FIELDS | {"config"}
            monkeypatch.setenv(variable, re.sub("^/config", folder, value or ""))
    return sources_of(parse_arguments(stage.entrypoint[1:] + service["command"])).load()


@pytest.mark.parametrize(("name", "engine"), [("gpu", "vllm"), ("gateway", "remote")])
def test_each_service_gets_settings_that_tokenway_accepts(name, engine, monkeypatch):
    given = {"TOKENWAY_MODEL": SMOL, "TOKENWAY_API_KEY": "a,b", "TOKENWAY_UPSTREAM": "http://vllm"}
    service = services(**given, GPUS="2")[name]
    config = config_of(service, monkeypatch)
    (model,), server = config.models, config.server
    assert (model.model, model.engine, len(config.keys)) == (SMOL, engine, 2)
    assert bool(model.upstream) == (engine == "remote")
    assert model.engine_args == (["--tensor-parallel-size=2"] if engine == "vllm" else [])
    assert [(p["host_ip"], p["target"]) for p in service["ports"]] == [("127.0.0.1", server.port)]
    minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", service["stop_grace_period"]).groups()
    assert 60 * int(minutes) + int(seconds) > server.drain_timeout


def test_a_folder_gives_models_and_keys_and_valkey_gets_the_stores_password(tmp_path, monkeypatch):
    models = [{"model": "org/a", "engine": "vllm"}, {"model": "org/b", "upstream": "http://vllm"}]
    (tmp_path / "config.yaml").write_text(
        yaml.safe_dump({"models": models, "keys": [{"name": "web", "key": "sk-web"}]})
    )
    store = {"TOKENWAY_STORE": "valkey://valkey:6379/0", "TOKENWAY_STORE_PASSWORD": "a b"}
    found = services(CONFIG_DIR=str(tmp_path), **store)
    config, valkey = config_of(found["gpu"], monkeypatch), found["valkey"]
    assert [(m.engine, m.engine_args) for m in config.models] == [("vllm", []), ("auto", [])]
    assert [key.name for key in config.keys] == ["web"]
    assert config.server.store.get_secret_value() == "valkey://:a%20b@valkey:6379/0"
    assert valkey["command"][-2:] == ["--requirepass", "a b"]
    assert "ports" not in valkey
    assert valkey["image"] == yaml.safe_load((CHART / "values.yaml").read_text())["valkey"]["image"]


@pytest.mark.parametrize("name", ["gpu", "gateway"])
def test_recording_is_off_unless_a_variable_turns_it_on(name, monkeypatch):
    given = {"TOKENWAY_MODEL": SMOL, "TOKENWAY_UPSTREAM": "http://vllm"}
    assert config_of(services(**given)[name], monkeypatch).server.record == "off"
    given |= {"TOKENWAY_RECORD": "all", "TOKENWAY_RECORD_BYTES": "2G", "TOKENWAY_RECORD_TTL": "60"}
    server = config_of(services(**given)[name], monkeypatch).server
    assert (server.record, server.record_bytes, server.record_ttl) == ("all", 2 << 30, 60)


@pytest.mark.parametrize("name", ["gpu", "gateway"])
def test_the_default_store_is_on_a_named_volume_of_its_own(name):
    service = services(TOKENWAY_MODEL=SMOL)[name]
    place = stages()[name].environment["XDG_STATE_HOME"]
    (volume,) = (each for each in service["volumes"] if each["target"] == place)
    assert (volume["type"], volume["source"], volume.get("read_only")) == ("volume", "state", None)


def test_only_tokenway_shares_a_network_with_valkey_and_only_the_gateway_with_replicas():
    found = services(TOKENWAY_MODEL=SMOL)
    assert {name: set(service["networks"]) for name, service in found.items()} == {
        "gpu": {"default", "store"},
        "gateway": {"default", "store", "replicas"},
        "sglang": {"replicas"},
        "valkey": {"store"},
    }


def test_it_asks_for_a_model_or_a_folder():
    result = attempt("docker-compose", *COMPOSE, environment={"TOKENWAY_MODEL": ""})
    assert result.returncode
    assert re.search("CONFIG_DIR.*TOKENWAY_MODEL", result.stderr)
