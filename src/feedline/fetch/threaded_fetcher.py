"""Loads a map dataset's samples in threads, for `threads=N`."""

from __future__ import annotations

import functools
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any

import numpy as np

from feedline.batch.result import Failure
from feedline.batch.task import Task, describe
from feedline.fetch.fetcher import Sink
from feedline.fetch.map_fetcher import MapFetcher
from feedline.fetch.recipe import Recipe
from feedline.protocol import reader
from feedline.randomness.seeder import seed_rng_only

_SHARED_GENERATOR = (
    "the dataset drew from a generator that all threads share (torch's, NumPy's, that of `random` "
    "or its own), which cannot be deterministic with threads above 1. Draw from feedline.rng() "
    "instead, or use threads=1 and more workers."
)


class ThreadedFetcher(MapFetcher):
    """Fetches a whole run at once, then collates it, so that a collation's draws stand apart."""

    def __init__(self, recipe: Recipe, in_worker: bool) -> None:
        super().__init__(recipe, in_worker)
        self._threads = ThreadPoolExecutor(recipe.threads, "feedline-fetch")

    def _seed_sample(self, position: int, key: Any) -> None:
        assert self.seeder is not None
        seed_rng_only(self.seeder.sample_key(position, key))

    def _fetch(self, keys: list[Any], row: int, first: int) -> Any:
        self._seed_sample(first + row * self._run.stride, keys[row])
        if self._getitems:
            return self.recipe.dataset.__getitems__(keys[row])
        return self._read(self.recipe.dataset.__getitem__, keys, row, first)

    def load_task(self, run: Task, sink: Sink) -> None:
        batches = [
            keys.tolist() if self._source and type(keys) is np.ndarray else keys
            for keys in self.prepare(run)
        ]
        seeder, cost = self.seeder, self.cost
        assert seeder is not None
        start = perf_counter()
        seeder.mark()
        whole = self._getitems or not self.recipe.batched
        calls = [[keys] if whole else list(keys) for keys in batches]
        fetch = functools.partial(reader.call, self.batch_transform, self._fetch)
        pending = [
            [self._threads.submit(fetch, keys, row, first) for row in range(len(keys))]
            for keys, first in zip(calls, run.positions, strict=True)
        ]
        wait([future for futures in pending for future in futures])
        drew = not seeder.untouched()
        fetched = perf_counter()
        cost.fetch_s += fetched - start
        self._seeding = seeder if self.recipe.seeded else None
        for keys, called, futures, self._position in zip(
            batches, calls, pending, run.positions, strict=True
        ):
            cost.batches += 1
            cost.samples += len(keys) if self.recipe.batched else 1
            if drew:
                sink.add(Failure(RuntimeError(_SHARED_GENERATOR), "loading in threads", True))
            else:
                sink.add(self._outcome(keys, called, futures, whole))
        seeder.end_run()
        cost.collate_s += perf_counter() - fetched

    def _outcome(
        self, keys: Any, called: list[Any], futures: list[Future[Any]], whole: bool
    ) -> Any:
        for key, future in zip(called, futures, strict=True):
            if error := future.exception():
                return Failure(error, f"loading index {describe(key)}", fetching=True)
        samples = [future.result() for future in futures]
        self._seed_batch(keys, "collate")
        return self.collate(samples[0] if whole else samples, keys)

    def close(self) -> None:
        self._threads.shutdown(wait=not self.in_worker, cancel_futures=True)
