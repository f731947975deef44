"""Tells when a worker fails because it was forked.

A fork has none of its parent's other threads, so it can wait for ever for their work or for a lock
that one of them held. Some libraries know that, and refuse.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable

from feedline.system import host
from feedline.system.portable import WaitingThread

# A signal's handler could still end the wait, so it must last.
_STILL_FOR_S = 1.0
_REFUSAL = re.compile(r"^\S.*\bfork[- ]?(un)?safe.*", re.IGNORECASE | re.MULTILINE)
# fsspec waits for its event loop's thread a second at a time, for ever.
_WAIT_IN_FSSPEC = re.compile(r'(threading\.py", line \d+ in wait\n.*)+fsspec.asyn\.py.* in sync')
# tqdm's monitor wakes now and then, but never releases anyone.
_PROGRESS_MONITOR = re.compile(r"tqdm._monitor\.py.* in run")


def refusal_among(errors: Iterable[str]) -> str | None:
    """The line in which one of these errors or tracebacks says that a fork is the cause."""
    return next((match[0] for error in errors if (match := _REFUSAL.search(error))), None)


class DeadlockWatch:
    """For one process. It is deadlocked if all its threads wait for each other, with no timeout.

    A wait for a disk, a network, a clock or another process is of another kind.
    """

    def __init__(self) -> None:
        self._threads: list[WaitingThread] = []
        self._since = time.monotonic()
        self._stack: str | None = None

    def is_deadlocked(self, pid: int, get_stack: Callable[[], str]) -> bool:
        """Call it a few times a second."""
        earlier, self._threads = self._threads, host.threads_waiting_for_each_other(pid)
        threads, now = self._threads, time.monotonic()
        is_alone_and_polling = len(threads) == len(earlier) == 1 and threads[0].has_timeout
        if not threads or (threads != earlier and not is_alone_and_polling):
            self._since = now
        if now - self._since < _STILL_FOR_S:
            return False
        timed_waits = sum(thread.has_timeout for thread in threads)
        if timed_waits and self._stack is None:
            self._stack = get_stack()
            return is_alone_and_polling and bool(_WAIT_IN_FSSPEC.search(self._stack))
        return timed_waits <= len(_PROGRESS_MONITOR.findall(self._stack or ""))
