"""Loading on the caller's own thread."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any

import numpy as np
import torch

from feedline import thread_pools
from feedline.engine.feed import Feed
from feedline.engine.tally import Tally
from feedline.fetch.fetcher import Fetcher, Sink
from feedline.fetch.map_fetcher import MapFetcher
from feedline.fetch.stream_fetcher import End, Start, StreamFetcher
from feedline.fetch.work import Cost, Run
from feedline.plan.orders import Order
from feedline.plan.sampler_draws import Draws
from feedline.plan.schedule import Cursor
from feedline.sample_rng import current
from feedline.tuning import pacing

_PREPARED_BATCHES = 512
_MOST_BATCHES_AHEAD = 64
_FIELDS_COMPARED = 8  # A longer list is most likely one of samples.
_IMMUTABLE = (str, bytes, int, float, type(None))
# Reading a batch for longer than this is worth a message to a worker and back.
WORTH_A_WORKER_S = 500e-6
_TRIAL_S = 0.05


@contextlib.contextmanager
def _as_a_worker(fetcher: Fetcher) -> Iterator[None]:
    """Seeded loading, which must leave the trainer's generators and threads as they were."""
    assert fetcher.seeder is not None
    sample = current.key, current.generator  # An outer loader's, if this one runs inside it.
    try:
        with fetcher.seeder.generators.preserved(), thread_pools.as_in_seeded_worker():
            yield
    finally:
        current.key, current.generator = sample


class LazyFeed(Feed):
    """Loads each batch when the loop asks for it, under the trainer's generators."""

    def __init__(self, fetcher: MapFetcher, order: Order, tally: Tally) -> None:
        self._fetcher, self._order, self._tally = fetcher, order, tally
        self._prepared: deque[Any] = deque()
        self._pulls = 0
        # Straight into the stats, unless skipped samples have to be counted.
        fetcher.cost = Cost() if fetcher.recipe.skip_errors else tally.stats.cost

    def _prepare(self, count: int) -> None:
        run = self._order.take(count)
        if run is not None:
            self._prepared.extend(zip(self._fetcher.prepare(run), run.positions, strict=True))

    def fill(self, ready: deque[Any]) -> None:
        order, fetcher = self._order, self._fetcher
        if not self._prepared:
            self._prepare(_PREPARED_BATCHES if order.is_fixed else 1)
        self._pulls += 1
        if self._pulls > order.runs_out_after:
            order.run_out()
        if self._prepared:
            ready.append(fetcher.load(*self._prepared.popleft()))
            if fetcher.recipe.skip_errors:
                cost, fetcher.cost = fetcher.cost, Cost()
                self._tally.add(cost, order.cursor.epoch)


class TrialFeed(LazyFeed):
    """A pure source under "auto": read here for as long as that is faster than workers."""

    def __init__(
        self, fetcher: MapFetcher, order: Order, tally: Tally, hire: Callable[[float], Feed]
    ) -> None:
        super().__init__(fetcher, order, tally)
        self._hire = hire
        self._workers: Feed | None = None
        self._when_loaded: Callable[[], object] | None = None
        self._count, self._spent_s, self._loaded = 1, 0.0, 0

    def when_loaded(self, action: Callable[[], object]) -> None:
        self._when_loaded = action

    def fill(self, ready: deque[Any]) -> None:
        if not self._prepared and self._workers is None:
            self._decide()
        if self._workers is not None:
            self._workers.fill(ready)
            return
        start = perf_counter()
        super().fill(ready)
        self._spent_s += perf_counter() - start
        self._loaded += 1

    def _decide(self) -> None:
        batch_s = self._spent_s / max(1, self._loaded)
        total = self._order.cursor.total
        left_s = batch_s * (total - self._order.taken) if total else _TRIAL_S * 2
        if self._spent_s > _TRIAL_S:
            if batch_s > WORTH_A_WORKER_S and left_s > _TRIAL_S and self._loaded > 1:
                self._workers = self._hire(batch_s)
                if self._when_loaded is not None:
                    self._workers.when_loaded(self._when_loaded)
                self._workers.start()
                return
            if self._loaded > 1:
                self._spent_s, self._loaded = 0.0, 0
        self._count = (
            min(4 * self._count, _PREPARED_BATCHES, int(pacing.TASK_S / batch_s) + 1)
            if batch_s
            else 1
        )
        self._prepare(self._count)

    def abandon(self) -> None:
        if self._workers is not None:
            self._workers.abandon()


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

    def _load(self, run: Run) -> list[Any]:
        fetcher, sink = self._fetcher, _TimedSink()
        fetcher.cost = Cost()
        fetcher.enter(run)
        with _as_a_worker(fetcher) if fetcher.recipe.seeded else contextlib.nullcontext():
            fetcher.load_run(run, sink)
        return sink.outcomes


class LocalStreamFeed(Feed):
    def __init__(
        self, fetcher: StreamFetcher, cursor: Cursor, draws: Draws | None, tally: Tally
    ) -> None:
        self._fetcher, self._cursor, self._draws = fetcher, cursor, draws
        fetcher.cost = tally.stats.cost
        cursor.replicas = cursor.replicas or [(0, None)]
        self._first = True
        fetcher.enter(Run(cursor.epoch, range(0), (), ()))

    def open(self) -> None:
        with self._draws.starting() if self._draws else _as_a_worker(self._fetcher):
            self._fetcher.open(Start(*self._cursor.replicas[0]))

    def fill(self, ready: deque[Any]) -> None:
        fetcher, cursor, draws = self._fetcher, self._cursor, self._draws
        if draws is not None and not (self._first or draws.private):
            outcome = fetcher.load()
        else:
            self._first = False
            with draws.pulling() if draws else _as_a_worker(fetcher):
                outcome = fetcher.load()
        state = fetcher.notes.pop().state
        if outcome is End:
            cursor.total = cursor.delivered
            return
        ready.append(outcome)
        batches, earlier = cursor.replicas[0]
        cursor.replicas[0] = (batches + 1, state or earlier)
