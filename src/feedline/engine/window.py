"""The batches in flight: held back by the memory limit, at work, or arrived and not yet taken."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from feedline.batch.task import Task
from feedline.tuning.pacing import Estimate


class Assignment(NamedTuple):
    """A task, and who is to load it."""

    task: Task
    #: None for any worker.
    worker: int | None = None
    #: How many workers should share its one batch.
    parts: int = 1


class Inbox:
    """One epoch's outcomes, by their batches' numbers, from their arrival until their turn."""

    def __init__(self) -> None:
        self._outcomes: dict[int, Any] = {}
        self._notes: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._outcomes)

    def __contains__(self, number: int) -> bool:
        return number in self._outcomes

    def put(self, numbers: range, outcomes: Sequence[Any], notes: Sequence[Any]) -> None:
        self._outcomes.update(zip(numbers, outcomes, strict=True))
        if notes:
            self._notes.update(zip(numbers, notes, strict=True))

    def peek(self, number: int) -> Any:
        return self._outcomes.get(number)

    def oldest(self) -> int:
        number: int = next(iter(self._outcomes))
        return number

    def take(self, first: int, most: int = 1) -> list[Any]:
        """The outcomes from this number on, up to the first that has not arrived."""
        outcomes, stop = self._outcomes, first
        while stop < first + most and stop in outcomes:
            stop += 1
        return list(map(outcomes.pop, range(first, stop)))

    def take_note(self, number: int) -> Any:
        return self._notes.pop(number, None)

    def clear(self) -> None:
        self._outcomes.clear()
        self._notes.clear()


class Window:
    """Keeps the batches in flight within a number of bytes. It does no I/O.

    Assignments leave in the order in which they came, over the ends of epochs too. So the batch
    that the loop needs next is never held back behind one that it needs later.
    """

    def __init__(self, limit_bytes: int, initial_batches: int) -> None:
        self._limit_bytes = limit_bytes
        #: How many batches may be in flight before the size of one is known.
        self._initial_batches = initial_batches
        self.estimate = Estimate()
        self._held: deque[Assignment] = deque()
        self._inboxes: defaultdict[int, Inbox] = defaultdict(Inbox)
        self.at_work = 0
        self._open: Counter[int] = Counter()

    def inbox(self, epoch: int) -> Inbox:
        return self._inboxes[epoch]

    @property
    def in_flight(self) -> int:
        count = self.at_work
        for inbox in self._inboxes.values():
            count += len(inbox)
        return count

    @property
    def is_idle(self) -> bool:
        return not (self.at_work or self._held)

    def room(self, pool_is_full: bool = False) -> int:
        """How many more batches fit; one at least when none is in flight."""
        in_flight, estimate = self.in_flight, self.estimate
        fit = (
            self._limit_bytes / max(estimate.bytes, 1) if estimate.known else self._initial_batches
        )
        if not in_flight:
            return max(1, int(fit))
        return 0 if pool_is_full else int(fit) - in_flight

    @property
    def holds_back(self) -> bool:
        return bool(self._held)

    def hold(self, assignments: Sequence[Assignment]) -> None:
        self._held += assignments
        for task, _, _ in assignments:
            self._open[task.epoch] += len(task.numbers)

    def open_batches(self, epoch: int) -> int:
        """How many of an epoch's batches are held back or at work."""
        return self._open[epoch]

    def release(self, pool_is_full: bool) -> Assignment | None:
        """The next assignment, if it fits. It is then at work."""
        if not self._held or self.room(pool_is_full) <= 0:
            return None
        self.at_work += len(self._held[0].task.numbers)
        return self._held.popleft()

    def arrive(self, epoch: int, numbers: range, outcomes: Any, notes: Sequence[Any]) -> None:
        self._inboxes[epoch].put(numbers, outcomes, notes)
        self.at_work -= len(numbers)
        self._open[epoch] -= len(numbers)

    def forget(self, epoch: int | None = None) -> None:
        """Drop what has arrived for one epoch, or for all."""
        for number in list(self._inboxes) if epoch is None else [epoch]:
            self._inboxes.pop(number, Inbox()).clear()
            self._open.pop(number, None)
