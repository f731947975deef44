"""The processes of one local pool: how they join it, and how they are ended under a deadline."""

from __future__ import annotations

import functools
import itertools
import multiprocessing.util
import re
import signal
import time
from dataclasses import dataclass
from typing import Any

from feedline.fetch.fetcher import STOP
from feedline.system import host
from feedline.transport.channel import Selector, keep_from_children
from feedline.workers import messages
from feedline.workers.local.board import SLOTS, Board
from feedline.workers.local.child import Child
from feedline.workers.local.fork_faults import DeadlockWatch
from feedline.workers.local.forking import Forker
from feedline.workers.local.serve import Setup
from feedline.workers.local.spawning import Spawner

_TO_FINISH_SAMPLE_S = 0.4
_TO_UNWIND_S = 0.2
_QUICK_EXIT_S = 0.05


@dataclass(eq=False)
class Worker:
    """The trainer's record of a worker."""

    id: int
    child: Child
    #: Its place on the board, and the cells there.
    slot: int
    cells: Any
    ready: bool = False
    #: Whether it has been told to exit.
    leaving: bool = False
    #: For a fork that the user did not ask for, until its first reply.
    trial: DeadlockWatch | None = None
    #: How it has failed that trial.
    fork_fault: str = ""
    #: Why the system would not start it.
    start_error: OSError | None = None


class Processes:
    """A pool's workers, with the board and the task queue that they share."""

    def __init__(self, starter: Forker | Spawner, shared_queue: bool) -> None:
        self.board, self.selector = Board(), Selector()
        #: The last starts new workers. An earlier one has failed, but may be the parent of some.
        self._starters = [starter]
        #: The trainer's end, then the workers'.
        self.queue = host.task_queue() if shared_queue and starter.shares_queue else None
        if self.queue is not None:
            keep_from_children(self.queue[0]).setblocking(False)
        #: With those that are leaving.
        self.all: list[Worker] = []
        # Slots rotate, so that a late write by an earlier owner harms no one.
        self._slots = itertools.cycle(range(SLOTS))
        # With a priority, this runs before `multiprocessing` terminates and joins its children at
        # exit, which would hang, since workers outlive a SIGTERM.
        parts = (self.all, self._starters, self.board, self.queue)
        self._free = multiprocessing.util.Finalize(self, _free, parts, exitpriority=10)

    @property
    def starter(self) -> Forker | Spawner:
        return self._starters[-1]

    def stop_forking(self, fault: str) -> None:
        if self.starter.successor is not None:
            self._starters.append(self.starter.successor(fault))

    @property
    def staying(self) -> list[Worker]:
        return [worker for worker in self.all if not worker.leaving]

    def add(self, count: int) -> None:
        """Add a worker, to make `count` in the end."""
        ids, slots = {w.id for w in self.staying}, {w.slot for w in self.all}
        number = next(number for number in itertools.count() if number not in ids)
        slot = next(slot for slot in self._slots if slot not in slots)
        self.board.reset(slot)
        child = self.starter.start_worker(self.queue[1] if self.queue else None)
        self.all.append(worker := Worker(number, child, slot, self.board.cells(slot)))
        self.selector.add(child.channel.socket, worker)
        board, is_on_trial = self.board.segment.address, self.starter.successor is not None
        worker.trial = DeadlockWatch() if is_on_trial else None
        setup = Setup(number, max(count, number + 1), board, slot, self.starter.source, is_on_trial)
        child.channel.post((messages.SETUP, setup))

    def stack_of(self, worker: Worker) -> str:
        self.board.request_stacks([worker.child])
        return self.board.read_stacks(worker.slot)

    def deadlocked(self) -> list[Worker]:
        """Those on trial that will never go on. Each is given its `fork_fault`."""
        for worker in self.all:
            get_stack, pid = functools.partial(self.stack_of, worker), worker.child.pid
            if worker.trial and pid and worker.trial.is_deadlocked(pid, get_stack):
                place = re.search(r'File "(?!.*threading\.py").*', get_stack())
                worker.fork_fault = f"was deadlocked ({place[0]})" if place else "was deadlocked"
        return [worker for worker in self.all if worker.fork_fault]

    def retire(self, worker: Worker) -> None:
        """It exits after the tasks that it has, or at once if its STOP cell is set."""
        if not worker.leaving:
            worker.leaving = True
            worker.child.channel.post((messages.EXIT, None))

    def remove(self, worker: Worker) -> int | None:
        """Forget a worker, dead or alive. Returns its exit code, if known."""
        self.all.remove(worker)
        self.selector.remove(worker.child.channel.socket)
        return worker.child.close()

    def dismiss(self) -> None:
        """Tell all to drop their tasks and exit, without waiting for them."""
        for worker in self.all:
            worker.cells[STOP], worker.trial = 1, None
            self.retire(worker)
        for starter in self._starters:
            starter.dismiss()

    def exit_quickly(self) -> bool:
        """Whether all are gone after a moment."""
        self.dismiss()
        self._await_exits(_QUICK_EXIT_S)
        return not self.all

    def close(self) -> None:
        """End every worker: by asking, then by SIGTERM, then by SIGKILL."""
        self.dismiss()
        self._await_exits(_TO_FINISH_SAMPLE_S)
        for worker in self.all:
            worker.child.signal(signal.SIGTERM)
        self._await_exits(_TO_UNWIND_S)
        self.selector.close()
        self._free()

    def _await_exits(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while self.all and (left := deadline - time.monotonic()) > 0:
            for worker in self.all:
                worker.child.channel.flush()
            for worker in self.selector.wait(min(left, 0.02)):
                worker.child.channel.receive()
                if worker.child.channel.ended:
                    self.remove(worker)


def _free(
    workers: list[Worker], starters: list[Forker | Spawner], board: Board, queue: Any
) -> None:
    for worker in workers:  # All first, so that they die side by side.
        worker.child.kill()
    while workers:
        workers.pop().child.close()
    for starter in starters:
        starter.close()
    for end in queue or ():
        end.close()
    board.close()
