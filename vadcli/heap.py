"""Return freed memory, which glibc would retain, to the operating system."""

import ctypes
import platform
import threading

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MMAP_THRESHOLD_BYTES = 6 << 20
"""Larger blocks, as on a model's first use, are rare and must not fragment the heap."""
_TRIM_INTERVAL_S = 10
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim_heap() -> None:
    if _glibc:
        _glibc.malloc_trim(0)


def trim_heap_periodically(stop: threading.Event) -> None:
    """Trim a long-running, multithreaded process until `stop`. The malloc options persist."""
    if _glibc:
        _glibc.mallopt(_M_ARENA_MAX, 1)
        _glibc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 4 * _MMAP_THRESHOLD_BYTES)
        while not stop.wait(_TRIM_INTERVAL_S):
            trim_heap()
