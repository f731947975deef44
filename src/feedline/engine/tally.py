"""Enters what loading cost into the stats, and stops a run in which most samples fail."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from feedline.batch.result import Cost
from feedline.batch.task import describe
from feedline.stats import TRAINER, Decision, ReadPath, Span, Stats
from feedline.system import imitations, torch_private

# Fewer failures than this may be one bad folder at the start of an unshuffled epoch.
_CONVINCING_FAILURES = 1000
_NOTED_WAIT_S = 0.0005
_CHECKUP_INTERVAL_S = 1.0


class Tally:
    """Records a session's costs in `Stats`. `log_once` logs what a worker has to say."""

    def __init__(self, stats: Stats, log_once: Callable[[str], object] = lambda text: None) -> None:
        self._stats, self._log_once = stats, log_once
        self._epoch_samples: int | None = None
        self._epoch, self._seen, self._failed = -1, 0, set[int]()

    @property
    def running_cost(self) -> Cost:
        """The loader's total, to which the training process adds directly."""
        return self._stats.cost

    @property
    def is_watched(self) -> bool:
        """Whether something times each `next()`, so that none may pass the fill loop by."""
        return self._stats.observer is not None or torch_private.profiler_running()

    def record_deferred(self, since: float, cost_before_s: float, untimed_s: float) -> None:
        """What was loaded inside the loop's `next` since then counts as its wait."""
        stats, passed_s = self._stats, perf_counter() - since
        stats.cost.fetch_s += min(untimed_s, passed_s)
        stats.wait_s += min(stats.cost.busy_s - cost_before_s, passed_s)

    def record_mode(self, name: str, auto: bool) -> None:
        self._stats.mode, self._stats.auto = name, auto

    def record_path(self, path: ReadPath) -> None:
        self._stats.planned_path = path

    def record_workers(self, count: int) -> None:
        self._stats.workers = count

    def record_decision(self, decision: Decision, workers: int) -> None:
        self._stats.decisions.append(decision)
        self._stats.workers = workers

    def record_in_flight(self, size: int) -> None:
        self._stats.peak_bytes_in_flight = max(self._stats.peak_bytes_in_flight, size)

    def begin_epoch(self, samples: int | None) -> None:
        self._epoch_samples = samples

    def add(self, cost: Cost, epoch: int, span: Span | None = None) -> None:
        self._stats.cost.add(cost)
        if span is not None:
            self._stats.spans.append(span)
        imitations.failed.update(cost.failed_imitations)
        for text in cost.log_lines:
            self._log_once(text)
        if epoch != self._epoch:
            self._epoch, self._seen, self._failed = epoch, 0, set()
        self._seen += cost.samples
        if not cost.skipped:
            return
        for skipped in cost.skipped:
            self._failed.add(skipped.position)
            self._stats.record_skipped(skipped)
        failed, last = len(self._failed), cost.skipped[-1]
        enough = min(_CONVINCING_FAILURES, (self._epoch_samples or 1 << 62) / 2)
        if failed > max(self._seen / 2, enough):
            raise RuntimeError(
                f"most samples fail ({failed} of the last {self._seen}), which is too many for "
                f'on_error="skip". The latest was index {describe(last.key)}: {last.error}'
            )


class WaitTimer:
    """Records in `Stats` how long the loop has run since `began`, and has waited."""

    def __init__(self, stats: Stats, began: float) -> None:
        self._stats, self._began = stats, began
        self._asked_at = self._last = perf_counter()
        self._checkup_due = 0.0
        stats.wait_s += self._last - began
        stats.loop_s += self._last - began
        stats.first_batch_s = None

    def asked(self) -> None:
        if self._stats.observer is not None:
            self._stats.observer.asked()
        self._asked_at = perf_counter()

    def answered(self) -> None:
        stats, start, end = self._stats, self._asked_at, perf_counter()
        stats.wait_s += end - start
        stats.loop_s += end - self._last
        self._last = end
        if end - start > _NOTED_WAIT_S:
            stats.spans.append(Span(TRAINER, start, end))
        if stats.observer is not None:
            stats.observer.answered()
        if end > self._checkup_due:
            self._checkup_due = end + _CHECKUP_INTERVAL_S
            if stats.first_batch_s is None:
                stats.first_batch_s = end - self._began
            stats.checkup()
