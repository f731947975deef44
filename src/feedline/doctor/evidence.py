"""All that the experiments measured, and the setting that it speaks for."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from feedline.doctor.stopwatch import Timing
from feedline.doctor.subject import Setting, Subject
from feedline.doctor.survey import Survey
from feedline.doctor.sweep import Trial
from feedline.doctor.twins import Twins

#: Trials are short, so a smaller ratio between two of them may be noise.
NOTICEABLE = 1.15
_HEADROOM = 1.25


@dataclass
class Evidence:
    subject: Subject
    survey: Survey
    twins: Twins = field(default_factory=Twins)
    trials: dict[Setting, Trial] = field(default_factory=dict)
    #: The size of the trials' batches.
    trial_batch_size: float = 1
    #: With a step: the loop over preloaded batches, and over real loaders.
    preloaded: Timing | None = None
    loops: dict[Setting, Timing] = field(default_factory=dict)
    suggestion: Setting | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def own(self) -> Trial | None:
        return self.trials.get(self.subject.setting)

    @property
    def own_workers(self) -> int:
        workers = self.subject.setting.workers
        return workers if isinstance(workers, int) else self.own.workers if self.own else 1

    @property
    def real(self) -> Timing | None:
        return self.loops.get(self.subject.setting)

    @property
    def ceiling(self) -> float | None:
        """How many times as fast the loop would be if batches cost nothing."""
        if self.real is None or self.preloaded is None:
            return None
        return max(1.0, self.real.batch_s / self.preloaded.batch_s)

    @property
    def step_bound(self) -> bool:
        return self.ceiling is not None and self.ceiling < NOTICEABLE

    def alone_s(self, trial: Trial) -> float:
        """The time for one of the user's batches, at this trial's speed."""
        return self.survey.batch_size / trial.samples_per_second

    def gain(self, setting: Setting) -> float | None:
        """How many times as fast as the user's own it was: with the step, if there is one."""
        if self.real is not None:
            loop = self.loops.get(setting)
            return None if loop is None else self.real.batch_s / loop.batch_s
        trial = self.trials.get(setting)
        if trial is None or self.own is None:
            return None
        return trial.samples_per_second / self.own.samples_per_second

    def is_safe(self, setting: Setting) -> bool:
        """Whether it would repeat neither samples nor draws."""
        subject, twins = self.subject, self.twins
        if subject.is_stream:
            repeats = twins.repeated_stream or twins.repeated_generators
            return not repeats or setting.workers in (0, 1, "auto")
        seeded = setting.library == "feedline" and (
            setting.workers == "auto" or subject.options.seeded
        )
        return seeded or not setting.workers or not twins.repeated_generators

    def choose(self) -> Setting | None:
        """The fewest workers that keep up with the step, or else that are about the fastest."""
        own = self.subject.setting
        trials = [trial for trial in self.trials.values() if self.is_safe(trial.setting)]
        if not trials or (self.step_bound and self.is_safe(own)):
            return own if self.is_safe(own) else None
        step_s = self.preloaded.batch_s if self.preloaded else 0

        def loop_s(trial: Trial) -> float:
            if not trial.workers:
                return self.alone_s(trial) + step_s
            return max(self.alone_s(trial) * (_HEADROOM if step_s else 1), step_s + trial.receive_s)

        best_s = min(map(loop_s, trials))
        good = [trial for trial in trials if loop_s(trial) <= best_s * math.sqrt(NOTICEABLE)]
        if not step_s and self.own in trials and loop_s(self.own) <= best_s * NOTICEABLE:
            return own
        return min(good, key=lambda trial: (trial.workers, loop_s(trial))).setting
