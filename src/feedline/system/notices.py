"""Lets a user's processes on one machine find what the first of them made, with no file to remove.

The first to bind a name in Linux's abstract socket namespace has posted its notice. It never
accepts a connection: connecting only tells the others its pid, and they read the notice from a
memory file among its descriptors. Elsewhere, every process finds itself the first.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import time
import weakref
from pathlib import Path

from feedline.system.files import ON_LINUX, write_all

_CREDENTIALS = struct.Struct("iII")
_ATTEMPTS = 20


def post_once(name: str, notice: bytes, owner: object) -> bytes | None:
    """The notice posted under this name; or None, and ours stays posted while `owner` lives."""
    if not ON_LINUX:
        return None
    from feedline.system.linux import memfd

    name = f"feedline-{os.getuid()}-{name}"
    with contextlib.ExitStack() as stack:
        fd = memfd(name)
        stack.callback(os.close, fd)
        write_all(fd, memoryview(notice), 0)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        for _ in range(_ATTEMPTS):
            try:
                listener.bind(f"\0{name}")
            except OSError:
                with contextlib.suppress(OSError):
                    return _read_notice(name)
                time.sleep(0.005)  # Its owner has yet to listen, or has just gone.
            else:
                listener.listen(socket.SOMAXCONN)
                weakref.finalize(owner, stack.pop_all().close)
                break
    return None


def _read_notice(name: str) -> bytes | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(f"\0{name}")
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(peer)
    if uid == os.getuid():
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(link) == f"/memfd:{name} (deleted)":
                    return link.read_bytes()
    return None
