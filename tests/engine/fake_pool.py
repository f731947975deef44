"""A pool on a simulated clock, and the engine's epochs over it. It needs no process."""

import heapq
import itertools
from collections import deque
from types import SimpleNamespace

from feedline.batch.result import Cost
from feedline.engine.epoch import Epoch
from feedline.engine.session import Backends, Session
from feedline.engine.tally import Tally
from feedline.engine.window import Window
from feedline.plan.orders import Batching, ComputedOrder
from feedline.plan.progress import Cursor, Start
from feedline.plan.set_epoch.target import SetEpochReplayer
from feedline.plan.share import Share
from feedline.stats import Stats
from feedline.workers.deaths import Death, Recovery
from feedline.workers.pool import Result


class FakePool:
    """Implements `Pool`. A batch's outcome is its epoch, its number and who loaded it.

    `seconds(number)` is the time that a batch takes. `deaths` lists the numbers of batches on
    which a worker dies, once for each entry. Without `recovers`, a death is an error.
    """

    starting = full = False

    def __init__(
        self, size, seconds=lambda number: 1, batch_bytes=10**6, deaths=(), recovers=False
    ):
        self.size, self._seconds, self._batch_bytes = size, seconds, batch_bytes
        self._deaths, self.stats = list(deaths), Stats()
        self._recovery = Recovery(self.stats) if recovers else None
        self.now, self.submitted, self.has_ended = 0.0, [], False
        self._queue, self._events, self._ties = deque(), [], itertools.count()

    def resize(self, count):
        self.size = count

    def remote_cores(self):
        return None

    def submit(self, task, worker=None, parts=1):
        self.submitted += [(task.epoch, number) for number in task.numbers]
        self._queue.append((task, worker))
        self._start_work()

    def _start_work(self):
        for task, wanted in list(self._queue):
            free = set(range(self.size)) - {event[2] for event in self._events}
            if (worker := min(free, default=None) if wanted is None else wanted) in free:
                self._queue.remove((task, wanted))
                done = self.now + sum(map(self._seconds, task.numbers))
                heapq.heappush(self._events, (done, next(self._ties), worker, task, self.now))

    def poll(self, timeout_s):
        if timeout_s:
            assert self._events, "the engine waits, but nothing is at work"
            self.now = max(self.now, min(self._events[0][0], self.now + timeout_s))
        return self._finish(self.now)

    def let_pass(self, seconds):
        """The loop takes a step, while the workers go on."""
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now = self._events[0][0]
            self._finished = self._finish(self.now)
        self.now = end

    _finished = ()

    def _finish(self, now):
        results, self._finished = list(self._finished), ()
        while self._events and self._events[0][0] <= now:
            done, _, worker, task, began = heapq.heappop(self._events)
            if fatal := [number for number in task.numbers if number in self._deaths]:
                self._die(task, worker, fatal[0])
                continue
            count = len(task.numbers)
            cost = Cost(count, count, fetch_s=done - began, bytes=count * self._batch_bytes)
            outcomes = [(task.epoch, number, worker) for number in task.numbers]
            results.append(
                Result(task.epoch, task.numbers, outcomes, (), worker, cost, (began, done))
            )
        self._start_work()
        return results

    def _die(self, task, worker, number):
        self._deaths.remove(number)
        death = Death(f"worker {worker}", -11, f"index {number}", (task.epoch, number))
        if self._recovery is None:
            raise RuntimeError(str(death))
        self._recovery.judge(death)
        self._queue.appendleft((task, None))

    def describe(self):
        return "All are busy."

    def dismiss(self):
        pass

    def end(self):
        self.has_ended = True


def session_over(pool, make_dispatch, limit_bytes=10**12, timeout_s=0):
    window, tally = Window(limit_bytes, initial_batches=1), Tally(pool.stats)
    pools = Backends(None, lambda: pool, lambda everything: None)
    recipe = SimpleNamespace(threads=1, replayer=SetEpochReplayer([]))
    return Session(
        recipe, pools, window, tally, make_dispatch, timeout_s=timeout_s, clock=lambda: pool.now
    )


def open_epoch(session, batches, number=0):
    order = ComputedOrder(Batching(number, Share(), 1, False), batches, lambda: lambda keys: keys)
    order.seek({})
    bookkeeper = SimpleNamespace(is_watching=False, report_restart=lambda: None)
    return Epoch(Cursor(Start(number), order, {}), session, bookkeeper)


def outcomes(epoch):
    while True:
        if not epoch.ready:
            epoch.fill_or_close()
        if not epoch.ready:
            return
        epoch.cursor.delivered += 1
        yield epoch.ready.popleft()
