"""What a fetcher is given, and what it gives back."""

from __future__ import annotations

import heapq
import reprlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from feedline import torch_private


@dataclass(frozen=True)
class Recipe:
    """Everything that is fixed while a set of workers lives."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    batch_size: int | None  # Only streams need it; a map dataset's batches come from the plan.
    batched: bool
    drop_last: bool
    seeded: bool
    #: Seeded mode's seed, or the base seed that matching mode drew.
    seed: int
    epoch: int
    threads: int = 1
    skip_errors: bool = False
    #: For workers, `twin_salts` as it was before any `worker_init_fn`.
    twins: Mapping[int, int] | None = None
    #: Whether the trainer finishes `protocol.Scaled` columns.
    scales_late: bool = False


class Run(NamedTuple):
    """Some batches of one epoch."""

    epoch: int
    #: Each batch's number in the epoch, counted from where this iterator started.
    numbers: range
    #: For each batch, what the sampler gave. An array has a row for each.
    keys: Any
    #: The position of each batch's first sample in the epoch's global order.
    positions: Sequence[int]
    #: The distance between the positions of a batch's samples.
    stride: int = 1
    #: Keys that may replace a bad sample, after its own batch's. None allows any index.
    spares: Sequence[Any] | None = None
    #: What the dataset's `set_epoch` has been given since the workers got their copies. All of it,
    #: since a worker may have missed an epoch, and the calls may build on each other.
    told: tuple[int, ...] = ()

    def cut(self, part: slice) -> Run:
        return Run(self.epoch, self.numbers[part], self.keys[part], self.positions[part], *self[4:])

    def part(self, rows: slice) -> Run:
        """Some rows of this run's only batch."""
        keys = self.keys[:, rows] if type(self.keys) is np.ndarray else [self.keys[0][rows]]
        return self._replace(keys=keys, positions=[self.positions[0] + rows.start * self.stride])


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
    #: A heap of (seconds, description of the key).
    slowest: list[tuple[float, str]] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    @property
    def busy_s(self) -> float:
        return self.fetch_s + self.collate_s + self.transfer_s

    def note_sample(self, seconds: float, key: Any) -> None:
        if len(self.slowest) < SLOWEST_KEPT:
            heapq.heappush(self.slowest, (seconds, describe(key)))
        elif seconds > self.slowest[0][0]:
            heapq.heapreplace(self.slowest, (seconds, describe(key)))

    def add(self, other: Cost) -> None:
        """Sum everything but `skipped`, which is counted where it is reported."""
        self.batches += other.batches
        self.samples += other.samples
        self.fetch_s += other.fetch_s
        self.collate_s += other.collate_s
        self.transfer_s += other.transfer_s
        self.cpu_s += other.cpu_s
        self.runnable_s += other.runnable_s
        self.bytes += other.bytes
        self.worker_bytes = max(self.worker_bytes, other.worker_bytes)
        if other.slowest:
            self.slowest = sorted(self.slowest + other.slowest)[-SLOWEST_KEPT:]


_short = reprlib.Repr()
_short.maxlist = _short.maxtuple = 16
_short.maxstring = _short.maxother = 200


def describe(key: Any) -> str:
    """A key, or a batch of them, for a message."""
    return _short.repr(key.tolist() if isinstance(key, (np.ndarray, np.integer)) else key)


def name_sample(keys: Any, row: int, batched: bool) -> str:
    """Words for a batch's sample, or for the whole batch if `row` is negative."""
    if not batched:
        return f"index {describe(keys)}"
    if row < 0 or not hasattr(keys, "__getitem__"):
        return f"the indices {describe(keys)}"
    return f"index {describe(keys[row])}"


class Failure:
    """Takes a batch's place, and is raised when its turn comes."""

    def __init__(self, error: BaseException, subject: str = "", fetching: bool = False) -> None:
        self.error: BaseException | None = error
        self.subject = subject
        #: Whether one sample caused it, whatever else was in the batch.
        self.fetching = fetching

    def detached(self, place: str) -> Failure:
        """Keep the type and the text alone, since exceptions often cannot be pickled."""
        if self.error is not None:
            self.kind = type(self.error)
            self.trace = "".join(traceback.format_exception(self.error))
            self.where = f"in {place}, while {self.subject}"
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
