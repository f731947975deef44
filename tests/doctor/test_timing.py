"""The stopwatch, the trials and the whole experiment's schedule, on a simulated clock."""

import itertools

import pytest
import torch

import feedline
from feedline.doctor import (
    DiagnosisError,
    budget,
    experiment,
    memory,
    step_loops,
    stopwatch,
    sweep,
    trial,
)
from feedline.doctor.errors import NoAnswer
from feedline.doctor.loader_spec import Setting
from feedline.doctor.repeats import Repeats
from tests.doctor.support import Clock, Counter, Numbers, evidence_for


@pytest.mark.parametrize("epoch_batches", [6, 1000])
def test_a_short_trial_tells_the_speed_of_whole_epochs(monkeypatch, epoch_batches):
    clock = Clock(monkeypatch, stopwatch)

    class ThreeWorkers:
        def __iter__(self):
            clock.sleep(0.5)
            for number in range(epoch_batches):
                clock.sleep(0 if number % 3 else 0.3)
                yield number

    watch = stopwatch.Stopwatch(10)
    list(watch.run(ThreeWorkers(), workers=3))
    timing = watch.timing(epoch_batches)
    assert timing.first_batch_s == pytest.approx(0.8)
    assert timing.batch_s == pytest.approx(0.1 + 0.5 / epoch_batches, rel=0.05)


def test_a_slow_first_step_and_discounted_time_are_left_out(monkeypatch):
    clock, watch = Clock(monkeypatch, stopwatch), stopwatch.Stopwatch(1, steps=5)
    for number in watch.run(itertools.count(), workers=3):
        clock.sleep({0: 30, 2: 7.1}.get(number, 0.1))
        watch.discount(7 if number == 2 else 0)
    assert number == 5
    assert watch.timing(None).step_s == pytest.approx(0.1)


class Simulation:
    """Two cores, on which workers overlap perfectly. Only processes and loaders are replaced."""

    def __init__(self, monkeypatch):
        self.clock = clock = Clock(monkeypatch, budget, stopwatch, trial)
        self.sample_s, self.worker_start_s, self.sample_bytes = 0.004, 0.02, 100
        self.repeats, self.broken = Repeats(), {}
        simulation = self

        class Loader:
            def __init__(self, spec, setting, batch_size=4, timeout=0):
                if setting in simulation.broken:
                    raise simulation.broken[setting]
                self.workers = 2 if setting.workers == "auto" else setting.workers
                self.tasks, self._size, self._persistent = [], batch_size, spec.persistent
                self._start_s = simulation.worker_start_s if self.workers else 0

            def __iter__(self):
                ready_at = clock.now + self._start_s
                self._start_s *= not self._persistent
                for number in range(1000 // self._size):
                    if not self.workers:
                        clock.sleep(self._size * simulation.sample_s)
                    elif number % self.workers == 0:
                        ready_at += self._size * simulation.sample_s
                        clock.now = max(clock.now, ready_at)
                    yield number

            def close(self):
                pass

            abandon_epoch = close

        def ticking():  # For the loop that keeps its thread busy.
            clock.sleep(1e-5)
            return clock.now

        def profile_samples(spec, seconds):
            clock.sleep(seconds)
            profile = evidence_for(sample_s=self.sample_s, blocked=1).profile
            profile.sample_bytes = self.sample_bytes
            return profile

        def run_here(job, budget, limit_s, poll=None):
            deadline = clock.now + limit_s
            result = job()
            if clock.now > deadline:
                clock.now = deadline
                raise NoAnswer(limit_s, None)
            return result

        monkeypatch.setattr(step_loops, "perf_counter", ticking)
        monkeypatch.setattr(step_loops, "TracedLoader", Loader)
        monkeypatch.setattr(trial, "TracedLoader", Loader)
        monkeypatch.setattr(trial, "process_time", lambda: 0)
        monkeypatch.setattr(experiment, "profile_samples", profile_samples)
        monkeypatch.setattr(experiment, "find_repeats", lambda *_: self.find_repeats())
        monkeypatch.setattr(experiment, "run_in_child", run_here)
        monkeypatch.setattr(sweep, "run_in_child", run_here)
        monkeypatch.setattr(sweep, "cores_per_rank", lambda: 2)
        monkeypatch.setattr(memory, "first_guess", lambda: 2)
        monkeypatch.setattr(memory, "footprint", lambda processes: 0)
        monkeypatch.setattr(memory, "room_for_batches", lambda setting: (10**10, "free memory"))

    def find_repeats(self):
        self.clock.sleep(0.2)
        return self.repeats

    def diagnose(self, step_s=None, seconds=20, dataset=None, **arguments):
        loader = torch.utils.data.DataLoader(dataset or Numbers(), 4, **arguments)
        step = step_s and (lambda batch: self.clock.sleep(step_s))
        return feedline.diagnose(loader, step, seconds=seconds)


@pytest.fixture
def simulation(monkeypatch):
    return Simulation(monkeypatch)


def kinds(report):
    return {finding.kind for finding in report.findings}


def test_loop_without_workers_is_told_what_workers_gain(simulation):
    report = simulation.diagnose(step_s=0.016)
    figures = [figure for one in report.loops for figure in (one.batch_s, one.wait_s)]
    assert figures == pytest.approx([0.016, 0, 0.032, 0.016, 0.016, 0], abs=0.0003)
    assert report.ceiling == pytest.approx(2, rel=0.02)
    assert "num_workers=2" in report.code
    assert kinds(report) == {"slow-storage", "too-few-workers"}
    assert (len(report.sweep), report.notes) == (9, [])
    assert report.seconds < 20


def test_a_suggestion_that_fails_beside_the_step_is_withdrawn(simulation, monkeypatch):
    stock = sweep.Sweep.try_others

    def then_break(self, kept_s):
        stock(self, kept_s)
        simulation.broken = dict.fromkeys(self._evidence.trials, OSError("no room"))

    monkeypatch.setattr(sweep.Sweep, "try_others", then_break)
    report = simulation.diagnose(step_s=0.016)
    assert report.code.endswith("# As it is now.")
    assert "and the step, loading failed: OSError: no room" in report.notes[0]


@pytest.mark.parametrize("persistent", [False, True])
def test_slow_start_at_every_epoch_unless_workers_are_kept(simulation, persistent):
    simulation.worker_start_s = 1
    report = simulation.diagnose(num_workers=2, persistent_workers=persistent)
    assert ("slow-start" in kinds(report)) != persistent
    (yours,) = [row for row in report.sweep if row.role == "yours"]
    assert yours.samples_per_second == pytest.approx(1000 / (2 if persistent else 3), rel=0.02)


def test_a_second_start_that_would_overrun_the_time_is_left_out(simulation):
    simulation.worker_start_s = 9
    report = simulation.diagnose(num_workers=2)
    assert [row.role for row in report.sweep if row.workers] == ["yours"]
    assert report.seconds < 20


def test_settings_that_do_not_fit_into_the_time_are_named(simulation):
    simulation.worker_start_s = 3
    report = simulation.diagnose(num_workers=2)
    assert report.seconds < 20
    (note,) = report.notes
    assert note.startswith("Not tried, for lack of time: ")
    assert len(report.sweep) + len(note.split(", ")[1:]) == 9
    assert {0, "auto"} < {row.num_workers for row in report.sweep}


def test_used_up_time_is_not_a_hang_and_repeats_are_still_found(simulation):
    simulation.worker_start_s, simulation.repeats = 1.5, Repeats(("dataset.rng",))
    report = simulation.diagnose(step_s=0.01, seconds=1, num_workers=2)
    assert "repeated-draws" in kinds(report)
    assert "The step was not run, since whole batches need more seconds." in report.notes


def test_slow_batches_are_timed_as_smaller_ones(simulation):
    simulation.sample_s = 0.08
    report = simulation.diagnose(num_workers=2)
    assert report.notes[0] == "The sweep used batches of 2, since whole ones are too slow to time."
    (yours,) = [row for row in report.sweep if row.role == "yours"]
    assert yours.samples_per_second == pytest.approx(2 / 0.08, rel=0.02)


def test_batches_that_will_not_fit_are_never_loaded(simulation, monkeypatch):
    monkeypatch.setattr(sweep, "_COLLATED_BYTES_PER_S", 1e12)
    simulation.sample_bytes = 250e6
    report = simulation.diagnose(step_s=0.01, num_workers=2, prefetch_factor=8)
    assert report.findings[0].kind == "memory-in-flight"
    assert not report.loops
    assert report.notes[:3] == [
        "The sweep used batches of 1, since whole ones do not fit in memory.",
        "The step was not run, since the batches do not fit in memory.",
        "Not tried, for lack of memory: torch 8, torch 32.",
    ]


def test_a_stream_that_repeats_is_tried_with_one_worker_at_most(simulation):
    simulation.repeats = Repeats(stream=True)
    report = simulation.diagnose(dataset=Counter())
    assert {row.num_workers for row in report.sweep} == {0, 1}


def test_a_failing_setting_is_a_note_unless_the_dataset_itself_hangs(simulation):
    simulation.broken = {Setting("torch", 8): NoAnswer(3, "data.py:7")}
    (note,) = simulation.diagnose(num_workers=2).notes
    assert note == "With torch, num_workers=8, loading failed: no answer in 3 s, at data.py:7"
    simulation.broken = {Setting("torch", 0): NoAnswer(3, "data.py:7")}
    with pytest.raises(DiagnosisError, match="loading hangs"):
        simulation.diagnose(num_workers=2)
