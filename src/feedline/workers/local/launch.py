"""Starts worker processes, and ends them under a deadline."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from multiprocessing import connection, forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from feedline.system import host
from feedline.transport.channel import Channel, keep_from_children
from feedline.workers.local import inherited_files, serve
from feedline.workers.local.board import EXIT_CODE, PID, RUNNING, SLOTS, Board
from feedline.workers.local.serve import Inheritance, Link
from feedline.workers.messages import TASK_NUMBER

_REAP_S = 0.5
_NO_MORE = -1


class Child:
    """The trainer's handle on a process."""

    def __init__(self, channel: Channel, lifeline: socket.socket, board: Board, slot: int) -> None:
        self.channel, self._lifeline, self.slot = channel, lifeline, slot
        self.cells = board.cells(slot)
        #: None if the template forked it.
        self.process: BaseProcess | None = None
        #: Its number as a worker, while it has the dataset.
        self.worker_id: int | None = None
        self.ready = False
        self.leaving = False

    @property
    def pid(self) -> int:
        return (self.process and self.process.pid) or self.cells[PID]

    @property
    def gone(self) -> bool:
        """For when a stray copy of its socket hides its death."""
        return bool(self.pid) and not host.is_running(self.pid)

    def signal(self, number: int) -> None:
        if self.pid and not self.channel.ended and not self.gone:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.signal(getattr(signal, "SIGKILL", signal.SIGTERM))

    def reap(self) -> int | None:
        """Free all that belongs to a process that has ended. Returns its exit code, if known."""
        code = None
        if self.process is not None:
            self.process.join(_REAP_S)
            if (code := self.process.exitcode) is not None:
                self.process.close()
            self.process = None
        else:
            deadline = time.monotonic() + _REAP_S
            while self.cells[EXIT_CODE] == RUNNING and self.pid and time.monotonic() < deadline:
                time.sleep(0.001)
            if self.cells[EXIT_CODE] != RUNNING:
                code = self.cells[EXIT_CODE]
        self.channel.socket.close()
        self._lifeline.close()
        return code


@contextlib.contextmanager
def _group_signals_held(method: str) -> Iterator[None]:
    """A new process inherits the mask, and lifts it when its handlers are in place."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    # These serve the whole program, so they must not inherit it.
    if method != "fork":
        resource_tracker.ensure_running()
    if method == "forkserver":
        forkserver.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, serve.GROUP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start(context: Any, target: Callable[..., None], link: Link, inheritance: Inheritance) -> Any:
    if inheritance.recipe is not None:
        inheritance = inheritance._replace(open_files=inherited_files.note_open_files())
    process = context.Process(target=target, args=(link, inheritance), daemon=True)
    with _group_signals_held(context.get_start_method()):
        process.start()
    return process


def _template_main(link: Link, inheritance: Inheritance) -> None:
    """An idle copy of the trainer as the epoch began, which forks workers on request."""
    board = serve.settle_in(link, inheritance)
    requests = keep_from_children(link.channel)
    multiprocessing.current_process().daemon = False  # A daemon may not have children.
    context = multiprocessing.get_context("fork")
    children: dict[Any, tuple[BaseProcess, int]] = {}
    sources = [requests]
    while sources or children:
        for ready in connection.wait([*sources, *children]):
            if ready is not requests:
                process, slot = children.pop(ready)
                process.join()
                board.cells(slot)[EXIT_CODE] = process.exitcode or 0
                process.close()
                continue
            request, fds, _, _ = socket.recv_fds(requests, TASK_NUMBER.size, 2)
            if not request:
                serve.await_lifeline()
                return
            (slot,) = TASK_NUMBER.unpack(request)
            if slot == _NO_MORE:
                sources.clear()
                continue
            with socket.socket(fileno=fds[0]) as channel, socket.socket(fileno=fds[1]) as lifeline:
                own = link._replace(channel=channel, lifeline=lifeline, slot=slot)
                process = _start(context, serve.main, own, inheritance)
            children[process.sentinel] = (process, slot)


class Launcher:
    """What all processes of a pool share: the start method, the board and the task queue."""

    def __init__(self, context: Any, inheritance: Inheritance, shared_queue: bool) -> None:
        self.context, self.inheritance, self.shared_queue = context, inheritance, shared_queue
        self.board = Board()
        self.queue = host.task_queue() if shared_queue else None
        if self.queue is not None:
            keep_from_children(self.queue[0]).setblocking(False)
        self._template: Child | None = None
        self._in_use: dict[int, Child] = {}
        self._next_slot = 0

    def start(self, target: Callable[..., None] = serve.main) -> Child:
        """Raises `ConnectionError` if the template has died."""
        # Slots rotate, so that a late write for an earlier owner harms no one.
        while (slot := self._next_slot % SLOTS) in self._in_use:
            self._next_slot += 1
        self._next_slot += 1
        self.board.reset(slot)
        (channel, far_channel), (lifeline, far_lifeline) = socket.socketpair(), socket.socketpair()
        child = Child(Channel(channel, False), keep_from_children(lifeline), self.board, slot)
        queue = self.queue[1] if self.queue else None
        link = Link(far_channel, far_lifeline, queue, self.board.segment.address, slot, os.getpid())
        try:
            with far_channel, far_lifeline:
                if self._template is None:
                    child.process = _start(self.context, target, link, self.inheritance)
                else:
                    fds = [far_channel.fileno(), far_lifeline.fileno()]
                    socket.send_fds(self._template.channel.socket, [TASK_NUMBER.pack(slot)], fds)
        except BaseException:
            child.reap()
            raise
        self._in_use[slot] = child
        return child

    def freeze(self) -> None:
        """Fork later workers from a copy of the trainer as it is now."""
        self._template = self.start(_template_main)
        self._template.channel.socket.setblocking(True)

    def reap(self, child: Child) -> int | None:
        del self._in_use[child.slot]
        return child.reap()

    def dismiss_template(self) -> None:
        """It exits once it has reaped its children."""
        if self._template is not None and not self._template.leaving:
            self._template.leaving = True
            with contextlib.suppress(ConnectionError):
                self._template.channel.socket.send(TASK_NUMBER.pack(_NO_MORE))

    def empty_queue(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.queue and self.queue[1].recv(1, socket.MSG_DONTWAIT):
                pass

    def close(self) -> None:
        """Kill whatever is left."""
        children = sorted(self._in_use.values(), key=lambda child: child is self._template)
        for child in children:
            if child is not self._template:
                child.kill()
        for child in children:
            child.kill()
            self.reap(child)
        self._template = None
        for end in self.queue or ():
            end.close()
        self.board.segment.close()
