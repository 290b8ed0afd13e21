"""What the chart renders."""

import json
from base64 import b64decode

import pytest
import yaml

from tests.deploy.tools import (
    CHART,
    VARIANTS,
    attempt,
    of_kind,
    pod_of,
    render,
    run,
    stages,
    values_file,
)
from tokenway.cli.main import parse_arguments, sources_of

pytestmark = pytest.mark.deploy

every_variant = pytest.mark.parametrize("values", VARIANTS.values(), ids=VARIANTS)


def config_of(container):
    return sources_of(parse_arguments(["serve", *container["args"]])).load()


@every_variant
def test_helm_lint_finds_nothing(values):
    run("helm", "lint", "--strict", CHART, "--values", "-", stdin=values_file(values))


@pytest.mark.parametrize("version", ["1.32", "1.37"])
def test_the_objects_fit_the_kubernetes_schemas(version, tmp_path):
    objects = [each for values in VARIANTS.values() for each in render(**values).values()]
    built_in = [each for each in objects if "coreos" not in each["apiVersion"]]
    (path := tmp_path / "objects.yaml").write_text(yaml.safe_dump_all(built_in))
    report = run("kubernetes-validate", "--strict", "--kubernetes-version", version, path)
    # A missing schema is only a warning.
    assert report.count(" passed for ") == len(built_in), report


def test_a_model_alone_gives_one_gpu_pod():
    objects = render()
    (deployment,) = of_kind(objects, "Deployment").values()
    spec, container = pod_of(objects, "gpu")
    assert deployment["spec"]["replicas"] == 1
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert container["image"].endswith("-gpu")
    (shm,) = [m["name"] for m in container["volumeMounts"] if m["mountPath"] == "/dev/shm"]
    assert [v["emptyDir"]["medium"] for v in spec["volumes"] if v["name"] == shm] == ["Memory"]


def test_one_value_puts_gateways_before_the_replicas_of_a_headless_service():
    objects = render(gateway={"enabled": True})
    gateway, replica = pod_of(objects, "gateway")[1], pod_of(objects, "vllm")[1]
    assert "limits" not in gateway["resources"]
    assert replica["resources"]["limits"] == {"nvidia.com/gpu": 1}
    service = objects["Service", "tokenway-vllm"]["spec"]
    assert service["clusterIP"] == "None"
    # Without a proxy in between, the port must be the pod's own.
    upstream = f"http://tokenway-vllm.default.svc:{replica['ports'][0]['containerPort']}"
    assert {"name": "TOKENWAY_UPSTREAM", "value": upstream} in gateway["env"]


@every_variant
def test_every_selector_finds_just_the_pods_it_is_for(values):
    objects = render(**values)
    pods = {
        name: each["spec"]["template"]["metadata"]["labels"]
        for name, each in of_kind(objects, "Deployment").items()
    }

    def found(selector, among=pods):
        return [name for name, labels in among.items() if selector.items() <= labels.items()]

    services = of_kind(objects, "Service")
    front = "tokenway-gateway" if values.keys() & {"gateway", "models"} else "tokenway-gpu"
    for name, service in services.items():
        assert found(service["spec"]["selector"]) == [front if name == "tokenway" else name]
    for name, budget in of_kind(objects, "PodDisruptionBudget").items():
        assert found(budget["spec"]["selector"]["matchLabels"]) == [name]
    for name, monitor in of_kind(objects, "ServiceMonitor").items():
        labels = {name: each["metadata"]["labels"] for name, each in services.items()}
        (service,) = found(monitor["spec"]["selector"]["matchLabels"], labels)
        assert found(services[service]["spec"]["selector"]) == [name]
    for scaler in of_kind(objects, "HorizontalPodAutoscaler").values():
        scaled = objects["Deployment", scaler["spec"]["scaleTargetRef"]["name"]]
        assert "replicas" not in scaled["spec"]


@pytest.mark.parametrize("role", ["gpu", "gateway", "vllm"])
def test_probes_and_the_grace_period_follow_the_timing(role):
    timing = {"startup": 7201, "preStop": 7, "replicaPreStop": 70, "drain": 600, "hang": 901}
    spec, container = pod_of(render(gateway={"enabled": role != "gpu"}, timing=timing), role)
    sleep = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    if role == "vllm":
        assert sleep == 70
        assert "--shutdown-timeout=600" in container["args"]
        live = container["livenessProbe"]
        assert 901 <= live["periodSeconds"] * live["failureThreshold"] <= 910
    else:
        assert (sleep, config_of(container).server.drain_timeout) == (7, 600)
        assert container["livenessProbe"]["httpGet"]["path"] == "/live"
    assert 0 < spec["terminationGracePeriodSeconds"] - sleep - 600 <= 30
    startup = container["startupProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] >= 7201
    ready_timeout = {"name": "VLLM_ENGINE_READY_TIMEOUT_S", "value": "7201"}
    assert (ready_timeout in container["env"]) == (role != "gateway")
    assert container["readinessProbe"]["httpGet"]["path"] == "/health"
    assert spec["enableServiceLinks"] is False
    user = spec["securityContext"]
    assert stages()["gpu"].all("USER") == [f"{user['runAsUser']}:{user['runAsGroup']}"]


def test_a_variable_of_ones_own_replaces_the_charts():
    names = ["VLLM_ENGINE_READY_TIMEOUT_S", "TOKENWAY_STORED_RESPONSES_BYTES"]
    own = [{"name": name, "value": "5"} for name in names]
    assert [e for e in pod_of(render(env=own), "gpu")[1]["env"] if e["name"] in names] == own


def test_values_reach_tokenway_and_vllm_with_large_numbers_intact():
    config = config_of(pod_of(render(**VARIANTS["gpu-with-everything"]), "gpu")[1])
    (settings,) = config.models
    assert (settings.name, settings.revision, settings.trust_remote_code) == ("chat", "main", True)
    assert (settings.max_model_len, settings.max_body_bytes) == (1048576, 67108864)
    assert settings.engine_args == ["--tensor-parallel-size=8", "--gpu-memory-utilization", "0.8"]


@pytest.mark.parametrize(("model", "shared"), [("org/model", False), ("/cache/mine", True)])
def test_gateways_mount_the_claim_only_when_the_model_is_a_folder(model, shared):
    objects = render(model=model, gateway={"enabled": True}, cache={"existingClaim": "models"})
    claim = {"name": "cache", "persistentVolumeClaim": {"claimName": "models"}}
    assert claim in pod_of(objects, "vllm")[0]["volumes"]
    assert (claim in pod_of(objects, "gateway")[0]["volumes"]) == shared


def test_secret_values_appear_only_in_the_secret():
    secret = {"apiKeys": ["key-1", "key-2"], "hfToken": "key-3", "upstreamKey": "key-4"}
    objects = render(gateway={"enabled": True}, secret=secret)
    data = objects.pop(("Secret", "tokenway"))["data"]
    assert {key: b64decode(value).decode() for key, value in data.items()} == {
        "api-keys": "key-1\nkey-2",
        "metrics-key": "key-1",
        "hf-token": "key-3",
        "upstream-key": "key-4",
    }
    assert "key-" not in json.dumps(list(objects.values()))


def test_an_existing_secret_is_used_for_everything():
    objects = render(
        gateway={"enabled": True}, secret={"existing": "mine"}, serviceMonitor={"enabled": True}
    )
    assert not of_kind(objects, "Secret")
    for role in ("gateway", "vllm"):
        env = pod_of(objects, role)[1]["env"]
        used = [each["valueFrom"]["secretKeyRef"] for each in env if "valueFrom" in each]
        assert [(each["name"], each["key"]) for each in used] == [
            ("mine", "hf-token"),
            ("mine", "upstream-key"),
        ]
    assert pod_of(objects, "gateway")[0]["volumes"][-1]["secret"]["secretName"] == "mine"
    (endpoint,) = objects["ServiceMonitor", "tokenway-gateway"]["spec"]["endpoints"]
    assert endpoint["authorization"]["credentials"]["name"] == "mine"


def test_a_new_api_key_rolls_the_gateways_but_not_the_replicas():
    before, after = (render(gateway={"enabled": True}, secret={"apiKeys": [k]}) for k in "ab")
    assert before["Deployment", "tokenway-gateway"] != after["Deployment", "tokenway-gateway"]
    assert before["Deployment", "tokenway-vllm"] == after["Deployment", "tokenway-vllm"]


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ("model=", "--set model="),
        ("model=m,secret.apiKeys=key", "is a list"),
        ("model=m,secret.existing=mine,secret.hfToken=token", "put them in that Secret"),
    ],
)
def test_wrong_values_are_refused_with_advice(values, advice):
    result = attempt("helm", "template", CHART, "--set", values)
    assert result.returncode
    assert advice in result.stderr
