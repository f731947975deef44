"""The processes of a local pool, and their hold on the dataset.

Forked processes serve one dataset and exit. Spawned ones are slow to start, so they are kept idle
and are sent the dataset anew each time.
"""

from __future__ import annotations

import itertools
import multiprocessing.util
import os
import pickle
import signal
import sys
import time
from typing import Any

from feedline.fetch.fetcher import STOP
from feedline.fetch.recipe import Recipe
from feedline.system import thread_pools
from feedline.system.segment import Segment
from feedline.transport.channel import Selector
from feedline.transport.shipping import Shipment
from feedline.workers import messages
from feedline.workers.local.launch import Child, Launcher
from feedline.workers.local.serve import Inheritance
from feedline.workers.messages import Setup, Surroundings

_TO_FINISH_SAMPLE_S = 0.4
_TO_UNWIND_S = 0.2
_QUICK_EXIT_S = 0.05
_RELEASED = pickle.dumps((messages.RELEASED, None), pickle.HIGHEST_PROTOCOL)


class Processes:
    def __init__(self, context: Any) -> None:
        self.context = context
        self.forks = context.get_start_method() == "fork"
        self.children: list[Child] = []
        self.selector = Selector()
        self._launcher: Launcher | None = None
        self._shipment: Shipment | None = None
        self._dataset_memory: Segment | None = None
        self._surroundings: Surroundings | None = None

    @property
    def launcher(self) -> Launcher:
        assert self._launcher is not None
        return self._launcher

    @property
    def workers(self) -> list[Child]:
        return [c for c in self.children if c.worker_id is not None and not c.leaving]

    def begin(self, recipe: Recipe, count: int, shared_queue: bool, may_grow: bool) -> None:
        if self.forks:
            inheritance = Inheritance(recipe, [], [])
        else:
            self._dataset_memory = self._dataset_memory or Segment()
            self._shipment = Shipment(recipe, self._dataset_memory)
            self._surroundings = Surroundings(os.getcwd(), dict(os.environ), sys.path.copy())
            inheritance = Inheritance(None, self._shipment.handles, [])
            self._discard_unfit(inheritance, shared_queue)
        if self._launcher is None:
            self._launcher = Launcher(self.context, inheritance, shared_queue)
            # With a priority, this runs before `multiprocessing` terminates and joins its
            # children at exit, which would hang, since workers outlive a SIGTERM.
            self._close_launcher = multiprocessing.util.Finalize(
                self, self._launcher.close, exitpriority=10
            )
        if self.forks and may_grow:
            thread_pools.find_libraries()
        for _ in range(count):
            self.add_worker(count)
        if self.forks and may_grow:
            self.launcher.freeze()

    def _discard_unfit(self, inheritance: Inheritance, shared_queue: bool) -> None:
        if self._launcher is None:
            return
        given, needed = (
            list(map(id, i.handles)) for i in (self._launcher.inheritance, inheritance)
        )
        if given != needed or shared_queue != self._launcher.shared_queue:
            self._stop_processes()
        for child in self.selector.wait(0):  # An idle process says nothing, unless it has died.
            self.remove(child)

    def add_worker(self, count: int) -> None:
        """Add a worker, to make `count` in the end."""
        child = next((child for child in self.children if child.worker_id is None), None)
        if child is None:
            child = self.launcher.start()
            self.children.append(child)
            self.selector.add(child.channel.socket, child)
        taken = {worker.worker_id for worker in self.workers}
        child.worker_id = next(number for number in itertools.count() if number not in taken)
        child.ready = child.leaving = False
        child.cells[STOP] = 0
        parcel = self._shipment.parcel if self._shipment else None
        setup = Setup(child.worker_id, max(count, child.worker_id + 1), parcel, self._surroundings)
        child.channel.post((messages.SETUP, setup))

    def release(self, child: Child) -> None:
        """It finishes the tasks that it has, unless its STOP cell is set."""
        if not child.leaving:
            child.leaving = True
            child.channel.post((messages.RELEASE, None))

    def remove(self, child: Child) -> int | None:
        """Forget a process, dead or alive. Returns its exit code, if known."""
        self.children.remove(child)
        self.selector.remove(child.channel.socket)
        child.kill()
        return self.launcher.reap(child)

    def dismiss(self) -> None:
        for child in self.children:
            if child.worker_id is not None:
                child.cells[STOP] = 1
                self.release(child)
        if self._launcher is not None:
            self._launcher.dismiss_template()

    def leave_quickly(self) -> bool:
        """Whether all are gone after a moment. Dozens of exits would hold up the next epoch."""
        self.dismiss()
        self._await_release(_QUICK_EXIT_S)
        return not self._busy()

    def end(self) -> None:
        """Take the dataset from every worker: by asking, then by SIGTERM, then by SIGKILL."""
        self.dismiss()
        self._await_release(_TO_FINISH_SAMPLE_S)
        for child in self._busy():
            child.signal(signal.SIGTERM)
        self._await_release(_TO_UNWIND_S)
        for child in self._busy():
            child.kill()
        for child in self._busy():
            self.remove(child)
        self._shipment = None
        if self.forks:
            self._stop_processes()
        elif self._launcher is not None:
            self._launcher.empty_queue()

    def _busy(self) -> list[Child]:
        return [child for child in self.children if child.worker_id is not None]

    def _await_release(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while self._busy() and (left := deadline - time.monotonic()) > 0:
            for child in self._busy():
                child.channel.flush()
            for child in self.selector.wait(min(left, 0.02)):
                if _RELEASED in child.channel.receive():
                    child.worker_id = None
                if child.channel.ended:
                    self.remove(child)

    def _stop_processes(self) -> None:
        for child in self.children:
            self.selector.remove(child.channel.socket)
        self.children.clear()
        if self._launcher is not None:
            self._close_launcher()
            self._launcher = None

    def close(self) -> None:
        self.end()
        self._stop_processes()
        if self._dataset_memory is not None:
            self._dataset_memory.close()
            self._dataset_memory = None
