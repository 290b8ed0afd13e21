"""What Linux knows of another process, and psutil does not tell."""

import ctypes
import time
from pathlib import Path

import psutil

_LIBC = ctypes.CDLL(None)


def cpu_seconds(process: psutil.Process) -> float:
    """Of all its threads. psutil's figure moves in steps of 10 ms."""
    clock = ctypes.c_int()
    if _LIBC.clock_getcpuclockid(process.pid, ctypes.byref(clock)):
        raise psutil.NoSuchProcess(process.pid)
    return time.clock_gettime(clock.value)


def peak_rss(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10
