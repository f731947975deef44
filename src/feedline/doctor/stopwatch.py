"""Times a loop over a loader for a short while, and tells what a whole epoch would take."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from feedline.stats import TRAINER, Span

_SPANS_KEPT = 4096


@dataclass(frozen=True)
class Timing:
    """Means for one batch, each with its share of an epoch's start."""

    batch_s: float
    wait_s: float
    #: Between the batches of an epoch that is under way.
    steady_s: float
    first_batch_s: float
    #: For an epoch after the first, if the loop got that far.
    restart_s: float | None
    epoch_batches: int | None
    #: The trainer's waits and the workers' tasks, from the loop's start.
    spans: list[Span] = field(repr=False)

    @property
    def step_s(self) -> float:
        return self.batch_s - self.wait_s


class Stopwatch:
    def __init__(self, seconds: float, steps: int | None = None) -> None:
        self._seconds, self._steps = seconds, steps or 1 << 62
        self._lag_s = 0.0
        self._began = 0.0
        self._starts_s: list[float] = []
        self._epoch_batches: int | None = None
        #: When each of the first batches was asked for, and when it came.
        self.waits: list[Span] = []
        #: The measured stretch: its batches, their time and waits, without the starts of epochs.
        self._count, self._total_s, self._wait_s = 0, 0.0, 0.0

    def discount(self, seconds: float) -> None:
        """Take time that was not the loop's own off the clock."""
        self._lag_s += seconds

    def _now(self) -> float:
        return perf_counter() - self._lag_s

    def run(
        self,
        loader: Iterable[Any],
        wave: int,
        tuned: bool = False,
        settle: Callable[[], object] = lambda: None,
    ) -> Generator[Any, None, None]:
        """Yield batches, epoch after epoch, until enough have been timed.

        Workers deliver `wave` batches at about the same moment, so the first wave is left out and
        whole waves are timed. `settle` waits for work that the loop has only queued.
        """
        asked = self._began = self._now()
        mark: float | None = None
        lead_in, first_at = 0, 0.0
        while True:
            number = 0
            for number, batch in enumerate(loader, 1):
                got = self._now()
                if len(self.waits) < _SPANS_KEPT:
                    self.waits.append(Span(TRAINER, asked, got))
                if number == 1:
                    self._starts_s.append(got - asked)
                if mark is not None:
                    self._count += 1
                    if number == 1:
                        mark += got - asked
                    else:
                        self._wait_s += got - asked
                yield batch
                del batch
                asked = self._now()
                first_at = first_at or got + self._lag_s
                spent = (asked + self._lag_s - first_at) / self._seconds
                if mark is None:
                    lead_in += 1
                    if spent > 1 / 2 if tuned else spent > 1 / 3 or lead_in >= wave:
                        settle()
                        asked = mark = self._now()
                elif self._count >= self._steps or spent > (1.5 if self._count % wave else 1):
                    settle()
                    self._total_s = self._now() - mark
                    return
                else:
                    self._total_s = asked - mark
            if not number:
                if self._count:  # A stream that can be read only once.
                    return
                raise ValueError("the loader has too few batches to time")
            self._epoch_batches = number

    def timing(
        self, epoch_batches: int | None, persistent: bool, tasks: Iterable[Span] = ()
    ) -> Timing:
        first_s, *later = self._starts_s
        restart_s = statistics.mean(later) if later else None
        batches = self._epoch_batches or epoch_batches
        start_s = restart_s if restart_s is not None else 0 if persistent else first_s
        share_s = start_s / batches if batches else 0
        steady_s = self._total_s / self._count
        spans = [
            Span(worker, start - self._began, end - self._began)
            for worker, start, end in (*self.waits, *tasks)
        ]
        wait_s = self._wait_s / self._count + share_s
        return Timing(steady_s + share_s, wait_s, steady_s, first_s, restart_s, batches, spans)
