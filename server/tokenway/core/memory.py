"""Tells glibc's allocator how a gateway uses memory. With another C library it does nothing."""

import ctypes
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LIBC: Any = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "malloc_trim")


def give_back() -> None:
    """Returns free pages to the system, which each thread's heap would otherwise keep."""
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)


def keep_pages_for_prompts() -> None:
    """Otherwise each prompt's pages go back to the kernel, to be faulted in for the next."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 16 << 20)
