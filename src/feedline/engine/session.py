"""One set of workers, and all the sending to them and waiting for them."""

from __future__ import annotations

import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from feedline.batch.result import Deferred, Failure
from feedline.devices.stages import Stage
from feedline.engine.dispatch import Capacity, Dispatch
from feedline.engine.in_process import InProcess
from feedline.engine.tally import Tally
from feedline.engine.window import Assignment, Inbox, Window
from feedline.fetch.recipe import Recipe
from feedline.plan.progress import Cursor
from feedline.stats import Decision, Span
from feedline.tuning import pacing
from feedline.tuning.monitor import Monitor
from feedline.tuning.placement import Trial
from feedline.workers.pool import Pool, Result

STALL_WARNING_S = 60.0
_STAGED_EARLY_BYTES = 256 << 10


class LoaderTimeout(RuntimeError):
    """Unlike other errors of the loader's own, this one leaves the iterator usable."""


class Backends(NamedTuple):
    """Where a session may load."""

    #: Loads in the training process, or None.
    in_process: InProcess | None
    #: Starts the workers, or None.
    start_workers: Callable[[], Pool] | None
    #: Frees the shared memory that they have used: all of it, or what the next epoch won't need.
    free_memory: Callable[[bool], object]
    #: Tunes their number, and chooses between the two if there are both.
    monitor: Monitor | None = None
    trial: Trial | None = None


class Session:
    """A set of workers that were given one `recipe`, and the `window` of their batches.

    It serves one epoch, or with `keeps_workers` all: that is `persistent_workers` and `epochs()`.
    Where it has no workers, or "auto" finds them slower, it loads in the training process.
    """

    def __init__(
        self,
        recipe: Recipe,
        backends: Backends,
        window: Window,
        tally: Tally,
        make_dispatch: Callable[[Cursor, Inbox], Dispatch],
        *,
        keeps_workers: bool = False,
        timeout_s: float = 0,
        stage: Stage | None = None,
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self._in_process, self._start_workers = backends.in_process, backends.start_workers
        self._monitor, self._trial = backends.monitor, backends.trial
        self._free_memory = backends.free_memory
        self.recipe, self.window, self.stage = recipe, window, stage
        self.keeps_workers, self._tally, self._make_dispatch = keeps_workers, tally, make_dispatch
        self._timeout_s, self._clock = timeout_s, clock
        self._workers: Pool | None = None
        #: Whether tasks now go to the workers, and whether the last of those are awaited.
        self.is_on_workers = self._is_leaving_workers = False
        self._pid, self._quiet_since, self._has_warned = os.getpid(), 0.0, False
        self.is_closed = False

    @property
    def has_workers(self) -> bool:
        return self._workers is not None

    @property
    def loads_ahead(self) -> bool:
        """Whether filling may make batches that the loop has not asked for."""
        return self.has_workers or self.recipe.seeder.is_per_sample

    @property
    def is_inherited(self) -> bool:
        """Whether this is the copy in a forked child."""
        return os.getpid() != self._pid

    @property
    def is_broken(self) -> bool:
        """Whether batches that were under way are lost."""
        if self._in_process is not None and self._in_process.is_interrupted:
            return True
        return self.is_closed and self.has_workers

    def missed_calls(self) -> tuple[Any, ...] | None:
        """The calls to `set_epoch` that the workers must repeat; None if they cannot."""
        return self.recipe.replayer.calls() if self.has_workers else ()

    @property
    def can_serve_again(self) -> bool:
        """Whether it can be brought to a further epoch."""
        if self.has_workers and not self.keeps_workers:
            return False
        return not self.is_closed and self.missed_calls() is not None

    def begin_epoch(self, cursor: Cursor) -> Dispatch:
        """Start the workers, if they are wanted and not running."""
        total, batching = cursor.order.total, cursor.order.batching
        dispatch = self._make_dispatch(cursor, self.window.inbox(batching.epoch))
        self._tally.begin_epoch(total and total * (batching.batch_size or 1))
        if self._trial is not None:
            self._trial.begin_epoch()
        if self._in_process is None or (self._trial is not None and self._trial.wants_workers):
            self._go_to_workers()
        self._tally.record_workers(self.size)
        return dispatch

    def _go_to_workers(self) -> None:
        assert self._start_workers is not None
        began = self._clock()
        if self._workers is None:
            self._workers = self._start_workers()
        self.is_on_workers, self._is_leaving_workers = True, False
        if self._monitor is not None and not self.window.in_flight:
            self._monitor.restart()  # The time between epochs is no step.
        if self._trial is not None:
            self._trial.record_wait(self._clock() - began)

    @property
    def size(self) -> int:
        return self._workers.size if self._workers and self.is_on_workers else 0

    def load_here(self, dispatch: Dispatch, may_defer: bool) -> list[Any]:
        assert self._in_process is not None
        return self._in_process.load(dispatch, may_defer and not self._tally.is_watched)

    def capacity(self) -> Capacity:
        window, pool = self.window, self._workers
        assert pool is not None
        is_blocked = window.holds_back or self._is_leaving_workers
        room = 0 if is_blocked else window.room(pool.full)
        per_task = pacing.batches_per_task(window.estimate, self.recipe.threads)
        depth = self._monitor.tuning.depth if self._monitor else 0
        workers = pool.size or 1  # They may have been dismissed.
        return Capacity(workers, room, window.in_flight, window.estimate, per_task, depth)

    def send(self, assignments: Sequence[Assignment], epoch_calls: tuple[Any, ...] = ()) -> None:
        """Submit these and earlier ones, as far as they fit."""
        window, pool = self.window, self._workers
        assert pool is not None
        if epoch_calls:
            assignments = [
                a._replace(task=a.task._replace(epoch_calls=epoch_calls)) for a in assignments
            ]
        window.hold(assignments)
        while window.holds_back and (released := window.release(pool.full)) is not None:
            pool.submit(*released)
            self._tally.record_in_flight(int(window.in_flight * window.estimate.bytes))

    def receive(self, wait: bool) -> None:
        """Put what has arrived into the window. With `wait`, block until there is news."""
        assert self._workers is not None
        began = self._clock()
        results = self._workers.poll(self._check_timeout(began) if wait else 0)
        now = self._clock()
        if not wait or any(result.numbers for result in results):
            self._quiet_since = now
        if wait and self._monitor is not None:
            self._monitor.record_wait(now - began)
        if self._trial is not None:
            self._trial.record_wait(now - began)
        for result in results:
            self._accept(result)

    def _check_timeout(self, now: float) -> float:
        """Raise at the timeout, and warn of a stall. Returns how long to wait for news."""
        assert self._workers is not None
        quiet_s = now - self._quiet_since
        if self._timeout_s and quiet_s >= self._timeout_s:
            cause = f"DataLoader timed out after {self._timeout_s} seconds."
            raise LoaderTimeout(f"{cause} {self._workers.describe()}")
        if quiet_s > STALL_WARNING_S and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"No batch has arrived for {STALL_WARNING_S:g} seconds. A lock that was held "
                f"when the workers were forked is a common cause. {self._workers.describe()}",
                RuntimeWarning,
                stacklevel=2,
            )
        return self._timeout_s - quiet_s if self._timeout_s else sys.maxsize

    def _accept(self, result: Result) -> None:
        epoch, numbers, outcomes, notes, worker, cost, span = result
        if cost is not None:
            self.window.estimate.update(cost)
            self._tally.add(cost, epoch, Span(worker, *span))
            if self._monitor is not None:
                self._monitor.record(cost)
        if self.stage is not None and self.window.estimate.bytes >= _STAGED_EARLY_BYTES:
            unstaged = (Failure, Deferred, type)
            outcomes = [o if isinstance(o, unstaged) else self.stage.start(o) for o in outcomes]
        self.window.arrive(epoch, numbers, outcomes, notes)

    def tune(self, delivered: int, left: float = math.inf) -> None:
        """Let "auto" act on what it has seen. `left` batches are yet to be delivered."""
        if self._monitor is None:
            return
        if self._workers is not None and self.is_on_workers and not self._is_leaving_workers:
            self._monitor.record_delivered(delivered)
            if left and (tuning := self._monitor.decision(self._workers)) is not None:
                self._workers.resize(tuning.workers)
                decision = Decision(tuning.workers, tuning.depth, tuning.reason)
                self._tally.record_decision(decision, self.size)
        if self._trial is not None:
            self._choose_backend(self._trial, left)

    def _choose_backend(self, trial: Trial, left: float) -> None:
        assert self._in_process is not None
        if self.is_on_workers:
            if not self._is_leaving_workers and (reason := trial.judge_workers(left == 0)):
                self._is_leaving_workers = True
                self._tally.record_decision(Decision(0, 1, reason), 0)
            self.is_on_workers = not (self._is_leaving_workers and self.window.is_idle)
        elif self._in_process.is_idle and (reason := trial.judge_in_process(left)):
            self._go_to_workers()
            self._tally.record_decision(Decision(self.size, 1, reason), self.size)

    def drain(self, epoch: int) -> None:
        """Give up an epoch. Workers do all that torch's would have, since they may keep state."""
        if self.is_on_workers:
            self.receive(wait=False)
        while self.is_on_workers and self.window.open_batches(epoch):
            self.window.inbox(epoch).clear()
            self.send(())
            self.receive(wait=True)
        if self._in_process is not None:
            self._in_process.forget()
        self.window.forget(epoch)

    def dismiss(self) -> None:
        """Let the workers go, without waiting for them."""
        if self._workers is not None:
            self._workers.dismiss()

    def close(self, completed: bool = False) -> None:
        """`completed` keeps the shared memory for the next epoch."""
        if self.is_closed or self.is_inherited:
            return
        self.is_closed = True
        if self._workers is not None:
            self._workers.end()
        self.window.forget()
        for part in (self._in_process, self.stage):
            if part is not None:
                part.close()
        if self.has_workers:
            self._free_memory(not completed)
