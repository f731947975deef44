"""Runs an experiment in a process of its own.

Whatever it does to the dataset, the sampler and the generators dies with that process, and one
that hangs can be ended. An experiment is a generator, which advances once for each `ask`.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import re
import signal
import socket
import tempfile
import time
import warnings
from collections.abc import Callable, Generator
from pathlib import Path
from time import perf_counter
from typing import Any, Generic, TypeVar

import cloudpickle
import psutil
import torch

from feedline.doctor import places
from feedline.doctor.budget import Budget
from feedline.doctor.errors import DiagnosisError, Stuck
from feedline.system import host
from feedline.system.footprint import footprint
from feedline.transport.channel import keep_from_children
from feedline.workers.local import inherited_files

T = TypeVar("T")

START_METHOD = "fork" if hasattr(os, "fork") else "spawn"
# Nothing else uses it, and a process without our handler ignores it.
_STACK_SIGNAL = getattr(signal, "SIGURG", None)
_STACKS_READ = 8
_POLL_S = 0.05
_TIDYING_S = 1.0
_MEMORY_READING_SHARE = 0.03


class _Job:
    """Under spawn, it travels by value: the script's own classes cannot be imported there."""

    def __init__(self, start: Callable[[], Generator[Any, None, None]]) -> None:
        self.start = start

    def __reduce__(self) -> Any:
        return _unpack_job, (cloudpickle.dumps(self.start),)


def _unpack_job(pickled: bytes) -> _Job:
    return _Job(pickle.loads(pickled))


def _serve(
    job: _Job, pipe: Any, lifeline: socket.socket, parent: int, stacks: str, files: list[Any]
) -> None:
    gc.freeze()  # Collecting the caller's garbage could stop the caller's own workers.
    host.end_with_trainer(keep_from_children(lifeline), parent)
    inherited_files.reopen(files)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    if _STACK_SIGNAL:
        faulthandler.register(_STACK_SIGNAL, os.open(stacks, os.O_WRONLY | os.O_APPEND), False)
    with contextlib.closing(job.start()) as results:
        while pipe.recv():
            try:
                pipe.send((next(results), None))
            except Exception as error:
                pipe.send((None, places.brief(error)))


class Lab(Generic[T]):
    def __init__(
        self, job: Callable[[], Generator[T, None, None]], budget: Budget, weigh: bool = False
    ) -> None:
        self._budget, self._weigh = budget, weigh
        self._memory_before = footprint([psutil.Process()]) if weigh else 0
        self._weigh_at = 0.0
        #: With `weigh`, the most memory that the experiment has added to this process's.
        self.peak_bytes = 0
        self._busy = False
        context: Any = multiprocessing.get_context(START_METHOD)
        files = inherited_files.note_open_files() if START_METHOD == "fork" else []
        with contextlib.ExitStack() as stack:
            self._stacks = Path(stack.enter_context(tempfile.TemporaryDirectory()), "stacks")
            self._stacks.touch()
            self._pipe, far_pipe = context.Pipe()
            lifeline, far_lifeline = socket.socketpair()
            stack.enter_context(self._pipe)
            stack.enter_context(keep_from_children(lifeline))
            arguments = (_Job(job), far_pipe, far_lifeline, os.getpid(), str(self._stacks), files)
            self._process = context.Process(target=_serve, args=arguments)
            with far_pipe, far_lifeline:
                self._process.start()
            self._holdings = stack.pop_all()

    def __enter__(self) -> Lab[T]:
        return self

    def _family(self) -> list[psutil.Process]:
        try:
            lab = psutil.Process(self._process.pid)
            return [lab, *lab.children(recursive=True)]
        except psutil.Error:
            return []

    def _note_memory(self) -> None:
        start = perf_counter()
        added = footprint([psutil.Process(), *self._family()]) - self._memory_before
        self.peak_bytes = max(self.peak_bytes, added)
        self._weigh_at = start + (perf_counter() - start) / _MEMORY_READING_SHARE

    def ask(self, limit_s: float) -> T:
        """The next result."""
        self._busy, deadline = True, perf_counter() + limit_s
        try:
            self._pipe.send(True)
            while not self._pipe.poll(_POLL_S):
                self._budget.tick()
                if not self._process.is_alive():  # Its workers may hold the pipe open.
                    raise EOFError
                if perf_counter() > deadline:
                    raise Stuck(max(0, limit_s), self._stuck_at())
                if self._weigh and perf_counter() > self._weigh_at:
                    self._note_memory()
            result: T
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(_TIDYING_S)
            raise DiagnosisError(f"its process died with status {self._process.exitcode}") from None
        self._busy = False
        if error is not None:
            raise DiagnosisError(error)
        if self._weigh:
            self._note_memory()
        return result

    def _stuck_at(self) -> places.Place | None:
        for process in self._family()[:_STACKS_READ] if _STACK_SIGNAL else ():
            with contextlib.suppress(psutil.Error):
                process.send_signal(_STACK_SIGNAL or 0)
            time.sleep(_POLL_S / 2)  # So that the stacks do not interleave.
            text = self._stacks.read_text(errors="replace").rpartition("most recent call")[2]
            # Older frames, from before the fork, are the caller's.
            inside = re.split(r'File "[^"]*multiprocessing', text)[0]
            stack = places.in_trace(inside.encode().decode("unicode_escape", "replace"))
            if place := places.blame(reversed(stack)):
                return place
        return None

    def __exit__(self, *exception: object) -> None:
        family = self._family()
        if not self._busy:
            with contextlib.suppress(OSError):
                self._pipe.send(False)
            self._process.join(max(_POLL_S, min(_TIDYING_S, self._budget.left_s)))
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.join()
        self._process.close()
        self._holdings.close()
