"""Two of CUDA's rules that bind every part that uses it: one for forks, and one for graphs."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

_CAPTURE_MODE_THREAD_LOCAL = 1

_holders: weakref.WeakSet[object] = weakref.WeakSet()
_inherited: list[object] = []


def keep_in_forks(holder: object) -> None:
    """A forked child will never free this object, which holds something of the driver's.

    Freeing an event there aborts the child. Pinned memory may be left out of a fork, so unmapping
    it there would remove whatever has since taken its address.
    """
    _holders.add(holder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_holders))


@functools.cache
def _exchange_capture_mode() -> Any:
    """The driver's function, which torch does not offer. None without NVIDIA's driver."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return driver.cuThreadExchangeStreamCaptureMode
    return None


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Lets this thread query, wait and allocate while another one captures a graph.

    By default, any such call fails, and spoils that graph.
    """
    exchange = _exchange_capture_mode()
    mode = ctypes.byref(ctypes.c_int(_CAPTURE_MODE_THREAD_LOCAL))
    is_changed = exchange is not None and exchange(mode) == 0
    try:
        yield
    finally:
        if is_changed:
            exchange(mode)
