"""A child process that cannot outlive the trainer: the handle on it, and its first steps."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
from collections.abc import Callable
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from feedline.system import host, out_of_processes
from feedline.system.interrupts import restoring
from feedline.transport.channel import Channel, keep_from_children

# Terminals and job schedulers send these to the whole group; only the trainer should react.
_GROUP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
    if hasattr(signal, name)
]
_REAP_S = 0.5


class Link(NamedTuple):
    """A child's ends of its connections to the trainer."""

    trainer_pid: int
    channel: socket.socket
    #: Carries nothing. The child ends when the trainer's end closes, however that comes about.
    lifeline: socket.socket
    #: The tasks that any worker may take, if the pool shares them.
    queue: socket.socket | None = None


class Child:
    """The trainer's handle on a process. `start` makes the process from its `Link`."""

    def __init__(self, start: Callable[[Link], Any], queue: socket.socket | None = None) -> None:
        (channel, far_channel), (lifeline, far_lifeline) = socket.socketpair(), socket.socketpair()
        self.channel = Channel(channel, blocking=False)
        self._lifeline = keep_from_children(lifeline)
        with far_channel, far_lifeline, contextlib.ExitStack() as on_failure:
            on_failure.callback(self._disconnect)
            #: A `multiprocessing.Process`, or a `template.ForkedProcess`.
            self.process = start(Link(os.getpid(), far_channel, far_lifeline, queue))
            on_failure.pop_all()

    @property
    def pid(self) -> int | None:
        """None while a template has yet to fork it."""
        pid: int | None = self.process.pid
        return pid

    @property
    def gone(self) -> bool:
        """Whether it has died. A stray copy of its socket can hide that from the channel."""
        return self.pid is not None and not host.is_running(self.pid)

    def signal(self, number: int) -> None:
        if self.pid and not self.channel.ended and not self.gone:
            # Windows denies access to a process that is already dying.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.signal(getattr(signal, "SIGKILL", signal.SIGTERM))

    def close(self) -> int | None:
        """Kill it if need be, and free all that belongs to it. Returns its exit code, if known."""
        self.kill()
        self.process.join(_REAP_S)
        code: int | None = self.process.exitcode
        # Dropping a `Process` frees it too. Closing one can break another thread's `start()`.
        if not isinstance(self.process, BaseProcess):
            self.process.close()
        del self.process
        self._disconnect()
        return code

    def _disconnect(self) -> None:
        self.channel.socket.close()
        self._lifeline.close()


def start_process(context: Any, main: Callable[[Link], None], link: Link) -> Any:
    """A new process of this `multiprocessing` context, which runs `main(link)`."""
    process = context.Process(target=_run, args=(main, link), daemon=True)
    try:
        _holding_group_signals(context.get_start_method(), process.start)
    except BlockingIOError as error:
        raise BlockingIOError(error.errno, out_of_processes("a DataLoader worker")) from None
    return process


def _holding_group_signals(method: str, start: Callable[[], None]) -> None:
    """A new process inherits the mask, and lifts it when its handlers are in place."""
    if not hasattr(signal, "pthread_sigmask"):
        start()
        return
    # These serve the whole program, so they must not inherit it.
    if method != "fork":
        resource_tracker.ensure_running()
    if method == "forkserver":
        forkserver.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])

    def block_and_start() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)
        start()

    restoring(block_and_start, lambda: signal.pthread_sigmask(signal.SIG_SETMASK, before))


def _run(main: Callable[[Link], None], link: Link) -> None:
    gc.freeze()  # A collection would copy every page of the parent's objects.
    host.end_with_trainer(keep_from_children(link.lifeline), link.trainer_pid)
    signal.set_wakeup_fd(-1)
    for number in _GROUP_SIGNALS:
        handle_signal(number, lambda: None)  # Programs that it runs would inherit SIG_IGN.
    if hasattr(signal, "pthread_sigmask"):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _GROUP_SIGNALS)
    main(link)


def handle_signal(number: int, handler: Callable[[], None]) -> None:
    """Set a handler that does not make C libraries' system calls fail with EINTR."""
    signal.signal(number, lambda number, frame: handler())
    if hasattr(signal, "siginterrupt"):
        signal.siginterrupt(number, False)
