"""Cuts the running loop into intervals for the tuner, and knows this machine's limits."""

from __future__ import annotations

from time import perf_counter

from feedline.batch.result import Cost
from feedline.system import host, most_open_files
from feedline.system.ranks import cores_per_rank, local_ranks
from feedline.tuning.tuner import Limits, Measurement, Tuning, decide
from feedline.workers.pool import Pool

_FIRST_INTERVAL_S = 0.03
_LONGEST_INTERVAL_S = 1.0
_SHORTEST_PAUSE_S = 0.1
_FIRST_WORKERS = 4
_MOST_WORKERS = 64
_DESCRIPTORS_PER_WORKER = 8
_SMALLEST_WORKER_BYTES = 16 << 20


def first_guess() -> int:
    return min(cores_per_rank(), _FIRST_WORKERS)


def default_memory_limit() -> int:
    return host.free_memory() // (4 * local_ranks())


class Monitor:
    """One for each loader, so that what was learned lasts across epochs."""

    def __init__(self) -> None:
        self.tuning = Tuning(first_guess())
        self._cores = cores_per_rank()
        self._interval_s = _FIRST_INTERVAL_S
        self._worker_bytes = _SMALLEST_WORKER_BYTES
        self._paused_before = False
        self.restart()

    def restart(self) -> None:
        self._began = perf_counter()
        self._cost = Cost()
        self._tasks = 0
        self._waited_s = 0.0
        #: The loop's own time in this interval, and the longest stretch of it.
        self._stepped_s = self._longest_step_s = 0.0
        self._delivered = 0

    def record_wait(self, seconds: float) -> None:
        self._waited_s += seconds

    def record_delivered(self, batches: int) -> None:
        self._delivered += batches

    def record(self, cost: Cost) -> None:
        self._cost.add(cost)
        self._tasks += 1
        self._worker_bytes = max(self._worker_bytes, cost.worker_bytes)

    def decision(self, pool: Pool) -> Tuning | None:
        """A new tuning, if an interval has ended and calls for a change."""
        if pool.starting:
            self.restart()
            return None
        now, cost, before = perf_counter(), self._cost, self.tuning
        seconds, workers = now - self._began, pool.size
        step_s = seconds - self._waited_s - self._stepped_s
        self._stepped_s += step_s
        self._longest_step_s = max(self._longest_step_s, step_s)
        # Tasks that straddle the interval's ends distort a rate unless there are many.
        tasks = workers * (1 if self._interval_s == _FIRST_INTERVAL_S else 4)
        if seconds < self._interval_s or self._tasks < tasks or not cost.batches:
            return None
        # Validation or a checkpoint says nothing of the loop's pace, unless it keeps coming.
        paused = self._longest_step_s > max(seconds / 2, _SHORTEST_PAUSE_S)
        ignored, self._paused_before = paused and not self._paused_before, paused
        if ignored:
            self.restart()
            return None
        busy_s = max(cost.busy_s - cost.runnable_s, min(cost.cpu_s, cost.busy_s))
        waited_s = min(self._waited_s, seconds)
        work = (cost.batches, busy_s, cost.cpu_s, cost.busy_s - busy_s)
        seen = Measurement(now, seconds, waited_s, self._delivered, *work)
        cores = pool.remote_cores()
        limits = self._local_limits(workers) if cores is None else Limits(cores, cores)
        self.tuning = decide(before, seen, limits)
        self._interval_s = min(2 * self._interval_s, _LONGEST_INTERVAL_S)
        self.restart()
        changed = (self.tuning.workers, self.tuning.depth) != (before.workers, before.depth)
        return self.tuning if changed else None

    def _local_limits(self, workers: int) -> Limits:
        free = host.free_memory() // local_ranks()
        affordable = workers + free // 2 // self._worker_bytes - (free < self._worker_bytes)
        by_descriptors = most_open_files() // _DESCRIPTORS_PER_WORKER
        most = min(affordable, by_descriptors, max(_MOST_WORKERS, self._cores))
        return Limits(self._cores, max(1, most))
