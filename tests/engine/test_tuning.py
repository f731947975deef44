"""The tuner on a simulated clock, then on real workers."""

import os
import time

import numpy as np
import pytest
import torch

import feedline
from feedline.system import linux
from feedline.system.ranks import local_ranks
from feedline.tuning.placement import Placement
from feedline.tuning.tuner import Limits, Measurement, Tuning, decide
from tests.engine.support import Items, flat


def simulate(cpu_s, blocked_s, step_s, cores=16, most=64, storage_rate=float("inf"), start=4):
    """The worker count in each of 30 seconds, on a machine that shares its cores perfectly."""
    state, history = Tuning(start), []
    for second in range(30):
        supply = min(state.workers / (cpu_s + blocked_s), cores / cpu_s, storage_rate)
        rate = min(supply, 1 / step_s)
        busy_s = state.workers if rate == storage_rate else rate * (cpu_s + blocked_s)
        seen = Measurement(second, 1, 1 - rate * step_s, rate, rate, busy_s, rate * cpu_s)
        state = decide(state, seen, Limits(cores, most))
        history.append(state.workers)
    assert state.reason
    return history


def test_the_fewest_workers_that_keep_up():
    assert simulate(0.07, 0, 0.01)[3:] == [9] * 27
    assert simulate(0.001, 0, 0.01)[1:] == [1] * 29


def test_no_more_workers_than_cores_unless_they_are_blocked():
    assert max(simulate(0.1, 0, 1e-4, cores=8)) == 8
    assert simulate(0.001, 0.1, 1e-4, cores=2, start=2)[-1] == 64
    assert simulate(0.01, 0.03, 1e-4, cores=4)[-1] in (15, 16)


def test_memory_bounds_the_workers():
    assert max(simulate(0.1, 0, 1e-4, most=3)) == 3


def test_a_change_that_did_not_help_is_undone_and_rarely_retried():
    history = simulate(0.001, 0.01, 1e-4, storage_rate=100)
    assert history[0] > 4 and history[1] == 4 and history.count(4) >= 27


def test_auto_grows_for_blocked_samples_with_no_extra_reads_and_remembers(tmp_path):
    def blocked(index):
        with open(tmp_path / "reads", "a") as reads:
            reads.write(".")
        time.sleep(0.02)
        return index * dataset.sign

    dataset = Items(640, blocked)
    dataset.sign = 1
    loader = feedline.DataLoader(dataset, 32, num_workers="auto", multiprocessing_context="fork")
    batches = iter(loader)
    dataset.sign = -1  # Workers that are added later must not see this.
    assert flat(batches) == list(range(640))
    assert (tmp_path / "reads").stat().st_size == 640
    assert loader.stats.decisions[0].workers > loader.num_workers
    assert "blocked" in loader.stats.decisions[0].reason
    learned = loader.stats.decisions[-1].workers
    assert next(iter(loader))[1] == -1 and loader.stats.workers in (
        learned,
        loader.stats.decisions[-1].workers,
    )


def test_a_pause_for_validation_costs_no_workers(monkeypatch):
    monkeypatch.setattr("feedline.tuning.monitor.cores_per_rank", lambda: 2)
    monkeypatch.setattr("feedline.tuning.monitor._MOST_WORKERS", 2)
    dataset = Items(100, lambda index: time.sleep(0.004) or index)
    loader = feedline.DataLoader(dataset, 2, num_workers="auto")
    for number, _ in enumerate(loader):
        if number == 3:
            time.sleep(1.5)
    assert [decision.reason for decision in loader.stats.decisions if decision.workers < 2] == []


class Source(feedline.BatchSource):
    pure = True

    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 400

    def read_batch(self, indices, context):
        if self.seconds:
            time.sleep(self.seconds)
        return [indices.copy(), np.full(len(indices), os.getpid())]


@pytest.mark.parametrize("seconds", [0, 0.01])
def test_auto_reads_a_pure_source_in_process_while_that_is_fast(seconds):
    indices, pids = map(
        torch.cat, zip(*feedline.DataLoader(Source(seconds), 8, num_workers="auto"), strict=True)
    )
    assert indices.tolist() == list(range(400))
    assert pids[0] == os.getpid() and (len(pids.unique()) == 1) == (seconds == 0)


def test_auto_returns_from_workers_that_are_slower():
    class SlowerThere(Source):
        def __len__(self):
            return 2400

        def read_batch(self, indices, context):
            self.seconds = 0.002 if os.getpid() == trainer else 0.3 / len(indices)
            return super().read_batch(indices, context)

    trainer = os.getpid()
    loader = feedline.DataLoader(SlowerThere(0), 8, num_workers="auto", prefetch_factor=1)
    indices, pids = map(torch.cat, zip(*loader, strict=True))
    assert indices.tolist() == list(range(2400))
    assert pids[-1] == trainer and len(pids.unique()) > 1


def test_workers_that_lost_are_tried_again_only_if_reading_gets_much_slower():
    placement = Placement()
    assert not placement.note_in_process(0.002, 10)
    assert placement.note_in_process(0.002, 1000) and placement.on_workers
    assert not placement.note_on_workers(0.001, 0.002) and placement.on_workers
    assert placement.note_on_workers(0.003, 0.002) and not placement.on_workers
    assert not placement.note_in_process(0.003, 1000)
    assert placement.note_in_process(0.005, 1000)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/cpu.max": "50000 100000",
                "job/step/cpu.max": "max 100000",
                "job/memory.max": "9000",
                "job/memory.current": "5000",
                "job/memory.stat": "anon 4000\ninactive_file 1000\nactive_file 0",
                "job/step/memory.max": "max",
            },
        ),
        (
            "4:memory:/job\n2:cpu,cpuacct:/hidden/by/the/container",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "9000",
                "memory/job/memory.usage_in_bytes": "5000",
                "memory/job/memory.stat": "inactive_file 1\ntotal_inactive_file 1000",
            },
        ),
    ],
)
def test_cgroup_limits(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(linux, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(linux, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert (linux.usable_cores(), linux.free_memory()) == (0.5, 5000)


@pytest.mark.parametrize(
    ("name", "value"), [("LOCAL_WORLD_SIZE", "4"), ("SLURM_STEP_TASKS_PER_NODE", "4(x2)")]
)
def test_local_ranks_share_the_cores(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    monkeypatch.setattr("feedline.system.host.usable_cores", lambda: 8)
    assert local_ranks() == 4
    assert feedline.DataLoader(range(4), num_workers="auto").num_workers == 2
