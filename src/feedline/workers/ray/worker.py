"""What runs in a Ray actor: a local worker's fetcher and outbox, with replies as return values."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import socket
import time
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from feedline.fetch.fetcher import Fetcher
from feedline.fetch.startup import start_fetcher
from feedline.system import host
from feedline.transport import shipping
from feedline.transport.arena import Region
from feedline.transport.channel import Channel
from feedline.workers.messages import Request
from feedline.workers.meter import Meter
from feedline.workers.outbox import Outbox


class Answer(NamedTuple):
    """What `load` returns."""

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
    """An actor that serves one pool, so that it imports the user's modules afresh."""

    _fetcher: Fetcher

    def __init__(self) -> None:
        host.keep_heap()
        gc.freeze()
        self._region, self._meter = Region(), Meter(forked=False)

    def identify(self) -> str:
        return f"pid {os.getpid()} on {socket.gethostname()}"

    def set_up(self, pieces: list[Any], folder: str | None, worker_id: int, count: int) -> None:
        """`pieces` are the pickled recipe, and `folder` is the trainer's working directory."""

        def unpack() -> Any:
            if folder is not None:
                with contextlib.suppress(OSError):  # Only relative paths need it.
                    os.chdir(folder)
            # The store's memory is read-only, and datasets edit their samples in place.
            return shipping.deserialise([piece.copy() for piece in pieces], [])

        self._process_name = f"DataLoader worker {worker_id} ({self.identify()})"
        self._fetcher = start_fetcher(unpack, worker_id, count)

    def load(self, pickled_task: bytes) -> Answer:
        fetcher, region, channel = self._fetcher, self._region, _LastMessage()
        request = Request(0, pickle.loads(pickled_task), region.segment.address, None)
        outbox = Outbox(request, region, fetcher, cast(Channel, channel), self._process_name)
        # All that is allocated crosses the network, even what a user's collation then discards.
        fetcher.allocate_with(outbox.allocate if fetcher.divisible else np.empty)
        cost = self._meter.load(fetcher, request.task, outbox)
        if not outbox.send_last(cost):
            self._region = Region()
        # Ray copies a return value before the actor's next call begins.
        return Answer(channel.message, region.mapping[: cost.bytes], clock_offset())
