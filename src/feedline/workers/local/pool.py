"""The pool of workers on this machine: tasks out, batches in, the dead replaced."""

from __future__ import annotations

import itertools
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from feedline.batch.result import Failure
from feedline.batch.task import Task, name_sample
from feedline.fetch.fetcher import BATCH, ROW
from feedline.fetch.recipe import Recipe
from feedline.system import host, most_open_files
from feedline.transport import parts
from feedline.transport.arena import Arena, Region
from feedline.workers import messages
from feedline.workers.deaths import Death, Recovery
from feedline.workers.local.board import TASK
from feedline.workers.local.processes import Processes, Worker
from feedline.workers.messages import Reply, Request
from feedline.workers.pool import Result

_LIVENESS_INTERVAL_S = 0.25
_RETRY_SEND_S = 0.002


@dataclass(eq=False)
class _Split:
    """A batch that several workers are loading, each some of its rows."""

    task: Task
    parts: list[Any]
    missing: int
    used_bytes: int = 0
    reusable: bool = True


@dataclass(eq=False)
class _Pending:
    """A request whose last reply has yet to come."""

    request: Request
    region: Region
    #: None while any worker may take it.
    worker: Worker | None = None
    split: tuple[_Split, int] | None = None
    received: int = field(default=0, init=False)


class LocalPool:
    """A `Pool` of processes on this machine, whose batches arrive in shared memory.

    With a `recovery`, any worker can load any batch, even twice, so dead workers are replaced.
    """

    def __init__(
        self,
        processes: Processes,
        arena: Arena,
        recipe: Recipe,
        recovery: Recovery | None,
        close_later: Callable[[Processes], None],
    ) -> None:
        self._close_later = close_later
        self._processes, self._arena = processes, arena
        self._recipe, self._recovery = recipe, recovery
        self._pending: dict[int, _Pending] = {}
        self._request_numbers = itertools.count()
        self._backlog: deque[bytes] = deque()
        self._splitting = True
        self._most_segments = max(8, most_open_files() // 4)
        self._oom_kills = host.oom_kills()
        self._checked_at = time.monotonic()
        self._ceiling = recovery.most_workers if recovery else sys.maxsize

    @property
    def size(self) -> int:
        return len(self._processes.staying)

    @property
    def starting(self) -> bool:
        return not all(worker.ready for worker in self._processes.staying)

    @property
    def full(self) -> bool:
        return self._arena.lent >= self._most_segments

    def remote_cores(self) -> int | None:
        return None

    def resize(self, count: int) -> None:
        count = min(count, self._ceiling)
        for worker in self._processes.staying[count:]:
            self._processes.retire(worker)
        try:
            for _ in range(count - self.size):
                self._processes.add(count)
        # The template has died, and with it the epoch's dataset. Or there is no room for another.
        except (ConnectionError, BlockingIOError):
            self._ceiling = self.size

    def submit(self, task: Task, worker: int | None = None, parts: int = 1) -> None:
        region = self._arena.lend()
        keys = task.keys[0]
        if parts > 1 and self._splitting and isinstance(keys, (list, tuple, np.ndarray)):
            size = len(keys)
            count = min(parts, size)
            if count > 1:
                split = _Split(task, [None] * count, count)
                for number in range(count):
                    rows = slice(size * number // count, size * (number + 1) // count)
                    request = Request(0, task.part(rows), region.segment.address, (rows, size))
                    self._send(_Pending(request, region, split=(split, number)))
                return
        named = next((other for other in self._processes.all if other.id == worker), None)
        self._send(_Pending(Request(0, task, region.segment.address, None), region, named))

    def _send(self, pending: _Pending) -> None:
        request = pending.request = Request(next(self._request_numbers), *pending.request[1:])
        pickled = messages.pack_request(request)
        self._pending[request.number] = pending
        if pending.worker is None:
            if self._processes.queue and len(pickled) <= messages.LARGEST_SHARED_TASK_BYTES:
                self._backlog.append(messages.TASK_NUMBER.pack(request.number) + pickled)
                self._feed_queue()
                return
            held = [other.worker for other in self._pending.values()]
            pending.worker = min(self._processes.staying, key=held.count)
        pending.worker.child.channel.send(pickled)

    def _feed_queue(self) -> None:
        queue = self._processes.queue
        try:
            while queue and self._backlog:
                queue[0].send(self._backlog[0])
                self._backlog.popleft()
        except BlockingIOError:
            pass

    def poll(self, timeout_s: float) -> list[Result]:
        processes = self._processes
        if dropped := self._arena.take_dropped():
            for worker in processes.staying:
                worker.child.channel.post((messages.FORGET, dropped))
        if self._backlog:
            self._feed_queue()
        for worker in processes.all:
            if worker.child.channel.outbox:
                worker.child.channel.flush()
                timeout_s = min(timeout_s, _RETRY_SEND_S)
        results: list[Result] = []
        for worker in processes.selector.wait(min(timeout_s, _LIVENESS_INTERVAL_S)):
            self._receive(worker, results)
            if worker.child.channel.ended or worker.fork_fault:
                self._handle_exit(worker)
        if not results and time.monotonic() - self._checked_at > _LIVENESS_INTERVAL_S:
            self._checked_at = time.monotonic()
            for worker in [worker for worker in processes.all if worker.child.gone]:
                while worker in processes.selector.wait(0) and not worker.child.channel.ended:
                    self._receive(worker, results)
                self._handle_exit(worker)
            for worker in processes.deadlocked():
                self._handle_exit(worker)
        return results

    def _receive(self, worker: Worker, results: list[Result]) -> None:
        for message in worker.child.channel.receive():
            kind, content = pickle.loads(message)
            if kind == messages.REPLY:
                worker.trial = None
                results.append(self._accept(content, worker.id))
            elif kind == messages.READY:
                worker.ready = True
                self._processes.starter.prepare_next(content)
            elif kind == messages.UNBORN:
                worker.start_error = content
            elif kind == messages.REFUSED:
                worker.fork_fault = f"was refused ({content})"
            else:
                raise RuntimeError(content)

    def _accept(self, reply: Reply, worker: int) -> Result:
        pending = self._pending[reply.request]
        task, cost = pending.request.task, reply.cost
        start = time.perf_counter()
        numbers = task.numbers[pending.received : pending.received + reply.outcomes]
        pending.received += reply.outcomes
        memory = pending.region.lease(0 if pending.split else reply.used_bytes)
        outcomes = messages.decode_outcomes(reply, task, memory, not self._arena.may_lease())
        del memory
        if cost is not None:
            del self._pending[reply.request]
            if pending.split:
                outcomes = self._gather(pending, reply, outcomes[0])
                numbers = numbers[: len(outcomes)]
            else:
                self._arena.take_back(pending.region, reply.used_bytes, reply.reusable)
            cost.transfer_s += time.perf_counter() - start
            if self._recovery:
                self._recovery.record_progress()
        return Result(task.epoch, numbers, outcomes, reply.notes, worker, cost, reply.span)

    def _gather(self, pending: _Pending, reply: Reply, part: Any) -> list[Any]:
        """Note a part. Returns the batch's outcome, once there is one."""
        assert pending.split is not None
        split, number = pending.split
        split.parts[number] = part
        split.missing -= 1
        split.used_bytes = max(split.used_bytes, reply.used_bytes)
        split.reusable &= reply.reusable
        if split.missing:
            return []
        failures = [part for part in split.parts if type(part) is Failure]
        outcomes: list[Any] = [failure for failure in failures if failure.fetching][:1]
        if not failures:
            try:
                memory = pending.region.lease(split.used_bytes)
                outcomes = [parts.join(split.parts, memory, copy=not self._arena.may_lease())]
            except ValueError:
                self._splitting = False
        self._arena.take_back(pending.region, split.used_bytes, split.reusable)
        if not outcomes:
            self.submit(split.task)
        return outcomes

    def _holding(self, worker: Worker) -> tuple[str, Any]:
        """The sample that a worker holds, in words and as a place in the run."""
        pending = self._pending.get(worker.cells[TASK])
        if pending is None:
            return "", None
        task, number, row = pending.request.task, worker.cells[BATCH], worker.cells[ROW]
        place = task.epoch, task.positions[number] + row * task.stride
        if isinstance(self._recipe.dataset, IterableDataset):
            return "a batch of the stream", place
        return name_sample(task.keys[number], row, self._recipe.batched), place

    def _handle_exit(self, worker: Worker) -> None:
        """Unless it was told to exit, replace the worker and redo its tasks, or raise."""
        who = f"DataLoader worker (pid {worker.child.pid})"
        claimed = self._pending.get(worker.cells[TASK])
        lost = [p for p in self._pending.values() if p.worker is worker or p is claimed]
        exit_code = self._processes.remove(worker)
        if worker.leaving and not lost:
            return
        if worker.fork_fault:
            self._processes.stop_forking(f"a forked worker {worker.fork_fault}")
            self._processes.add(self.size + 1)  # It gets the number that has come free.
            self._redo(lost, None if self._recovery else self._processes.all[-1])
            return
        if worker.start_error is not None:
            if not (self._recovery and self.size):
                raise worker.start_error
            self._ceiling = self.size  # The others do its work.
            self._redo(lost, None)
            return
        oom_kills, self._oom_kills = self._oom_kills, host.oom_kills()
        starved = exit_code == -9 and self._oom_kills > oom_kills
        stack = self._processes.board.read_stacks(worker.slot)
        death = Death(who, exit_code, *self._holding(worker), stack, starved)
        if self._recovery is None:
            raise RuntimeError(str(death))
        self._recovery.judge(death)
        if starved:
            self._ceiling = self._recovery.limit_workers(self.size)
        self.resize(self.size + (not worker.leaving))
        if not self.size:
            raise RuntimeError(f"{death}\nNo worker is left, and none can be started.")
        self._redo(lost, None)

    def _redo(self, lost: list[_Pending], worker: Worker | None) -> None:
        for pending in lost:
            request = pending.request
            del self._pending[request.number]
            if pending.received:  # Those batches may still lie in the segment, undelivered.
                self._arena.take_back(pending.region, 0, reusable=False)
                self.submit(request.task.cut(slice(pending.received, None)))
            else:
                self._send(_Pending(request, pending.region, worker, pending.split))

    def describe(self) -> str:
        board = self._processes.board
        doing = {
            worker: f"loading {sample}" if worker.ready else "starting"
            for worker in self._processes.staying
            if (sample := self._holding(worker)[0]) or not worker.ready
        }
        board.request_stacks([w.child for w in doing])
        return "\n\n".join(
            f"Worker {w.id} (pid {w.child.pid}) is {words}:\n{board.read_stacks(w.slot)}"
            for w, words in doing.items()
        )

    def dismiss(self) -> None:
        self._processes.dismiss()

    def end(self) -> None:
        # Dozens of exits would hold up the next epoch, so idle forked workers are left to exit by
        # themselves. Spawned ones are waited for, since they flush their files as they exit.
        processes = self._processes
        if self._pending or processes.starter.source or processes.exit_quickly():
            processes.close()
        else:
            self._close_later(processes)
        for region in {pending.region for pending in self._pending.values()}:
            self._arena.take_back(region, 0, reusable=False)
        self._pending.clear()
