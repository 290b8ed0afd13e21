"""../shared/grammars/run.py: what a replica's grammar allows, and what reaches the client."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import models

pytestmark = [pytest.mark.golden, pytest.mark.vllm]
GRAMMARS = models.SHARED / "grammars"


def test_every_valid_value_is_delivered_and_no_invalid_one():
    cases = GRAMMARS / "values.jsonl"
    count = len(cases.read_bytes().splitlines())
    tokenway = Path(sys.executable).with_name("tokenway")
    command = [
        sys.executable,
        GRAMMARS / "run.py",
        "values",
        tokenway,
        models.folder("qwen3"),
        cases,
    ]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    others = [line for line in run.stdout.splitlines() if not line.startswith("pass ")]
    assert others == [f"{count} of {count} pass"], run.stderr
