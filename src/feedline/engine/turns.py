"""A stream's dispatch: its replicas, one in each worker, take turns, as in torch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from feedline.batch.task import Task
from feedline.engine.dispatch import Capacity, Dispatch
from feedline.engine.repeats import BY_LENGTH, UNDECIDED, RepeatCheck
from feedline.engine.window import Assignment, Inbox
from feedline.plan.progress import Cursor
from feedline.plan.stream_order import End, ReplicaStatus, StreamOrder


class Turns(Dispatch):
    """Asks a replica for no more than torch would, since reading a stream may consume it.

    Replicas that only repeat the first are set aside with what they have sent. If the first turns
    out to have taken a share after all, they come back, so that no sample is lost.
    """

    def __init__(
        self,
        cursor: Cursor,
        inbox: Inbox,
        workers: int,
        prefetch: int,
        in_order: bool,
        check: RepeatCheck,
    ) -> None:
        super().__init__(cursor, inbox)
        assert isinstance(cursor.order, StreamOrder)
        self._order, self._in_order, self._check = cursor.order, in_order, check
        self._prefetch, replicas = prefetch, range(workers)
        #: The replicas that have not ended, with the next first; and those that are set aside.
        self._turns = deque(replicas)
        self._turns.rotate(-self._order.turn)
        self._aside: list[int] = []
        #: For each replica, the numbers of its open tasks, and the answers that have come.
        self._asked: list[deque[int]] = [deque() for _ in replicas]
        self._answers: list[deque[tuple[Any, ReplicaStatus | None]]] = [deque() for _ in replicas]
        self._is_deciding = check.drops_repeats and not self._order.start
        self._batch_bytes = 0.0
        if self._order.repeats:
            self._set_aside(self._order.repeats)

    def plan(self, capacity: Capacity, is_waiting: bool) -> list[Assignment]:
        self._batch_bytes, assignments = capacity.batch.bytes, list[Assignment]()
        for wanted in range(1, self._prefetch + 1):
            for replica in self._turns:
                asked, answers = self._asked[replica], self._answers[replica]
                count = len(asked) + (0 if self._needs_more_of(replica) else len(answers))
                if count < wanted and not self._has_ended(replica):
                    task = self._order.take_from(replica)
                    asked.append(task.numbers[0])
                    assignments.append(Assignment(task, replica))
        return assignments

    def _needs_more_of(self, replica: int) -> bool:
        return self._is_deciding and replica < 2 and all(self._answers[:2])

    def _has_ended(self, replica: int) -> bool:
        asked, answers = self._asked[replica], self._answers[replica]
        if asked:
            return self._inbox.peek(asked[-1]) is End
        return bool(answers) and answers[-1][0] is End

    def _collect(self, replica: int, everything: bool) -> None:
        """Answers that leave the inbox no longer count against the memory limit."""
        asked, answers = self._asked[replica], self._answers[replica]
        while asked and asked[0] in self._inbox and (everything or not answers):
            number = asked.popleft()
            answers.append((self._inbox.take(number)[0], self._inbox.take_note(number)))

    def deliver(self) -> list[Any]:
        for other in range(len(self._asked)):
            if self._is_deciding or other not in self._turns:
                self._collect(other, everything=True)
        if self._is_deciding and not self._decide():
            return []
        while (replica := self._answered()) is not None:
            outcome, status = self._answers[replica].popleft()
            self._turns.remove(replica)
            if status is not None:  # Without one, the worker has failed to start.
                self._read_status(replica, status, outcome is End)
            if outcome is not End:
                self._order.delivered(replica, status or ReplicaStatus(), self._has_more())
                return [outcome]
        if not self._turns:
            self._order.end(self._cursor.delivered)
            self._check.end()
        return []

    def _answered(self) -> int | None:
        """The replica whose batch is to be delivered now, if it has arrived."""
        for replica in self._turns:
            self._collect(replica, everything=False)
            if self._answers[replica]:
                return replica
            if self._in_order:
                break
        return None

    def _read_status(self, replica: int, status: ReplicaStatus, ended: bool) -> None:
        if status.restarted:
            self._order.restarted()
        if status.own_states:
            self._cursor.record_worker_state(replica, status.own_states)
        is_other_length = (
            ended and self._order.repeats == BY_LENGTH and status.samples != self._check.length
        )
        if self._aside and (status.may_split or is_other_length):
            self._turns += self._aside
            self._aside = []
            self._order.set_aside(None)
        if not ended:
            self._turns.append(replica)
            self._check.watch(replica, status.fingerprints)

    def _decide(self) -> bool:
        verdict = self._check.verdict(self._answers[0], self._answers[1], self._batch_bytes)
        self._is_deciding = verdict == UNDECIDED
        if verdict and not self._is_deciding:
            self._set_aside(verdict)
        return not self._is_deciding

    def _set_aside(self, reason: str) -> None:
        self._aside, self._turns = sorted(set(self._turns) - {0}), deque([0])
        self._order.set_aside(reason)

    def _has_more(self) -> bool:
        """Whether a further batch is known to follow."""
        for replica in self._turns:
            asked, answers = self._asked[replica], self._answers[replica]
            has_come = answers or (asked and asked[0] in self._inbox)
            if has_come and (answers[0][0] if answers else self._inbox.peek(asked[0])) is not End:
                return True
        return False

    @property
    def is_finished(self) -> bool:
        return not self._turns

    @property
    def is_loaded(self) -> bool:
        has_arrived = all(not asked or asked[-1] in self._inbox for asked in self._asked)
        return has_arrived and not self._aside and all(map(self._has_ended, self._turns))


class OneReplica(Dispatch):
    """For a stream in the training process, which is always just where the loop is."""

    def __init__(self, cursor: Cursor, inbox: Inbox) -> None:
        super().__init__(cursor, inbox)
        assert isinstance(cursor.order, StreamOrder)
        self._order = cursor.order

    def first_task(self, status: Callable[[], ReplicaStatus]) -> Task | None:
        """The task that opens the stream, once. From then on, `status` gives its place."""
        if self._order.taken:
            return None
        self._order.follow(status)
        return self._order.take_from(0)

    def end(self) -> list[Any]:
        self._order.end(self._cursor.delivered)
        return []

    def deliver(self) -> list[Any]:
        return []

    @property
    def is_finished(self) -> bool:
        return self._order.is_exhausted
