"""`loader.stats`, the hint, and the GPU's idle time against a simulated device."""

import json
import logging
import sys
import time

import pytest
import torch

import feedline
from feedline.batch.result import Cost
from feedline.reporting import advice as advice_module
from feedline.stats import Stats
from feedline.system import gpu_idle
from tests.doctor.support import Clock, Numbers


class Sleepy(Numbers):
    def __getitem__(self, index):
        time.sleep(0.05 if index == 13 else 0.002)
        return index


def simulated_clock(monkeypatch):
    """For all of Feedline. It serves a loader without workers."""
    ours = [module for name, module in sys.modules.items() if name.startswith("feedline.")]
    return Clock(monkeypatch, *(module for module in ours if "perf_counter" in vars(module)))


def run(loader, step_s=0.0):
    """The test's own timing of the wait, and of the whole loop."""
    start = asked = time.perf_counter()
    wait_s = 0
    for _ in loader:
        wait_s += time.perf_counter() - asked
        time.sleep(step_s)
        asked = time.perf_counter()
    end = time.perf_counter()
    return wait_s + end - asked, end - start


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_figures_lie_between_the_sleeps_and_timers_around_the_loop(workers):
    loader = feedline.DataLoader(Sleepy(120), 4, num_workers=workers)
    assert "no batch yet" in str(loader.stats)
    assert loader.stats.advice() is None
    wait_s, loop_s = run(loader, 0.01)
    stats = loader.stats
    assert (0.002 if workers else 0.28) < stats.wait_s < wait_s
    assert stats.wait_s + 29 * 0.01 < stats.loop_s < loop_s
    assert stats.samples_per_second == 120 / stats.loop_s
    assert (stats.batches, stats.samples, stats.epochs) == (30, 120, 1)
    assert stats.fetch_s > 0.28
    assert stats.slowest[0].seconds > 0.05
    assert (stats.worker_use is None) == (workers == 0)
    assert ("seeded mode" if workers == "auto" else "matching mode") in str(stats)
    assert f"index {stats.slowest[0].key} (" in str(stats)
    flat = stats.as_dict("data/")
    assert json.loads(json.dumps(flat)) == flat
    assert {type(value) for value in flat.values()} <= {int, float}
    assert flat["data/wait_fraction"] == stats.wait_fraction
    assert "data/gpu_idle_s" not in flat


def test_the_slowest_sample_is_named(monkeypatch):
    clock = simulated_clock(monkeypatch)

    class Uneven(Numbers):
        def __getitem__(self, index):
            clock.sleep(0.05 if index == 13 else 0.002)
            return index

    loader = feedline.DataLoader(Uneven(40), 4)
    for _ in loader:
        clock.sleep(0.0128)
    assert loader.stats.slowest[0] == ("13", pytest.approx(0.05))
    assert loader.stats.wait_fraction == pytest.approx(0.5, abs=0.03)


def test_keys_stay_text_and_a_slow_sample_is_listed_once():
    class Key:
        def __repr__(self):
            return "\x1b[2J\nkey"

    stats = Stats()
    stats.batches = 1
    for seconds in (1, 3, 2):
        stats.cost.record_sample(seconds, Key())
    assert [slow.seconds for slow in stats.slowest] == [3]
    assert r"\x1b[2J\nkey" in str(stats)


def live(stats, seconds, waiting):
    for _ in range(seconds):
        stats.loop_s += 1
        stats.wait_s += waiting
        stats.batches += 1
        stats.checkup()


def test_hint_comes_once_after_a_minute_of_mostly_waiting(caplog):
    stats = Stats()
    live(stats, 59, 0.9)
    assert not caplog.records
    live(stats, 600, 0.9)
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "54 of the last 60 seconds" in record.message
    assert record.message.endswith(stats.advice())
    assert "\n" not in record.message


def test_hint_looks_at_the_latest_minute_and_spares_tuned_loaders(caplog):
    stats, tuned = Stats(), Stats()
    tuned.auto = True
    live(tuned, 600, 0.9)
    live(stats, 3600, 0.4)
    assert not caplog.records
    live(stats, 30, 0.9)
    assert len(caplog.records) == 1


def test_a_real_loop_gets_the_hint(monkeypatch, caplog):
    clock = simulated_clock(monkeypatch)
    loader = feedline.DataLoader(range(200), collate_fn=lambda samples: clock.sleep(0.9))
    for _ in loader:
        clock.sleep(0.1)
    (record,) = caplog.records
    assert 'num_workers="auto"' in record.message


@pytest.mark.parametrize(
    ("workers", "cost", "advice"),
    [
        (2, {"fetch_s": 0.001, "cpu_s": 0.001}, "num_workers=0"),
        (2, {"fetch_s": 20, "cpu_s": 20}, '"auto" or 4: loading keeps 2 of 4 cores'),
        (2, {"fetch_s": 20, "cpu_s": 1}, "wait for storage"),
        (4, {"fetch_s": 40, "cpu_s": 40}, "workers fill every core"),
        (4, {"fetch_s": 10, "cpu_s": 10}, "workers idle"),
        (2, {"fetch_s": 1, "collate_s": 19, "cpu_s": 20}, "collate_fn"),
        (2, {"fetch_s": 1, "transfer_s": 19, "cpu_s": 20}, "pickle"),
    ],
)
def test_advice_follows_the_cause(monkeypatch, workers, cost, advice):
    monkeypatch.setattr(advice_module, "cores_per_rank", lambda: 4)
    stats = Stats()
    stats.workers, stats.cost = workers, Cost(batches=10, samples=10, **cost)
    live(stats, 10, 0.8)
    assert advice in stats.advice()


class Device:
    """One stream on a simulated clock. Its events keep CUDA's rules, and cannot be waited for."""

    def __init__(self, monkeypatch):
        self.now = self.busy_until = 1.0
        self.capturing, self.events = False, 0
        device = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self, stream):
                assert stream == "stream of 1"
                assert not device.capturing
                device.events += 1
                self.stamp = max(device.now, device.busy_until)

            def query(self):
                assert not device.capturing
                return self.stamp <= device.now

            def elapsed_time(self, end):
                assert self.query() and end.query()
                return (end.stamp - self.stamp) * 1000

        stand_ins = {
            "Event": Event,
            "is_initialized": lambda: True,
            "current_device": lambda: 0,
            "device_count": lambda: 2,
            "memory_reserved": lambda number: number << 20,
            "current_stream": lambda number: f"stream of {number}",
            "is_current_stream_capturing": lambda: self.capturing,
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(gpu_idle, "perf_counter", lambda: self.now)

    def train(self, steps, wait_s, kernels_s):
        stats = Stats()
        stats.checkup()
        for _ in range(steps):
            stats.observer.asked()
            self.now += wait_s
            stats.observer.answered()
            # As with a blocking copy, the host goes on only when the earlier kernels are done.
            self.now = max(self.now, self.busy_until)
            self.busy_until = self.now + kernels_s
            stats.wait_s, stats.loop_s = stats.wait_s + wait_s, self.now - 1
            stats.batches += 1
            stats.checkup()
        return stats


def test_host_wait_behind_a_busy_gpu_is_not_idle_time(monkeypatch, caplog):
    stats = Device(monkeypatch).train(1000, wait_s=0.09, kernels_s=0.1)
    assert stats.wait_fraction == pytest.approx(0.9, abs=0.01)
    assert stats.gpu_idle_fraction < 0.01
    assert stats.advice() is None
    assert not caplog.records


def test_starved_gpu(monkeypatch, caplog):
    stats = Device(monkeypatch).train(1000, wait_s=0.1, kernels_s=0.03)
    assert stats.as_dict()["gpu_idle_fraction"] == pytest.approx(0.7, abs=0.01)
    assert "GPU idle     70%" in str(stats)
    assert "the GPU waited" in caplog.text


def test_very_short_steps_are_sampled(monkeypatch):
    device = Device(monkeypatch)
    stats = device.train(20_000, wait_s=100e-6, kernels_s=50e-6)
    assert device.events < 2000
    assert stats.gpu_idle_fraction == pytest.approx(0.5, abs=0.01)


def test_no_event_is_touched_while_a_graph_is_captured(monkeypatch):
    device = Device(monkeypatch)
    stats = device.train(5, wait_s=0.1, kernels_s=0)
    device.capturing, before = True, device.events
    device.now += 1
    stats.observer.asked()
    stats.observer.answered()
    assert stats.gpu_idle_s > 0
    assert device.events == before
