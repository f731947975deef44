"""A map dataset in the training process, where nothing has to be seeded."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from feedline.batch.result import Cost, Deferred
from feedline.engine.feed import Feed
from feedline.engine.tally import Tally
from feedline.fetch.map_fetcher import MapFetcher
from feedline.plan.orders import Order
from feedline.system import torch_private
from feedline.transport import codec
from feedline.tuning import pacing

_LONGEST_RUN = 128
# Timing each batch that is quicker than this would slow it by several percent.
_TIMED_BATCH_S = 30e-6
# Reading larger batches together saves less than copying them apart costs.
_TINY_BATCH_BYTES = 8 << 10


def _bytes_in(batch: Any) -> int:
    if isinstance(batch, (dict, list)):
        return sum(map(_bytes_in, batch.values() if isinstance(batch, dict) else batch))
    return getattr(batch, "nbytes", 0)


class LazyFeed(Feed):
    """Loads each batch when the loop asks for it, under the trainer's generators.

    Where the order is fixed, quick batches are handed over a run at a time as `Deferred`, so that
    the loop's `next` calls the fetcher directly.
    """

    def __init__(self, fetcher: MapFetcher, order: Order, tally: Tally) -> None:
        self._fetcher, self._order, self._tally = fetcher, order, tally
        self._batch_s = self._latest_s = math.inf
        self._together: bool | None = None
        # Straight into the stats, unless skipped samples have to be counted.
        fetcher.cost = Cost() if fetcher.recipe.skip_errors else tally.stats.cost
        #: When batches were last deferred, the cost until then, and how many are not timed.
        self._deferred: tuple[float, float, int] | None = None

    def _run_length(self) -> int:
        order = self._order
        watched = self._tally.stats.observer is not None or torch_private.profiler_running()
        if not order.is_fixed or watched or self._fetcher.recipe.skip_errors:
            return 1
        quiet = order.runs_out_after - order.taken
        return max(1, min(int(pacing.TASK_S / self._batch_s), _LONGEST_RUN, quiet))

    def fill(self, ready: deque[Any]) -> None:
        order, fetcher = self._order, self._fetcher
        if self._deferred is not None:
            self._count_deferred(*self._deferred)
        runs_out = order.taken >= order.runs_out_after
        run = order.take(self._run_length())
        if runs_out:
            order.run_out()
        if run is None:
            return
        batches, cost = fetcher.prepare(run), fetcher.cost
        start = perf_counter()
        ready.append(fetcher.load(batches[0], run.positions[0]))
        end = perf_counter()
        # The quicker of two, since the first batch of a run often finds the caches cold.
        self._batch_s, self._latest_s = min(end - start, self._latest_s) + 1e-9, end - start
        if fetcher.recipe.skip_errors:
            fetcher.cost = Cost()
            self._tally.add(cost, run.epoch)
        if rest := len(batches) - 1:
            untimed = fetcher.pure and self._batch_s < _TIMED_BATCH_S
            outcomes = self._read_together(batches[1:], ready[-1]) if untimed else None
            if outcomes is None:
                load = fetcher.load_untimed if untimed else fetcher.load
                outcomes = map(load, batches[1:], run.positions[1:])
            else:
                untimed = False
            ready.extend([Deferred(outcomes)] * rest)
            self._deferred = (end, cost.busy_s, rest * untimed)

    def _read_together(self, batches: Any, example: Any) -> Iterator[Any] | None:
        """Tiny batches in one read. Matching mode must see what the loop edits in between."""
        if self._together is None:
            self._together = self._fetcher.recipe.seeded and _bytes_in(example) < _TINY_BATCH_BYTES
        if not self._together or type(batches) is not np.ndarray:
            return None
        cost, start = self._fetcher.cost, perf_counter()
        try:
            raw = self._fetcher.read_raw(batches.reshape(-1))
            packed = codec.pack_joined(raw, len(batches))
        except Exception:  # One by one, an error finds its batch.
            self._together = False
            return None
        cost.batches += len(batches)
        cost.samples += batches.size
        cost.fetch_s += perf_counter() - start
        return codec.unpack(packed)

    def _count_deferred(self, since: float, cost_before_s: float, untimed: int) -> None:
        self._deferred, stats = None, self._tally.stats
        stats.cost.fetch_s += min(untimed * self._batch_s, perf_counter() - since)
        stats.wait_s += min(stats.cost.busy_s - cost_before_s, perf_counter() - since)
