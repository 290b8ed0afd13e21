"""Each pod's command, started with the arguments, variables and Secrets that the chart renders.

Only addresses and mount points change. vLLM is the real one, with scripted tokens.
"""

import json
import os
import re
import sys
from base64 import b64decode
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.deploy.tools import DASHBOARD, QUERIES, pod_of, render, stages, tool
from tests.support.gateway import NAME, Client, Process, free_port, wait_for
from tests.support.models import SMOL
from tests.support.requests import user
from tests.support.vllm import Script

pytestmark = pytest.mark.deploy

VALUES = {
    "model": SMOL,
    "servedModelName": NAME,
    "revision": "main",
    "maxModelLen": 2048,
    "secret": {"apiKeys": ["first", "second"]},
    "serviceMonitor": {"enabled": True},
    "gpu": {"autoscaling": {"enabled": True}},
}
SHORT, LONG = "Paris.", "One, two, three. " * 20


def secret_value(objects, reference):
    return b64decode(objects["Secret", reference["name"]]["data"][reference["key"]]).decode()


def start(objects, role, folder, **overrides):
    """Does the kubelet's part, with `folder` as the container's root."""
    spec, container = pod_of(objects, role)
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])
    for mount in container["volumeMounts"]:
        (path := Path(f"{folder}{mount['mountPath']}")).mkdir(parents=True)
        if secret := volumes[mount["name"]].get("secret"):
            for item in secret["items"]:
                reference = {"name": secret["secretName"], "key": item["key"]}
                (path / item["path"]).write_text(secret_value(objects, reference))

    port, declared = free_port(), container["ports"][0]["containerPort"]
    arguments = list(container["args"])
    if role == "vllm":
        command, environment = container["command"], {}
        arguments[arguments.index("--host=0.0.0.0")] = "--host=127.0.0.1"
        arguments[arguments.index(f"--port={declared}")] = f"--port={port}"
    else:
        stage = stages()[container["image"].rpartition("-")[2]]
        command, environment = stage.entrypoint, stage.environment
        assert environment["TOKENWAY_PORT"] == str(declared)
        overrides |= {"TOKENWAY_HOST": "127.0.0.1", "TOKENWAY_PORT": str(port)}
    for each in container["env"]:
        value = each.get("value") or secret_value(objects, each["valueFrom"]["secretKeyRef"])
        environment[each["name"]] = f"{folder}{value}" if value.startswith(mounts) else value
    assert environment["HF_HOME"].startswith(str(folder))
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    pod = Process([*command, *arguments], port, environment | path | overrides)
    pod.objects, pod.container, pod.user = objects, container, Client(port, "second")
    return pod


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    """All three roles at once, since vLLM is slow to start. The last tests stop them."""
    script = Script(logged=False)
    script.play({1: SHORT, 2: LONG}, steps_per_second=50)
    alone, split = render(**VALUES), render(**VALUES, gateway={"enabled": True})
    pods = {}
    with ExitStack() as stack:

        def add(objects, role, **overrides):
            folder = tmp_path_factory.mktemp(role)
            pods[role] = stack.enter_context(start(objects, role, folder, **overrides))

        add(alone, "gpu", **script.environment)
        add(split, "vllm", **script.environment)
        add(split, "gateway", TOKENWAY_UPSTREAM=pods["vllm"].client.url)
        for pod in pods.values():
            pod.wait(pod.container["readinessProbe"]["httpGet"]["path"])
        yield pods


@pytest.mark.parametrize("role", ["gpu", "gateway", "vllm"])
def test_probes_pass_without_a_key_and_nothing_is_served_without_one(pods, role):
    pod = pods[role]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert httpx.get(pod.client.url + pod.container[probe]["httpGet"]["path"]).is_success
    assert httpx.get(f"{pod.client.url}/v1/models").status_code == 401


@pytest.mark.parametrize("role", ["gpu", "gateway"])
def test_a_chat_is_answered_and_a_repeat_reports_cached_tokens(pods, role):
    client = pods[role].user
    _, again = (client.chat(seed=1, messages=[user(LONG)]) for _ in range(2))
    assert again["choices"][0]["message"]["content"] == SHORT
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert client.http.get("/v1/models").json()["data"][0]["max_model_len"] == 2048


def scrape_config(pod, role):
    """What the Prometheus Operator would make of the ServiceMonitor, but more frequent."""
    (endpoint,) = pod.objects["ServiceMonitor", f"tokenway-{role}"]["spec"]["endpoints"]
    config = {"job_name": role, "metrics_path": endpoint["path"], "scrape_interval": "500ms"}
    if authorization := endpoint.get("authorization"):
        key = secret_value(pod.objects, authorization["credentials"])
        config["authorization"] = {"credentials": key}
    return config | {"static_configs": [{"targets": [f"127.0.0.1:{pod.client.port}"]}]}


def test_prometheus_has_data_for_the_dashboard_and_the_autoscaler(pods, tmp_path):
    config = {"scrape_configs": [scrape_config(pod, role) for role, pod in pods.items()]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    port = free_port()
    command = [tool("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
    with Process(command, port, cwd=tmp_path) as prometheus:
        http = prometheus.wait("/-/ready").client.http

        def jobs(query):
            query = re.sub(r"\$\w*job", ".+", query).replace("$__rate_interval", "1m")
            reply = http.get("/api/v1/query", params={"query": query})
            assert reply.status_code == 200, reply.text
            return {each["metric"].get("job") for each in reply.json()["data"]["result"]}

        pods["gateway"].user.chat(seed=1)
        wait_for(lambda: jobs("count_over_time(up[1m]) > 2 and up == 1") == set(pods), 60)
        for query in QUERIES:
            # This model has no call format. test_dashboard.py covers the series that need one.
            assert jobs(query) or re.search("malformed|adjusted", query), query
        for variable in DASHBOARD["templating"]["list"][1:]:
            assert len(jobs(re.match(r"label_values\((.+), job\)", variable["query"])[1])) == 2
        scaler = pods["gpu"].objects["HorizontalPodAutoscaler", "tokenway-gpu"]
        assert jobs(scaler["spec"]["metrics"][0]["pods"]["metric"]["name"]) == {"gpu", "vllm"}


@pytest.mark.parametrize(("front", "stopped"), [("gpu", ["gpu"]), ("gateway", ["gateway", "vllm"])])
def test_a_stream_finishes_after_sigterm(pods, front, stopped):
    stream = pods[front].user.openai.chat.completions.create(
        model=NAME, messages=[user("Count.")], seed=2, stream=True
    )
    pieces = (chunk.choices[0].delta.content or "" for chunk in stream)
    first = next(filter(None, pieces))
    for role in stopped:
        pods[role].popen.terminate()
    wait_for(lambda: pods[front].client.status("/health") == 503)
    assert first + "".join(pieces) == LONG
    for role in stopped:
        assert pods[role].popen.wait(15) == 0, pods[role].log
