"""Times loading alone, with one setting."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace
from time import perf_counter, process_time

from feedline.doctor import contents
from feedline.doctor.loader_spec import LoaderSpec, Setting
from feedline.doctor.memory import PeakMemory, starting_workers
from feedline.doctor.sample_profile import SampleProfile
from feedline.doctor.stopwatch import Stopwatch, Timing
from feedline.doctor.traced import TracedLoader


@dataclass(frozen=True)
class Trial:
    """Loading alone, with one setting. Figures for a batch are for one of the user's size."""

    setting: Setting
    #: How many there were, which for "auto" is the tuner's choice.
    workers: int
    timing: Timing
    #: The CPU time that receiving a batch takes in the training process, and the objects in it.
    receive_s: float = 0
    batch_objects: int = 0
    peak_bytes: int = 0


def _time_restart(
    spec: LoaderSpec, loader: TracedLoader, timing: Timing, deadline: float
) -> float | None:
    """The wait for the first batch of another epoch. None if there is none, or no time for it."""
    # Persistent workers first finish what the abandoned epoch had asked for.
    backlog_s = loader.workers * spec.batches_per_worker * timing.steady_s if spec.persistent else 0
    if perf_counter() + 2 * (timing.first_batch_s + backlog_s) > deadline:
        return None
    loader.abandon_epoch()
    start = perf_counter()
    if next(iter(loader), None) is None:
        return None
    return max(0, perf_counter() - start - backlog_s)


def run_trial(
    spec: LoaderSpec,
    setting: Setting,
    profile: SampleProfile,
    memory: PeakMemory,
    *,
    number: int,
    batch_size: float,
    seconds: float,
    limit_s: float,
) -> Trial:
    """A job for a child process, which loads batches of `batch_size` for about `seconds`.

    For the user's own setting it also times a second epoch's start, if `limit_s` allows.
    """
    deadline = perf_counter() + limit_s
    spec.reshuffle(number)
    scale = profile.batch_size / batch_size
    changes = {} if scale == 1 else {"batch_size": batch_size}
    watch = Stopwatch(seconds)
    with contextlib.closing(TracedLoader(spec, setting, **changes)) as loader:
        batches = watch.run(loader, starting_workers(setting) or 1, setting.workers == "auto")
        last, cpu_s, count = next(batches), process_time(), 0
        for batch in batches:
            last, count = batch, count + 1
        receive_s = (process_time() - cpu_s) / count if setting.workers else 0
        workers, peak_bytes = loader.workers, memory.read()
        objects = sum(1 for _ in contents.walk(last))
        epoch_batches = profile.batches and math.ceil(profile.batches * scale)
        timing = watch.timing(epoch_batches, 0 if spec.persistent else None, loader.tasks)
        if timing.restart_s is None and setting == spec.setting:
            timing = replace(timing, restart_s=_time_restart(spec, loader, timing, deadline))
    restart_s = timing.restart_s
    if restart_s is not None:
        # A whole first batch would have taken longer. In seeded mode all workers share it.
        sharing = 1 if spec.seeded else max(1, workers)
        restart_s += timing.steady_s * (scale - 1) * sharing
    timing = replace(
        timing,
        batch_s=timing.batch_s * scale,
        wait_s=timing.wait_s * scale,
        steady_s=timing.steady_s * scale,
        restart_s=restart_s,
        epoch_batches=timing.epoch_batches and math.ceil(timing.epoch_batches / scale),
    )
    return Trial(setting, workers, timing, receive_s * scale, round(objects * scale), peak_bytes)
