"""The temporary folder in which the workers share their metrics."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _MARK = "tokenway-workers-", "locked"


@contextmanager
def workers_folder() -> Iterator[str]:
    """A server that is killed cannot remove its own, so the next one to start does."""
    for mark in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_MARK}"):
        with suppress(OSError), _locked(mark.parent):
            shutil.rmtree(mark.parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, _locked(Path(folder)):
        Path(folder, _MARK).touch()
        yield folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises `OSError` if a running server has the lock."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
