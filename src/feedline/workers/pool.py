"""What a `Session` asks of a pool of workers, wherever they run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from feedline.batch.result import Cost
from feedline.batch.task import Task


class Result(NamedTuple):
    """News from one worker."""

    epoch: int
    #: The batches that are now finished, possibly none, and an outcome for each.
    numbers: range
    outcomes: Sequence[Any]
    #: Empty, or one for each outcome: a stream's `ReplicaStatus`, or the dataset's own state.
    notes: Sequence[Any]
    worker: int
    #: Comes once for each task, with its last news.
    cost: Cost | None
    #: When the task ran, on `perf_counter`. It counts only beside a cost.
    span: tuple[float, float]


class Pool(Protocol):
    """Workers that share one `Recipe`. Every batch that is submitted is reported exactly once.

    Each worker calls `fetch.startup.start_fetcher` once. For a task it calls `Meter.load` with an
    `Outbox`, whose replies `messages.decode_outcomes` turns into outcomes in the trainer.
    `ray/worker.py` is the shortest example.
    """

    @property
    def size(self) -> int:
        """The number of workers, with those that are starting."""

    @property
    def starting(self) -> bool:
        """Whether some worker is not yet ready for tasks."""

    @property
    def full(self) -> bool:
        """Whether further tasks should wait."""

    def remote_cores(self) -> int | None:
        """The cores that the pool's workers can get, unless they run on this machine."""

    def resize(self, count: int) -> None:
        """New workers get the dataset as it was when the pool began."""

    def submit(self, task: Task, worker: int | None = None, parts: int = 1) -> None:
        """Never blocks. Any worker may take a task that names none.

        `parts` workers may share the task's one batch. A pool is free to ignore that.
        """

    def poll(self, timeout_s: float) -> list[Result]:
        """Wait at most so long for news. Raises if a worker has died and cannot be replaced."""

    def describe(self) -> str:
        """What each busy worker is doing, for a message about a stall."""

    def dismiss(self) -> None:
        """No more is wanted: tell the workers, without waiting for them."""

    def end(self) -> None:
        """Stop within a second. No worker has the dataset afterwards."""
