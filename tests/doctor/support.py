"""What the doctor's tests share. None of them depends on how fast or busy the machine is.

Rules are tested on given evidence, and scheduling on a simulated clock. Tests with real processes
get ample time, and assert only counts, names and lower bounds on time.
"""

import functools
import inspect

import torch

import feedline
from feedline.doctor.budget import Budget
from feedline.doctor.child import run_in_child
from feedline.doctor.evidence import Evidence
from feedline.doctor.loader_spec import LoaderSpec, Setting
from feedline.doctor.sample_profile import SampleProfile, SampleTime
from feedline.doctor.stopwatch import Timing
from feedline.doctor.trial import Trial
from feedline.stats import TRAINER, Span

AMPLE_S = 100
LOADERS = {"torch": torch.utils.data.DataLoader, "feedline": feedline.DataLoader}


class Numbers(torch.utils.data.Dataset):
    def __init__(self, length=1000):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((4,), float(index)), index


class Counter(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"x": torch.tensor([n])} for n in range(40))


class Clock:
    """Stands in for `perf_counter` in these modules, and moves only when a test moves it."""

    def __init__(self, monkeypatch, *modules):
        self.now = 1.0
        for module in modules:
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)

    def sleep(self, seconds):
        self.now += seconds


def diagnose(dataset, step=None, *, batch_size=4, **arguments):
    """The report on torch's loader over this dataset. Use it with the fixture `briefly`."""
    loader = torch.utils.data.DataLoader(dataset, batch_size, **arguments)
    return feedline.diagnose(loader, step, seconds=AMPLE_S, steps=5)


def in_child(job, *arguments, **keywords):
    job = functools.partial(job, *arguments, **keywords)
    return run_in_child(job, Budget(AMPLE_S, progress=False), AMPLE_S)


def timing(batch_s, wait_s=None, restart_s=None, batches=250):
    """By default, of a loop without a step, which is all waiting."""
    wait_s = batch_s if wait_s is None else wait_s
    return Timing(batch_s, wait_s, batch_s, 0.01, restart_s, batches, [Span(TRAINER, 0, 0.01)])


def evidence_for(library="torch", *, dataset=None, sample_s=0.001, blocked=0, **arguments):
    """On a loader with batches of four, before any trial."""
    loader = LOADERS[library](Numbers() if dataset is None else dataset, 4, **arguments)
    times = [SampleTime(sample_s, sample_s * (1 - blocked), str(key)) for key in range(100)]
    profile = SampleProfile(1000, 250, 4, times=times, sample_bytes=100)
    return Evidence(LoaderSpec.of(loader), profile)


def add_trial(evidence, library, workers, batch_s, restart_s=None, batches=250, **fields):
    setting, count = Setting(library, workers), 2 if workers == "auto" else workers
    pace = timing(batch_s, restart_s=restart_s, batches=batches)
    evidence.trials[setting] = Trial(setting, count, pace, **fields)


def add_step(evidence, step_s, loop_s, wait_s=None):
    """The step alone, and the user's loop, which by default loses all its time to waiting."""
    evidence.preloaded = timing(step_s, 0)
    wait_s = loop_s - step_s if wait_s is None else wait_s
    evidence.loops[evidence.spec.setting] = timing(loop_s, wait_s)


def place_of(function, text):
    """How the place of the function's line that holds `text` ends."""
    lines, first = inspect.getsourcelines(function)
    (number,) = [number for number, line in enumerate(lines, first) if text in line]
    return f"{inspect.getfile(function).rpartition('/')[2]}:{number}"
