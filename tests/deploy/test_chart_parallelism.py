"""The tensor-parallel size that the chart adds leaves vLLM needing just the pod's GPUs."""

import json
import subprocess
import sys
from os import environ
from pathlib import Path

import pytest

from tests.deploy.tools import pod_of, refusal, render
from tests.support.vllm import Script

pytestmark = pytest.mark.deploy

ADDED_FOR_EIGHT_GPUS = {
    "": 8,
    "--data-parallel-size 8": 1,
    "--data_parallel_size=4": 2,
    "-dp 2": 4,
    "-dp=2 -dp 4": 2,
    "--pipeline-parallel-size 2": 4,
    "--pipeline_parallel=4": 2,
    "-pp 2 -dp 2": 2,
    "--prefill-context-parallel-size=2": 4,
    "-pcp 2 -pp=2": 2,
    "--decode-context-parallel-size 2 --enable-expert-parallel": 8,
    "-dp 16 --data-parallel-size-local 4": 2,
    "-dpl 2 -dp 4 -dpp 1234": 4,
    "--data-parallel-size-l=8 -dp 16": 1,
    "-dp 4 --data-parallel-rank 0": 8,
    "-pp 2 --nnodes 2": 8,
    "-n2 -dp 4": 4,
    "--kv-cache-dtype fp8 --prefix-caching-hash-algo sha256 --seed 4": 8,
    "--tensor-parallel-size=2 -dp 4": None,
    "--tensor_parallel 4 -pp 2": None,
    "-tp 8": None,
}


@pytest.fixture(scope="module")
def flags():
    """What each line's replicas get, from one rendering."""
    models = [
        {"model": f"org/m{index}", "vllmArgs": [int(w) if w.isdigit() else w for w in line.split()]}
        for index, line in enumerate(ADDED_FOR_EIGHT_GPUS)
    ]
    objects = render(models=models, gpu={"count": 8})
    found = {}
    for index, line in enumerate(ADDED_FOR_EIGHT_GPUS):
        words = pod_of(objects, f"vllm-m{index}")[1]["args"]
        found[line] = words[words.index("--shutdown-timeout=120") + 1 :]
    return found


@pytest.mark.parametrize(("line", "size"), ADDED_FOR_EIGHT_GPUS.items())
def test_the_gpus_that_other_kinds_leave_go_to_tensor_parallelism(flags, line, size):
    assert flags[line] == ([f"--tensor-parallel-size={size}"] if size else []) + line.split()


def test_by_vllms_own_parser_and_world_size_each_line_takes_the_pods_gpus(flags, tmp_path):
    subprocess.run(
        [sys.executable, Path(__file__).with_name("gpus_needed.py"), tmp_path / "gpus.json"],
        input=json.dumps(list(flags.values())).encode(),
        env=environ | Script().environment,
        check=True,
    )
    needed = json.loads((tmp_path / "gpus.json").read_text())
    assert dict(zip(flags, needed, strict=True)) == dict.fromkeys(flags, 8)


@pytest.mark.parametrize("place", ["args", "vllmArgs"])
def test_an_engine_in_process_takes_its_sizes_from_either_list(config_in, place):
    objects = render(gpu={"count": 8}, **{place: ["--data-parallel-size", 4]})
    words = config_in(objects, "gpu").models[0].engine_args
    assert sorted(words) == ["--data-parallel-size", "--tensor-parallel-size=2", "4"]


def test_a_size_among_a_models_fields_goes_to_its_replicas_and_not_to_the_gateway(config_in):
    objects = render(models=[{"model": "org/m", "data-parallel-size": 4}], gpu={"count": 8})
    words = pod_of(objects, "vllm-m")[1]["args"]
    assert words[-2:] == ["--tensor-parallel-size=2", "--data-parallel-size=4"]
    assert config_in(objects, "gateway").models[0].engine_args == []


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("-dp 3", "a multiple of 3 GPUs, and gpu.count gives 8"),
        ("-dp 4 -pp 4", "a multiple of 16 GPUs"),
        ("-tp 8 -dp 2", "need 16 GPUs, and gpu.count gives 8"),
        ("--config /cache/vllm.yaml", "Add --tensor-parallel-size"),
        ("-dp $(RANKS)", "Add --tensor-parallel-size"),
    ],
)
def test_sizes_that_do_not_fit_or_cannot_be_read_are_refused(line, advice):
    values = {"gateway": {"enabled": True}, "gpu": {"count": 8}, "vllmArgs": line.split()}
    assert advice in refusal(values)


@pytest.mark.parametrize(
    "line", ["-tp 8 -pp 2 --distributed-executor-backend ray", "--config /cache/vllm.yaml -tp 2"]
)
def test_a_size_of_ones_own_stands_where_the_chart_cannot_count(line):
    objects = render(gateway={"enabled": True}, gpu={"count": 8}, vllmArgs=line.split())
    assert " ".join(pod_of(objects, "vllm")[1]["args"]).endswith(f"--shutdown-timeout=120 {line}")
