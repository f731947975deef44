"""The order of the experiments, and each one's share of the time."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator

import torch.distributed as dist

from feedline.doctor.budget import Budget
from feedline.doctor.child import run_in_child
from feedline.doctor.errors import DiagnosisError, NoAnswer
from feedline.doctor.evidence import NOTICEABLE, Evidence
from feedline.doctor.loader_spec import LoaderSpec, Setting
from feedline.doctor.repeats import Repeats, find_repeats
from feedline.doctor.report import Report, report_on
from feedline.doctor.sample_profile import profile_samples
from feedline.doctor.step_loops import Batches, StepLoops
from feedline.doctor.sweep import Sweep, fits

_PROFILE_SHARE = 0.12
_REPEATS_SHARE = 0.02
_LOOP_SHARE = 0.08
# Preloading and a real loop load this many batches, one after another, at the least.
_FEWEST_LOOP_BATCHES = 5


class Experiment:
    """One diagnosis: `start`, then a step on each of `batches_for_step` if any, then `finish`."""

    def __init__(self, spec: LoaderSpec, seconds: float, steps: int | None, progress: bool) -> None:
        if steps is not None and steps < 1:
            raise ValueError(f"steps must be positive, not {steps}")
        self._spec, self._steps, self._budget = spec, steps, Budget(seconds, progress)
        self._swept = False

    @contextlib.contextmanager
    def _stage(self) -> Iterator[None]:
        """Turns a failure into what the user reads, and takes the progress bar away."""
        try:
            yield
        except NoAnswer as error:
            raise error.as_hang() from None
        except DiagnosisError as error:
            forked = "forked subprocess" in str(error) or "initialization error" in str(error)
            why = " A dataset that uses CUDA cannot be examined." if forked else ""
            raise DiagnosisError(f"loading failed: {error}{why}") from None
        finally:
            self._budget.hide()

    def start(self) -> None:
        """Profile the samples, time the user's own setting, and look for repeated data."""
        spec, budget = self._spec, self._budget
        with self._stage():
            budget.show("profiling samples")
            job = functools.partial(profile_samples, spec.for_child(), budget.share(_PROFILE_SHARE))
            self.evidence = Evidence(spec, run_in_child(job, budget, budget.patience_s()))
            self.loops = StepLoops(self.evidence, budget, self._steps)
            self._sweep = Sweep(self.evidence, budget)
            self._sweep.try_own()
            # Our loader repeats nothing that torch's does not, and no sample that it seeds.
            found = self._find_repeats("torch", Repeats())
            if found != Repeats() and (spec.is_stream or not spec.seeded):
                self._find_repeats("feedline", found)

    def _find_repeats(self, library: str, assumed: Repeats) -> Repeats:
        """`assumed` stands if the workers cannot be compared."""
        evidence, budget = self.evidence, self._budget
        budget.show(f"comparing two of {library}'s workers")
        samples = int(budget.share(_REPEATS_SHARE) / max(evidence.profile.mean_s, 1e-9))
        spec, keys = self._spec.for_child(), evidence.profile.keys
        job = functools.partial(find_repeats, spec, library, keys, samples)
        evidence.repeats[library] = assumed
        try:
            evidence.repeats[library] = run_in_child(job, budget, budget.patience_s(1 / 2))
        except DiagnosisError as error:
            evidence.notes.append(f"Two workers could not be checked for repeats: {error}")
        return evidence.repeats[library]

    def _obstacle(self, setting: Setting) -> str | None:
        """Why the step cannot be run with this setting, if it cannot."""
        profile, trial = self.evidence.profile, self.evidence.trials.get(setting)
        if trial is None or not fits(self.evidence, setting, profile.batch_size):
            return "the batches do not fit in memory"
        needed_s = _FEWEST_LOOP_BATCHES * profile.batch_s + trial.timing.first_batch_s
        return "whole batches need more seconds" if needed_s > self._budget.left_s else None

    def batches_for_step(self) -> Batches:
        """Each batch that the step is to be run on. The caller may close it early."""
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            raise DiagnosisError("run the step on one process: ranks would fall out of step")
        evidence, own, seconds = self.evidence, self._spec.setting, self._budget.share(_LOOP_SHARE)
        if obstacle := self._obstacle(own):
            evidence.notes.append(f"The step was not run, since {obstacle}.")
            return
        with self._stage():
            yield from self.loops.run_preloaded(seconds / 1.5)
            yield from self.loops.run_real(own, seconds)
            self._try_others(kept_s=0 if evidence.step_bound else 2 * seconds)
            if evidence.suggestion and evidence.suggestion != own and not evidence.step_bound:
                yield from self._try_suggestion(evidence.suggestion, seconds)

    def _try_others(self, kept_s: float) -> None:
        self._swept = True
        self._sweep.try_others(kept_s)
        self.evidence.suggestion = self.evidence.choose()

    def _try_suggestion(self, setting: Setting, seconds: float) -> Batches:
        """What is fastest alone need not be so beside the step."""
        evidence, own = self.evidence, self._spec.setting
        if obstacle := self._obstacle(setting):
            evidence.notes.append(f"The suggestion was not tried with the step, since {obstacle}.")
            return
        try:
            yield from self.loops.run_real(setting, min(seconds, self._budget.left_s / 2))
        except DiagnosisError as error:
            evidence.notes.append(f"With {setting} and the step, loading failed: {error}")
        if (evidence.gain(setting) or 0) < math.sqrt(NOTICEABLE) and evidence.is_safe(own):
            evidence.suggestion = own

    def finish(self) -> Report:
        """Try the other settings, unless that was done between the step's loops, and report."""
        if not self._swept:
            with self._stage():
                self._try_others(kept_s=0)
        return report_on(self.evidence, self._budget.spent_s)
