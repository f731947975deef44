"""Times a loop over a loader for a short while, and tells what a whole epoch would take."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from feedline.stats import TRAINER, Span

SPANS_KEPT = 4096


@dataclass(frozen=True)
class Timing:
    """The pace of a loop, as means for one batch."""

    #: All of its time, and the wait in it. Each includes the batch's share of an epoch's start.
    batch_s: float
    wait_s: float
    #: Without that share.
    steady_s: float
    first_batch_s: float
    #: The wait for the first batch of a later epoch, if the loop got that far.
    restart_s: float | None
    epoch_batches: int | None
    #: The trainer's waits and the workers' tasks, from the loop's start.
    spans: list[Span] = field(default_factory=list, repr=False)

    @property
    def step_s(self) -> float:
        return self.batch_s - self.wait_s


class Stopwatch:
    """Times one loop for about `seconds`, or for `steps` if that is sooner, after a warm-up."""

    def __init__(self, seconds: float, steps: int | None = None) -> None:
        self._seconds, self._steps = seconds, steps
        self._discounted_s = 0.0
        self._waits: list[Span] = []
        #: The wait for each epoch's first batch, and the sum of all the other waits.
        self._starts_s: list[float] = []
        self._wait_s = 0.0
        self._epoch_batches: int | None = None
        #: The batches that were timed, and their time without the starts of epochs.
        self._count, self._total_s = 0, 0.0

    def discount(self, seconds: float) -> None:
        """Take time that was not the loop's own off the clock."""
        self._discounted_s += seconds

    def _now(self) -> float:
        return perf_counter() - self._discounted_s

    def _epochs(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Batches, epoch after epoch, until an epoch is empty."""
        asked = self._now()
        while True:
            number = 0
            for number, batch in enumerate(loader, 1):
                got = self._now()
                if len(self._waits) < SPANS_KEPT:
                    self._waits.append(Span(TRAINER, asked, got))
                if number == 1:
                    self._starts_s.append(got - asked)
                else:
                    self._wait_s += got - asked
                yield batch
                asked = self._now()
            if not number:
                return
            self._epoch_batches = number

    def run(
        self,
        loader: Iterable[Any],
        workers: int,
        tuned: bool = False,
        settle: Callable[[], object] = lambda: None,
    ) -> Generator[Any, None, None]:
        """Yield batches until enough have been timed.

        All workers deliver at about the same moment, so the first round of batches is the warm-up,
        and whole rounds are timed. A `tuned` loader gets longer, to find its number of workers.
        `settle` waits for work that the loop has only queued.
        """
        batches = self._epochs(loader)
        for count, batch in enumerate(batches, 1):
            yield batch
            spent = (self._now() - self._waits[0].end) / self._seconds
            if spent > 2 / 3 if tuned else spent > 1 / 3 or count >= workers:
                break
        settle()
        began, earlier_starts, self._wait_s = self._now(), len(self._starts_s), 0
        for self._count, batch in enumerate(batches, 1):
            yield batch
            spent = (self._now() - began) / self._seconds
            if self._count == self._steps or spent > (1.5 if self._count % workers else 1):
                break
        if not self._count:
            raise ValueError("the loader has too few batches to time")
        settle()
        self._total_s = self._now() - began - sum(self._starts_s[earlier_starts:])

    def timing(
        self, epoch_batches: int | None, start_s: float | None = None, tasks: Iterable[Span] = ()
    ) -> Timing:
        """`start_s` is a later epoch's start, if none was seen. By default, it is the first's."""
        first_s, *later = self._starts_s
        restart_s = statistics.mean(later) if later else None
        start_s = next(seconds for seconds in (restart_s, start_s, first_s) if seconds is not None)
        batches, began = self._epoch_batches or epoch_batches, self._waits[0].start
        share_s = start_s / batches if batches else 0
        steady_s, wait_s = self._total_s / self._count, self._wait_s / self._count + share_s
        spans = [Span(n, start - began, end - began) for n, start, end in (*self._waits, *tasks)]
        return Timing(steady_s + share_s, wait_s, steady_s, first_s, restart_s, batches, spans)
