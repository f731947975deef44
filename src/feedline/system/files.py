"""Reading, writing and locking files without a file position, so that threads and forks may."""

from __future__ import annotations

import contextlib
import os
import struct
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from feedline.system import host, portable

ON_LINUX = host is not portable
READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)

if sys.platform == "win32":
    from feedline.system import windows

    open_shared = windows.open_shared
    _position_lock = threading.Lock()

    def read_parts(fd: int, buffers: Any, offset: int) -> int:
        with _position_lock, open(fd, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return sum(map(file.readinto, buffers))

    def _write_some(fd: int, data: memoryview, offset: int) -> int:
        with _position_lock:
            os.lseek(fd, offset, os.SEEK_SET)
            return os.write(fd, data)

else:
    import fcntl

    #: Fills the buffers in turn from an offset, and returns the count of bytes, which may be short.
    read_parts = os.preadv
    _write_some = os.pwrite

    def open_shared(path: str) -> int:
        return os.open(path, os.O_RDWR)


def read_into(fd: int, buffer: Any, offset: int) -> bool:
    """Fill a flat buffer of bytes. False if the file ends first."""
    done = read_parts(fd, (buffer,), offset)
    while done < len(buffer):
        count = read_parts(fd, (memoryview(buffer)[done:],), offset + done)
        if not count:
            return False
        done += count
    return True


def write_all(fd: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += _write_some(fd, data[done:], offset + done)


def create_scratch_file(folder: str) -> tuple[int, str]:
    """Like `host.create_memory_file`, but on disk. Linux and Windows remove it however we end."""
    prefix = f"feedline-{os.getpid()}-"
    if not ON_LINUX and sys.platform != "win32":
        return tempfile.mkstemp(prefix=prefix, dir=folder)
    with tempfile.TemporaryFile(prefix=prefix, dir=folder) as file:
        fd = os.dup(file.fileno())
    return fd, f"/proc/{os.readlink('/proc/self')}/fd/{fd}" if ON_LINUX else file.name


def reopen(fd: int, path: str) -> int:
    """A new description of an open file, which others reach at `path`."""
    return open_shared(f"/proc/self/fd/{fd}" if ON_LINUX else path)


@contextlib.contextmanager
def exclusive(fd: int, path: str) -> Iterator[None]:
    """Lock a file against other threads and processes. The kernel unlocks it if we die."""
    own = reopen(fd, path)  # A lock belongs to a description, and forks and threads share `fd`'s.
    try:
        fcntl.flock(own, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(own, fcntl.LOCK_UN)  # Closing would not do, if a thread has forked since.
    finally:
        os.close(own)


# Linux's numbers. Pythons that were built against old headers, as some of conda's, lack the names.
_F_OFD_SETLK, _F_OFD_SETLKW = 37, 38


@contextlib.contextmanager
def claimed(fd: Any, path: str, number: int, wait: bool) -> Iterator[bool]:
    """Like `exclusive`, with a lock for each number, to save work that another is doing.

    Gives False if another has the claim and `wait` is false. Outside Linux, all claims succeed.
    """
    if not ON_LINUX:
        yield True
        return

    def request(command: int, kind: int) -> None:
        fcntl.fcntl(own, command, struct.pack("hhqqi4x", kind, os.SEEK_SET, number, 1, 0))

    own = reopen(fd, path)
    try:
        try:
            request(_F_OFD_SETLKW if wait else _F_OFD_SETLK, fcntl.F_WRLCK)
            granted = True
        except BlockingIOError:
            granted = False
        yield granted
    finally:
        request(_F_OFD_SETLK, fcntl.F_UNLCK)
        os.close(own)
