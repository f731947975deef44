"""Messages over a socket. The trainer's end never blocks, so neither side can wait for ever."""

from __future__ import annotations

import os
import pickle
import selectors
import socket
import struct
import time
import weakref
from typing import Any

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 64 << 10

# A process sees its peer die only if no other process has inherited the peer's end.
_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_from_children(end: socket.socket) -> socket.socket:
    end.set_inheritable(False)
    _private.add(end)
    return end


def _close_in_child() -> None:
    for end in list(_private):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)


class Channel:
    """One end of a connection that carries pickles, each after its length."""

    def __init__(self, end: socket.socket, blocking: bool) -> None:
        self.socket = keep_from_children(end)
        end.setblocking(blocking)
        if end.family in (socket.AF_INET, socket.AF_INET6):  # Windows' `socketpair` is TCP.
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._inbox = bytearray()
        self.outbox = bytearray()
        #: Whether the other end has closed, and all that it sent has been received.
        self.ended = False

    def send(self, pickled: bytes) -> None:
        self.outbox += _LENGTH.pack(len(pickled))
        self.outbox += pickled
        self.flush()

    def flush(self) -> None:
        try:
            while self.outbox:
                del self.outbox[: self.socket.send(self.outbox)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.outbox.clear()  # Receiving will tell that the peer is gone.

    def receive(self) -> list[bytes]:
        """The messages that one read completes."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        self.ended = not data
        inbox = self._inbox
        inbox += data
        messages = []
        while len(inbox) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(inbox)[0]
            if len(inbox) < end:
                break
            messages.append(bytes(inbox[_LENGTH.size : end]))
            del inbox[:end]
        return messages

    def post(self, message: Any) -> None:
        self.send(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


class Selector:
    """Waits for any of several sockets. Unlike epoll, it holds no descriptor."""

    def __init__(self) -> None:
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        # It refers to itself, so its labels would otherwise live until a collection.
        self.close = weakref.finalize(self, self._selector.close)
        self.close.atexit = False

    def add(self, end: socket.socket, label: Any) -> None:
        self._selector.register(end, selectors.EVENT_READ, label)

    def remove(self, end: socket.socket) -> None:
        self._selector.unregister(end)

    def wait(self, timeout_s: float | None) -> list[Any]:
        """The labels of the sockets that can be read."""
        if not self._selector.get_map():  # Windows refuses to wait for nothing.
            time.sleep(timeout_s or 0)
            return []
        return [key.data for key, _ in self._selector.select(timeout_s)]
