"""Gives a forked worker its own position in each file that the trainer has open for reading.

A fork shares positions, so workers that seek and read would silently get each other's bytes.
Writers need that sharing, though: `shared_positions` restores it for files that are open for both.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import stat
import tempfile
import weakref
from typing import Any, NamedTuple

from feedline.system import host, segment
from feedline.workers.local import shared_positions

_FILE_TYPES = (io.FileIO, io.BufferedRandom, getattr(tempfile, "_TemporaryFileWrapper", io.FileIO))


class OpenFile(NamedTuple):
    fd: int
    path: str
    flags: int
    offset: int
    status: os.stat_result
    #: If it is open for writing too, the Python objects that stand for it.
    objects: list[Any]


def note_open_files() -> list[OpenFile]:
    """Call just before the fork: afterwards the trainer may already have moved on."""
    import fcntl  # Only systems that fork have it.

    found, outputs = [], []
    for fd, path in sorted(host.open_files().items()):
        with contextlib.suppress(OSError):
            status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
            if fd in (1, 2):
                outputs.append(status)
            elif (
                stat.S_ISREG(status.st_mode)
                and not (flags & os.O_WRONLY or fd in segment.descriptors)
                and not (flags & os.O_RDWR and any(os.path.samestat(status, o) for o in outputs))
            ):
                found.append(OpenFile(fd, path, flags, os.lseek(fd, 0, os.SEEK_CUR), status, []))
    _find_objects({file.fd: file for file in found if file.flags & os.O_RDWR})
    # An empty file has nothing to read, so even writers that we cannot see may keep sharing it.
    return [file for file in found if not (file.flags & os.O_RDWR and _is_empty(file))]


def _is_empty(file: OpenFile) -> bool:
    buffers = [item for item in file.objects if isinstance(item, io.BufferedRandom)]
    return not file.status.st_size and not any(buffer.tell() for buffer in buffers)


@functools.lru_cache(maxsize=1)
def _search(files: frozenset[tuple[int, int]]) -> list[tuple[int, weakref.ref[Any]]]:
    """The objects of these descriptors. It takes tens of milliseconds, hence the cache."""
    found, fds = [], dict(files)
    for item in [item for item in gc.get_objects() if issubclass(type(item), _FILE_TYPES)]:
        with contextlib.suppress(Exception):  # It is closed, or only half made.
            if item.fileno() in fds:
                found.append((item.fileno(), weakref.ref(item)))
    return found


def _find_objects(files: dict[int, OpenFile]) -> None:
    key = frozenset((fd, file.status.st_ino) for fd, file in files.items())
    if not key:
        return
    if any(getattr(reference(), "closed", True) for _, reference in _search(key)):
        _search.cache_clear()  # The file has been opened again under the same number.
    for fd, reference in _search(key):
        if (item := reference()) is not None:
            files[fd].objects.append(item)


def reopen(files: list[OpenFile]) -> None:
    for file in files:
        # It may have been closed since, or (on the portable path) deleted.
        with contextlib.suppress(OSError):
            if not os.path.samestat(os.fstat(file.fd), file.status):
                continue
            own = os.open(file.path, file.flags & ~os.O_NOFOLLOW & ~getattr(os, "O_TMPFILE", 0))
            if os.path.samestat(os.fstat(own), file.status):
                if file.flags & os.O_RDWR:
                    appends = bool(file.flags & os.O_APPEND)
                    shared_positions.keep(file.fd, file.offset, file.status, appends, file.objects)
                os.lseek(own, file.offset, os.SEEK_SET)
                os.dup2(own, file.fd, os.get_inheritable(file.fd))
            os.close(own)
