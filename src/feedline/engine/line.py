"""The trainer's side of a pool: what is in flight, what has arrived, and the waiting for it."""

from __future__ import annotations

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

from feedline.batch.result import Deferred, Failure
from feedline.batch.task import Task
from feedline.devices.stages import Stage
from feedline.engine.tally import Tally
from feedline.stats import Decision, Span
from feedline.tuning.monitor import Monitor
from feedline.tuning.pacing import Estimate
from feedline.workers.pool import Pool

STALL_WARNING_S = 60.0
_STAGED_EARLY_BYTES = 256 << 10


class LoaderTimeout(RuntimeError):
    """Unlike other errors of the loader's own, this one leaves the iterator usable."""


class Line:
    def __init__(
        self,
        pool: Pool,
        tally: Tally,
        memory_limit: int,
        blind_batches: int,
        timeout_s: float,
        monitor: Monitor | None,
        stage: Stage | None,
    ) -> None:
        self.pool, self.monitor, self._tally, self._stage = pool, monitor, tally, stage
        self._memory_limit, self._timeout_s = memory_limit, timeout_s
        #: How many batches may be in flight before the size of one is known.
        self._blind_batches = blind_batches
        self.estimate = Estimate()
        #: For each epoch, the finished outcomes by number, in the order of their arrival.
        self.inboxes: defaultdict[int, dict[int, Any]] = defaultdict(dict)
        self.notes: dict[tuple[int, int], Any] = {}
        #: Batches that have been submitted and not yet taken, and those of them still at work.
        self.in_flight = self.at_work = 0
        self._warned = False
        tally.stats.workers = pool.size

    def room(self) -> int:
        """How many more batches the memory limit allows; one at least when none is in flight."""
        if not self.estimate.known:
            room = self._blind_batches - self.in_flight
        else:
            room = int(self._memory_limit / max(self.estimate.bytes, 1)) - self.in_flight
        if not self.in_flight:
            return max(1, room)
        return 0 if self.pool.full else room

    def submit(self, run: Task, worker: int | None = None, parts: int = 1) -> None:
        self.pool.submit(run, worker, parts)
        self.in_flight += len(run.numbers)
        self.at_work += len(run.numbers)
        stats = self._tally.stats
        in_flight = int(self.in_flight * self.estimate.bytes)
        stats.peak_bytes_in_flight = max(stats.peak_bytes_in_flight, in_flight)

    def taken(self, count: int) -> None:
        self.in_flight -= count
        if self.monitor is not None:
            self.monitor.delivered += count

    def collect(self, timeout_s: float = 0) -> bool:
        """Returns whether any batch has arrived."""
        arrived = False
        news = self.pool.poll(timeout_s)
        for epoch, numbers, outcomes, notes, worker, cost, span in news:
            if cost is not None:
                self.estimate.update(cost)
                self._tally.add(cost, epoch)
                self._tally.stats.spans.append(Span(worker, *span))
                if self.monitor is not None:
                    self.monitor.note(cost, span)
            if self._stage is not None and self.estimate.bytes >= _STAGED_EARLY_BYTES:
                outcomes = [
                    o if isinstance(o, (Failure, Deferred, type)) else self._stage.start(o)
                    for o in outcomes
                ]
            self.inboxes[epoch].update(zip(numbers, outcomes, strict=True))
            for number, note in zip(numbers, notes, strict=False):
                self.notes[epoch, number] = note
            self.at_work -= len(numbers)
            arrived |= bool(numbers)
        return arrived

    def tune(self) -> None:
        if self.monitor is None:
            return
        tuning = self.monitor.decision(self.pool)
        if tuning is not None:
            self.pool.resize(tuning.workers)
            stats = self._tally.stats
            stats.workers = self.pool.size
            stats.decisions.append(Decision(tuning.workers, tuning.depth, tuning.reason))

    def wait(self, done: Callable[[], bool], top_up: Callable[[], None]) -> None:
        self.collect()
        top_up()
        quiet_since = now = perf_counter()
        while not done():
            left_s = self._timeout_s - (now - quiet_since) if self._timeout_s else sys.maxsize
            if left_s <= 0:
                raise LoaderTimeout(
                    f"DataLoader timed out after {self._timeout_s} seconds. {self.pool.describe()}"
                )
            if now - quiet_since > STALL_WARNING_S and not self._warned:
                self._warned = True
                warnings.warn(
                    f"No batch has arrived for {STALL_WARNING_S:g} seconds. A lock that was held "
                    f"when the workers were forked is a common cause. {self.pool.describe()}",
                    RuntimeWarning,
                    stacklevel=2,
                )
            arrived = self.collect(left_s)
            before, now = now, perf_counter()
            if self.monitor is not None:
                self.monitor.waited_s += now - before
            if arrived:
                quiet_since = now
            top_up()
