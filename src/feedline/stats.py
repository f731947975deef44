"""`loader.stats`: whether the loop waits for data, and where loading spends its time."""

from __future__ import annotations

import logging
from collections import deque
from typing import NamedTuple, Protocol

from feedline.fetch.work import Cost, Skipped, describe

logger = logging.getLogger("feedline")
_SPANS_KEPT = 4096
_DECISIONS_KEPT = 100
#: The worker number of the training process's own spans, which are its waits.
TRAINER = -1


class Decision(NamedTuple):
    workers: int
    depth: int
    reason: str


class Span(NamedTuple):
    worker: int
    start: float
    end: float


class Observer(Protocol):
    """Told, on the trainer's thread, when a `next()` begins to load and when it has a batch."""

    def asked(self) -> None: ...

    def answered(self) -> None: ...


class Stats:
    """Totals since the loader was built."""

    def __init__(self) -> None:
        self.mode = "matching"
        self.workers = 0
        #: Whether the tuner chooses the number of workers.
        self.auto = False
        self.observer: Observer | None = None
        self.batches = 0
        #: The time inside `iter()` and `next()`, and from each `iter()` to its latest batch.
        self.wait_s = self.loop_s = 0.0
        #: For the latest epoch.
        self.first_batch_s: float | None = None
        self.cost = Cost()
        self.peak_bytes_in_flight = 0
        self.worker_deaths = 0
        self.decisions: deque[Decision] = deque(maxlen=_DECISIONS_KEPT)
        self.spans: deque[Span] = deque(maxlen=_SPANS_KEPT)
        self._skipped: dict[str, Skipped] = {}

    @property
    def wait_fraction(self) -> float:
        return self.wait_s / self.loop_s if self.loop_s else 0.0

    @property
    def skipped(self) -> list[Skipped]:
        """Each sample that `on_error="skip"` has replaced, once."""
        return list(self._skipped.values())

    def checkup(self) -> None:
        """Called on the trainer's thread when an epoch opens, then about once a second."""

    def advice(self) -> str | None:
        """The change to try, or None if the loop hardly waits."""
        return None

    def note_skipped(self, skipped: Skipped) -> None:
        name = describe(skipped.key)
        if name not in self._skipped:
            self._skipped[name] = skipped
            logger.warning("skipped index %s: %r", name, skipped.error)
