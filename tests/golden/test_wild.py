"""../shared/wild/run.py: what real clients send and real models write, over HTTP."""

import json
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import models
from tests.support.gateway import free_port

pytestmark = pytest.mark.golden
WILD = models.SHARED / "wild"


def two_free_ports():
    """The runner takes a port and the next one."""
    while True:
        port = free_port()
        with suppress(OSError), socket.create_server(("127.0.0.1", port + 1)):
            return port


@pytest.mark.parametrize("file", ["cases.jsonl", "open.jsonl"])
def test_the_runner_passes(file):
    cases = [json.loads(line) for line in (WILD / file).read_bytes().splitlines()]
    for name in {case["model"] for case in cases}:
        models.folder(name)
    command = [sys.executable, WILD / "run.py", Path(sys.executable).with_name("tokenway")]
    command += [models.scratch(), models.SHARED / "golden" / "templates", WILD / file]
    command += ["--port", str(two_free_ports())]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    others = [line for line in run.stdout.splitlines() if not line.startswith("pass ")]
    assert others == [f"{len(cases)} of {len(cases)} pass"], run.stderr
