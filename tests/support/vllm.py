"""Official vLLM without a GPU: see tests/plugins/scripted-vllm."""

import json
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.support import models, preloaded
from tests.support.gateway import NAME, Process, free_port, serve
from tokenway.engines.choose import _vllm_has_device as vllm_has_device

VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


NEW_FLAG = "--tomorrows-block-size"
"""In a newer release, it does what --block-size does."""


class Script:
    """An engine's script file and its log."""

    is_on_gpu = False
    flags = ()
    """For the engine."""

    def __init__(self, logged=True):
        self._directory = Path(tempfile.mkdtemp(dir=models.scratch()))
        self.path, self._log = self._directory / "script.json", self._directory / "engine.jsonl"
        self._log.touch()
        self.environment = {"SCRIPTED_VLLM_SCRIPT": str(self.path)}
        if logged:
            self.environment["SCRIPTED_VLLM_LOG"] = str(self._log)

    def add_to_path(self, folder):
        earlier = self.environment.get("PYTHONPATH") or os.environ.get("PYTHONPATH")
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), earlier]))

    def as_newer_release(self):
        """The same vLLM, with another version's number and one more flag."""
        (record := self._directory / "vllm-99.0.0.dist-info").mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 99.0.0\n")
        self.add_to_path(self._directory)
        self.environment["SCRIPTED_VLLM_NEW_FLAG"] = NEW_FLAG
        return self

    def play(self, scripts=None, **options):
        """`scripts` maps a request's seed to a text or to ids."""
        draft = self._directory / "draft.json"
        draft.write_text(json.dumps({"scripts": scripts or {}, **options}))
        draft.replace(self.path)

    def records(self, event):
        """Without the gateway's health probes."""
        records = map(json.loads, self._log.read_text().split("\n")[:-1])
        return [r for r in records if r["event"] == event and "probe-" not in r["request_id"]]

    def added(self, seed):
        return [r for r in self.records("add") if r["sampling_params"]["seed"] == seed]

    def finish_reason(self, added):
        finished = {r["request_id"]: r["reason"] for r in self.records("finish")}
        return finished.get(added["request_id"])

    def running(self):
        return len(self.records("add")) - len(self.records("finish"))


class Weights(Script):
    """An engine that runs the model's real forward pass: the plugin's, or without it, a GPU's.

    On a GPU there is no log, and engines must start in turn, since each measures the free memory.
    """

    def __init__(self, dtype, gpu_share=0.15):
        super().__init__()
        self.environment["SCRIPTED_VLLM_WEIGHTS"] = dtype
        if find_spec("scripted_vllm"):
            return
        if not (find_spec("vllm") and vllm_has_device()):
            pytest.skip("needs vLLM, and a GPU or the scripted-vllm plugin")
        self.is_on_gpu = True
        self.flags = ("--dtype", dtype, "--gpu-memory-utilization", gpu_share)
        self.flags += ("--max-num-seqs", 16)
        # TF32 would round float32 products more than the comparisons with a CPU allow.
        self.environment = {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}


def vllm_server(model, script, *flags, rust=False, port=None, token_route=True, environment=None):
    """Starts a stock `vllm serve`. Call `wait()` on the result."""
    port = port or free_port()
    command = [*VLLM, "serve", models.folder(model)]
    command += ["--host", "127.0.0.1", "--port", port, "--served-model-name", NAME]
    command += ["--enable-prompt-tokens-details", *(["--enable-scale-out"] if token_route else [])]
    variables = script.environment | ({"VLLM_USE_RUST_FRONTEND": "1"} if rust else {})
    if not script.is_on_gpu:  # A spawned engine imports vLLM again: a third of the start.
        variables[START_METHOD] = "fork"
    command += [*script.flags, *flags]
    return Process(command, port, variables | (environment or {}), preloaded=not script.is_on_gpu)


def quick_start(script, start_method="fork"):
    """Options for a gateway with vLLM in its process, so that a test imports vLLM no further time.

    A forked engine shares the gateway's locks and sockets, so a test of its end needs "spawn".
    """
    if script.is_on_gpu:
        return {"environment": script.environment}
    method = {START_METHOD: start_method} if preloaded.IS_USED else {}
    return {"environment": script.environment | method, "preloaded": True}


def gateway_with_vllm(model, script, *flags, start_method="fork"):
    """Starts tokenway with vLLM in its process. Call `wait()` on the result."""
    options = quick_start(script, start_method)
    return serve(model, "--engine", "vllm", *script.flags, *flags, **options)


def still_running(gateway):
    return [p for p in gateway.family() if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def adapter_folder(rank=8):
    """An adapter without weights, which is all that the scripted worker reads."""
    folder = Path(tempfile.mkdtemp(dir=models.scratch()))
    config = {"r": rank, "lora_alpha": 16, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
