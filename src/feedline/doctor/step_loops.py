"""The loops that run the training step, which stays in the caller's process with its model.

Each is a generator of batches: whoever draws from it runs the step between two draws. So the same
code serves a `step` function and a script's own loop.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Generator, Iterator, MutableMapping
from time import perf_counter
from typing import Any

import torch

from feedline.devices import gpu_idle
from feedline.doctor import contents, places
from feedline.doctor.budget import Budget
from feedline.doctor.errors import DiagnosisError
from feedline.doctor.lab import Lab
from feedline.doctor.stopwatch import Stopwatch, Timing
from feedline.doctor.subject import Setting, Subject
from feedline.doctor.survey import Survey
from feedline.doctor.traced import Traced
from feedline.system import host

Batches = Generator[Any, None, None]

_MOST_PRELOADED = 8
_WARM_UP_STEPS = 3
_SHORT_CONTAINER = 64
_SHORTEST_PATIENCE_S = 1.0


def _settle() -> None:
    if (device := gpu_idle.device_in_use()) is not None:
        torch.cuda.synchronize(device)


def _fresh(batch: Any) -> Any:
    """The same tensors in new containers, since steps often pop or replace a batch's entries."""
    if isinstance(batch, (MutableMapping, list)) and len(batch) <= _SHORT_CONTAINER:
        batch = copy.copy(batch)
        for key in range(len(batch)) if isinstance(batch, list) else list(batch):
            batch[key] = _fresh(batch[key])
    return batch


def _load_on_request(subject: Subject, setting: Setting) -> Generator[float | None, None, None]:
    """For each request, the time that one batch took, or None at an epoch's end."""
    subject.reshuffle(1000)
    loader = subject.loader(setting)
    while True:
        start = perf_counter()
        for _ in loader:
            yield perf_counter() - start
            start = perf_counter()
        yield None


class _Lockstep:
    """Loading without workers, kept out of this process, where it would change the dataset.

    A lab loads each batch while the loop stands still, and the step gets a preloaded one.
    """

    def __init__(self, lab: Lab[float | None], loops: StepLoops, budget: Budget) -> None:
        self._lab, self._loops, self._budget = lab, loops, budget

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loops.replay():
            start = perf_counter()
            load_s = self._lab.ask(max(self._budget.left_s, _SHORTEST_PATIENCE_S))
            self._loops.discount(perf_counter() - start - (load_s or 0))
            if load_s is None:
                return
            yield batch


class StepLoops:
    def __init__(self, subject: Subject, survey: Survey, budget: Budget, steps: int | None) -> None:
        self._subject, self._survey, self._budget, self._steps = subject, survey, budget, steps
        self._kept: list[Any] = []
        self._watch = Stopwatch(1)
        self.preloaded: Timing | None = None
        self.real: dict[Setting, Timing] = {}

    def discount(self, seconds: float) -> None:
        self._watch.discount(seconds)

    def replay(self) -> Iterator[Any]:
        return map(_fresh, itertools.cycle(self._kept))

    def _loader(self, setting: Setting) -> Traced:
        timeout = max(self._budget.left_s, _SHORTEST_PATIENCE_S)
        return Traced(self._subject.detached(self._survey.keys), setting, timeout=timeout)

    def preload(self, seconds: float) -> None:
        self._budget.begin("preloading batches")
        deadline, room = perf_counter() + seconds, host.free_memory() / 16
        setting = Setting(self._subject.setting.library, 1)
        with _blaming_the_loader(), contextlib.closing(self._loader(setting)) as loader:
            for batch in itertools.islice(loader, _MOST_PRELOADED):
                self._kept.append(batch)
                room -= contents.data_bytes(batch)
                if room < 0 or perf_counter() > deadline:
                    break
        if len(self._kept) == self._survey.batches != 1:
            self._kept.pop()  # The last may be short.

    def run_preloaded(self, seconds: float) -> Batches:
        self._budget.begin("the step on preloaded batches")
        deadline = perf_counter() + seconds
        for batch in itertools.islice(self.replay(), _WARM_UP_STEPS):
            yield batch
            if perf_counter() > deadline:
                break
        watch = self._watch = Stopwatch(seconds, self._steps)
        yield from watch.run(self.replay(), 1, settle=_settle)
        self.preloaded = watch.timing(None, persistent=True)

    def run_real(self, setting: Setting, seconds: float) -> Batches:
        self._budget.begin(f"the real loop: {setting}")
        subject, batches = self._subject, self._survey.batches
        watch = self._watch = Stopwatch(seconds, self._steps)
        if setting.workers == 0:
            job = functools.partial(_load_on_request, subject.for_lab(), setting)
            with Lab(job, self._budget) as lab, _blaming_the_loader():
                yield from watch.run(_Lockstep(lab, self, self._budget), 1, settle=_settle)
            self.real[setting] = watch.timing(batches, persistent=False)
            return
        with _blaming_the_loader(), contextlib.closing(self._loader(setting)) as loader:
            wave, tuned = loader.loader.num_workers, setting.workers == "auto"
            yield from watch.run(loader, wave, tuned, _settle)
            self.real[setting] = watch.timing(batches, subject.persistent, loader.tasks)


@contextlib.contextmanager
def _blaming_the_loader() -> Iterator[None]:
    """An error of the step's does not pass through here, since it is not raised in a generator."""
    try:
        yield
    except DiagnosisError:
        raise
    except Exception as error:
        raise DiagnosisError(places.brief(error)) from error
