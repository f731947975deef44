"""A worker process, from its first instruction to its last."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.batch.result import Cost
from feedline.fetch.fetcher import BATCH, NO_ROW, ROW, STOP, Fetcher, Stopped
from feedline.fetch.recipe import Recipe
from feedline.fetch.startup import start_fetcher
from feedline.system import host, torch_private
from feedline.system.segment import Address
from feedline.transport import shipping
from feedline.transport.arena import Region
from feedline.transport.channel import Channel, Selector, keep_from_children
from feedline.workers import messages
from feedline.workers.local import inherited_files
from feedline.workers.local.board import NO_TASK, PID, TASK, Board
from feedline.workers.messages import Request, Setup
from feedline.workers.outbox import Courier, Outbox

#: Terminals and job schedulers send these to the whole group; only the trainer should react.
GROUP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]
_SYSTEM_READING_INTERVAL_S = 0.1
_LONG_TASK_S = 0.001


class Link(NamedTuple):
    """A worker's connections to the trainer."""

    channel: socket.socket
    lifeline: socket.socket
    queue: socket.socket | None
    board: Address
    slot: int
    trainer_pid: int


class Inheritance(NamedTuple):
    """What a worker gets as it starts: the recipe if forked, else the objects that need it."""

    recipe: Recipe | None
    handles: list[Any]
    open_files: list[inherited_files.OpenFile]


def settle_in(link: Link, inheritance: Inheritance) -> Board:
    """Tie this process's life to the trainer's, and to nothing else."""
    gc.freeze()  # A collection would copy every page of the trainer's objects.
    inherited_files.reopen(inheritance.open_files)
    host.end_with_trainer(keep_from_children(link.lifeline), link.trainer_pid)
    board = Board(link.board)
    cells = board.cells(link.slot)

    def on_signal(number: int, frame: object) -> None:
        if cells[STOP] and number == signal.SIGTERM:
            sys.exit()  # Unwinding releases any lock that the dataset shares with others.

    signal.set_wakeup_fd(-1)
    for number in GROUP_SIGNALS:
        # Not SIG_IGN, which programs that the dataset runs would inherit.
        signal.signal(number, on_signal)
    if hasattr(signal, "pthread_sigmask"):
        for number in GROUP_SIGNALS:
            signal.siginterrupt(number, False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)
    cells[PID] = os.getpid()
    return board


def main(link: Link, inheritance: Inheritance) -> None:
    board = settle_in(link, inheritance)
    board.write_stacks_here(link.slot)
    host.keep_heap()
    if not _Worker(link, inheritance, board).serve():
        await_lifeline()


def await_lifeline() -> None:
    """The trainer is gone. On the portable path, the lifeline's thread has files to remove."""
    time.sleep(1)


class _Worker:
    def __init__(self, link: Link, inheritance: Inheritance, board: Board) -> None:
        self._inheritance = inheritance
        self._channel = Channel(link.channel, blocking=True)
        self._queue = link.queue
        self._selector = Selector()
        self._selector.add(link.channel, None)
        self._cells = board.cells(link.slot)
        self._courier = Courier()
        self._regions: dict[Address, Region] = {}
        self._fetcher: Fetcher | None = None
        self._place = ""
        self._read_system_at = 0.0
        self._runnable_s = host.runnable_seconds()
        # A forked worker shares what it starts with.
        self._memory_before = host.peak_memory() if inheritance.recipe else 0

    def _messages(self) -> Iterator[tuple[int, Any]]:
        """The trainer's own messages first, then one shared task at a time."""
        claim = self._cells[TASK : TASK + 1].cast("B")
        body = memoryview(bytearray(messages.LARGEST_SHARED_TASK_BYTES))
        while not self._channel.ended:
            sharing = self._fetcher is not None and self._queue is not None
            if not sharing or None in self._selector.wait(None):
                yield from map(pickle.loads, self._channel.receive())
                continue
            assert self._queue is not None
            try:
                size = self._queue.recvmsg_into([claim, body], 0, socket.MSG_DONTWAIT)[0]
            except BlockingIOError:
                continue  # Another worker was quicker.
            if not size:
                return
            yield pickle.loads(body[: size - claim.nbytes])

    def serve(self) -> bool:
        """Returns whether the trainer asked for the end."""
        if self._queue is not None:
            self._selector.add(self._queue, "queue")
        for kind, content in self._messages():
            if kind == messages.TASK:
                with contextlib.suppress(Stopped):
                    self._load(messages.unpack_request(content))
                self._courier.watch(None)
                self._cells[TASK] = NO_TASK
            elif kind == messages.FORGET:
                for address in content:
                    self._regions.pop(address, None)
            elif kind == messages.SETUP:
                self._set_up(content)
                self._channel.post((messages.READY, None))
            elif self._inheritance.recipe is not None or not self._release():
                return True
            else:
                self._channel.post((messages.RELEASED, None))
        return False

    def _set_up(self, setup: Setup) -> None:
        def get_recipe() -> Recipe:
            recipe = self._inheritance.recipe
            if setup.parcel is not None and setup.surroundings is not None:
                os.chdir(setup.surroundings.folder)
                os.environ.update(setup.surroundings.environment)
                sys.path[:] = setup.surroundings.import_path
                recipe = shipping.receive(setup.parcel, self._inheritance.handles)
            assert recipe is not None
            return recipe

        self._place = f"DataLoader worker process {setup.worker_id}"
        self._fetcher = start_fetcher(get_recipe, setup.worker_id, setup.num_workers)
        self._fetcher.held = self._cells

    def _release(self) -> bool:
        """False if it cannot serve again, since a global has kept a piece of the dataset."""
        if self._fetcher is not None:
            self._fetcher.close()
        self._fetcher = None
        self._regions.clear()
        torch_private.clear_worker_info()
        clean = shipping.let_go()
        gc.freeze()
        return clean

    def _load(self, request: Request) -> None:
        fetcher, cells = self._fetcher, self._cells
        if fetcher is None or cells[STOP]:
            return
        cells[BATCH], cells[ROW], cells[TASK] = 0, NO_ROW, request.number
        if request.segment not in self._regions:
            self._regions[request.segment] = Region(request.segment)
        outbox = Outbox(
            request, self._regions[request.segment], fetcher, self._channel, self._place
        )
        fetcher.allocate, fetcher.cost = outbox.allocate, Cost()
        if len(request.task.numbers) > 1:
            self._courier.watch(outbox)
        cpu_before = time.process_time()
        fetcher.load_task(request.task, outbox)
        self._measure(fetcher.cost, cpu_before)
        if not outbox.send_last(fetcher.cost):
            self._regions.pop(request.segment).close()

    def _measure(self, cost: Cost, cpu_before: float) -> None:
        cost.cpu_s = time.process_time() - cpu_before
        now = time.perf_counter()
        due = now - self._read_system_at > _SYSTEM_READING_INTERVAL_S
        if due or cost.fetch_s > _LONG_TASK_S:
            runnable_s = host.runnable_seconds()
            cost.runnable_s, self._runnable_s = runnable_s - self._runnable_s, runnable_s
        if due:
            cost.worker_bytes = host.peak_memory() - self._memory_before
            self._read_system_at = now
