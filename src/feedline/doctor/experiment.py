"""The order of the experiments, and each one's share of the time."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator

import torch.distributed as dist

from feedline.doctor.budget import Budget
from feedline.doctor.errors import DiagnosisError, NoMoreSteps, Stuck, hang
from feedline.doctor.evidence import NOTICEABLE, Evidence
from feedline.doctor.findings import examine
from feedline.doctor.lab import Lab
from feedline.doctor.report import Report, report_on
from feedline.doctor.step_loops import Batches, StepLoops
from feedline.doctor.subject import Subject
from feedline.doctor.survey import survey_samples
from feedline.doctor.sweep import Sweep
from feedline.doctor.twins import compare_workers

_SURVEY_SHARE = 0.12
_TWINS_SHARE = 0.03
_LOOP_SHARE = 0.07
# Preloading and a real loop load this many batches, one after another, at the least.
_FEWEST_LOOP_BATCHES = 5
_EXPECTED_WARNINGS = ("This DataLoader will create", "Every worker yields", "'pin_memory' arg")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Stuck as error:
        raise hang(error) from None
    except DiagnosisError as error:
        forked = "forked subprocess" in str(error) or "initialization error" in str(error)
        why = " A dataset that uses CUDA cannot be examined." if forked else ""
        raise DiagnosisError(f"loading failed: {error}{why}") from None


@contextlib.contextmanager
def _while_steps_last(evidence: Evidence) -> Iterator[None]:
    try:
        yield
    except NoMoreSteps:
        evidence.notes.append("The script ended before every loop was timed: lower --steps.")


class Experiment:
    def __init__(self, subject: Subject, seconds: float, steps: int | None, progress: bool) -> None:
        if steps is not None and steps < 1:
            raise ValueError(f"steps must be positive, not {steps}")
        self._subject, self._steps = subject, steps
        self._budget = Budget(seconds, progress)
        self._loops: StepLoops | None = None
        self.report: Report | None = None

    def discount(self, seconds: float) -> None:
        """Leave out time that has passed since the last batch, and was not the step's."""
        if self._loops is not None:
            self._loops.discount(seconds)

    def run(self, with_step: bool) -> Batches:
        """Yield each batch that the step is to be run on. `report` is there at the end."""
        budget = self._budget
        if (
            with_step
            and dist.is_available()
            and dist.is_initialized()
            and dist.get_world_size() > 1
        ):
            raise DiagnosisError("run the step on one process: ranks would fall out of step")
        with (
            contextlib.closing(budget),
            warnings.catch_warnings(),
            _explained(),
        ):
            for message in _EXPECTED_WARNINGS:
                warnings.filterwarnings("ignore", message)
            evidence = self._look_at_samples()
            sweep = Sweep(self._subject.for_lab(), evidence.survey, budget)
            evidence.trials, evidence.trial_batch_size = sweep.trials, sweep.batch_size
            sweep.try_own()
            self._compare_workers(evidence)
            if with_step:
                with _while_steps_last(evidence):
                    yield from self._run_step(evidence, sweep)
            again = evidence.real is not None and not evidence.step_bound
            kept_s = 2 * _LOOP_SHARE * budget.seconds if again else 0
            sweep.try_others(1 if evidence.twins.repeated_stream else None, kept_s)
            evidence.notes += sweep.notes
            evidence.suggestion = evidence.choose()
            if again:
                with _while_steps_last(evidence):
                    yield from self._try_suggestion(evidence, sweep)
            self.report = report_on(evidence, examine(evidence), budget.spent_s)

    def _look_at_samples(self) -> Evidence:
        subject, budget = self._subject, self._budget
        budget.begin("profiling samples")
        job = functools.partial(survey_samples, subject.for_lab(), _SURVEY_SHARE * budget.seconds)
        with Lab(job, budget) as lab:
            return Evidence(subject, lab.ask(budget.left_s))

    def _compare_workers(self, evidence: Evidence) -> None:
        budget, survey = self._budget, evidence.survey
        budget.begin("comparing two workers")
        arguments = (survey.keys, survey.mean_s, _TWINS_SHARE * budget.seconds)
        job = functools.partial(compare_workers, self._subject.for_lab(), *arguments)
        try:
            with Lab(job, budget) as lab:
                evidence.twins = lab.ask(max(0, budget.left_s / 2))
        except DiagnosisError as error:
            evidence.notes.append(f"Two workers could not be checked for repeats: {error}")

    def _affordable(self, evidence: Evidence) -> bool:
        start_s = evidence.own.timing.first_batch_s if evidence.own else math.inf
        return _FEWEST_LOOP_BATCHES * evidence.survey.batch_s + start_s < self._budget.left_s

    def _run_step(self, evidence: Evidence, sweep: Sweep) -> Batches:
        own, seconds = self._subject.setting, _LOOP_SHARE * self._budget.seconds
        if not sweep.fits(own, evidence.survey.batch_size):
            evidence.notes.append("The step was not run, since the batches do not fit in memory.")
            return
        if not self._affordable(evidence):
            evidence.notes.append("The step was not run: whole batches need more seconds.")
            return
        loops = self._loops = StepLoops(self._subject, evidence.survey, self._budget, self._steps)
        loops.preload(seconds / 2)
        yield from loops.run_preloaded(seconds)
        yield from loops.run_real(own, 1.5 * seconds)
        evidence.preloaded, evidence.loops = loops.preloaded, loops.real

    def _try_suggestion(self, evidence: Evidence, sweep: Sweep) -> Batches:
        """What is fastest alone need not be so beside the step."""
        own, suggestion = self._subject.setting, evidence.suggestion
        if self._loops is None or suggestion is None or suggestion == own:
            return
        if not (self._affordable(evidence) and sweep.fits(suggestion, evidence.survey.batch_size)):
            evidence.notes.append("The suggested setting was not tried with the step.")
            return
        seconds = min(1.5 * _LOOP_SHARE * self._budget.seconds, self._budget.left_s / 2)
        try:
            yield from self._loops.run_real(suggestion, seconds)
        except DiagnosisError as error:
            evidence.notes.append(f"With {suggestion} and the step, loading failed: {error}")
        if (evidence.gain(suggestion) or 0) < math.sqrt(NOTICEABLE) and evidence.is_safe(own):
            evidence.suggestion = own
