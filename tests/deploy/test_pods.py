"""Each pod's command, started with the arguments, variables and Secrets that the chart renders.

vLLM and Valkey are the real ones. vLLM's tokens are scripted.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
import valkey
from transformers import AutoTokenizer

from tests.deploy.kubelet import Pod, secret_value
from tests.deploy.tools import DASHBOARD, QUERIES, RULES, VARIANTS, of_kind, render, tool
from tests.support.gateway import NAME, Client, Process, free_port, wait_for
from tests.support.models import ROOT, SMOL
from tests.support.requests import user
from tests.support.vllm import Script, adapter_folder

pytestmark = pytest.mark.deploy

KEY = "second"
SERVERS = ("gpu", "vllm", "gateway", "team")
"""The replica is before its gateways, so that its failure to start is reported as its own."""
VALUES = {
    "model": SMOL,
    "servedModelName": NAME,
    "revision": "main",
    "maxModelLen": 2048,
    "secret": {"apiKeys": ["first", KEY], "upstreamKey": "inner"},
    "serviceMonitor": {"enabled": True},
}
CHOICES = {
    "job": {"gpu", "gateway", "team"},
    "model": {NAME},
    "key": {"ops"},
    "vllm_job": {"gpu", "vllm"},
}
"""Some of what each of the dashboard's variables must offer."""
SHORT, LONG = "Paris.", "One, two, three. " * 20


@pytest.fixture(scope="module")
def team():
    entry = {"model": SMOL, "name": "chat", "served_model_name": NAME, "max_model_len": 2048}
    return {
        "models": [entry | {"revision": "main", "lora_modules": {"sql": adapter_folder()}}],
        "keys": [{"name": "ops", "admin": True}, {"name": "web", "tokens_per_day": 1000}],
        "secret": {
            "keys": {"ops": KEY, "web": "sk-web"},
            "upstreamKey": VALUES["secret"]["upstreamKey"],
            "valkeyPassword": "a/b+c@d e",
        },
        "valkey": {"enabled": True},
        "vllmArgs": [
            *("--max-num-batched-tokens=64", "--max-num-seqs=8"),
            "--worker-extension-cls=tests.deploy.slow_worker.SlowWorker",
        ],
        "serviceMonitor": {"enabled": True, "keyName": "ops"},
    }


@pytest.fixture(scope="module")
def pods(team, tmp_path_factory):
    """All at once, and both gateways on one replica, since vLLM is slow to start.

    The last tests stop them.
    """
    script = Script(logged=False)
    script.play({1: SHORT, 2: LONG}, steps_per_second=50)
    alone, split = render(**VALUES), render(**VALUES, gateway={"enabled": True})
    many, pods, addresses = render(**team), {}, {}
    with ExitStack() as stack:

        def add(name, objects, component, **overrides):
            pod = pods[name] = Pod(objects, component, tmp_path_factory.mktemp(name), addresses)
            if name == "vllm":
                # If a mirror of the hub cannot list a commit's files, vLLM takes whatever is
                # in the cache for the whole repository, and so would find no tokenizer.
                AutoTokenizer.from_pretrained(SMOL, cache_dir=f"{pod.environment['HF_HOME']}/hub")
            port = stack.enter_context(pod.start(**overrides)).client.port
            key = VALUES["secret"]["upstreamKey"] if name == "vllm" else KEY
            pod.component, pod.user = component, Client(port, key)
            return f"127.0.0.1:{port}"

        add("gpu", alone, "gpu", **script.environment)
        control = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(ROOT)}
        replica = add("vllm", many, "vllm-chat", **script.environment, **control)
        pods["vllm"].script = script
        addresses["tokenway-vllm.default.svc:8000"] = replica
        addresses["tokenway-vllm-chat.default.svc:8000"] = replica
        addresses["tokenway-valkey.default.svc:6379"] = add("valkey", many, "valkey")
        add("gateway", split, "gateway")
        add("team", many, "gateway")
        for name in SERVERS:
            pods[name].process.wait(pods[name].container["readinessProbe"]["httpGet"]["path"])
        yield pods


@pytest.mark.parametrize("role", SERVERS)
def test_probes_pass_without_a_key_and_nothing_is_served_without_one(pods, role):
    pod = pods[role]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert pod.passes(probe)
    assert httpx.get(f"{pod.user.url}/v1/models").status_code == 401


@pytest.mark.parametrize("role", ["gpu", "gateway", "team"])
def test_a_chat_is_answered_and_a_repeat_reports_cached_tokens(pods, role):
    client = pods[role].user
    _, again = (client.chat(seed=1, messages=[user(LONG)]) for _ in range(2))
    assert again["choices"][0]["message"]["content"] == SHORT
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert client.http.get("/v1/models").json()["data"][0]["max_model_len"] == 2048


def test_a_replicas_adapter_is_served_and_a_keys_quota_is_kept_in_valkey(pods):
    web = Client(pods["team"].user.port, "sk-web")
    reply = web.try_chat(model="sql", seed=1)
    assert reply.json()["choices"][0]["message"]["content"] == SHORT
    assert reply.headers["x-ratelimit-limit-tokens"] == "1000"
    (row,) = web.http.get("/v1/usage").json()["data"]
    assert (row["key"], row["model"], row["requests"]) == ("web", "sql", 1)
    assert web.metric('tokenway_store_up{kind="valkey"}') == 1
    with pytest.raises(valkey.AuthenticationError):
        valkey.Valkey("127.0.0.1", pods["valkey"].user.port).ping()


def test_new_keys_and_models_reach_a_gateway_that_keeps_running(pods, team):
    pod, upstream = pods["team"], "http://tokenway-vllm-chat.default.svc:8000"
    added = {"model": SMOL, "served_model_name": "added", "upstream": upstream}
    keys = {"ops": KEY, "web": "sk-web-2", "new": "sk-new"}
    changes = {
        "models": [*team["models"], added | {"revision": "main", "upstreamKeyName": "lab"}],
        "keys": [*team["keys"], {"name": "new"}],
        "secret": team["secret"] | {"keys": keys, "upstreamKeys": {"lab": "inner"}},
    }
    changed = render(**team | changes)
    assert of_kind(changed, "Deployment") == of_kind(pod.objects, "Deployment")
    pod.mount(changed)
    new, old_web, web = (Client(pod.user.port, k) for k in ("sk-new", "sk-web", "sk-web-2"))
    wait_for(lambda: new.try_chat(model="added", seed=1).is_success, 60)
    assert (old_web.status("/v1/models"), web.status("/v1/models")) == (401, 200)


def test_a_replica_is_alive_throughout_a_long_prefill(pods):
    replica = pods["vllm"]
    replica.script.play({1: SHORT}, steps_per_second=4)
    try:
        with ThreadPoolExecutor() as threads:
            body = {"model": SMOL, "prompt": [100] * 2000, "seed": 1, "max_tokens": 1}
            reply, verdicts = threads.submit(replica.user.ok, "/v1/completions", **body), []
            while not reply.done():
                verdicts.append(replica.passes("livenessProbe"))
    finally:
        replica.script.play({1: SHORT, 2: LONG}, steps_per_second=50)
    assert reply.result()["usage"]["prompt_tokens"] == 2000
    assert len(verdicts) > 1
    assert all(verdicts)


@pytest.mark.parametrize("mode", ["keep", "abort", "wait"])
def test_a_paused_replica_is_alive(pods, mode):
    replica = pods["vllm"]
    replica.user.http.post(f"/pause?mode={mode}").raise_for_status()
    try:
        assert replica.user.status("/health_generate") == 503
        assert replica.passes("livenessProbe")
    finally:
        replica.user.http.post("/resume").raise_for_status()


@pytest.mark.parametrize(("method", "is_alive"), [("read", True), ("map", True), ("spin", False)])
def test_a_silent_replica_is_alive_only_while_it_loads(pods, tmp_path, method, is_alive):
    replica = pods["vllm"]
    (weights := tmp_path / "weights").write_bytes(bytes(16 << 20))
    with ThreadPoolExecutor() as threads:
        call = {"method": f"{method}_while_it_exists", "args": [str(weights)]}
        reply = threads.submit(replica.user.http.post, "/collective_rpc", json=call)
        try:
            wait_for(lambda: replica.user.status("/health_generate?timeout_s=0.5") == 503)
            assert replica.passes("livenessProbe") == is_alive
        finally:
            weights.unlink()
    reply.result().raise_for_status()
    assert replica.passes("livenessProbe")


def test_a_replica_whose_engine_is_frozen_is_not_alive(pods):
    replica = pods["vllm"]
    (engine := replica.process.engine_core()).suspend()
    try:
        assert replica.user.status("/health") == 200
        assert not replica.passes("livenessProbe")
    finally:
        engine.resume()
    assert replica.passes("livenessProbe")


def test_vllms_key_does_not_guard_a_route_that_generates(pods):
    """The docs say so, and it is the reason for the NetworkPolicy."""
    body = {"model": SMOL, "prompt": "Hi", "seed": 1}
    assert httpx.post(f"{pods['vllm'].user.url}/v1/completions", json=body).status_code == 401
    reply = httpx.post(f"{pods['vllm'].user.url}/invocations", json=body)
    assert reply.json()["choices"][0]["text"] == SHORT


def test_a_lone_gateways_next_pod_has_its_responses_sessions_and_usage(pods, tmp_path_factory):
    objects = render(**VALUES, gateway={"enabled": True}, record={"mode": "sessions"})
    addresses = {"tokenway-vllm.default.svc:8000": f"127.0.0.1:{pods['vllm'].user.port}"}
    claims, client = tmp_path_factory.mktemp("claims"), Client(free_port(), KEY)

    def new_pod():
        pod = Pod(objects, "gateway", tmp_path_factory.mktemp("pod"), addresses, claims)
        return pod.start(client.port)

    with new_pod() as first:
        first.wait()
        body = {"input": "Hi", "max_output_tokens": 16, "store": True}
        response = client.ok("/sessions/kept/v1/responses", **body)
        usage = client.http.get("/v1/usage").json()["data"]
    with new_pod() as second:
        second.wait()
        assert (
            client.http.get(f"/v1/responses/{response['id']}").json()["output"]
            == response["output"]
        )
        assert client.status("/sessions/kept") == 200
        assert client.http.get("/v1/usage").json()["data"] == usage != []


def scrape_config(pod, role):
    """What the Prometheus Operator would make of the ServiceMonitor, but more frequent."""
    (endpoint,) = pod.objects["ServiceMonitor", f"tokenway-{pod.component}"]["spec"]["endpoints"]
    config = {"job_name": role, "metrics_path": endpoint["path"], "scrape_interval": "500ms"}
    if authorization := endpoint.get("authorization"):
        key = secret_value(pod.objects, authorization["credentials"])
        config["authorization"] = {"credentials": key}
    return config | {"static_configs": [{"targets": [f"127.0.0.1:{pod.user.port}"]}]}


def test_prometheus_has_data_for_the_dashboard_and_the_autoscaler(pods, tmp_path):
    config = {"scrape_configs": [scrape_config(pods[role], role) for role in SERVERS]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    port = free_port()
    command = [tool("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
    with Process(command, port, cwd=tmp_path) as prometheus:
        http = prometheus.wait("/-/ready").client.http

        def labels(query, label="job"):
            query = re.sub(r"\$\w*job", ".+", query).replace("$__rate_interval", "1m")
            query = re.sub(r"\$(model|key)", ".*", query)
            reply = http.get("/api/v1/query", params={"query": query})
            assert reply.status_code == 200, reply.text
            return {each["metric"].get(label) for each in reply.json()["data"]["result"]}

        pods["team"].user.chat(seed=1)
        wait_for(lambda: labels("count_over_time(up[1m]) > 2 and up == 1") == set(SERVERS), 60)
        for query in QUERIES:
            # test_dashboard.py covers the series that appear only once something has gone wrong.
            assert labels(query) or re.search("malformed|adjusted|status=|reloads", query), query
        for name in re.findall(r"tokenway_\w+", RULES.read_text()):
            assert labels(name) == {"gpu", "gateway", "team"}, name
        for variable in DASHBOARD["templating"]["list"][1:]:
            series, label = re.match(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            assert CHOICES[variable["name"]] <= labels(series, label)
        scaler = render(**VARIANTS["gpu-with-everything"])[
            "HorizontalPodAutoscaler", "tokenway-gpu"
        ]
        assert labels(scaler["spec"]["metrics"][0]["pods"]["metric"]["name"]) == {"gpu", "vllm"}


@pytest.mark.parametrize(
    ("front", "stopped"), [("gpu", ["gpu"]), ("gateway", ["gateway", "team", "vllm"])]
)
def test_a_stream_finishes_after_sigterm(pods, front, stopped):
    stream = pods[front].user.openai.chat.completions.create(
        model=NAME, messages=[user("Count.")], seed=2, stream=True
    )
    pieces = (chunk.choices[0].delta.content or "" for chunk in stream)
    first = next(filter(None, pieces))
    for role in stopped:
        pods[role].process.popen.terminate()
    wait_for(lambda: pods[front].user.status("/health") == 503)
    assert first + "".join(pieces) == LONG
    for role in stopped:
        assert pods[role].process.popen.wait(60) == 0, pods[role].process.log
