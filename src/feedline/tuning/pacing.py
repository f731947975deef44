"""How work is cut into tasks, and how much of it is in flight."""

from __future__ import annotations

import math
from dataclasses import dataclass

from feedline.batch.collate import LARGE_BYTES
from feedline.batch.result import Cost

# A message costs about 0.2 ms on each side; these keep that to a few percent.
TASK_S = 0.01
_PART_S = 0.01
_TASK_BYTES = 2 << 20
_MOST_BATCHES_PER_TASK = 1024
# Batches beyond the few that keep the workers busy only smooth out slow samples.
_SMOOTHING_BYTES = 256 << 20
_PART_BYTES = 4 << 20


@dataclass
class Estimate:
    """What one batch takes. All zero until the first news."""

    seconds: float = 0
    bytes: float = 0
    samples: float = 0

    @property
    def known(self) -> bool:
        return self.samples > 0

    def update(self, cost: Cost) -> None:
        if cost.batches and cost.samples:
            seconds = (cost.fetch_s + cost.collate_s) / cost.batches
            self.seconds = (self.seconds + seconds) / 2 if self.known else seconds
            # Quick to rise, since too low a guess overruns the memory limit.
            self.bytes = max(cost.bytes / cost.batches, 0.9 * self.bytes)
            self.samples = cost.samples / cost.batches


def batches_per_task(batch: Estimate, threads: int) -> int:
    if not batch.known:
        return 1
    if threads > 1:
        return math.ceil(threads / batch.samples)
    if batch.bytes >= 2 * LARGE_BYTES:
        return 1
    most = min(TASK_S / max(batch.seconds, 1e-9), _TASK_BYTES / max(batch.bytes, 1))
    return max(1, min(int(most), _MOST_BATCHES_PER_TASK))


def near_the_end(each: int, left: int, workers: int) -> int:
    """Smaller tasks for an epoch's last batches, so that all workers finish together."""
    return max(1, min(each, max(each // 8, left // (2 * workers))))


def parts_per_batch(batch: Estimate, workers: int, tuning: bool) -> int:
    if not batch.known:
        # Small parts tell the tuner early, and leave something for the workers that it adds.
        return 8 * workers if tuning else workers
    useful = max(batch.seconds / _PART_S, batch.bytes / _PART_BYTES)
    return max(1, min(workers, int(batch.samples), int(useful)))


def tasks_in_flight(batch: Estimate, workers: int, parts: int) -> int:
    """Seeded mode's depth, in tasks of whole batches."""
    needed = workers + 1 if parts == 1 else max(2, math.ceil(1.5 * workers / parts))
    return max(needed, min(2 * workers + 2, int(_SMOOTHING_BYTES / max(batch.bytes, 1))))
