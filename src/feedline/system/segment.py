"""Shared memory that grows, that other processes can open, and that needs no clean-up."""

from __future__ import annotations

import os
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.system import files, host


class Address(NamedTuple):
    """How another process on this machine opens a segment, for as long as its creator has it."""

    path: str
    inode: int  # Paths are reused, so this tells the segment from a later one.


#: Those of all open segments, which tells them from the user's files.
descriptors: set[int] = set()


def _release(fd: int, path: str, creator_pid: int | None) -> None:
    descriptors.discard(fd)
    os.close(fd)
    if os.getpid() == creator_pid:
        host.remove_memory_file(path)


class Segment:
    """A memory file. Its pages go when the last descriptor and mapping of it have gone.

    `Segment()` creates an empty one and `Segment(address)` opens another process's, or raises
    `FileNotFoundError`. Untouched pages cost nothing and read as zeros.
    """

    def __init__(self, address: Address | None = None) -> None:
        if address is None:
            self.fd, path = host.create_memory_file()
        else:
            path = address.path
            # Checked before opening too: the path may now lead to a pipe or a device.
            if os.stat(path).st_ino != address.inode:
                raise FileNotFoundError(f"the shared memory at {path} is gone")
            self.fd = os.open(path, os.O_RDWR | getattr(os, "O_BINARY", 0))
        descriptors.add(self.fd)
        self.close = weakref.finalize(
            self, _release, self.fd, path, None if address else os.getpid()
        )
        self.address = Address(path, os.fstat(self.fd).st_ino)
        if address not in (None, self.address):
            self.close()
            raise FileNotFoundError(f"the shared memory at {path} is gone")

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def grow(self, size: int) -> None:
        """Make the file at least `size` long. The last of those bytes may be set to zero.

        Unlike `ftruncate` this never shrinks it, so several processes may grow it at once.
        """
        if self.size < size:
            self.write(memoryview(b"\0"), size - 1)

    def write(self, data: memoryview, offset: int) -> None:
        files.write_all(self.fd, data, offset)

    def map(self, size: int, *, private: bool = False) -> NDArray[np.uint8]:
        """The first `size` bytes, valid after `close` too. `private` makes them copy-on-write."""
        return host.map_file(self.fd, size, private)
