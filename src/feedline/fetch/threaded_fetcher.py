"""Loads a map dataset's samples in threads, for `threads=N`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.batch.collate import concatenate, map_columns
from feedline.batch.result import Failure
from feedline.batch.task import describe
from feedline.fetch.fast_paths import FastPaths
from feedline.fetch.fetcher import Sink
from feedline.fetch.map_fetcher import MapFetcher
from feedline.fetch.recipe import Recipe
from feedline.protocol import BatchContext, Indices, active_loader
from feedline.randomness.generators import Generators, global_handles, handles_of
from feedline.randomness.sample_rng import seeding_new_generators
from feedline.randomness.seeder import SEARCHES_AFTER_TASKS, Seeder
from feedline.system import out_of_processes

_SHARED_GENERATOR = (
    "the dataset drew from a generator that all threads share (torch's, NumPy's, that of `random` "
    "or its own), which cannot be deterministic with threads above 1. Draw from feedline.rng() "
    "instead, or use threads=1 and more workers."
)
# A thread reads as many of a source's rows at once as take about this long.
_PART_S = 0.001


class _PartContext(BatchContext):
    """For some rows of a batch, in a thread. It seeds only the thread's own generators."""

    def __init__(self, seeder: Seeder, positions: Indices, indices: Indices) -> None:
        self._seeder, self._positions, self._indices = seeder, positions, indices

    def rows(self, count: int) -> Iterator[int]:
        for row, place in enumerate(
            zip(self._positions.tolist(), self._indices.tolist(), strict=True)
        ):
            self._seeder.seed_sample_in_thread(self._seeder.sample_seed(*place))
            yield row

    def seeds(self) -> NDArray[np.uint64] | None:
        return self._seeder.sample_seeds(self._positions, self._indices)


class ThreadedFetcher(MapFetcher):
    """Fetches a whole task at once, then collates it, so that a collation's draws stand apart."""

    def __init__(self, recipe: Recipe, worker_id: int | None, fast_paths: FastPaths | None) -> None:
        super().__init__(recipe, worker_id, fast_paths)
        self._threads = ThreadPoolExecutor(recipe.threads, "feedline-fetch")
        self._row_s, self._tasks, self._has_drawn = math.inf, 0, False

    def _seed_sample(self, position: int, key: Any) -> None:
        seeder = self.recipe.seeder
        seeder.seed_sample_in_thread(seeder.sample_seed(position, key))

    def _submit(self, read: Any, *arguments: Any) -> Future[Any]:
        try:
            return self._threads.submit(active_loader.call, self.batch_transform, read, *arguments)
        except RuntimeError as error:
            if "can't start new thread" not in str(error):
                raise
            refused: Future[Any] = Future()
            refused.set_exception(RuntimeError(out_of_processes("a thread for threads=")))
            return refused

    def _fetch(self, keys: list[Any], row: int, first: int) -> Any:
        self._seed_sample(first + row * self._task.stride, keys[row])
        if self.fast_paths.getitems:
            return self.recipe.dataset.__getitems__(keys[row])
        return self._read(self.recipe.dataset.__getitem__, keys, row, first)

    def _read_part(self, indices: Indices, rows: slice, first: int) -> Any:
        assert self._read_batch is not None
        start, indices = perf_counter(), indices[rows]
        positions = first + (rows.start + np.arange(len(indices))) * self._task.stride
        raw = self._read_batch(indices, _PartContext(self.recipe.seeder, positions, indices))
        # The least, since a thread may also have waited for the others.
        self._row_s = min(self._row_s, (perf_counter() - start) / len(indices))
        return raw

    def _read_whole(self, batches: Any, positions: Any) -> list[Any]:
        """Each raw batch from the source's `read_batch`, or None if that cannot give it."""
        pending = []
        for keys, first in zip(batches, positions, strict=True):
            starts, size = range(0), 1
            if self._read_batch is not None and type(keys) is np.ndarray:
                size = max(int(_PART_S / self._row_s), -(-len(keys) // self.recipe.threads))
                starts = range(0, len(keys), size)
            parts = (slice(start, start + size) for start in starts)
            pending.append([self._submit(self._read_part, keys, p, first) for p in parts])
        wait([future for futures in pending for future in futures])
        return list(map(_joined, pending))

    def _load_batches(self, batches: Any, sink: Sink) -> None:
        seeding_new_generators(lambda: self._load_in_threads(batches, sink))

    def _load_in_threads(self, batches: Any, sink: Sink) -> None:
        task, seeder, start = self._task, self.recipe.seeder, perf_counter()
        own = handles_of(found.generator for found in seeder.search.found)
        generators = Generators(global_handles() + own)
        before = generators.fingerprint()
        raws = self._read_whole(batches, task.positions)
        batches = [
            k.tolist() if self.fast_paths.source and type(k) is np.ndarray else k for k in batches
        ]
        whole = self.fast_paths.getitems or not self.recipe.batched
        calls = [[keys] if whole else list(keys) for keys in batches]
        pending = [
            [self._submit(self._fetch, keys, row, first) for row in range(len(keys))]
            if raw is None
            else []
            for keys, first, raw in zip(calls, task.positions, raws, strict=True)
        ]
        wait([future for futures in pending for future in futures])
        self._tasks += 1
        if self._tasks in SEARCHES_AFTER_TASKS and seeder.new_generator():
            self._has_drawn = True  # A sample has made it, and later ones will share it.
        drew = self._has_drawn or generators.fingerprint() != before
        fetched, cost = perf_counter(), self.cost
        cost.fetch_s += fetched - start
        collate_before_s = cost.collate_s

        def collate_all() -> None:
            for keys, called, futures, raw, self._position in zip(
                batches, calls, pending, raws, task.positions, strict=True
            ):
                cost.batches += 1
                cost.samples += len(keys) if self.recipe.batched else 1
                if drew:
                    sink.add(Failure(RuntimeError(_SHARED_GENERATOR), "loading in threads", True))
                elif raw is not None:
                    sink.add(self._unless_badly_seeded(self._finish_raw(raw, keys)))
                else:
                    sink.add(self._unless_badly_seeded(self._outcome(keys, called, futures, whole)))

        seeder.loading(collate_all)
        cost.collate_s = collate_before_s + perf_counter() - fetched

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


def _joined(parts: list[Future[Any]]) -> Any:
    """None if a part was declined or failed. Sample by sample, an error then finds its index."""
    if not parts or any(part.exception() or part.result() is None for part in parts):
        return None
    with contextlib.suppress(ValueError):
        raws = [part.result() for part in parts]
        return raws[0] if len(raws) == 1 else map_columns(raws, concatenate)
    return None
