"""SGLang's replicas in the chart and in Compose."""

import pytest

from tests.deploy.tools import of_kind, pod_of, refusal, render, services
from tests.support.sglang import read_flags

pytestmark = pytest.mark.deploy

BEHIND_GATEWAYS = {"gateway": {"enabled": True}, "gpu": {"engine": "sglang"}}
TEAM = {
    "models": [
        {"model": "org/a"},
        {
            "model": "org/b",
            "gpu": {"engine": "sglang", "count": 4},
            "tokenizer": "org/words",
            "max_model_len": "32k",
            "data_parallel_size": 2,
            "lora_modules": {"sql": "/cache/sql"},
            "sglangArgs": ["--max-lora-rank", 64],
        },
    ],
    "vllmArgs": ["--async-scheduling"],
    "sglangArgs": ["--enable-priority-scheduling"],
}


def variables(container):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


def test_gateways_find_the_replicas_and_share_a_key_with_them():
    scaled = {"engine": "sglang", "autoscaling": {"enabled": True}}
    objects = render(**BEHIND_GATEWAYS | {"gpu": scaled})
    gateway, replica = (variables(pod_of(objects, name)[1]) for name in ("gateway", "sglang"))
    assert gateway["TOKENWAY_UPSTREAM"] == "http://tokenway-sglang.default.svc:8000"
    assert gateway["TOKENWAY_UPSTREAM_API_KEY"] == replica["SGLANG_ADMIN_API_KEY"]
    assert objects["Service", "tokenway-sglang"]["spec"]["clusterIP"] == "None"
    assert [*of_kind(objects, "NetworkPolicy")] == ["tokenway-sglang"]
    (metric,) = objects["HorizontalPodAutoscaler", "tokenway-sglang"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == "sglang:num_running_reqs"


@pytest.mark.parametrize(
    ("args", "size"),
    [
        ([], "8"),
        (["--dp", 2], "4"),
        (["--dp-size=2", "--pp-size", 2], "2"),
        (["--dp-size", 8, "--enable-dp-attention"], "8"),
        (["--tp", 2], None),
    ],
)
def test_the_model_is_spread_over_the_pods_gpus(args, size):
    values = BEHIND_GATEWAYS | {"gpu": {"engine": "sglang", "count": 8}, "sglangArgs": args}
    words = pod_of(render(**values), "sglang")[1]["args"]
    flags = dict(word.split("=") for word in words if "=" in word)
    assert flags.get("--tensor-parallel-size") == size


@pytest.mark.parametrize(
    ("values", "told"),
    [
        ({"gpu": {"engine": "sglang"}}, "gateway.enabled=true"),
        ({"gpu": {"engine": "tgi"}}, "vllm or sglang"),
        (BEHIND_GATEWAYS | {"vllmArgs": ["--async-scheduling"]}, "nothing takes vllmArgs"),
        ({"sglangArgs": ["--tp=2"]}, "nothing takes sglangArgs"),
        ({"models": [{"model": "a", "sglangArgs": ["--tp=2"]}]}, "runs on vLLM"),
        ({"models": [{"model": "a", "runner": "pooling"}], **BEHIND_GATEWAYS}, "not take runner"),
    ],
)
def test_values_that_would_be_lost_are_refused(values, told):
    assert told in refusal(values)


@pytest.mark.vllm
@pytest.mark.sglang
def test_sglang_reads_the_flags_of_the_chart_and_of_compose():
    objects = render(**TEAM)
    assert "--enable-priority-scheduling" not in pod_of(objects, "vllm-a")[1]["args"]
    service = services(TOKENWAY_MODEL="org/c", TOKENWAY_UPSTREAM_API_KEY="k", GPUS="2")["sglang"]
    assert "ports" not in service
    chart, compose = read_flags(pod_of(objects, "sglang-b")[1]["args"], service["command"])
    both = {"incremental_streaming_output": True, "tp_size": 2, "host": "0.0.0.0"}
    wanted = {"model_path": "org/b", "tokenizer_path": "org/words", "context_length": 32000}
    wanted |= {"dp_size": 2, "max_lora_rank": 64, "enable_priority_scheduling": True, "port": 8000}
    assert chart.items() >= (both | wanted | {"lora_paths": ["sql=/cache/sql"]}).items()
    assert compose.items() >= (both | {"model_path": "org/c", "api_key": "k"}).items()
