"""Official vLLM without a GPU: see tests/plugins/scripted-vllm."""

import json
import sys
import tempfile
from pathlib import Path

from tests.support import models, preloaded
from tests.support.gateway import NAME, Process, free_port, serve

VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


class Script:
    """An engine's script file and its log."""

    def __init__(self, logged=True):
        self._directory = Path(tempfile.mkdtemp(dir=models.scratch()))
        self.path, self._log = self._directory / "script.json", self._directory / "engine.jsonl"
        self._log.touch()
        self.environment = {"SCRIPTED_VLLM_SCRIPT": str(self.path)}
        if logged:
            self.environment["SCRIPTED_VLLM_LOG"] = str(self._log)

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
    """The same log, from an engine that runs the model's real forward pass."""

    def __init__(self, dtype):
        super().__init__()
        self.environment["SCRIPTED_VLLM_WEIGHTS"] = dtype


def vllm_server(model, script, *flags, rust=False, port=None, token_route=True, environment=None):
    """Starts a stock `vllm serve`. Call `wait()` on the result."""
    port = port or free_port()
    command = [*VLLM, "serve", models.folder(model)]
    command += ["--host", "127.0.0.1", "--port", port, "--served-model-name", NAME]
    command += ["--enable-prompt-tokens-details", *(["--enable-scale-out"] if token_route else [])]
    variables = script.environment | ({"VLLM_USE_RUST_FRONTEND": "1"} if rust else {})
    variables[START_METHOD] = "fork"  # A spawned engine imports vLLM again: a third of the start.
    return Process([*command, *flags], port, variables | (environment or {}), preloaded=True)


def quick_start(script, start_method="fork"):
    """Options for a gateway with vLLM in its process, so that a test imports vLLM no further time.

    A forked engine shares the gateway's locks and sockets, so a test of its end needs "spawn".
    """
    method = {START_METHOD: start_method} if preloaded.IS_USED else {}
    return {"environment": script.environment | method, "preloaded": True}


def gateway_with_vllm(model, script, *flags, start_method="fork"):
    """Starts tokenway with vLLM in its process. Call `wait()` on the result."""
    return serve(model, "--engine", "vllm", *flags, **quick_start(script, start_method))


def adapter_folder(rank=8):
    """An adapter without weights, which is all that the scripted worker reads."""
    folder = Path(tempfile.mkdtemp(dir=models.scratch()))
    config = {"r": rank, "lora_alpha": 16, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
