"""Runs one job in a child process.

Whatever the job does to the dataset, the sampler and the generators ends with that process, and a
job that hangs can be killed.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import psutil
import torch

from feedline.doctor import places
from feedline.doctor.budget import Budget
from feedline.doctor.errors import DiagnosisError, NoAnswer
from feedline.reporting.display import logger
from feedline.system import host
from feedline.transport.channel import keep_from_children
from feedline.workers.local import inherited_files

T = TypeVar("T")

START_METHOD = "fork" if hasattr(os, "fork") else "spawn"
# Makes a process print where it is. Nothing else uses it, and by default it is ignored.
_WHERE_SIGNAL = getattr(signal, "SIGURG", None)
_POLL_S = 0.1
_ANSWER_S = 3.0
_EXIT_S = 1.0


def process_tree(pid: int | None) -> list[psutil.Process]:
    """The process and all of its descendants."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def _listen(logs: Path) -> None:
    """From now on, this process answers the signal in a file of its own."""
    if _WHERE_SIGNAL:
        log = os.open(logs / str(os.getpid()), os.O_WRONLY | os.O_CREAT)
        faulthandler.register(_WHERE_SIGNAL, log, all_threads=False)


def _where_it_hangs(pid: int, logs: Path) -> places.Place | None:
    """The line that the child or one of its workers stands at."""
    # Each prints from the innermost frame outwards. Beyond this file, the frames are the caller's.
    deadline, outermost = time.monotonic() + _ANSWER_S, f"multiprocessing{os.sep}process.py"
    for process in process_tree(pid):
        if _WHERE_SIGNAL and (log := logs / str(process.pid)).exists():
            with contextlib.suppress(psutil.Error):
                process.send_signal(_WHERE_SIGNAL)
            while outermost not in (text := log.read_text()) and time.monotonic() < deadline:
                time.sleep(_POLL_S / 10)
            trace = text.partition(outermost)[0].encode().decode("unicode_escape", "replace")
            if place := places.blame(reversed(places.in_trace(trace))):
                return place
    return None


def _serve(job: Any, pipe: Any, lifeline: Any, parent: int, logs: Path, files: Any) -> None:
    gc.freeze()  # Collecting the caller's garbage could stop the caller's own workers.
    host.end_with_trainer(keep_from_children(lifeline), parent)
    inherited_files.reopen(files)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # What a trial's loader has to say would read as if it were about the user's.
    warnings.simplefilter("ignore")
    logger.disabled = True
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    _listen(logs)
    if START_METHOD == "fork":
        os.register_at_fork(after_in_child=lambda: _listen(logs))
    try:
        pipe.send(((job if callable(job) else pickle.loads(job))(), None))
    except Exception as error:
        pipe.send((None, places.brief(error)))


def _end(process: Any) -> None:
    for member in process_tree(process.pid) if process.is_alive() else ():
        with contextlib.suppress(psutil.Error):
            member.kill()
    process.join()
    process.close()


def run_in_child(
    job: Callable[[], T], budget: Budget, limit_s: float, poll: Callable[[], object] = lambda: None
) -> T:
    """The job's result, or a `DiagnosisError`. `poll` is called now and then while it runs."""
    context: Any = multiprocessing.get_context(START_METHOD)
    forks, deadline = START_METHOD == "fork", budget.spent_s + limit_s
    files = inherited_files.note_open_files() if forks else []
    (pipe, far_pipe), (lifeline, far_lifeline) = context.Pipe(False), socket.socketpair()
    with pipe, keep_from_children(lifeline), contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        # A spawned child gets the job by value, since it cannot import the script's own classes.
        sent = job if forks else cloudpickle.dumps(job)
        arguments = (sent, far_pipe, far_lifeline, os.getpid(), logs, files)
        process = context.Process(target=_serve, args=arguments)
        with far_pipe, far_lifeline:
            process.start()
        stack.callback(_end, process)
        # The pipe alone would not show the child's death, since its workers hold it open too.
        while process.is_alive() and not pipe.poll(_POLL_S):
            if budget.spent_s > deadline:
                raise NoAnswer(limit_s, _where_it_hangs(process.pid, logs))
            budget.show()
            poll()
        answer = None
        with contextlib.suppress(EOFError, OSError):
            answer = pipe.recv() if pipe.poll() else None
        process.join(_EXIT_S)
        if answer is None:
            raise DiagnosisError(f"its process died with status {process.exitcode}")
    result: T
    result, error = answer
    if error is not None:
        raise DiagnosisError(error)
    return result
