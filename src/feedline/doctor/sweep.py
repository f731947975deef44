"""Chooses the settings to try, for both libraries, and fits their trials into time and memory."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import replace

from feedline.doctor import memory
from feedline.doctor.budget import Budget
from feedline.doctor.child import run_in_child
from feedline.doctor.errors import DiagnosisError, NoAnswer
from feedline.doctor.evidence import Evidence
from feedline.doctor.loader_spec import Setting
from feedline.doctor.trial import run_trial
from feedline.system import host
from feedline.system.ranks import cores_per_rank

_MOST_COUNTS = 5
_MOST_BLOCKED_WORKERS = 32
_TRIAL_SHARE = 0.045
_FEWEST_BATCHES = 5
_COLLATED_BYTES_PER_S = 5e8


def settings_to_try(evidence: Evidence) -> list[Setting]:
    """Beside the user's own. The most telling come first, in case time runs out."""
    own, cores = evidence.spec.setting, cores_per_rank()
    # Samples that mostly wait leave their cores to further workers.
    filling = int(cores / max(1 - evidence.profile.blocked, 0.01))
    most = max(cores, min(filling, _MOST_BLOCKED_WORKERS))
    counts = [2**power for power in range(most.bit_length()) if 2**power < most] + [most]
    if most == cores and len(counts) < _MOST_COUNTS:
        counts.append(2 * cores)  # To show that more do not help.
    counts = sorted(counts[:: -math.ceil(len(counts) / _MOST_COUNTS)])
    if any(repeats.stream for repeats in evidence.repeats.values()):
        counts.append(1)
    settings = [
        Setting(library, workers)
        for workers in (0, cores, "auto", own.workers, *counts)
        for library in (own.library, "feedline", "torch")
        if workers != "auto" or (library == "feedline" and not evidence.spec.is_stream)
    ]
    return [s for s in dict.fromkeys(settings) if s != own and not evidence.repeats_with(s).stream]


def fits(evidence: Evidence, setting: Setting, batch_size: float) -> bool:
    """Whether there is memory for its batches, and for its workers at the size seen so far."""
    batch_bytes = batch_size * evidence.profile.sample_bytes
    needed = memory.batches_in_flight(evidence.spec, setting, batch_bytes) * batch_bytes
    each = min((t.peak_bytes / t.workers for t in evidence.trials.values() if t.workers), default=0)
    workers_fit = each * memory.starting_workers(setting) < host.free_memory() / 2
    return workers_fit and needed < memory.room_for_batches(setting)[0]


class Sweep:
    """Runs trials, and enters them in the evidence."""

    def __init__(self, evidence: Evidence, budget: Budget) -> None:
        self._evidence, self._budget = evidence, budget
        self._longest_s = budget.share(_TRIAL_SHARE)
        spec, profile = evidence.spec, evidence.profile
        #: What the trials load. It is smaller than the user's if theirs is too slow or too large.
        self._batch_size = profile.batch_size
        sample_s = profile.mean_s + profile.sample_bytes / _COLLATED_BYTES_PER_S
        quick = self._longest_s / _FEWEST_BATCHES / sample_s
        room = memory.room_for_batches(spec.setting)[0] / 2 / max(profile.sample_bytes, 1)
        most = max(1, int(min(quick, room / memory.batches_in_flight(spec, spec.setting, 1))))
        if spec.batching.get("batch_size") and most < profile.batch_size:
            self._batch_size = most
            why = "are too slow to time" if quick < most + 1 else "do not fit in memory"
            evidence.notes.append(f"The sweep used batches of {most}, since whole ones {why}.")

    def _run(self, setting: Setting, seconds: float, limit_s: float) -> None:
        evidence, budget, peak = self._evidence, self._budget, memory.PeakMemory()
        budget.show(f"loading alone: {setting}")
        job = functools.partial(
            run_trial,
            *(evidence.spec.for_child(), setting, evidence.profile, peak),
            number=len(evidence.trials) + 1,
            batch_size=self._batch_size,
            seconds=seconds,
            limit_s=limit_s,
        )
        trial = run_in_child(job, budget, limit_s, peak.poll)
        evidence.trials[setting] = replace(trial, peak_bytes=max(trial.peak_bytes, peak.bytes))

    def try_own(self) -> None:
        own = self._evidence.spec.setting
        if fits(self._evidence, own, self._batch_size):
            self._run(own, self._longest_s, self._budget.patience_s())
        else:
            self._evidence.notes.append(f"Not tried, for lack of memory: {own}.")

    def _try(self, setting: Setting, seconds: float, left_s: float) -> str | None:
        """Returns what was lacking for the trial, if anything was."""
        budget, trials = self._budget, self._evidence.trials.values()
        starts_s = [t.timing.first_batch_s for t in trials if t.workers or not setting.workers]
        expected_s = min(starts_s, default=0) + 2 * seconds
        if expected_s > left_s:
            return "time"
        if not fits(self._evidence, setting, self._batch_size):
            return "memory"
        patience_s = max(budget.patience_s(1 / 2), 3 * expected_s)
        try:
            self._run(setting, seconds, min(patience_s, budget.left_s))
        except DiagnosisError as error:
            if isinstance(error, NoAnswer) and budget.left_s <= 0:
                return "time"
            if isinstance(error, NoAnswer) and not setting.workers:
                raise  # The dataset itself hangs, whatever the setting.
            self._evidence.notes.append(f"With {setting}, loading failed: {error}")
        return None

    def try_others(self, kept_s: float) -> None:
        """Use the time that is left, but for `kept_s`."""
        settings, lacking = settings_to_try(self._evidence), defaultdict(list)
        for number, setting in enumerate(settings):
            left_s = self._budget.left_s - kept_s
            # About half of a trial goes into starting its processes and warming up.
            fair_s = left_s / (len(settings) - number) / 2
            seconds = min(max(fair_s, self._longest_s / 3), self._longest_s)
            if lack := self._try(setting, seconds, left_s):
                lacking[lack].append(f"{setting.library} {setting.workers}")
        for lack, names in lacking.items():
            self._evidence.notes.append(f"Not tried, for lack of {lack}: {', '.join(names)}.")
