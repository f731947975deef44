"""The loops that run the training step, which stays in the caller's process with its model.

Each is a generator of batches: whoever draws from it runs the step between two draws. So the same
code serves a `step` function and a script's own loop.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import warnings
from collections.abc import Generator, Iterator, MutableMapping
from time import perf_counter
from typing import Any

import torch

from feedline.doctor import contents, places
from feedline.doctor.budget import Budget
from feedline.doctor.errors import DiagnosisError
from feedline.doctor.evidence import Evidence
from feedline.doctor.loader_spec import Setting
from feedline.doctor.memory import starting_workers
from feedline.doctor.stopwatch import Stopwatch
from feedline.doctor.traced import TracedLoader
from feedline.system import gpu_idle, host

Batches = Generator[Any, None, None]

_MOST_PRELOADED = 8
_WARM_UP_STEPS = 3
_SHORT_CONTAINER = 64
_EXPECTED_WARNINGS = "This DataLoader will create|Every worker yields|'pin_memory' arg"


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


class StepLoops:
    """Times the step on preloaded batches and on real loaders, and enters that in the evidence."""

    def __init__(self, evidence: Evidence, budget: Budget, steps: int | None) -> None:
        self._evidence, self._budget, self._steps = evidence, budget, steps
        self._preloaded: list[Any] = []
        #: That of the loop under way.
        self.watch = Stopwatch(1)

    @contextlib.contextmanager
    def _loader(self, setting: Setting) -> Iterator[TracedLoader]:
        """An error of the step's does not pass through here: it is not raised in the generator."""
        spec = self._evidence.spec.detached(self._evidence.profile.keys)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", _EXPECTED_WARNINGS)
                loader = TracedLoader(spec, setting, timeout=self._budget.patience_s())
                with contextlib.closing(loader):
                    yield loader
        except Exception as error:
            raise DiagnosisError(places.brief(error)) from error

    def _replay(self, load_s: float = 0) -> Iterator[Any]:
        """The preloaded batches for ever. Each keeps this thread busy for `load_s` first."""
        for batch in itertools.cycle(self._preloaded):
            loaded_at = perf_counter() + load_s
            while perf_counter() < loaded_at:
                pass
            yield _fresh(batch)

    def run_preloaded(self, seconds: float) -> Batches:
        self._budget.show("the step on preloaded batches")
        deadline, room = perf_counter() + seconds / 2, host.free_memory() / 16
        with self._loader(Setting(self._evidence.spec.setting.library, 1)) as loader:
            for batch in itertools.islice(loader, _MOST_PRELOADED):
                self._preloaded.append(batch)
                room -= contents.data_bytes(batch)
                if room < 0 or perf_counter() > deadline:
                    break
        if len(self._preloaded) == self._evidence.profile.batches != 1:
            self._preloaded.pop()  # An epoch's last batch may be short.
        self.watch = Stopwatch(seconds, self._steps)
        yield from self.watch.run(self._replay(), _WARM_UP_STEPS, settle=_settle)
        self._evidence.preloaded = self.watch.timing(None)

    def run_real(self, setting: Setting, seconds: float) -> Batches:
        self._budget.show(f"the real loop: {setting}")
        evidence = self._evidence
        watch = self.watch = Stopwatch(seconds, self._steps)
        if setting.workers == 0:
            # Loading in this process would change the dataset, so only its time is spent here.
            alone = evidence.trials[setting].timing
            yield from watch.run(self._replay(alone.steady_s), 1, settle=_settle)
            start_s = (alone.batch_s - alone.steady_s) * (alone.epoch_batches or 0)
            evidence.loops[setting] = watch.timing(alone.epoch_batches, start_s)
            return
        with self._loader(setting) as loader:
            tuned = setting.workers == "auto"
            yield from watch.run(loader, starting_workers(setting), tuned, _settle)
            later_start_s = 0 if evidence.spec.persistent else None
            timing = watch.timing(evidence.profile.batches, later_start_s, loader.tasks)
            evidence.loops[setting] = timing
