"""Lets a profiler that this process starts read this process."""

import ctypes
import os
import sys

_PR_SET_PTRACER = 0x59616D61


def let_children_trace() -> None:
    """Under Linux's Yama, only ancestors may by default. Naming a process admits its children."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getpid()), 0, 0, 0)
