"""A worker process's loop: it sets up, loads the tasks that it gets, and exits when told to."""

from __future__ import annotations

import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from feedline.fetch.fetcher import BATCH, NO_ROW, ROW, STOP, Fetcher, Stopped
from feedline.fetch.recipe import Recipe
from feedline.fetch.startup import start_fetcher
from feedline.system import host
from feedline.system.segment import Address
from feedline.transport.arena import Region
from feedline.transport.channel import Channel, Selector
from feedline.transport.module_copies import LeftBehind
from feedline.workers import messages
from feedline.workers.local import libraries, shared_positions
from feedline.workers.local.board import NO_TASK, TASK, Board
from feedline.workers.local.child import Link, handle_signal
from feedline.workers.local.fork_faults import refusal_among
from feedline.workers.messages import Request
from feedline.workers.meter import Meter
from feedline.workers.outbox import EarlySender, Outbox

_TO_REMOVE_FILES_S = 1


class Setup(NamedTuple):
    """The first message to a worker."""

    worker_id: int
    num_workers: int
    board: Address
    slot: int
    #: A `spawned.RecipeSource`. None for a forked worker, which has the recipe already.
    source: Any
    #: Whether a clean process takes its place if its first task fails because of the fork.
    is_on_trial: bool


def serve(link: Link, get_recipe: Callable[[Any], Recipe], forked: bool) -> None:
    """Be a worker until the trainer says otherwise. `get_recipe` takes the set-up's source."""
    host.keep_heap()
    if not _Worker(link, get_recipe, Meter(forked)).run():
        # The trainer is gone. On the portable path, the lifeline's thread has files to remove.
        time.sleep(_TO_REMOVE_FILES_S)


def _unwind() -> None:
    """Exit by an exception, which releases any lock that the dataset shares with others."""
    sys.unraisablehook = lambda ignored: None  # It may land in a finaliser, which would print it.
    sys.exit()


class _Worker:
    """The worker's side of the protocol in `messages`."""

    _fetcher: Fetcher
    _cells: memoryview[int]

    def __init__(self, link: Link, get_recipe: Callable[[Any], Recipe], meter: Meter) -> None:
        self._channel, self._queue = Channel(link.channel, blocking=True), link.queue
        self._get_recipe, self._meter = get_recipe, meter
        self._early_replies = EarlySender()
        self._ready = self._is_on_trial = False
        self._regions: dict[Address, Region] = {}

    def run(self) -> bool:
        """Returns whether the trainer is still there at the end."""
        for kind, content in self._messages():
            if kind == messages.TASK:
                try:
                    if not self._load(messages.unpack_request(content)):
                        return True
                except Stopped:
                    pass
                except LeftBehind as error:
                    self._channel.post((messages.ERROR, str(error)))
                self._early_replies.watch(None)
                self._cells[TASK] = NO_TASK
            elif kind == messages.FORGET:
                for address in content:
                    self._regions.pop(address, None)
            elif kind == messages.EXIT or not self._set_up(content):
                return True
        return False

    def _messages(self) -> Iterator[tuple[int, Any]]:
        """The trainer's own messages first, then one shared task at a time."""
        while not self._channel.ended and not (self._ready and self._queue):
            yield from map(pickle.loads, self._channel.receive())
        if self._channel.ended or self._queue is None:
            return
        selector = Selector()
        selector.add(self._channel.socket, self._channel)
        selector.add(self._queue, None)
        # The kernel writes a task's number to the board as it takes the task from the queue. So
        # the trainer knows what to redo, whenever this process dies.
        claim = self._cells[TASK : TASK + 1].cast("B")
        body = memoryview(bytearray(messages.LARGEST_SHARED_TASK_BYTES))
        while not self._channel.ended:
            if self._channel in selector.wait(None):
                yield from map(pickle.loads, self._channel.receive())
                continue
            try:
                size = self._queue.recvmsg_into([claim, body], 0, socket.MSG_DONTWAIT)[0]
            except BlockingIOError:
                continue  # Another worker was quicker.
            if not size:
                return
            yield pickle.loads(body[: size - claim.nbytes])

    def _set_up(self, setup: Setup) -> bool:
        """False if the pool has ended while this process was starting."""
        try:
            self._board = Board(setup.board)
        except FileNotFoundError:
            return False
        cells = self._cells = self._board.cells(setup.slot)
        if cells[STOP]:
            return False
        self._board.write_stacks_here(setup.slot)
        handle_signal(signal.SIGTERM, lambda: _unwind() if cells[STOP] else None)
        self._process_name = f"DataLoader worker process {setup.worker_id}"
        self._fetcher = start_fetcher(
            lambda: self._get_recipe(setup.source), setup.worker_id, setup.num_workers
        )
        self._fetcher.show_progress_in(cells)
        self._ready, self._is_on_trial = True, setup.is_on_trial
        self._channel.post((messages.READY, libraries.imported() if setup.source else []))
        return True

    def _load(self, request: Request) -> bool:
        """False if this worker must leave the task to another."""
        fetcher, cells = self._fetcher, self._cells
        if cells[STOP]:
            return True
        is_on_trial, self._is_on_trial = self._is_on_trial, False
        cells[BATCH], cells[ROW], cells[TASK] = 0, NO_ROW, request.number
        if request.segment not in self._regions:
            try:
                self._regions[request.segment] = Region(request.segment)
            except FileNotFoundError:
                if cells[STOP]:  # The pool has ended this very moment.
                    return True
                raise
        region = self._regions[request.segment]
        outbox = Outbox(request, region, fetcher, self._channel, self._process_name)
        fetcher.allocate_with(outbox.allocate)
        if len(request.task.numbers) > 1 and not is_on_trial:  # That thread would hide a deadlock.
            self._early_replies.watch(outbox)
        cost = self._meter.load(fetcher, request.task, outbox)
        errors = [*outbox.tracebacks, *(skipped.error for skipped in cost.skipped)]
        if is_on_trial and (refusal := refusal_among(errors)):
            self._channel.post((messages.REFUSED, refusal))
            return False
        if error := shared_positions.check():
            outbox.send_early()  # This waits for the other thread, if it is sending.
            self._channel.post((messages.ERROR, error))
        if not outbox.send_last(cost):
            self._regions.pop(request.segment).close()
        return True
