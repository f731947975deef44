"""A map dataset in the training process, loaded as a seeded worker would."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
import torch

from feedline.batch.result import Cost
from feedline.batch.task import Task
from feedline.engine.feed import Feed
from feedline.engine.tally import Tally
from feedline.fetch.fetcher import Sink
from feedline.fetch.map_fetcher import MapFetcher
from feedline.plan.orders import Order
from feedline.randomness.sample import current
from feedline.system import thread_pools
from feedline.tuning import pacing

_MOST_BATCHES_AHEAD = 64
_FIELDS_COMPARED = 8  # A longer list is most likely one of samples.
_IMMUTABLE = (str, bytes, int, float, type(None))


@contextlib.contextmanager
def as_a_worker(own_generators: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """Seeded loading, which must leave the trainer's generators and threads as they were."""
    sample = current.key, current.generator  # An outer loader's, if this one runs inside it.
    try:
        with own_generators, thread_pools.as_in_seeded_worker():
            yield
    finally:
        current.key, current.generator = sample


def _addresses(value: Any, found: set[int]) -> set[int]:
    """Add where a batch's mutable parts are."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        found.add(value.data_ptr() or id(value))
    elif isinstance(value, np.ndarray):
        found.add(value.ctypes.data)
    elif isinstance(value, (list, tuple, dict, Mapping)):
        if value and not isinstance(value, tuple):
            found.add(id(value))
        for item in (
            value[:_FIELDS_COMPARED] if isinstance(value, (list, tuple)) else value.values()
        ):
            if type(item) not in _IMMUTABLE:
                _addresses(item, found)
    elif not isinstance(value, _IMMUTABLE):
        found.add(id(value))
        for item in getattr(value, "__dict__", {}).values():
            if isinstance(item, (torch.Tensor, np.ndarray)):
                _addresses(item, found)
    return found


def _overlap(batches: list[Any]) -> bool:
    addresses = [address for batch in batches for address in _addresses(batch, set())]
    return len(set(addresses)) < len(addresses)


class _TimedSink(Sink):
    def __init__(self) -> None:
        super().__init__()
        self._deadline = perf_counter() + 2 * pacing.TASK_S

    def add(self, outcome: Any) -> bool:
        self.outcomes.append(outcome)
        return perf_counter() < self._deadline


@dataclass
class Habits:
    """What earlier epochs showed, which spares a short one from finding it out again."""

    estimate: pacing.Estimate = field(default_factory=pacing.Estimate)
    unseeded: bool = False


class SeededLocalFeed(Feed):
    """Loads a few milliseconds' worth at a time, since swapping the generators has a price."""

    def __init__(self, fetcher: MapFetcher, order: Order, tally: Tally, habits: Habits) -> None:
        self._fetcher, self._order, self._tally = fetcher, order, tally
        self._habits, self._estimate = habits, habits.estimate
        self._rest: Task | None = None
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

    def _load(self, run: Task) -> list[Any]:
        fetcher, sink = self._fetcher, _TimedSink()
        fetcher.cost = Cost()
        fetcher.enter(run)
        seeder = fetcher.seeder
        assert seeder is not None
        if seeder.needed is None and self._habits.unseeded:
            seeder.needed = False
        guard = as_a_worker(seeder.generators.preserved())
        with guard if fetcher.recipe.seeded else contextlib.nullcontext():
            fetcher.load_task(run, sink)
        self._habits.unseeded = seeder.needed is False
        return sink.outcomes
