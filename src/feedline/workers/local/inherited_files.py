"""Gives a forked worker its own position in each file that the trainer has open for reading.

A fork shares positions, so workers that seek and read would silently get each other's bytes.
"""

from __future__ import annotations

import contextlib
import os
import stat
from typing import NamedTuple

from feedline.system import host


class OpenFile(NamedTuple):
    fd: int
    path: str
    flags: int
    offset: int
    status: os.stat_result


def note_open_files() -> list[OpenFile]:
    """Call just before the fork: afterwards the trainer may already have moved on."""
    import fcntl  # Only systems that fork have it.

    found, outputs = [], []
    for fd, path in sorted(host.open_files().items()):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                continue
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            # Writers must go on sharing the position, or they would overwrite each other.
            if fd in (1, 2) or flags & os.O_WRONLY or (flags & os.O_RDWR and not status.st_size):
                outputs.append(status)
            elif not any(
                os.path.samestat(status, output) for output in outputs if flags & os.O_RDWR
            ):
                offset = os.lseek(fd, 0, os.SEEK_CUR)
                if flags & os.O_RDWR and offset == status.st_size:
                    flags |= os.O_APPEND  # It may be a log. Reading works all the same.
                found.append(OpenFile(fd, path, flags, offset, status))
    return found


def reopen(files: list[OpenFile]) -> None:
    for file in files:
        # It may have been closed since, or (on the portable path) deleted.
        with contextlib.suppress(OSError):
            if not os.path.samestat(os.fstat(file.fd), file.status):
                continue
            own = os.open(file.path, file.flags & ~os.O_NOFOLLOW & ~getattr(os, "O_TMPFILE", 0))
            if os.path.samestat(os.fstat(own), file.status):
                os.lseek(own, file.offset, os.SEEK_SET)
                os.dup2(own, file.fd, os.get_inheritable(file.fd))
            os.close(own)
