"""Loading on the caller's own thread."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any

import numpy as np
import torch

from feedline import thread_pools, torch_private
from feedline.engine.feed import Feed
from feedline.engine.tally import Tally
from feedline.fetch.fetcher import Sink
from feedline.fetch.map_fetcher import MapFetcher
from feedline.fetch.stream_fetcher import End, Start, StreamFetcher
from feedline.fetch.work import Cost, Deferred, Run
from feedline.plan.orders import Order
from feedline.plan.sampler_draws import Draws
from feedline.plan.schedule import Cursor
from feedline.sample_rng import current
from feedline.transport import codec
from feedline.tuning import pacing

_LONGEST_RUN = 128
# Timing each batch that is quicker than this would slow it by several percent.
_TIMED_BATCH_S = 30e-6
# Reading larger batches together saves less than copying them apart costs.
_TINY_BATCH_BYTES = 8 << 10
_MOST_BATCHES_AHEAD = 64
_FIELDS_COMPARED = 8  # A longer list is most likely one of samples.
_IMMUTABLE = (str, bytes, int, float, type(None))


@contextlib.contextmanager
def _as_a_worker(own_generators: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """Seeded loading, which must leave the trainer's generators and threads as they were."""
    sample = current.key, current.generator  # An outer loader's, if this one runs inside it.
    try:
        with own_generators, thread_pools.as_in_seeded_worker():
            yield
    finally:
        current.key, current.generator = sample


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


def _addresses(value: Any) -> Iterator[int]:
    """Where a batch's mutable parts are."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        yield value.data_ptr() or id(value)
    elif isinstance(value, np.ndarray):
        yield value.ctypes.data
    elif isinstance(value, (list, tuple, Mapping)):
        if value and not isinstance(value, tuple):
            yield id(value)
        items = list(value.values()) if isinstance(value, Mapping) else value[:_FIELDS_COMPARED]
        yield from itertools.chain.from_iterable(map(_addresses, items))
    elif not isinstance(value, _IMMUTABLE):
        yield id(value)
        yield from _addresses(
            tuple(
                v
                for v in getattr(value, "__dict__", {}).values()
                if isinstance(v, (torch.Tensor, np.ndarray))
            )
        )


def _overlap(batches: list[Any]) -> bool:
    addresses = [address for batch in batches for address in set(_addresses(batch))]
    return len(set(addresses)) < len(addresses)


class _TimedSink(Sink):
    def __init__(self) -> None:
        super().__init__()
        self._deadline = perf_counter() + 2 * pacing.TASK_S

    def add(self, outcome: Any) -> bool:
        self.outcomes.append(outcome)
        return perf_counter() < self._deadline


class SeededLocalFeed(Feed):
    """Loads a few milliseconds' worth at a time, since swapping the generators has a price."""

    def __init__(self, fetcher: MapFetcher, order: Order, tally: Tally) -> None:
        self._fetcher, self._order, self._tally = fetcher, order, tally
        self._estimate = pacing.Estimate()
        self._rest: Run | None = None
        self._several = fetcher.recipe.seeded
        self._pulls = 0

    def fill(self, ready: deque[Any]) -> None:
        fetcher, order, threads = self._fetcher, self._order, self._fetcher.recipe.threads
        count = 1
        if self._several:
            count = min(pacing.batches_per_task(self._estimate, threads), _MOST_BATCHES_AHEAD)
        run = self._rest or order.take(count)
        self._pulls += 1
        if self._pulls > order.runs_out_after:
            order.run_out()
        if run is None:
            return
        outcomes = self._load(run.cut(slice(count)))
        if len(outcomes) > 1 and not fetcher.divisible and _overlap(outcomes):
            self._several = False  # The user's code fills the same buffer for each batch.
            outcomes = self._load(run.cut(slice(1)))
        done = len(outcomes)
        self._rest = run.cut(slice(done, None)) if done < len(run.numbers) else None
        ready.extend(outcomes)
        self._estimate.update(fetcher.cost)
        self._tally.add(fetcher.cost, run.epoch)

    @property
    def between_runs(self) -> bool:
        return self._rest is None

    def _load(self, run: Run) -> list[Any]:
        fetcher, sink = self._fetcher, _TimedSink()
        fetcher.cost = Cost()
        fetcher.enter(run)
        assert fetcher.seeder is not None
        guard = _as_a_worker(fetcher.seeder.generators.preserved())
        with guard if fetcher.recipe.seeded else contextlib.nullcontext():
            fetcher.load_run(run, sink)
        return sink.outcomes


class LocalStreamFeed(Feed):
    def __init__(self, fetcher: StreamFetcher, cursor: Cursor, draws: Draws, tally: Tally) -> None:
        self._fetcher, self._cursor, self._draws = fetcher, cursor, draws
        fetcher.cost = tally.stats.cost
        cursor.replicas = cursor.replicas or [(0, None)]
        self._first = True
        fetcher.enter(Run(cursor.epoch, range(0), (), ()))

    def _under(self, draws: Any) -> Any:
        return _as_a_worker(draws) if self._fetcher.recipe.seeded else draws

    def open(self) -> None:
        with self._under(self._draws.starting()):
            self._fetcher.open(Start(*self._cursor.replicas[0]))

    def fill(self, ready: deque[Any]) -> None:
        fetcher, cursor = self._fetcher, self._cursor
        if self._first or self._draws.private:
            self._first = False
            with self._under(self._draws.pulling()):
                outcome = fetcher.load()
        else:
            outcome = fetcher.load()
        state = fetcher.notes.pop().state
        if outcome is End:
            cursor.total = cursor.delivered
            return
        ready.append(outcome)
        batches, earlier = cursor.replicas[0]
        cursor.replicas[0] = (batches + 1, state or earlier)
