"""The system calls, from the standard library and psutil alone. `linux` has faster ones."""

import contextlib
import mmap
import os
import socket
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

# Whether mappings hold no descriptor and `privatise` works.
CAN_PRIVATISE = False
# Whether a process that has only imported libraries may be forked. macOS's frameworks forbid it.
CAN_FORK_SAFELY = False


def create_memory_file() -> tuple[int, str]:
    """An empty file for sharing memory: its descriptor, and a path that other processes open."""
    return tempfile.mkstemp(prefix=f"feedline-{os.getpid()}-")


def remove_memory_file(path: str) -> None:
    with contextlib.suppress(OSError):  # It may have gone, with its folder or as it was closed.
        os.unlink(path)


def map_file(fd: int, size: int, private: bool) -> NDArray[np.uint8]:
    """The file's first bytes, mapped until the last view dies; copy-on-write if `private`."""
    access = mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE
    return np.frombuffer(mmap.mmap(fd, size, access=access), np.uint8)


def privatise(mapping: NDArray[np.uint8], fd: int) -> None:
    """Turn a shared mapping into a copy-on-write one at the same address, where possible."""


def mapped_path(mapping: NDArray[np.uint8]) -> str | None:
    """The present path of a whole mapping's file, or one that leads nowhere. None if unknown."""
    return None


def prefault(memory: NDArray[np.uint8]) -> None:
    """Fill the page tables in one call."""


def keep_heap() -> None:
    """Make the allocator reuse large blocks, so that each sample does not fault in new pages."""


def end_with_trainer(lifeline: socket.socket, trainer_pid: int) -> None:
    """End this process as soon as the other end of `lifeline` closes."""

    def watch() -> None:
        with contextlib.suppress(OSError):
            lifeline.recv(1)
        time.sleep(0.1)  # A dying process closes its descriptors before it counts as dead.
        if not is_running(trainer_pid):
            for path in Path(tempfile.gettempdir()).glob(f"feedline-{trainer_pid}-*"):
                remove_memory_file(str(path))
        os._exit(1)

    threading.Thread(target=watch, name="feedline-lifeline", daemon=True).start()


def is_running(pid: int) -> bool:
    """Whether the process exists and is no zombie."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class WaitingThread(NamedTuple):
    id: int
    #: How often it has stopped running. While that stays, it has not woken.
    switches: int
    has_timeout: bool


def threads_waiting_for_each_other(pid: int) -> list[WaitingThread]:
    """All of a child's threads, if each is known to wait on a lock that is the process's own."""
    return []


def open_files() -> dict[int, str]:
    """For each descriptor of this process that may be a regular file, a path that reopens it."""
    return {file.fd: file.path for file in psutil.Process().open_files() if file.fd >= 0}


def task_queue() -> tuple[socket.socket, socket.socket] | None:
    """Both ends of a queue that many processes can read without a lock, where there is one."""
    return None


def usable_cores() -> float:
    """The cores that affinity and quota leave to this process."""
    return os.cpu_count() or 1


def free_memory() -> int:
    """The bytes that this process can still allocate."""
    return psutil.virtual_memory().available


def oom_kills() -> int:
    """A counter that rises when the kernel kills a process for lack of memory."""
    return 0


def runnable_seconds() -> float:
    """The time that the calling thread has spent waiting for a core."""
    return 0.0


def peak_memory() -> int:
    """The largest resident size of this process so far, or else the present one."""
    return int(psutil.Process().memory_info().rss)
