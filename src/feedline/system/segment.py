"""Shared memory that grows, that other processes can open, and that needs no clean-up."""

from __future__ import annotations

import os
import sys
import weakref
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.system import files, host

if sys.platform == "win32":
    from feedline.system.windows import Section


#: How another process on this machine opens a segment, for as long as its creator has it. For a
#: file, that is its path and its inode, since paths are reused.
Address = tuple[str, int]


class Segment(Protocol):
    """Its pages go when the last process has closed and unmapped it. They begin as zeros.

    A page may be touched only after `grow`, `commit` or `write`, in any process, has covered it.
    """

    #: None if it is no file.
    fd: int | None
    close: weakref.finalize[Any, Any]

    @property
    def address(self) -> Address: ...

    @property
    def size(self) -> int:
        """How far it has grown."""

    def grow(self, size: int, spare: int = 0) -> None:
        """Make it at least `size` long, and `spare` more if it can. It never shrinks.

        Several processes may do so at once, but the last of those bytes may be set to zero.
        """

    def commit(self, offset: int, size: int) -> None:
        """Make these bytes, which are within the capacity that was asked for, usable."""

    def write(self, data: memoryview, offset: int) -> None:
        """Unlike a store to a mapping, this raises `OSError` when there is no room."""

    def map(self, size: int, *, private: bool = False) -> NDArray[np.uint8]:
        """The first `size` bytes, valid after `close` too. `private` makes them copy-on-write."""

    @property
    def can_lock(self) -> bool: ...

    def lock(self) -> AbstractContextManager[None]:
        """Excludes other threads and processes. The system unlocks it if we die."""


def create_segment(size: int = 0, capacity: int = 0) -> Segment:
    """One of `size` usable bytes. With a `capacity`, so many can be mapped, and no more used."""
    if sys.platform == "win32":
        return Section.create(size, capacity)
    segment = FileSegment(*host.create_memory_file(), is_creator=True)
    segment.grow(capacity or size)  # The file is sparse.
    return segment


def open_segment(address: Address) -> Segment:
    """Raises `FileNotFoundError` if it is gone."""
    if sys.platform == "win32":
        return Section.open(*address)
    return FileSegment.open(address)


#: Those of all open segments, which tells them from the user's files.
descriptors: set[int] = set()


def _release(fd: int, path: str, creator_pid: int | None) -> None:
    descriptors.discard(fd)
    os.close(fd)
    if os.getpid() == creator_pid:
        host.remove_memory_file(path)


class FileSegment:
    """A `Segment` that is a file: in memory, or for a cache that spills, on a disk."""

    fd: Any

    def __init__(self, fd: int, path: str, is_creator: bool) -> None:
        self.fd, self.address = fd, (path, os.fstat(fd).st_ino)
        descriptors.add(fd)
        self.close = weakref.finalize(self, _release, fd, path, os.getpid() if is_creator else None)

    @classmethod
    def open(cls, address: Address) -> FileSegment:
        path, inode = address
        # A path in /proc may lead to a pipe or a device by now, which must not be opened.
        if not files.ON_LINUX or os.stat(path).st_ino == inode:
            segment = cls(files.open_shared(path), path, is_creator=False)
            if segment.address == address:
                return segment
            segment.close()
        raise FileNotFoundError(f"the shared memory at {path} is gone")

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def grow(self, size: int, spare: int = 0) -> None:
        if self.size < size:
            self.write(memoryview(b"\0"), size + spare - 1)  # `ftruncate` could shrink it.

    def commit(self, offset: int, size: int) -> None:
        """A file's pages come as they are touched."""

    def write(self, data: memoryview, offset: int) -> None:
        files.write_all(self.fd, data, offset)

    def map(self, size: int, *, private: bool = False) -> NDArray[np.uint8]:
        return host.map_file(self.fd, size, private)

    @property
    def can_lock(self) -> bool:
        """Outside Linux a lock needs the file's path, which goes with its creator's copy."""
        return files.ON_LINUX or os.path.exists(self.address[0])

    def lock(self) -> AbstractContextManager[None]:
        return files.exclusive(self.fd, self.address[0])
