"""An iterable dataset on workers: W replicas that take turns, as in torch."""

from __future__ import annotations

import itertools
import warnings
from collections import deque
from typing import Any

from feedline.batch.task import Task
from feedline.engine.feed import PoolFeed
from feedline.engine.line import Line
from feedline.fetch.stream_fetcher import FINGERPRINTED_SAMPLES, End, Start
from feedline.plan.schedule import Cursor

_CONVINCING_SAMPLES = 8


def repeats(first: list[int], second: list[int], complete: bool) -> bool:
    """Whether two replicas' fingerprints show the same samples, in any order."""
    count = min(len(first), len(second))
    if first[:count] == second[:count] and len(set(first[:count])) > 1:
        return count >= _CONVINCING_SAMPLES or (complete and len(first) == len(second))
    distinct = len(set(first)) >= 0.9 * len(first) and count >= _CONVINCING_SAMPLES
    common = len(set(first) & set(second))
    if count >= FINGERPRINTED_SAMPLES:
        return distinct and common >= count / 2
    return complete and distinct and sorted(first) == sorted(second)


class RepeatCheck:
    """Warns, once for each loader, if the first two replicas yield the same samples."""

    def __init__(self) -> None:
        self._prints: tuple[list[int], list[int]] = ([], [])
        self._settled = False

    def note(self, replica: int, fingerprints: list[int], complete: bool = False) -> None:
        if self._settled or not (complete or (fingerprints and replica < 2)):
            return
        if not complete:
            self._prints[replica].extend(fingerprints)
        found = repeats(*self._prints, complete)
        self._settled = found or complete or min(map(len, self._prints)) >= FINGERPRINTED_SAMPLES
        if found:
            warnings.warn(
                "Every worker yields the same samples, so each epoch repeats them once per worker. "
                "Let the dataset's __iter__ take a share by torch.utils.data.get_worker_info(), "
                "or use num_workers=1.",
                stacklevel=2,
            )


class StreamFeed(PoolFeed):
    """Never asks a replica for more than torch would: reading a stream may consume it."""

    def __init__(
        self,
        line: Line,
        cursor: Cursor,
        told: tuple[int, ...],
        prefetch: int,
        in_order: bool,
        check: RepeatCheck,
    ) -> None:
        super().__init__(line, cursor.epoch)
        self._cursor, self._told, self._in_order, self._check = cursor, told, in_order, check
        workers = line.pool.size
        cursor.replicas = cursor.replicas or [(0, None)] * workers
        self._unstarted = set(range(workers))
        self._numbers = itertools.count()
        #: The replicas that have not ended, with the next first, and each one's open requests.
        self._turns = deque(range(workers))
        self._turns.rotate(-cursor.turn)
        self._requests: list[deque[int]] = [deque() for _ in range(workers)]
        self._backlog = deque(list(self._turns) * prefetch)
        self._submitted = self._taken = 0

    def start(self) -> None:
        self._submit_backlog()

    def _submit_backlog(self) -> bool:
        while self._backlog and self._line.room() > 0:
            self._submit(self._backlog.popleft())
        return bool(self._backlog)

    def _submit(self, replica: int) -> None:
        number = next(self._numbers)
        key = Start(*self._cursor.replicas[replica]) if replica in self._unstarted else None
        self._unstarted.discard(replica)
        self._requests[replica].append(number)
        self._submitted += 1
        run = Task(self._epoch, range(number, number + 1), [key], [0], told=self._told)
        self._line.submit(run, replica)

    def _outstanding(self) -> bool:
        return bool(self._backlog) or self._taken + len(self._inbox) < self._submitted

    def _answered(self) -> int | None:
        """The replica whose batch is to be delivered now, if it has arrived."""
        for replica in self._turns:
            requests = self._requests[replica]
            if requests and requests[0] in self._inbox:
                return replica
            if self._in_order:
                break
        return None

    def _step(self) -> None:
        # Requests that replicas made after their end must not use up the memory limit.
        for replica, requests in enumerate(self._requests):
            while requests and replica not in self._turns and requests[0] in self._inbox:
                self._pop(replica)
        self._submit_backlog()
        if not self._line.at_work and not self._backlog and self._all_ending():
            self._when_loaded()

    def _all_ending(self) -> bool:
        return all(self._inbox.get(self._requests[r][-1]) is End for r in self._turns)

    def _pop(self, replica: int) -> tuple[Any, Any]:
        number = self._requests[replica].popleft()
        self._taken += 1
        self._line.taken(1)
        return self._inbox.pop(number), self._line.notes.pop((self._epoch, number), None)

    def fill(self, ready: deque[Any]) -> None:
        cursor = self._cursor
        while self._turns and not ready:
            self._line.wait(lambda: self._answered() is not None, self._step)
            replica = self._answered()
            assert replica is not None
            outcome, note = self._pop(replica)
            self._turns.remove(replica)
            if outcome is not End:
                ready.append(outcome)
                batches, state = cursor.replicas[replica]
                cursor.replicas[replica] = (batches + 1, (note and note.state) or state)
                cursor.turn = (replica + 1) % len(self._requests)
            if outcome is End or note is None:  # Without a note, the worker failed to start.
                self._backlog = deque(other for other in self._backlog if other != replica)
                continue
            self._turns.append(replica)
            self._check.note(replica, note.fingerprints)
            if self._inbox.get((self._requests[replica] or [-1])[-1]) is not End:
                self._backlog.append(replica)
            self._step()
        if not ready:
            cursor.total = cursor.delivered
            self._check.note(0, [], complete=True)

    def abandon(self) -> None:
        self._drain(self._submit_backlog)
