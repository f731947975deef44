"""All that the experiments measured, and the setting that it speaks for."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from feedline.doctor.loader_spec import LoaderSpec, Setting
from feedline.doctor.repeats import Repeats
from feedline.doctor.sample_profile import SampleProfile
from feedline.doctor.stopwatch import Timing
from feedline.doctor.trial import Trial

#: Trials are short, so a smaller ratio between two of them may be noise.
NOTICEABLE = 1.15
# Workers that only just keep up alone would fall behind beside the step.
_HEADROOM = 1.25


@dataclass
class Evidence:
    """The measurements of one diagnosis. The experiments fill it in, and the findings read it."""

    spec: LoaderSpec
    profile: SampleProfile
    #: By library. One that is missing was not seen to repeat anything.
    repeats: dict[str, Repeats] = field(default_factory=dict)
    trials: dict[Setting, Trial] = field(default_factory=dict)
    #: With a step: the loop over preloaded batches, and over real loaders.
    preloaded: Timing | None = None
    loops: dict[Setting, Timing] = field(default_factory=dict)
    suggestion: Setting | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def own_trial(self) -> Trial | None:
        return self.trials.get(self.spec.setting)

    @property
    def own_loop(self) -> Timing | None:
        return self.loops.get(self.spec.setting)

    @property
    def own_workers(self) -> int:
        workers, trial = self.spec.setting.workers, self.own_trial
        return workers if isinstance(workers, int) else trial.workers if trial else 1

    @property
    def ceiling(self) -> float | None:
        """How many times as fast the loop would be if batches cost nothing."""
        if self.own_loop is None or self.preloaded is None:
            return None
        return max(1.0, self.own_loop.batch_s / self.preloaded.batch_s)

    @property
    def step_bound(self) -> bool:
        return self.ceiling is not None and self.ceiling < NOTICEABLE

    def rate(self, timing: Timing) -> float:
        """In samples a second."""
        return self.profile.batch_size / timing.batch_s

    def gain(self, setting: Setting | None) -> float | None:
        """How many times as fast as the user's own it was: with the step, if there is one."""
        timings = self.loops or {one: trial.timing for one, trial in self.trials.items()}
        if setting not in timings or self.spec.setting not in timings:
            return None
        return timings[self.spec.setting].batch_s / timings[setting].batch_s

    def repeats_with(self, setting: Setting) -> Repeats:
        """What a loader with this setting would repeat."""
        # A map dataset's one worker repeats its draws in each epoch. "auto" seeds those, and gives
        # a stream one worker.
        if setting.workers in ((0, 1, "auto") if self.spec.is_stream else (0, "auto")):
            return Repeats()
        return self.repeats.get(setting.library, Repeats())

    def is_safe(self, setting: Setting) -> bool:
        return self.repeats_with(setting) == Repeats()

    def choose(self) -> Setting | None:
        """The fewest workers that keep up with the step, or else that are about the fastest."""
        own, own_trial = self.spec.setting, self.own_trial
        trials = [trial for trial in self.trials.values() if self.is_safe(trial.setting)]
        if not trials or (self.step_bound and self.is_safe(own)):
            return own if self.is_safe(own) else None
        step_s = self.preloaded.batch_s if self.preloaded else 0

        def loop_s(trial: Trial) -> float:
            if not trial.workers:
                return trial.timing.batch_s + step_s
            return max(
                trial.timing.batch_s * (_HEADROOM if step_s else 1), step_s + trial.receive_s
            )

        best_s = min(map(loop_s, trials))
        if not step_s and own_trial in trials and loop_s(own_trial) <= best_s * NOTICEABLE:
            return own
        good = [trial for trial in trials if loop_s(trial) <= best_s * math.sqrt(NOTICEABLE)]
        return min(good, key=lambda trial: (trial.workers, loop_s(trial))).setting
