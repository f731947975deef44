"""What `loader.stats` costs where it matters most: tiny samples, loaded in the training process.

Stats cannot be switched off, and 2% is less than the noise between two runs. So one contender keeps
the books for each batch ten more times, and a tenth of the extra time is what they cost.
"""

import functools
import time
from time import perf_counter

import feedline
from benchmarks.harness import Race, Target, epoch_contents
from benchmarks.workloads.engine import Pairs
from feedline.stats import Stats

ROWS, REPEATS = 200_000, 10


class Bookkeeper:
    """Does, so many times for each batch, what the iterator and the fetcher do for the stats."""

    def __init__(self, dataset, batch_size, repeats):
        self.loader = feedline.DataLoader(dataset, batch_size, shuffle=True)
        self.repeats, self.last, self.checkup_due = range(repeats), 0.0, float("inf")

    def __iter__(self):
        stats = Stats()
        for batch in self.loader:
            for _ in self.repeats:
                if stats.observer is not None:
                    stats.observer.asked()
                asked = perf_counter()
                cost = stats.cost
                cost.batches += 1
                start = perf_counter()
                fetched = perf_counter()
                cost.samples += 1
                cost.fetch_s += fetched - start
                cost.collate_s += perf_counter() - fetched
                end = perf_counter()
                stats.wait_s += end - asked
                stats.loop_s += end - self.last
                self.last = end
                if end - asked > 1 or stats.observer is not None or end > self.checkup_due:
                    stats.checkup()
                stats.batches += 1
            yield batch


def cpu_throughput(loader):
    start = time.process_time()
    for _ in loader:
        pass
    return ROWS / (time.process_time() - start)


def tiny(batch_size):
    build = functools.partial(Bookkeeper, Pairs(ROWS), batch_size)
    contenders = {
        "feedline": functools.partial(build, 0),
        f"feedline, books kept {REPEATS} more times": functools.partial(build, REPEATS),
    }
    plain, burdened = contenders
    target = Target(burdened, round(1 / (1 + REPEATS * 0.02), 3), (plain,))
    return Race(contenders, [target], cpu_throughput, epoch_contents)


WORKLOADS = {f"tiny_{size}": functools.partial(tiny, size) for size in (32, 128)}
