"""What loading a task gives back: its `Cost`, and an outcome for each of its batches.

An outcome is the batch, or one of these in its place:

    Failure     an error, which is raised when its turn comes
    Deferred    a small batch that is unpacked, or without workers loaded, as the loop gets to it
    Raw         in a worker only: a batch whose arrays have yet to become tensors
    End         in `plan/stream_order.py`: a stream's replica has no more
"""

from __future__ import annotations

import heapq
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from feedline.batch.task import describe
from feedline.system import torch_private


class Skipped(NamedTuple):
    """A sample that `on_error="skip"` replaced."""

    key: Any
    substitute: Any
    error: str
    position: int


SLOWEST_KEPT = 10


@dataclass
class Cost:
    """What some loading took."""

    batches: float = 0  # A part counts as its fraction of a batch.
    samples: int = 0
    fetch_s: float = 0
    collate_s: float = 0
    transfer_s: float = 0
    cpu_s: float = 0
    runnable_s: float = 0  # Ready to run, but waiting for a core.
    bytes: int = 0
    worker_bytes: int = 0
    #: Batches, or parts of them, that a fast path left to be read sample by sample.
    unusual_batches: int = 0
    failed_imitations: tuple[str, ...] = ()
    #: A heap of (seconds, description of the key).
    slowest: list[tuple[float, str]] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    #: Lines for the trainer to log.
    log_lines: list[str] = field(default_factory=list)

    @property
    def busy_s(self) -> float:
        return self.fetch_s + self.collate_s + self.transfer_s

    def record_sample(self, seconds: float, key: Any) -> None:
        if len(self.slowest) < SLOWEST_KEPT:
            heapq.heappush(self.slowest, (seconds, describe(key)))
        elif seconds > self.slowest[0][0]:
            heapq.heapreplace(self.slowest, (seconds, describe(key)))

    def add(self, other: Cost) -> None:
        """Sum the figures. The reports count where they arrive."""
        self.batches += other.batches
        self.samples += other.samples
        self.fetch_s += other.fetch_s
        self.collate_s += other.collate_s
        self.transfer_s += other.transfer_s
        self.cpu_s += other.cpu_s
        self.runnable_s += other.runnable_s
        self.bytes += other.bytes
        self.unusual_batches += other.unusual_batches
        self.worker_bytes = max(self.worker_bytes, other.worker_bytes)
        if other.slowest:
            self.slowest = sorted(self.slowest + other.slowest)[-SLOWEST_KEPT:]


class Failure:
    """Takes a batch's place, and is raised when its turn comes."""

    def __init__(self, error: BaseException, subject: str = "", fetching: bool = False) -> None:
        self.error: BaseException | None = error
        self.subject = subject
        #: Whether one sample caused it, whatever else was in the batch.
        self.fetching = fetching

    def detached(self, process_name: str) -> Failure:
        """Keep the type and the text alone, since exceptions often cannot be pickled."""
        if self.error is not None:
            self.kind = type(self.error)
            self.trace = "".join(traceback.format_exception(self.error))
            self.where = f"in {process_name}, while {self.subject}"
            self.error = None
        return self

    def throw(self) -> NoReturn:
        if self.error is None:
            try:
                torch_private.raise_as_torch_does(self.kind, self.trace, self.where)
            except BaseException as error:
                # torch's frame holds the error, and that cycle would keep the iterator's workers.
                traceback.clear_frames(error.__traceback__)
                raise
        assert self.error is not None
        if self.subject and hasattr(self.error, "add_note"):
            self.error.add_note(f"Raised while {self.subject}.")
        try:
            raise self.error
        finally:
            self.error = None  # The traceback refers to this frame.


class Deferred:
    """Stands for each of several outcomes, which are built in turn as the loop gets to them.

    Thousands of small objects made at once would miss the cache and set off full collections.
    """

    __slots__ = ("next",)

    def __init__(self, outcomes: Iterator[Any]) -> None:
        self.next = outcomes.__next__


class Raw:
    """A batch from the default collation, with arrays in place of tensors. Nothing else has it."""

    __slots__ = ("batch",)

    def __init__(self, batch: Any) -> None:
        self.batch = batch
