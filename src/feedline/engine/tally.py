"""Enters what loading cost into the stats, and stops a run in which most samples fail."""

from __future__ import annotations

from feedline.batch.result import Cost
from feedline.batch.task import describe
from feedline.stats import Stats

# Fewer failures than this may be one bad folder at the start of an unshuffled epoch.
_CONVINCING_FAILURES = 1000


class Tally:
    def __init__(self, stats: Stats) -> None:
        self.stats = stats
        self.epoch_samples: int | None = None
        self._epoch = -1
        self._seen = 0
        self._failed: set[int] = set()

    def add(self, cost: Cost, epoch: int) -> None:
        self.stats.cost.add(cost)
        if epoch != self._epoch:
            self._epoch, self._seen, self._failed = epoch, 0, set()
        self._seen += cost.samples
        if not cost.skipped:
            return
        for skipped in cost.skipped:
            self._failed.add(skipped.position)
            self.stats.note_skipped(skipped)
        failed, last = len(self._failed), cost.skipped[-1]
        enough = min(_CONVINCING_FAILURES, (self.epoch_samples or 1 << 62) / 2)
        if failed > max(self._seen / 2, enough):
            raise RuntimeError(
                f"most samples fail ({failed} of the last {self._seen}), which is too many for "
                f'on_error="skip". The latest was index {describe(last.key)}: {last.error}'
            )
