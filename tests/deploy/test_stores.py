"""Where the chart and the Compose file put the store, and how large it may grow."""

import pytest
import valkey

from tests.deploy.tools import SHARED_STORE, of_kind, pod_of, refusal, render, services, tool
from tests.support.gateway import Process, free_port, wait_for
from tokenway.config.server_settings import ServerSettings

pytestmark = pytest.mark.deploy

MIB, GIB = 1 << 20, 1 << 30
GATEWAYS = {"gateway": {"enabled": True}}
MODELS = {"models": [{"model": "org/m"}]}
RECORDING = {"record": {"mode": "sessions"}}


def state_volume(objects, component):
    """The volume under the default store's place."""
    spec, container = pod_of(objects, component)
    (place,) = (each["value"] for each in container["env"] if each["name"] == "XDG_STATE_HOME")
    (mount,) = (each for each in container["volumeMounts"] if each["mountPath"] == place)
    assert not mount.get("readOnly")
    (volume,) = (each for each in spec["volumes"] if each["name"] == mount["name"])
    return volume


@pytest.mark.parametrize(
    ("values", "component"),
    [({}, "gpu"), ({"state": None}, "gpu"), (GATEWAYS, "gateway"), (MODELS, "gateway")],
)
def test_without_a_valkey_one_pod_at_a_time_has_the_store_on_a_claim(values, component):
    objects = render(**values)
    deployment = objects["Deployment", f"tokenway-{component}"]["spec"]
    assert (deployment["replicas"], deployment["strategy"]) == (1, {"type": "Recreate"})
    claim = state_volume(objects, component)["persistentVolumeClaim"]["claimName"]
    assert list(of_kind(objects, "PersistentVolumeClaim")) == [claim]


def test_the_claim_can_be_ones_own_or_be_left_out():
    own, none = render(state={"existingClaim": "mine"}), render(state={"storage": ""})
    assert state_volume(own, "gpu")["persistentVolumeClaim"] == {"claimName": "mine"}
    assert state_volume(none, "gpu")["emptyDir"] == {}
    assert not of_kind(own | none, "PersistentVolumeClaim")


def test_an_affinity_of_ones_own_is_kept():
    term = {"labelSelector": {"matchLabels": {"app": "other"}}, "topologyKey": "zone"}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    own = {"podAffinity": {required: [term]}, "podAntiAffinity": {required: [term]}}
    affinity = pod_of(render(gpu={"affinity": own}), "gpu")[0]["affinity"]
    first, _ = affinity["podAntiAffinity"][required]
    assert (affinity["podAffinity"], first) == (own["podAffinity"], term)


SEVERAL = [
    ({"gateway": {"enabled": True, "replicas": 2}}, "gateway.replicas=1"),
    (MODELS | {"gateway": {"replicas": 3}}, "gateway.replicas=1"),
    (MODELS | {"gateway": {"autoscaling": {"enabled": True}}}, "gateway.autoscaling.enabled=false"),
    ({"gpu": {"replicas": 2}}, "gpu.replicas=1"),
    ({"gpu": {"autoscaling": {"enabled": True}}}, "gpu.autoscaling.enabled=false"),
    ({"gpu": {"rollingUpdate": {"maxSurge": "25%"}}}, "gpu.rollingUpdate.maxSurge=0"),
]


@pytest.mark.parametrize(("values", "other_way"), SEVERAL)
def test_several_pods_that_take_requests_need_a_shared_store(values, other_way):
    assert f"Set valkey.enabled=true or valkey.url, or else {other_way}" in refusal(values)
    assert not of_kind(render(**values | SHARED_STORE), "PersistentVolumeClaim")


def variable(**source):
    return {"env": [{"name": "TOKENWAY_STORE", **source}]}


@pytest.mark.parametrize(
    "store",
    [
        {"valkey": {"enabled": True}},
        {"args": ["--store", "rediss://db"]},
        variable(value="valkey://db"),
        variable(valueFrom={"secretKeyRef": {"name": "mine", "key": "store"}}),
    ],
)
def test_with_a_shared_store_two_gateways_roll_one_by_one(store):
    objects = render(**GATEWAYS | store)
    deployment = objects["Deployment", "tokenway-gateway"]["spec"]
    assert (deployment["replicas"], deployment["strategy"]["type"]) == (2, "RollingUpdate")
    assert "affinity" not in deployment["template"]["spec"]


@pytest.mark.parametrize(
    "store", [SHARED_STORE | {"args": ["--store=memory"]}, variable(value="sqlite:////cache/a.db")]
)
def test_a_store_of_one_pod_does_not_pass_for_a_shared_one(store):
    assert "needs a shared store" in refusal({"gpu": {"replicas": 2}} | store)


@pytest.mark.parametrize(
    ("values", "responses", "sessions"),
    [
        ({}, 8 * GIB, 32 * GIB),
        ({"state": {"storage": "10G"}}, 1.6e9, 6.4e9),
        (
            {"state": {"storage": "12.5Gi"}, "record": {"mode": "all", "bytes": "8G"}},
            2 * GIB,
            8 * GIB,
        ),
        ({"valkey": {"enabled": True}}, 64 * MIB, 256 * MIB),
        ({"valkey": {"enabled": True, "storage": "1Ti"}}, 256 * MIB, GIB),
    ],
)
def test_the_limits_follow_the_volume(config_in, values, responses, sessions):
    server = config_in(render(**RECORDING | values), "gpu").server
    assert (server.stored_responses_bytes, server.record_bytes) == (responses, sessions)


def test_the_chart_sets_no_time_for_sessions(config_in):
    assert config_in(render(**RECORDING), "gpu").server.record_ttl == ServerSettings().record_ttl


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"record": {"mode": "all", "bytes": "33G"}}, "Raise state.storage"),
        (
            {"record": {"mode": "all", "bytes": GIB}, "valkey": {"enabled": True}},
            "Raise valkey.storage",
        ),
        ({"record": {"mode": "all", "bytes": "1Gi"}}, "a size such as 32G"),
        ({"state": {"storage": "50GB"}}, "a size such as 50Gi"),
        ({"state": {"storage": "", "existingClaim": "mine"}}, "the size of state.existingClaim"),
    ],
)
def test_sizes_that_disagree_are_refused(values, advice):
    assert advice in refusal(values)


def valkey_of_the_chart():
    _, container = pod_of(render(valkey={"enabled": True}), "valkey")
    return [word.replace("$(VALKEY_PASSWORD)", "secret") for word in container["args"]]


def valkey_of_compose():
    return services(TOKENWAY_MODEL="org/m", TOKENWAY_STORE_PASSWORD="secret")["valkey"]["command"][
        1:
    ]


@pytest.mark.parametrize("arguments", [valkey_of_the_chart, valkey_of_compose])
def test_valkey_syncs_each_write_and_evicts_nothing(arguments, tmp_path):
    port, words = free_port(), [tmp_path if word == "/data" else word for word in arguments()]
    command = [tool("valkey-server"), *words, "--bind", "127.0.0.1", "--port", port]
    client = valkey.Valkey("127.0.0.1", port, password="secret", decode_responses=True)
    with Process(command, port) as first:
        wait_for(lambda: "Ready to accept" in first.log)
        # A kill does not show a missing fsync, as a power cut would.
        assert client.config_get("appendfsync") == {"appendfsync": "always"}
        client.set("kept", "yes", ex=3600)
        client.config_set("maxmemory", 1)
        with pytest.raises(valkey.ResponseError, match="maxmemory"):
            client.set("refused", "yes")
    client.close()
    with Process(command, port) as second, client:
        wait_for(lambda: "Ready to accept" in second.log)
        assert client.mget("kept", "refused") == ["yes", None]
