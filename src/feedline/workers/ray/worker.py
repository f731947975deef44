"""What runs in a Ray actor: a local worker's fetcher and outbox, with replies as return values."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import socket
import time
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from feedline.batch.result import Cost
from feedline.fetch.fetcher import Fetcher
from feedline.fetch.recipe import Recipe
from feedline.fetch.startup import start_fetcher
from feedline.system import host, torch_private
from feedline.transport import shipping
from feedline.transport.arena import Region
from feedline.transport.channel import Channel
from feedline.workers.messages import Request
from feedline.workers.outbox import Outbox


class Shipment(NamedTuple):
    """A pickled recipe. As arrays, its pieces lie in the object store without further pickling."""

    pieces: list[NDArray[np.uint8]]
    #: The trainer's working directory, unless Ray gives the job one.
    folder: str | None


class Answer(NamedTuple):
    #: The pickled message that a local worker would send.
    message: bytes
    #: At least the memory that it refers to.
    memory: NDArray[np.uint8]
    clock_offset_s: float


def clock_offset() -> float:
    """From `perf_counter` to the wall clock, which machines share."""
    return time.time() - time.perf_counter()


class _LastMessage:
    """Stands in for a channel."""

    message = b""

    def send(self, message: bytes) -> None:
        self.message = message


class FeedlineWorker:
    """Serves one dataset after another, since a new process takes seconds to import torch."""

    def __init__(self) -> None:
        host.keep_heap()
        gc.freeze()
        self._fetcher: Fetcher | None = None
        self._region = Region()
        self._place = ""

    def identify(self) -> str:
        return f"pid {os.getpid()} on {socket.gethostname()}"

    def set_up(self, shipment: Shipment, worker_id: int, num_workers: int) -> None:
        def unpack() -> Recipe:
            if shipment.folder is not None:
                with contextlib.suppress(OSError):  # Only relative paths need it.
                    os.chdir(shipment.folder)
            # The store's memory is read-only, and datasets edit their samples in place.
            recipe: Recipe = shipping.deserialise([piece.copy() for piece in shipment.pieces], [])
            return recipe

        self._place = f"DataLoader worker {worker_id} ({self.identify()})"
        self._fetcher = start_fetcher(unpack, worker_id, num_workers)

    def load(self, pickled_task: bytes) -> Answer:
        fetcher, region, channel = self._fetcher, self._region, _LastMessage()
        assert fetcher is not None
        request = Request(0, pickle.loads(pickled_task), region.segment.address, None)
        outbox = Outbox(request, region, fetcher, cast(Channel, channel), self._place)
        # All that is allocated crosses the network, even what a user's collation then discards.
        fetcher.allocate = outbox.allocate if fetcher.divisible else np.empty
        fetcher.cost = Cost()
        cpu_before, runnable_before = time.process_time(), host.runnable_seconds()
        fetcher.load_task(request.task, outbox)
        fetcher.cost.cpu_s = time.process_time() - cpu_before
        fetcher.cost.runnable_s = host.runnable_seconds() - runnable_before
        if not outbox.send_last(fetcher.cost):
            self._region = Region()
        # Ray copies a return value before the actor's next call begins.
        return Answer(channel.message, region.mapping[: fetcher.cost.bytes], clock_offset())

    def release(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()
        self._fetcher = None
        torch_private.clear_worker_info()
        gc.collect()
