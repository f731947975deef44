"""Names a file so that another process opens that very file, or gets an error."""

from __future__ import annotations

import contextlib
import os
import socket
import zlib
from typing import NamedTuple

_SAMPLED_BYTES = 4096


class FileIdentity(NamedTuple):
    """An absolute path, and what tells the file from any other that may take its place.

    On the same machine that is the inode. Other machines may hold copies, so there it is the size
    and a checksum of the first and last bytes.
    """

    path: str
    machine: str
    inode: int
    size: int
    checksum: int

    def is_current(self) -> bool:
        """Whether the path still leads to this file."""
        try:
            if self.machine == socket.gethostname():
                return os.stat(self.path).st_ino == self.inode
            found = identify(self.path)
        except OSError:
            return False
        return (found.size, found.checksum) == (self.size, self.checksum)

    def verify(self) -> None:
        """Call after opening the path, so that a replacement cannot slip in between."""
        if not self.is_current():
            raise OSError(f"{self.path!r} is no longer the file that the dataset had opened")


def identify(path: str) -> FileIdentity:
    """The file that is at this path now."""
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        head = file.read(_SAMPLED_BYTES)
        file.seek(max(0, status.st_size - _SAMPLED_BYTES))
        checksum = zlib.crc32(head + file.read(_SAMPLED_BYTES))
    path = os.path.abspath(path)
    return FileIdentity(path, socket.gethostname(), status.st_ino, status.st_size, checksum)


def identify_open_file(fd: int, name: str | bytes | int) -> FileIdentity | None:
    """The regular file that was opened under `name`. None if no path leads to it any more."""
    paths = [] if isinstance(name, int) else [os.fsdecode(name)]
    with contextlib.suppress(OSError):  # Linux knows the path after a rename or a `chdir` too.
        paths.append(os.readlink(f"/proc/self/fd/{fd}"))
    for path in paths:
        if os.path.isfile(path) and os.path.samestat(os.stat(path), os.fstat(fd)):
            return identify(path)
    return None
