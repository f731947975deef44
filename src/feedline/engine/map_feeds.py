"""The two ways to schedule a map dataset's batches on workers."""

from __future__ import annotations

from collections import deque
from typing import Any

from feedline.batch.result import Failure
from feedline.batch.task import Task
from feedline.engine.feed import PoolFeed
from feedline.engine.line import Line
from feedline.plan.orders import Order
from feedline.tuning import pacing


class _MapFeed(PoolFeed):
    def __init__(self, line: Line, order: Order, threads: int) -> None:
        super().__init__(line, order.cursor.epoch)
        self._order, self._threads = order, threads
        #: The first batch that has not been handed over.
        self._next = self._submitted = order.taken
        self._exhausted = False
        self._sampler_error: Exception | None = None

    def _take(self, count: int) -> Task | None:
        try:
            run = None if self._exhausted else self._order.take(count)
        except Exception as error:
            if not self._order.taken:
                raise
            run, self._sampler_error = None, error
        self._exhausted = run is None or self._order.taken == self._order.cursor.total
        return run

    def _per_task(self, each: int) -> int:
        total = self._order.cursor.total
        if self._threads > 1 or total is None or self._exhausted:
            return each
        return pacing.near_the_end(each, total - self._order.taken, self._line.pool.size)

    def _handed_over(self) -> int:
        return self._next

    def _outstanding(self) -> bool:
        return self._handed_over() + len(self._inbox) < self._order.taken

    def _finished(self) -> bool:
        return self._exhausted and self._handed_over() == self._order.taken

    def _has_next(self) -> bool:
        return self._next in self._inbox or self._finished()

    def _step(self) -> None:
        if self._exhausted and not self._outstanding():
            self._when_loaded()
        else:
            self._line.tune()
            self.start()

    def fill(self, ready: deque[Any]) -> None:
        if self._finished():
            if self._sampler_error is not None:
                ready.append(Failure(self._sampler_error))
                self._sampler_error = None
            return
        self._line.wait(self._has_next, self._step)
        if self._finished():
            self.fill(ready)
            return
        self._hand_over(ready)
        self._line.taken(len(ready))
        self._step()

    def _hand_over(self, ready: deque[Any], most: int | None = None) -> None:
        inbox, number = self._inbox, self._next
        # Batches count against the limits only until here, so large ones go one at a time.
        stop = number + (most or pacing.batches_per_task(self._line.estimate, 1))
        while number < stop and number in inbox:
            ready.append(inbox.pop(number))
            number += 1
        self._next = number

    def abandon(self) -> None:
        self._drain(lambda: False)


class MatchingFeed(_MapFeed):
    """As torch: batch k goes to worker k mod W, and the sampler is F x W batches ahead."""

    def __init__(
        self, line: Line, order: Order, threads: int, prefetch: int, in_order: bool, run_ahead: bool
    ) -> None:
        super().__init__(line, order, threads)
        self._workers, self._prefetch = line.pool.size, prefetch
        self._in_order, self._run_ahead = in_order, run_ahead and order.may_run_ahead
        #: Taken from the sampler when torch would, but held back by the memory limit.
        self._backlog: deque[Task] = deque()
        self._ahead = order.cursor.ahead
        self._run_ahead &= not self._ahead
        self._done_before = set(self._ahead)

    def _handed_over(self) -> int:
        return self._next + len(self._ahead)

    def _finished(self) -> bool:
        return self._exhausted and self._next == self._order.taken

    def start(self) -> None:
        order, line, workers = self._order, self._line, self._workers
        torch_pulls = self._handed_over() + self._prefetch * workers
        each = pacing.batches_per_task(line.estimate, self._threads) if self._run_ahead else 1
        self._submit_backlog()
        if each > 1 and not self._backlog:
            count = self._per_task(each) * workers
            window = self._handed_over() + max(2, self._prefetch) * each * workers
            while (
                order.taken + count <= window
                and line.room() >= count
                and (run := self._take(count))
            ):
                for first in range(min(workers, len(run.numbers))):
                    self._submit(run.cut(slice(first, None, workers)))
        while order.taken < torch_pulls and (run := self._take(1)):
            if run.numbers[0] not in self._done_before:
                self._backlog.append(run)
        self._submit_backlog()
        if torch_pulls > order.runs_out_after:
            order.run_out()

    def _submit(self, run: Task) -> None:
        self._line.submit(run, run.numbers[0] % self._workers if self._in_order else None)

    def _submit_backlog(self) -> bool:
        while self._backlog and self._line.room() > 0:
            self._submit(self._backlog.popleft())
        return bool(self._backlog)

    def _step(self) -> None:
        if self._exhausted:  # The sampler's last draw may still be due.
            self.start()
        super()._step()

    def _has_next(self) -> bool:
        return super()._has_next() or (bool(self._inbox) and not self._in_order)

    def _hand_over(self, ready: deque[Any], most: int | None = None) -> None:
        if self._in_order:
            # The sampler must notice each delivery on time, unless it cannot notice at all.
            quiet = self._order.runs_out_after - self._next - self._prefetch * self._workers
            each = pacing.batches_per_task(self._line.estimate, 1) if self._run_ahead else 1
            super()._hand_over(ready, max(1, min(each, quiet)))
            return
        number = next(iter(self._inbox))
        ready.append(self._inbox.pop(number))
        self._ahead.add(number)
        while self._next in self._ahead:
            self._ahead.remove(self._next)
            self._next += 1

    def abandon(self) -> None:
        self._drain(self._submit_backlog)


class SeededFeed(_MapFeed):
    """Any worker takes any task, and all share the batches nearest the front."""

    def __init__(
        self, line: Line, order: Order, threads: int, prefetch: int | None, divisible: bool
    ) -> None:
        super().__init__(line, order, threads)
        self._prefetch, self._divisible = prefetch, divisible

    def _hand_over(self, ready: deque[Any], most: int | None = None) -> None:
        super()._hand_over(ready, 1 if self._prefetch else None)

    def take_no_more(self) -> None:
        """Leave the rest of the epoch to another feed."""
        if not self._exhausted:
            self._exhausted, self._when_loaded = True, lambda: None

    def start(self) -> None:
        line, estimate = self._line, self._line.estimate
        workers, monitor = line.pool.size, line.monitor
        each = pacing.batches_per_task(estimate, self._threads)
        parts = 1
        if self._divisible and each == 1:
            parts = pacing.parts_per_batch(estimate, workers, monitor is not None)
        window = self._prefetch
        if window is None:
            depth = monitor.tuning.depth if monitor else 1
            window = pacing.tasks_in_flight(estimate, workers, parts) * depth * each
        elif self._threads == 1:
            each = max(1, min(each, window // (2 * workers)))
        if not estimate.known and parts > 1:
            window = min(window, 2)
        while (room := min(window - line.in_flight, line.room())) > 0:
            if room < each and line.in_flight:
                break
            run = self._take(min(self._per_task(each), room))
            if run is None:
                break
            line.submit(run, None, parts if run.spares is None else 1)
