"""Runs `export.py`. It imports little, so that a server can start that before its own imports."""

import atexit
import json
import os
import subprocess
import sys
from pathlib import Path

from tokenway.core.errors import SetupError
from tokenway.core.location import Location, beside_gguf

_started: dict[Location, subprocess.Popen[bytes]] = {}


def export_early(location: Location) -> None:
    """Starts the process for the next `run_export` of this location."""
    process = _started[location] = _start(location)
    atexit.register(process.kill)  # The server may fail before it asks.


def run_export(location: Location) -> bytes:
    with _started.pop(location, None) or _start(location) as process:
        try:
            output, errors = process.communicate()
        finally:
            process.kill()
    if process.returncode:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
        name = location.tokenizer or location.model
        if beside_gguf(name):
            cause += " Give --tokenizer the model that this GGUF file was made from."
        raise SetupError(f"Cannot load the tokenizer of {name!r}: {cause}")
    return output


def _start(location: Location) -> subprocess.Popen[bytes]:
    model, revision, trust_remote_code, tokenizer, tokenizer_revision = location
    if home := beside_gguf(model):  # As vLLM's GGUF plugin does, which reads no config from it.
        if tokenizer in (None, model):
            model, tokenizer = home, None
        else:
            model, revision = str(tokenizer), tokenizer_revision
    arguments = {
        "model": model,
        "revision": revision,
        "trust_remote_code": trust_remote_code,
        "tokenizer_name": tokenizer or model,
        "tokenizer_revision": tokenizer_revision
        or (revision if tokenizer in (None, model) else None),
    }
    # -P keeps this package's modules from shadowing others of the same name.
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("export.py"), json.dumps(arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # numpy's idle threads spin at first.
    )
