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
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader

from feedline import loader as ours
from feedline.doctor import places
from feedline.doctor.errors import DiagnosisError, NoAnswer
from feedline.doctor.experiment import Experiment
from feedline.doctor.loader_spec import LoaderSpec
from feedline.doctor.report import Report
from feedline.doctor.sample_profile import length_of
from feedline.integrations.script import run_script

# A script that takes fewer batches than this is having a look, not training.
_TRAINING_BATCHES = 2
_END = object()


class _StopScript(BaseException):
    """Ends the script, past its own `except Exception`."""


def _stop_script(*_: object) -> None:
    raise _StopScript


class _Takeover:
    """Stands in for `DataLoader.__iter__`, until one loader is seen to feed a training loop.

    From then on that loop gets the experiment's batches, and the script is stopped after the last.
    """

    def __init__(self, seconds: float, steps: int | None, number: int | None) -> None:
        self._seconds, self._steps, self._number = seconds, steps, number
        self._stock_iter, self._pid = DataLoader.__iter__, os.getpid()
        #: Each loader's number, in the order of their first use, and how many there have been.
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.loaders = 0
        self.experiment: Experiment | None = None
        self._chosen: DataLoader[Any] | None = None
        self._delivered_at = 0.0
        #: The experiment's batches, and whether the script has had all of them.
        self.batches: Any = None
        self.complete = False
        self.error: Exception | None = None

    def iterate(self, loader: DataLoader[Any]) -> Any:
        if os.getpid() != self._pid:
            return self._stock_iter(loader)
        if self.experiment is not None:
            if loader is not self._chosen or self.error is not None:
                return self._stock_iter(loader)
            # A framework has counted an epoch's batches, and has validated since the last.
            self.experiment.loops.watch.discount(perf_counter() - self._delivered_at)
            return self._feed()
        if loader not in self._numbers:
            self._numbers[loader] = self.loaders = self.loaders + 1
        if self._number not in (None, self._numbers[loader]):
            return self._stock_iter(loader)
        return self._watch(loader)

    @contextlib.contextmanager
    def _time_limit(self) -> Iterator[None]:
        """Stops a script whose own loader hangs before the experiment has begun."""
        if (
            not hasattr(signal, "setitimer")
            or threading.current_thread() != threading.main_thread()
        ):
            yield
            return
        handler = signal.signal(signal.SIGALRM, _stop_script)
        timer = signal.setitimer(signal.ITIMER_REAL, self._seconds)
        try:
            yield
        except _StopScript as stop:
            self.error = NoAnswer(self._seconds, places.origin(stop)).as_hang()
            raise
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)

    def _watch(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """The loader's own batches, until it is clear that the loop trains on them."""
        enough = min(_TRAINING_BATCHES, length_of(loader) or _TRAINING_BATCHES)
        with self._time_limit():
            batches = self._stock_iter(loader)
        for count in itertools.count(1):
            with self._time_limit():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch
            training = self._number is not None or torch.is_grad_enabled()
            if training and count >= enough and self.experiment is None:
                break
        del batch, batches
        self._chosen = loader
        self.experiment = Experiment(LoaderSpec.of(loader), self._seconds, self._steps, True)
        self.batches = _all_batches(self.experiment)
        yield from self._feed()

    def _feed(self) -> Iterator[Any]:
        try:
            # Not `yield from`, which would close them when the script drops this iterator.
            for batch in self.batches:
                self._delivered_at = perf_counter()
                yield batch
            self.complete = True
        except DiagnosisError as error:
            self.error = error
        raise _StopScript


def _all_batches(experiment: Experiment) -> Iterator[Any]:
    experiment.start()
    yield from experiment.batches_for_step()


def _plain_epochs(loader: Any, stop: int) -> Iterator[tuple[int, Any]]:
    """`loader.epochs()` as the plain loop that it is most like, which we can take over."""
    vars(loader)["persistent_workers"] = loader.num_workers > 0  # torch forbids setting it.
    return zip(range(loader.epoch, stop), itertools.repeat(loader))


def diagnose_script(
    argv: Sequence[str], module: bool, seconds: float, steps: int | None, number: int | None
) -> Report:
    """`number` picks a loader by the order of first use. By default, the first one that trains."""
    takeover, status = _Takeover(seconds, steps, number), 0
    with (
        patch.object(DataLoader, "__iter__", lambda loader: takeover.iterate(loader)),
        patch.object(ours.DataLoader, "epochs", _plain_epochs),
        contextlib.suppress(_StopScript),
    ):
        status = run_script(argv, module)
    if takeover.batches is not None:
        takeover.batches.close()
    if takeover.error is not None:
        raise takeover.error
    if status and not takeover.complete:
        raise DiagnosisError(f"{argv[0]} ended with status {status} before it could be measured")
    if (experiment := takeover.experiment) is not None:
        if not takeover.complete:
            note = "The script ended before every loop was timed: lower --steps."
            experiment.evidence.notes.append(note)
        return experiment.finish()
    if not takeover.loaders:
        raise DiagnosisError(f"{argv[0]} looped over no DataLoader in its own process")
    raise DiagnosisError(
        f"{argv[0]} used {takeover.loaders} loader(s), and no training loop was found: choose one "
        "that it loops over with --loader N"
    )
