"""Keeps what the exporting process says of a folder, for other test processes and later runs."""

import hashlib
import os
from functools import cache
from importlib.metadata import version
from pathlib import Path

from tokenway.tokens import export_process

FOLDER = Path(__file__).parents[2] / ".pytest_cache" / "exports"


def _digest(paths):
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, paths)):
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


@cache
def _exporter():
    code = _digest(Path(export_process.__file__).parent.glob("*.py"))
    return f"{code} {version('transformers')} {version('tokenizers')}"


def kept_export(location):
    """As `run_export`, which runs again if the folder, its own code or its libraries change."""
    source = Path(location.model)
    key, path = f"{_exporter()} {_digest(source.rglob('*'))}\n".encode(), FOLDER / source.name
    if path.exists() and (kept := path.read_bytes()).startswith(key):
        return kept.removeprefix(key)
    output = export_process.run_export(location)
    FOLDER.mkdir(parents=True, exist_ok=True)
    (draft := FOLDER / f"draft-{os.getpid()}").write_bytes(key + output)
    draft.replace(path)
    return output
