"""Who gets which task of a map dataset, and which batches the loop gets next. It does no I/O."""

from __future__ import annotations

from typing import Any, NamedTuple

from feedline.batch.task import Task
from feedline.engine.window import Assignment, Inbox
from feedline.plan.progress import Cursor
from feedline.tuning import pacing
from feedline.tuning.pacing import Estimate


class Capacity(NamedTuple):
    """What the session can take on now."""

    workers: int
    #: How many more batches the memory limit allows, and how many are in flight.
    room: int
    in_flight: int
    #: What one batch takes.
    batch: Estimate
    #: How many batches should go in one task.
    per_task: int = 1
    #: The tuner's multiple of the usual number in flight, or 0 without a tuner.
    depth: int = 0


class Dispatch:
    """One epoch's policy. With workers, the fill loop calls `plan` and `deliver` in turn."""

    def __init__(self, cursor: Cursor, inbox: Inbox) -> None:
        self._cursor, self._inbox = cursor, inbox
        #: What the sampler has raised. It ends the epoch, after the batches before it.
        self._error: Exception | None = None

    def plan(self, capacity: Capacity, is_waiting: bool) -> list[Assignment]:
        """The tasks to send now. `is_waiting` says that the loop has asked for a batch."""
        raise NotImplementedError

    def take_error(self) -> Exception | None:
        error, self._error = self._error, None
        return error

    def deliver(self) -> list[Any]:
        """Take from the inbox the outcomes that are next, if they have arrived."""
        raise NotImplementedError

    @property
    def is_finished(self) -> bool:
        """Whether `deliver` will give nothing more."""
        raise NotImplementedError

    @property
    def is_loaded(self) -> bool:
        """Whether the workers have done all that this epoch needs of them."""
        raise NotImplementedError

    @property
    def lets_next_epoch_open(self) -> bool:
        return self.is_loaded


class MapDispatch(Dispatch):
    """The base of a map dataset's dispatches: takes tasks from the order, and delivers in order.

    Without workers nothing is planned or delivered. `InProcess` then calls `take_now` or
    `take_ahead`, loads the task, and calls `hand_over`.
    """

    def __init__(self, cursor: Cursor, inbox: Inbox) -> None:
        super().__init__(cursor, inbox)
        self._order = cursor.order
        #: The first batch that has not been handed over, and later ones that have.
        self._next, self._ahead = 0, frozenset[int]()
        self._per_delivery = 1

    def take_now(self, count: int) -> Task | None:
        """For the training process, which loads a task when the loop asks for its first batch."""
        order = self._order
        runs_out = order.taken >= order.exhausts_after
        task = None if order.is_exhausted else self._take(count, is_due=True)
        if runs_out:
            order.exhaust()
        return task

    def take_ahead(self, count: int) -> Task | None:
        """The batches that follow, if no one can tell that they are taken early."""
        order = self._order
        count = min(count, order.exhausts_after - order.taken) if order.may_read_ahead else 0
        return self._take(count) if count > 0 else None

    def hand_over(self, count: int) -> None:
        """The loop gets so many further batches."""
        self._order.forget(self._cursor.delivered)
        self._next += count

    def _take(self, count: int, is_due: bool = False) -> Task | None:
        try:
            return self._order.take(count, is_due)
        except Exception as error:
            if not self._order.taken:
                raise
            self._error = error
            return None

    def _near_the_end(self, per_task: int, workers: int) -> int:
        total = self._order.total
        if total is None:
            return per_task
        return pacing.near_the_end(per_task, total - self._order.taken, workers)

    def deliver(self) -> list[Any]:
        outcomes = self._inbox.take(self._next, self._per_delivery)
        if outcomes:
            self._take_note(self._next)
            self.hand_over(len(outcomes))
        return outcomes

    def _take_note(self, number: int) -> None:
        if (note := self._inbox.take_note(number)) is not None:
            self._cursor.record_worker_state(*note)

    @property
    def _handed_over(self) -> int:
        return self._next + len(self._ahead)

    @property
    def is_finished(self) -> bool:
        return self._order.is_exhausted and self._next == self._order.taken

    @property
    def is_loaded(self) -> bool:
        arrived = self._handed_over + len(self._inbox)
        return self._order.is_exhausted and arrived >= self._order.taken


class RoundRobin(MapDispatch):
    """As torch: batch k goes to worker k mod W, and the sampler is `prefetch` x W batches ahead.

    With `reads_ahead`, small batches go several to a task, and the sampler is read further.
    With `ends_first`, no next epoch opens while the workers still load this one.
    """

    def __init__(
        self,
        cursor: Cursor,
        inbox: Inbox,
        prefetch: int,
        in_order: bool,
        reads_ahead: bool,
        ends_first: bool = False,
    ) -> None:
        super().__init__(cursor, inbox)
        self._prefetch, self._in_order, self._max_in_flight = prefetch, in_order, 0
        self._ends_first, self._workers = ends_first, 0
        self._reads_ahead = reads_ahead and self._order.may_read_ahead and not self._order.skipped

    def plan(self, capacity: Capacity, is_waiting: bool) -> list[Assignment]:
        self._workers = self._workers or capacity.workers  # It stays when they are dismissed.
        self._max_in_flight, order = self._prefetch * self._workers, self._order
        per_task = capacity.per_task if self._reads_ahead else 1
        tasks = self._grouped_tasks(per_task, capacity.room) if per_task > 1 else []
        tasks += self._single_tasks()
        if self._handed_over + self._max_in_flight > order.exhausts_after:
            order.exhaust()
        # torch's sampler may draw as it is exhausted. Near that point batches are delivered
        # singly, so that the draw comes at the same step.
        until = min(order.exhausts_after, order.taken if order.total is None else order.total)
        self._per_delivery = max(1, min(per_task, until - self._next - self._max_in_flight))
        first, workers = order.start // order.batching.step, self._workers
        return [
            Assignment(task, (first + task.numbers[0]) % workers if self._in_order else None)
            for task in tasks
        ]

    def _grouped_tasks(self, per_task: int, room: int) -> list[Task]:
        """Rounds of tasks with several batches each, one task for each worker."""
        workers, tasks = self._workers, list[Task]()
        count = self._near_the_end(per_task, workers) * workers
        stop = self._handed_over + max(2, self._prefetch) * per_task * workers
        while self._order.taken + count <= stop and room >= count and (task := self._take(count)):
            room -= count
            firsts = range(min(workers, len(task.numbers)))
            tasks += [task.cut(slice(first, None, workers)) for first in firsts]
        return tasks

    def _single_tasks(self) -> list[Task]:
        """Those that torch would have sent by now, and that are not yet under way."""
        order, tasks = self._order, list[Task]()
        while order.taken < self._handed_over + self._max_in_flight and (task := self._take(1)):
            if task.numbers[0] in order.skipped:
                self._record_out_of_turn(task.numbers[0])
            else:
                tasks.append(task)
        return tasks

    def deliver(self) -> list[Any]:
        if self._in_order or not self._inbox:
            return super().deliver()
        number = self._inbox.oldest()
        self._take_note(number)
        self._order.forget(self._next)
        self._record_out_of_turn(number)
        return self._inbox.take(number)

    def _record_out_of_turn(self, number: int) -> None:
        self._ahead |= {number}
        while self._next in self._ahead:
            self._next, self._ahead = self._next + 1, self._ahead - {self._next}
        skipped = {number for number in self._order.skipped if number >= self._next}
        self._cursor.record_out_of_turn(self._next, self._ahead | skipped)

    @property
    def lets_next_epoch_open(self) -> bool:
        """From the batch at which torch would have exhausted the sampler, whatever the timing."""
        total, ahead = self._order.total, 1 if self._ends_first else self._max_in_flight
        return total is not None and self._handed_over + ahead > total


class AnyWorker(MapDispatch):
    """Any worker takes any task. With `divisible`, all share the batches nearest the front."""

    def __init__(
        self, cursor: Cursor, inbox: Inbox, prefetch: int | None, divisible: bool, threaded: bool
    ) -> None:
        super().__init__(cursor, inbox)
        self._prefetch, self._divisible, self._threaded = prefetch, divisible, threaded

    def plan(self, capacity: Capacity, is_waiting: bool) -> list[Assignment]:
        is_due = is_waiting and self._next == self._order.taken
        workers, room, in_flight, batch, per_task, depth = capacity
        parts = 1
        if self._divisible and per_task == 1:
            parts = pacing.parts_per_batch(batch, workers, tuning=bool(depth))
        if self._prefetch is None:
            max_in_flight = pacing.tasks_in_flight(batch, workers, parts) * (depth or 1) * per_task
        else:
            max_in_flight = self._prefetch * workers
            if not self._threaded:
                per_task = max(1, min(per_task, self._prefetch // 2))
        if not batch.known and parts > 1:
            max_in_flight = min(max_in_flight, 2)
        # Batches count against the limits only until they are handed over.
        self._per_delivery = 1 if self._prefetch else pacing.batches_per_task(batch, 1)
        room, assignments = min(room, max_in_flight - in_flight), list[Assignment]()
        while room > 0 and (room >= per_task or not (in_flight or assignments)):
            count = per_task if self._threaded else self._near_the_end(per_task, workers)
            if (task := self._take(min(count, room), is_due and not assignments)) is None:
                break
            room -= len(task.numbers)
            # A bad sample's substitute may come from its own batch, which a part does not have.
            is_whole = type(task.substitutes) is list
            assignments.append(Assignment(task, None, 1 if is_whole else parts))
        return assignments
