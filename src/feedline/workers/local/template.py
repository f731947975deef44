"""A template: an idle process that forks workers on request, so that all start from its state.

A request is a length, and then so many bytes of pickled names of libraries to import. Length zero
asks for a fork, and comes with sockets: one for reports, and those of the worker's `Link`. The
template reports the worker's pid, and later its exit code, which only a parent can learn.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import struct
import threading
from collections.abc import Callable
from multiprocessing import connection
from typing import Any

from feedline.transport.channel import Channel, keep_from_children
from feedline.workers import messages
from feedline.workers.local.child import Child, Link, handle_signal, start_process
from feedline.workers.local.libraries import preload

_NUMBER = struct.Struct("q")
_TO_EXIT_S = 0.1


class ForkedProcess:
    """What `Child` needs of a `multiprocessing.Process`, for one that a template forks."""

    def __init__(self, reports: socket.socket) -> None:
        self._reports, self.close = keep_from_children(reports), reports.close
        self._pid: int | None = None
        self.exitcode: int | None = None

    def _next_report(self, timeout_s: float) -> int | None:
        self._reports.settimeout(timeout_s)
        with contextlib.suppress(OSError, struct.error):  # None yet, or the template has died.
            return int(*_NUMBER.unpack(self._reports.recv(_NUMBER.size)))
        return None

    @property
    def pid(self) -> int | None:
        self._pid = self._pid or self._next_report(0)
        return self._pid

    def join(self, timeout_s: float) -> None:
        if self.pid:
            self.exitcode = self._next_report(timeout_s)


class Template:
    """The trainer's handle on a child that runs `serve_forks`. Several threads may use it."""

    def __init__(self, child: Child) -> None:
        self.child, self._requests = child, child.channel.socket
        self._requests.setblocking(True)
        self._lock = threading.Lock()

    @property
    def gone(self) -> bool:
        return self.child.gone

    def start_worker(self, queue: socket.socket | None) -> Child:
        """Does not wait for the fork. Raises `ConnectionError` if the template has died."""
        return Child(self._request_fork, queue)

    def _request_fork(self, link: Link) -> ForkedProcess:
        reports, far_reports = socket.socketpair()
        fds = [end.fileno() for end in (far_reports, *link[1:]) if end is not None]
        with self._lock, reports, far_reports:
            socket.send_fds(self._requests, [_NUMBER.pack(0)], fds)
            return ForkedProcess(reports.dup())

    def preload(self, libraries: list[str]) -> None:
        names = pickle.dumps(libraries)
        with self._lock, contextlib.suppress(ConnectionError):
            self._requests.sendall(_NUMBER.pack(len(names)) + names)

    def dismiss(self) -> None:
        """It exits once it has reaped its workers."""
        with contextlib.suppress(OSError):
            self._requests.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.dismiss()
        self.child.process.join(_TO_EXIT_S)
        self.child.close()


def serve_forks(worker_main: Callable[[Link], None], link: Link) -> None:
    """The template's main function."""
    requests = keep_from_children(link.channel)
    multiprocessing.current_process().daemon = False  # A daemon may not have children.
    # For each worker's sentinel, the process and the socket for its reports.
    workers: dict[Any, tuple[Any, socket.socket]] = {}

    def reap() -> None:
        for sentinel in connection.wait(list(workers), 0):
            if ended := workers.pop(sentinel, None):
                process, reports = ended
                process.join()
                _report(reports, process.exitcode)
                process.close()
                reports.close()

    listening = [requests]
    while listening or workers:
        if requests in connection.wait([*listening, *workers]):
            header, fds, _, _ = socket.recv_fds(requests, _NUMBER.size, 4)
            if not header:
                listening.clear()
            elif length := _NUMBER.unpack(header)[0]:
                handle_signal(signal.SIGCHLD, reap)  # Importing takes seconds.
                preload(pickle.loads(requests.recv(length, socket.MSG_WAITALL)))
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            elif forked := _fork(worker_main, link.trainer_pid, fds):
                workers[forked[0].sentinel] = forked
        reap()
    os._exit(0)  # Finalising an interpreter that has imported torch takes half a second.


def _fork(main: Callable[[Link], None], trainer_pid: int, fds: list[int]) -> tuple[Any, Any] | None:
    reports, *ends = (socket.socket(fileno=fd) for fd in fds)
    keep_from_children(reports)
    try:
        process = start_process(multiprocessing.get_context("fork"), main, Link(trainer_pid, *ends))
        _report(reports, process.pid)
        return process, reports
    except BlockingIOError as error:
        Channel(ends[0], blocking=True).post((messages.UNBORN, error))
        reports.close()
        return None
    finally:
        for end in ends:  # Only now, so that the trainer knows the pid when it sees a death.
            end.close()


def _report(reports: socket.socket, number: int) -> None:
    with contextlib.suppress(ConnectionError):  # The pool has ended.
        reports.send(_NUMBER.pack(number))
