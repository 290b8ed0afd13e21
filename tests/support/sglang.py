"""SGLang's real server on a CPU: see scripts/install-sglang."""

import os
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support import models
from tests.support.gateway import NAME, Process, free_port

FOLDER = models.ROOT / ".venv-sglang"
ON_A_CPU = """--device cpu --attention-backend torch_native --disable-overlap-schedule
--skip-server-warmup --max-total-tokens 2048 --dtype float32""".split()


def sglang_server(model, *flags, environment=None):
    """Call `wait("/ready")` on the result."""
    if not FOLDER.is_dir():
        pytest.skip("needs scripts/install-sglang")
    port, folder = free_port(), models.folder(model)
    if not Path(
        folder
    ).is_absolute():  # Given a hub's name, it waits for files that the model lacks.
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", folder]
    command += ["--host", "127.0.0.1", "--port", port, "--served-model-name", NAME, *ON_A_CPU]
    path = os.pathsep.join(map(str, [FOLDER, models.ROOT / "tests/plugins/sglang-on-cpu"]))
    variables = {"PYTHONPATH": path, "SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1"}
    variables |= {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    # Otherwise torch would listen on every interface.
    variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{models.scratch()}/{port}.group"
    return Process([*command, *flags], port, variables | (environment or {}))
