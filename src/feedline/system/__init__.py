"""What the operating system, the GPU and torch's internals offer, behind functions of our own.

`linux` and `portable` offer the same functions, and `host` is the one in use. Setting
FEEDLINE_PORTABLE=1 selects the portable one on Linux too, which is how the tests reach it.
"""

import os
import sys

from feedline.system import portable

host = portable
if sys.platform == "linux" and not os.environ.get("FEEDLINE_PORTABLE"):
    from feedline.system import linux

    if linux.usable():
        host = linux  # type: ignore[misc]


def most_open_files() -> int:
    """The limit on this process's descriptors, or a safe guess where there is none to ask for."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if limit > 0 else 512


__all__ = ["host", "most_open_files"]
