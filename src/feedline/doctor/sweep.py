"""Times loading alone, for several numbers of workers and both libraries."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import shutil
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, process_time

from feedline.doctor import contents
from feedline.doctor.budget import Budget
from feedline.doctor.errors import DiagnosisError, Stuck
from feedline.doctor.lab import Lab
from feedline.doctor.stopwatch import Stopwatch, Timing
from feedline.doctor.subject import Setting, Subject
from feedline.doctor.survey import Survey
from feedline.doctor.traced import Traced
from feedline.system import host
from feedline.system.ranks import local_ranks
from feedline.tuning.monitor import cores_per_rank, first_guess

_MOST_COUNTS = 5
_MOST_BLOCKED_WORKERS = 32
_LONGEST_TRIAL_S = 1.0
_SHORTEST_TRIAL_S = 0.05
_FEWEST_BATCHES = 5
_PROCESS_S = 0.03
_COLLATED_BYTES_PER_S = 5e8
_SHARED_MEMORY = Path("/dev/shm")


@dataclass(frozen=True)
class Trial:
    setting: Setting
    #: How many there were, which for "auto" is the tuner's choice.
    workers: int
    samples_per_second: float
    timing: Timing
    #: The CPU time that receiving a batch takes in the training process, and the objects in it.
    receive_s: float
    batch_objects: int
    peak_bytes: int = 0


def in_flight(subject: Subject, setting: Setting) -> int:
    """The batches that exist at once, the loop's own included, if no byte limit holds them back."""
    workers = first_guess() if setting.workers == "auto" else setting.workers
    return workers * subject.prefetch + 2


def room_for_batches(setting: Setting) -> tuple[int, str]:
    """The bytes that one training process can fill, and what sets that limit."""
    limits = [(host.free_memory(), "free memory")]
    if setting.library == "torch" and setting.workers and _SHARED_MEMORY.is_dir():
        limits.append((shutil.disk_usage(_SHARED_MEMORY).free, f"room in {_SHARED_MEMORY}"))
    room, name = min(limits)
    return room // local_ranks(), name


def _time_loading(
    subject: Subject, setting: Setting, survey: Survey, number: int, seconds: float
) -> Generator[Trial, None, None]:
    """Yields the trial, and if asked again, the same with the start of a second epoch timed."""
    subject.reshuffle(number)
    batch_size = subject.batching.get("batch_size") or survey.batch_size
    batch_size = min(batch_size, survey.batch_size)
    batches = survey.batches and math.ceil(survey.batches * survey.batch_size / batch_size)
    watch, objects, cpu_s, count = Stopwatch(seconds), 0, 0.0, 0
    with contextlib.closing(Traced(subject, setting)) as loader:
        tuned = setting.workers == "auto"
        for count, batch in enumerate(watch.run(loader, loader.loader.num_workers or 1, tuned)):
            if not count:
                start = perf_counter()
                objects, cpu_s = sum(1 for _ in contents.leaves(batch)), process_time()
                watch.discount(perf_counter() - start)
            del batch
        receive_s = (process_time() - cpu_s) / max(1, count) if setting.workers else 0
        timing = watch.timing(batches, subject.persistent, loader.tasks)
        workers = loader.workers
        trial = Trial(setting, workers, batch_size / timing.batch_s, timing, receive_s, objects)
        yield trial
        if timing.restart_s is None:
            loader.abandon()
            start = perf_counter()
            if next(iter(loader), None) is not None:
                # Kept workers first finish what the abandoned epoch had asked for.
                backlog = workers * subject.prefetch if subject.persistent else 0
                restart_s = max(0, perf_counter() - start - backlog * timing.steady_s)
                timing = dataclasses.replace(timing, restart_s=restart_s)
        yield dataclasses.replace(trial, timing=timing)


class Sweep:
    def __init__(self, subject: Subject, survey: Survey, budget: Budget) -> None:
        self._subject, self._survey, self._budget = subject, survey, budget
        self.trials: dict[Setting, Trial] = {}
        self.notes: list[str] = []
        self._counts = self._worker_counts()
        self._longest_s = min(_LONGEST_TRIAL_S, budget.seconds / 20) * max(1, budget.seconds / 20)
        #: What the trials load. It is smaller than the user's if theirs is too slow or too large.
        self.batch_size = survey.batch_size
        if subject.batching.get("batch_size"):
            own = subject.setting
            fitting = room_for_batches(own)[0] / 2 / in_flight(subject, own)
            sample_s = survey.mean_s + survey.sample_bytes / _COLLATED_BYTES_PER_S
            quick = self._longest_s / _FEWEST_BATCHES / sample_s
            most = max(1, int(min(quick, fitting / max(survey.sample_bytes, 1))))
            if most < survey.batch_size:
                self.batch_size, self._subject = most, subject.with_batch_size(most)
                why = "are too slow to time" if quick < most + 1 else "do not fit in memory"
                self.notes.append(f"The sweep used batches of {most}, since whole ones {why}.")

    def _worker_counts(self) -> list[int]:
        cores, blocked = cores_per_rank(), self._survey.blocked
        most = max(cores, min(_MOST_BLOCKED_WORKERS, int(cores / max(1 - blocked, 0.01))))
        counts = [2**power for power in range(most.bit_length()) if 2**power < most] + [most]
        if most == cores and len(counts) < _MOST_COUNTS:
            counts.append(2 * cores)  # To show that more do not help.
        stride = math.ceil(len(counts) / _MOST_COUNTS)
        return [0, *counts[::-stride][::-1]]

    def fits(self, setting: Setting, batch_size: float) -> bool:
        """Whether trying it is safe."""
        survey = self._survey
        needed = in_flight(self._subject, setting) * batch_size * survey.sample_bytes
        if setting.library == "feedline" and self._subject.options.memory_limit is None:
            needed = min(needed, 3 * batch_size * survey.sample_bytes)
        each = min((t.peak_bytes / t.workers for t in self.trials.values() if t.workers), default=0)
        workers = first_guess() if setting.workers == "auto" else setting.workers
        return needed < room_for_batches(setting)[0] and each * workers < host.free_memory() / 2

    def _run(self, setting: Setting, seconds: float, limit_s: float) -> None:
        self._budget.begin(f"loading alone: {setting}")
        seconds *= 2 if setting.workers == "auto" else 1  # Half is for the tuner to settle.
        arguments = (self._subject, setting, self._survey, len(self.trials) + 1, seconds)
        with Lab(functools.partial(_time_loading, *arguments), self._budget, weigh=True) as lab:
            trial = lab.ask(limit_s)
            if setting == self._subject.setting:
                with contextlib.suppress(Stuck):  # A slow start may not fit into the time twice.
                    trial = lab.ask(max(0, self._budget.left_s / 2))
            self.trials[setting] = dataclasses.replace(trial, peak_bytes=lab.peak_bytes)

    def try_own(self) -> None:
        own = self._subject.setting
        if self.fits(own, self.batch_size):
            self._run(own, self._longest_s, self._budget.left_s)
        else:
            self.notes.append(f"Not tried, for lack of memory: {own}.")

    def _others(self, most_workers: int | None) -> list[Setting]:
        """The most telling first, in case time runs out."""
        subject, own = self._subject, self._subject.setting
        counts = self._counts
        own_count = [] if own.workers == "auto" else [own.workers]
        order = [0, min(counts[-1], cores_per_rank()), *own_count, *counts]
        order = [count for count in order if most_workers is None or count <= most_workers]
        libraries = (own.library, "feedline", "torch") if subject.ours_too else ("torch",)
        settings = [Setting(library, count) for count in order for library in libraries]
        if subject.ours_too and not subject.is_stream:
            settings.insert(2 * len(libraries), Setting("feedline", "auto"))
        return [setting for setting in dict.fromkeys(settings) if setting != own]

    def _overhead_s(self, setting: Setting) -> float:
        """A guess at what a trial takes beyond its measured stretch."""
        trials = [trial for trial in self.trials.values() if trial.workers or not setting.workers]
        start_s = min((trial.timing.first_batch_s for trial in trials), default=0)
        tuned = self._counts[-1] if self._survey.blocked > 0.5 else cores_per_rank()
        return start_s + _PROCESS_S * (
            1 + (tuned if setting.workers == "auto" else setting.workers)
        )

    def try_others(self, most_workers: int | None, kept_s: float) -> None:
        """Use the time that is left, but for `kept_s`."""
        budget, settings = self._budget, self._others(most_workers)
        skipped: dict[str, list[str]] = {"time": [], "memory": []}
        for number, setting in enumerate(settings):
            left_s, extra_s = budget.left_s - kept_s, self._overhead_s(setting)
            seconds = min(self._longest_s, left_s / (len(settings) - number) - extra_s)
            seconds = max(seconds, self._longest_s / 3, _SHORTEST_TRIAL_S)
            if not self.fits(setting, self.batch_size):
                skipped["memory"].append(f"{setting.library} {setting.workers}")
            elif left_s < seconds + extra_s:
                skipped["time"].append(f"{setting.library} {setting.workers}")
            else:
                patience_s = max(budget.seconds / 3, 3 * (seconds + extra_s))
                try:
                    self._run(setting, seconds, min(patience_s, budget.left_s))
                except DiagnosisError as error:
                    self._failed(setting, error, skipped["time"])
        for lack, names in skipped.items():
            if names:
                self.notes.append(f"Not tried, for lack of {lack}: {', '.join(names)}.")

    def _failed(self, setting: Setting, error: DiagnosisError, late: list[str]) -> None:
        if isinstance(error, Stuck) and self._budget.left_s <= 0:
            late.append(f"{setting.library} {setting.workers}")
        elif isinstance(error, Stuck) and not setting.workers:
            raise error
        else:
            self.notes.append(f"With {setting}, loading failed: {error}")
