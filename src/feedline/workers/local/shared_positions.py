"""Sends a forked worker's writes where torch's would go, in a file that it may also read.

The worker has a position of its own in such a file, so that its reads are right. But a write with
no seek before it must go to the position that all processes share, or they would overwrite each
other. So the worker keeps the inherited descriptor too, and intercepts `write` and `seek`.
"""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable
from typing import Any

_lseek = os.lseek


class _Positions:
    """A worker's two positions in one file. They are equal after each of its writes."""

    def __init__(self, fd: int, offset: int, status: os.stat_result, appends: bool) -> None:
        self._own, self._shared, self.status, self._appends = fd, os.dup(fd), status, appends
        #: Where the two positions last were equal.
        self._joined_at = offset
        #: The last seek since then.
        self._sought: tuple[int, int] | None = None
        #: The shared position that the worker last asked for.
        self._last_tell: float = math.inf

    def _moved(self) -> bool:
        position = _lseek(self._own, 0, os.SEEK_CUR)
        return position != self._joined_at or bool(self._sought and position != self._last_tell)

    def _modified(self) -> bool:
        now, before = os.fstat(self._own), self.status
        return (now.st_mtime_ns, now.st_size) != (before.st_mtime_ns, before.st_size)

    def _join(self, leader: int, follower: int) -> None:
        self._joined_at = _lseek(follower, _lseek(leader, 0, os.SEEK_CUR), os.SEEK_SET)
        self._sought = None

    def write(self, write: Callable[[int, Any], int], data: Any) -> int:
        leader, follower = self._shared, self._own
        if self._sought == (0, os.SEEK_END):  # Another worker may have moved the end since.
            _lseek(self._shared, 0, os.SEEK_END)
        elif self._moved():
            leader, follower = follower, leader
        count = write(leader, data)
        self._join(leader, follower)
        return count

    def tell(self) -> int:
        """Unless the worker has moved, where its next write will go."""
        if not self._moved():
            if self._modified():
                self._join(self._shared, self._own)
            self._last_tell = self._joined_at
        return _lseek(self._own, 0, os.SEEK_CUR)

    def seek(self, offset: int, whence: int) -> int:
        position = _lseek(self._own, offset, whence)
        if (offset, whence) == (0, os.SEEK_CUR):
            return position  # A buffered file does this before each write.
        self._sought = (offset, whence)
        # It goes back to the shared position, or past what NumPy's `tofile` wrote there in C.
        if position == self._last_tell or (position > self._last_tell and self._modified()):
            self._join(self._own, self._shared)
        return position

    def catch_up(self) -> bool:
        """Move the shared position past writes that were not intercepted. False if too late."""
        count = _lseek(self._own, 0, os.SEEK_CUR) - self._joined_at
        if self._appends or self._sought or count <= 0 or not self._modified():
            return True
        if self._joined_at < self.status.st_size:
            return True  # It has read on from where the trainer was.
        self._joined_at += count
        return _lseek(self._shared, count, os.SEEK_CUR) == self._joined_at


_files: dict[int, _Positions] = {}


def _find(fd: int) -> _Positions | None:
    """None also if the worker has closed the file, and the number is now another's."""
    try:
        same = fd in _files and os.path.samestat(os.fstat(fd), _files[fd].status)
    except OSError:
        return None
    return _files[fd] if same else None


def _intercepted(write: Callable[[int, Any], int]) -> Callable[[int, Any], int]:
    return lambda fd, data: file.write(write, data) if (file := _find(fd)) else write(fd, data)


def _seek(fd: int, offset: int, whence: int) -> int:
    if (file := _find(fd)) is None:
        return _lseek(fd, offset, whence)
    return file.tell() if (offset, whence) == (0, os.SEEK_CUR) else file.seek(offset, whence)


def _intercept(raw: Any, file: _Positions) -> None:
    """Buffered and text files call these methods by name, so they find an instance's own."""

    def seek(offset: int, whence: int = os.SEEK_SET) -> int:
        raw.fileno()  # Raises if it is closed.
        return file.seek(offset, whence)

    raw.write = lambda data: os.write(raw.fileno(), data)
    raw.tell = lambda: os.lseek(raw.fileno(), 0, os.SEEK_CUR)
    raw.seek = seek


def keep(fd: int, offset: int, status: os.stat_result, appends: bool, objects: list[Any]) -> None:
    """Call in the worker, before `fd` gets a position of its own."""
    if not _files:
        vars(os).update(write=_intercepted(os.write), writev=_intercepted(os.writev), lseek=_seek)
    file = _files[fd] = _Positions(fd, offset, status, appends)
    for item in objects:
        if type(item) is io.FileIO:
            _intercept(item, file)
        elif not isinstance(item, io.IOBase):  # A named temporary file caches bound methods.
            for name in ("write", "seek", "tell"):
                vars(item).pop(name, None)


def check() -> str | None:
    """Call after each task. Returns an error's text if writes may have overwritten each other."""
    for fd in _files:
        if (file := _find(fd)) and not file.catch_up():
            return (
                f"Several processes wrote to the inherited file with descriptor {fd}, one of them "
                "from C code or a subprocess, and may have overwritten each other. Open the file "
                'for writing alone ("w") or for appending ("a" or "a+").'
            )
    return None
