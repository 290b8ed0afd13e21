"""SGLang's real server on a CPU: see scripts/install-sglang."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support import models
from tests.support.gateway import NAME, Process, free_port

FOLDER = models.ROOT / ".venv-sglang"
ON_A_CPU = """--device cpu --attention-backend torch_native --disable-overlap-schedule
--skip-server-warmup --max-total-tokens 2048 --dtype float32""".split()


_READ_FLAGS = """
import argparse, json, sys
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
print(json.dumps([vars(parser.parse_args(words)) for words in json.load(sys.stdin)], default=str))
"""


def _variables():
    if not FOLDER.is_dir():
        pytest.skip("needs scripts/install-sglang")
    return {
        "PYTHONPATH": f"{FOLDER}{os.pathsep}{models.ROOT / 'tests/plugins/sglang-on-cpu'}",
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }


def read_flags(*command_lines):
    """What SGLang's own parser makes of each."""
    output = subprocess.check_output(
        [sys.executable, "-c", _READ_FLAGS],
        input=json.dumps(command_lines),
        env=os.environ | _variables(),
        text=True,
    )
    return json.loads(output.splitlines()[-1])


def sglang_server(model, *flags, environment=None):
    """Call `wait("/ready")` on the result."""
    variables, port, folder = _variables(), free_port(), models.folder(model)
    if not Path(folder).is_absolute():  # By name, it would wait for files that the hub lacks.
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", folder]
    command += ["--host", "127.0.0.1", "--port", port, "--served-model-name", NAME, *ON_A_CPU]
    # Otherwise torch would listen on every interface.
    variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{models.scratch()}/{port}.group"
    return Process([*command, *flags], port, variables | (environment or {}))
