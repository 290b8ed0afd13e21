"""Keeps vLLM's processes running while the gateway needs them, and no longer.

Ctrl-C and systemd signal every process of a service, and vLLM's engine would abort at once. So the
gateway holds a lock on a file while it serves, and this module, as a vLLM plugin inside the
engine's processes, lets a signal through only when that lock is free.
"""

import fcntl
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

_VARIABLE = "TOKENWAY_ENGINE_LOCK"
_PLUGIN = "tokenway"


class EngineLock:
    """Made before the engine starts. Until it is held, a signal ends a slow start as usual."""

    def __init__(self) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="tokenway-engine-")  # noqa: SIM115
        os.environ[_VARIABLE] = self._file.name
        if "VLLM_PLUGINS" in os.environ:
            os.environ["VLLM_PLUGINS"] += f",{_PLUGIN}"

    def hold(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def release(self) -> None:
        self._file.close()

    def share(self) -> "LockShare":
        return LockShare(self._file.fileno())


class LockShare:
    """A worker that is started with it keeps the lock held, even if its supervisor is killed."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_share, (DupFd(self._descriptor),)


def _receive_share(duplicate: Any) -> LockShare:
    os.environ.pop(_VARIABLE, None)  # A worker loads vLLM's plugins too, but must hear signals.
    os.set_inheritable(descriptor := duplicate.detach(), False)
    return LockShare(descriptor)


def install() -> None:
    """The entry point for `vllm.general_plugins`. It does nothing outside a gateway's engine."""
    path, parent = os.environ.get(_VARIABLE), multiprocessing.parent_process()
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (path and parent and is_main_thread):
        return
    for number in (signal.SIGTERM, signal.SIGINT):
        if callable(handler := signal.getsignal(number)):
            signal.signal(number, _unless_held(path, handler))

    def stop_when_orphaned() -> None:
        parent.join()
        while _is_held(path):
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGTERM)

    # After a SIGKILL of the gateway, the engine would otherwise keep the GPU.
    threading.Thread(target=stop_when_orphaned, daemon=True).start()


def _unless_held(path: str, handler: Any) -> Any:
    def handle(number: int, frame: Any) -> None:
        if _is_held(path):
            os.write(sys.stderr.fileno(), b"vLLM runs on until the gateway has drained.\n")
        else:
            handler(number, frame)

    return handle


def _is_held(path: str) -> bool:
    try:
        with Path(path).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
