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


def out_of_processes(what: str) -> str:
    """The words for a system that refuses to start `what`, a process or a thread."""
    limit = os.sysconf("SC_CHILD_MAX") if hasattr(os, "sysconf") else -1
    return (
        f"cannot start {what}: the limit on processes and threads is reached. `ulimit -u` is "
        f"{limit if limit > 0 else 'unlimited'}, and a container may have a pids limit too. Raise "
        "the limit, or use fewer workers and threads."
    )


__all__ = ["host", "most_open_files", "out_of_processes"]
