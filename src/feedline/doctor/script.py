"""Diagnoses an unmodified script, by feeding the experiment's batches to its own training loop."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import threading
import weakref
from collections.abc import Iterator, Sequence
from time import perf_counter
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from feedline import loader as ours
from feedline.doctor import places
from feedline.doctor.errors import DiagnosisError, NoMoreSteps, Stuck, hang
from feedline.doctor.experiment import Experiment
from feedline.doctor.report import Report
from feedline.doctor.subject import Subject
from feedline.integrations.script import run_script

# A script that takes no more batches than this is having a look, not training.
_PEEKED_BATCHES = 2
_END = object()


class _Over(BaseException):
    """Ends the script, past its own `except Exception`."""


class _Takeover:
    def __init__(self, seconds: float, steps: int | None, number: int | None) -> None:
        self._seconds, self._steps, self._number = seconds, steps, number
        self._stock_iter, self._pid = DataLoader.__iter__, os.getpid()
        #: Each loader's number, in the order of their first use.
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.loaders = 0
        self._chosen: Any = None
        self._batches: Any = None
        self._delivered_at = 0.0
        self.experiment: Experiment | None = None
        self.error: Exception | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        DataLoader.__iter__ = lambda loader: self._iterate(loader)  # type: ignore[method-assign]
        stock_epochs = ours.DataLoader.epochs
        ours.DataLoader.epochs = _plain_epochs  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            DataLoader.__iter__ = self._stock_iter  # type: ignore[method-assign]
            ours.DataLoader.epochs = stock_epochs  # type: ignore[method-assign]

    def finish(self, carry_on: bool) -> None:
        """After the script: do without its step whatever is left to do, or give up."""
        if self._batches is not None:
            with contextlib.closing(self._batches), contextlib.suppress(StopIteration):
                if carry_on and self._batches.gi_frame is not None:
                    self._batches.throw(NoMoreSteps())

    def _iterate(self, loader: DataLoader[Any]) -> Any:
        if os.getpid() != self._pid:
            return self._stock_iter(loader)
        if self.experiment is not None:
            if loader is not self._chosen or self._batches.gi_running:
                return self._stock_iter(loader)
            # A framework has counted an epoch's batches, and has validated since the last.
            self.experiment.discount(perf_counter() - self._delivered_at)
            return self._experiment_batches()
        if loader not in self._numbers:
            self._numbers[loader] = self.loaders = self.loaders + 1
        if self._number not in (None, self._numbers[loader]):
            return self._stock_iter(loader)
        return self._watch(loader)

    @contextlib.contextmanager
    def _patience(self) -> Iterator[None]:
        """Ends a script whose own loader hangs before the experiment has begun."""
        if (
            not hasattr(signal, "setitimer")
            or threading.current_thread() != threading.main_thread()
        ):
            yield
            return

        def give_up(number: int, frame: FrameType | None) -> None:
            place = places.calling_place(frame, __file__)
            self.error = hang(Stuck(self._seconds, place))
            raise _Over

        handler = signal.signal(signal.SIGALRM, give_up)
        timer = signal.setitimer(signal.ITIMER_REAL, self._seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)

    def _watch(self, loader: DataLoader[Any]) -> Iterator[Any]:
        with self._patience():
            batches = self._stock_iter(loader)
        for count in itertools.count(1):
            with self._patience():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch
            training = self._number is not None or torch.is_grad_enabled()
            if training and count >= min(_PEEKED_BATCHES, _length(loader)) and not self.experiment:
                break
        del batch, batches
        self._chosen = loader
        self.experiment = Experiment(Subject.of(loader), self._seconds, self._steps, progress=True)
        self._batches = self.experiment.run(with_step=True)
        yield from self._experiment_batches()

    def _experiment_batches(self) -> Iterator[Any]:
        try:
            # Not `yield from`, which would close them when the script drops this iterator.
            for batch in self._batches:
                self._delivered_at = perf_counter()
                yield batch
        except DiagnosisError as error:
            self.error = error
        raise _Over


def _plain_epochs(loader: Any, stop: int) -> Iterator[tuple[int, Any]]:
    """`loader.epochs()` as the plain loop that it is most like, which we can take over."""
    vars(loader)["persistent_workers"] = loader.num_workers > 0  # torch forbids setting it.
    return zip(range(loader.epoch, stop), itertools.repeat(loader))


def _length(loader: DataLoader[Any]) -> int:
    try:
        return len(loader)
    except TypeError:
        return _PEEKED_BATCHES


def diagnose_script(
    argv: Sequence[str], module: bool, seconds: float, steps: int | None, number: int | None
) -> Report:
    """`number` picks a loader by the order of first use. By default, the first one that trains."""
    takeover, status = _Takeover(seconds, steps, number), 0
    with takeover.installed(), contextlib.suppress(_Over):
        status = run_script(argv, module)
    takeover.finish(carry_on=not status)
    if takeover.error is not None:
        raise takeover.error
    if takeover.experiment is not None and takeover.experiment.report is not None:
        return takeover.experiment.report
    if status:
        raise DiagnosisError(f"{argv[0]} ended with status {status} before it could be measured")
    if not takeover.loaders:
        raise DiagnosisError(f"{argv[0]} looped over no DataLoader in its own process")
    raise DiagnosisError(
        f"{argv[0]} used {takeover.loaders} loader(s), and no training loop was found: choose one "
        "that it loops over with --loader N"
    )
