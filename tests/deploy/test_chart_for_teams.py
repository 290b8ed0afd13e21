"""What the chart renders for many models, named keys and Valkey."""

import json

import pytest
import yaml

from tests.deploy.kubelet import secret_value
from tests.deploy.tools import TEAM, VARIANTS, of_kind, pod_of, refusal, render
from tests.support.models import ROOT
from tokenway.config.keys import digest_of

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def team():
    return render(**TEAM)


def test_each_model_has_its_own_replicas_or_its_upstream_and_only_its_own_key(team, config_in):
    inner = secret_value(team, {"name": "tokenway", "key": "upstream-key"})
    models = config_in(team, "gateway").models
    keys = [m.upstream_api_key and m.upstream_api_key.get_secret_value() for m in models]
    assert keys == [inner, inner, "sk-lab", None]
    own = ["tokenway-vllm-qwen3-8b", "tokenway-vllm-embed"]
    hosts = [f"{name}.default.svc" for name in own] + ["theirs", "open"]
    assert [url.host for model in models for url in model.upstream] == hosts
    assert [team["Service", name]["spec"]["clusterIP"] for name in own] == ["None", "None"]
    assert of_kind(team, "Deployment").keys() == {*own, "tokenway-gateway", "tokenway-valkey"}
    coder = models[0]
    assert (coder.names, coder.max_model_len) == (["coder", "claude-*"], 1048576)
    assert (coder.override_generation_config.temperature, coder.lora_modules) == (0.2, [])


def test_replicas_get_the_shared_values_and_their_models_own(team):
    (spec, coder), (_, embedder) = pod_of(team, "vllm-qwen3-8b"), pod_of(team, "vllm-embed")
    assert coder["args"][:3] == ["Qwen/Qwen3-8B", "--revision=main", "--max-model-len=1048576"]
    assert " ".join(coder["args"]).endswith(
        "--tensor-parallel-size=2 --enable-lora --lora-modules sql=/cache/sql "
        "--gpu-memory-utilization 0.8 --max-lora-rank 64"
    )
    assert " ".join(embedder["args"]).endswith("=1 --runner=pooling --gpu-memory-utilization 0.8")
    assert [each["resources"]["limits"]["nvidia.com/gpu"] for each in (coder, embedder)] == [2, 1]
    assert spec["nodeSelector"] == {"pool": "a"}
    assert "config" not in [volume["name"] for volume in spec["volumes"]]
    assert list(of_kind(team, "HorizontalPodAutoscaler")) == ["tokenway-vllm-qwen3-8b"]
    assert team["Deployment", "tokenway-vllm-embed"]["spec"]["replicas"] == 0


@pytest.mark.parametrize("adapters", [["a=org/a", "b=org/b"], "a=org/a,b=org/b"])
def test_adapters_reach_the_replicas_in_the_files_other_spellings(adapters):
    _, replica = pod_of(render(models=[{"model": "org/m", "lora_modules": adapters}]), "vllm-m")
    assert replica["args"][-3:] == ["--lora-modules", "a=org/a", "b=org/b"]


def test_gateways_mount_the_claim_only_when_they_read_from_it(team):
    def has_claim(objects):
        return "persistentVolumeClaim" in pod_of(objects, "gateway")[0]["volumes"][0]

    assert not has_claim(team)
    assert has_claim(render(models=[{"model": "/cache/mine"}], cache={"existingClaim": "models"}))


def test_keys_reach_the_gateway_and_appear_only_in_the_secret(team, config_in):
    ops, web, hashed = config_in(team, "gateway").keys
    assert (ops.is_admin, ops.digest, hashed.digest) == (True, digest_of(b"sk-ops"), "ab" * 32)
    assert (web.models, web.quota.tokens_per_day) == (("coder",), 50000001)
    others = json.dumps([each for each in team.values() if each["kind"] != "Secret"])
    for key in team["Secret", "tokenway"]["data"]:
        assert secret_value(team, {"name": "tokenway", "key": key}) not in others
    (endpoint,) = team["ServiceMonitor", "tokenway-gateway"]["spec"]["endpoints"]
    assert secret_value(team, endpoint["authorization"]["credentials"]) == "sk-ops"


def test_beside_named_keys_prometheus_scrapes_as_an_admin_and_not_with_an_unnamed_key():
    secret = TEAM["secret"] | {"apiKeys": ["unnamed"]}
    objects = render(**TEAM | {"secret": secret, "serviceMonitor": {"enabled": True}})
    (endpoint,) = objects["ServiceMonitor", "tokenway-gateway"]["spec"]["endpoints"]
    assert secret_value(objects, endpoint["authorization"]["credentials"]) == "sk-ops"


def test_one_gpu_pod_takes_keys_of_both_kinds_and_a_valkey_of_ones_own(config_in):
    secret = {"apiKeys": ["old"], "keys": {"web": 12345678}, "valkeyPassword": "p/w"}
    objects = render(keys=[{"name": "web"}], secret=secret, valkey={"url": "valkeys://app@db:1/2"})
    config = config_in(objects, "gpu")
    assert [key.digest for key in config.keys] == [digest_of(b"old"), digest_of(b"12345678")]
    assert config.server.store.get_secret_value() == "valkeys://app:p%2Fw@db:1/2"
    assert list(of_kind(objects, "Deployment")) == ["tokenway-gpu"]


@pytest.mark.parametrize(
    ("values", "component"),
    [(TEAM, "gateway"), ({"valkey": {"url": "valkey://db"}}, "gpu"), ({}, "gpu")],
)
def test_recording_is_turned_on_where_requests_arrive(config_in, values, component):
    objects = render(**values, record={"mode": "all", "bytes": 1 << 20, "ttl": 60})
    server = config_in(objects, component).server
    assert (server.record, server.record_bytes, server.record_ttl) == ("all", 1 << 20, 60)
    assert json.dumps(list(objects.values())).count("--record=") == 1
    assert "--record" not in json.dumps(list(render(**values, record={"mode": False}).values()))


def test_an_existing_secret_can_hold_named_keys_alone():
    objects = render(**VARIANTS["gpu-with-keys"])
    assert not of_kind(objects, "Secret")
    volumes = {volume["name"]: volume for volume in pod_of(objects, "gpu")[0]["volumes"]}
    assert "keys" not in volumes
    assert {"secret": {"name": "mine"}} in volumes["config"]["projected"]["sources"]


def test_a_new_password_for_valkey_rolls_it_and_the_gateways_but_no_replica(team):
    changed = render(**TEAM | {"secret": TEAM["secret"] | {"valkeyPassword": "new"}})
    rolled = [
        name
        for name, old in of_kind(team, "Deployment").items()
        if old != changed[old["kind"], name]
    ]
    assert sorted(rolled) == ["tokenway-gateway", "tokenway-valkey"]


def test_the_example_in_the_docs_renders_a_file_that_tokenway_accepts(config_in):
    page = (ROOT / "docs/deployment.md").read_text(encoding="utf-8")
    values = yaml.safe_load(page.partition("```yaml\n")[2].partition("```")[0])
    config = config_in(render(**values, secret=TEAM["secret"]), "gateway")
    assert [model.name for model in config.models] == ["coder", "embed", "openai/gpt-oss-20b"]


def entry(**fields):
    return {"models": [{"model": "org/m", **fields}]}


WEB = {"keys": [{"name": "web"}], "secret": {"keys": {"web": "sk"}}}
MONITORED = {"serviceMonitor": {"enabled": True}}


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        (entry() | {"maxModelLen": 8}, "in an entry, as max_model_len"),
        ({"models": ["org/m"]}, "needs a model"),
        (entry(servedModelName="a"), "write served_model_name"),
        (entry(engine="transformers"), "leave out engine"),
        (entry(upstream="http://a", upstream_api_key="sk"), "must not go into a ConfigMap"),
        (entry(upstream="http://a", lora_modules={"a": "b"}), "no replicas here"),
        (entry(upstreamKeyName="lab"), "but no upstream"),
        (entry(upstream="http://a", upstreamKeyName="lab"), "Set secret.upstreamKeys.lab"),
        ({"models": [{"model": "a/m"}, {"model": "b/M"}]}, "Give one of them a name"),
        ({"keys": ["sk"]}, "needs a name"),
        ({"keys": [{"name": "web", "key": "sk"}]}, "must not go into a ConfigMap"),
        ({"keys": [{"name": "web"}]}, "Set secret.keys.web"),
        ({"keys": [{"name": "a team"}]}, "cannot hold the name"),
        (WEB | {"keys": []}, "Nothing uses secret.keys.web"),
        (WEB | MONITORED, "an admin among keys"),
        (WEB | MONITORED | {"secret": WEB["secret"] | {"apiKeys": ["a"]}}, "an admin among keys"),
        (WEB | {"serviceMonitor": {"enabled": True, "keyName": "web"}}, "an admin among keys"),
        ({"secret": {"existing": "mine", "existingHasApiKeys": False}}, "anyone would be served"),
        ({"valkey": {"url": "valkey://:pw@db"}}, "must not hold the password"),
        ({"valkey": {"url": "valkey://db", "enabled": True}}, "not both"),
        ({"record": {"mode": True}}, "off, sessions or all"),
        ({"record": "sessions"}, "Set record.mode"),
    ],
)
def test_wrong_values_are_refused_with_advice(values, advice):
    assert advice in refusal(values)
