"""Makes a fetcher, and in a worker does all that comes before its first task."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from feedline.batch.result import Failure
from feedline.batch.task import Task
from feedline.fetch.fast_paths import FastPaths
from feedline.fetch.fetcher import Fetcher, RecipeFetcher, Sink
from feedline.fetch.map_fetcher import MapFetcher
from feedline.fetch.recipe import Recipe
from feedline.fetch.stream_fetcher import StreamFetcher
from feedline.fetch.threaded_fetcher import ThreadedFetcher
from feedline.plan import user_state
from feedline.system import thread_pools, torch_private


def make_fetcher(
    recipe: Recipe,
    worker_id: int | None = None,
    fast_paths: FastPaths | None = None,
    info_reads: set[str] | None = None,
) -> RecipeFetcher:
    if isinstance(recipe.dataset, IterableDataset):
        return StreamFetcher(recipe, worker_id, {"id"} if info_reads is None else info_reads)
    return (ThreadedFetcher if recipe.threads > 1 else MapFetcher)(recipe, worker_id, fast_paths)


def _seed_torch(seed: int) -> None:
    # `manual_seed` formats the whole stack for each kind of device: 7 ms, after a fork.
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", sys.maxsize), 0
    torch.manual_seed(seed)
    sys.tracebacklimit = limit


def _start_as_torch_does(recipe: Recipe, worker_id: int, num_workers: int) -> set[str]:
    """Returns a set that collects the fields of `get_worker_info()` that tell workers apart."""
    seeder, info_reads = recipe.seeder, set[str]()
    base_seed = seeder.base_seed(recipe.epoch)
    seed = base_seed + worker_id

    def on_read(name: str, value: Any) -> Any:
        if name == "seed":
            return seeder.seed_in_worker_info(value)
        info_reads.add(name)
        return value

    thread_pools.limit_in_worker()
    random.seed(seed)
    _seed_torch(seed)
    np.random.seed(torch_private.numpy_worker_seed(base_seed, worker_id))
    torch_private.set_worker_info(worker_id, num_workers, seed, recipe.dataset, on_read)
    init = recipe.worker_init_fn
    seeder.start_worker(seed, init and functools.partial(init, worker_id))
    return info_reads


class _Failed(Fetcher):
    """Answers every task with the error that kept the worker from starting."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(in_worker=True)
        self._failure = failure

    def load_task(self, task: Task, sink: Sink) -> None:
        for _ in task.numbers:
            sink.add(self._failure)


def start_fetcher(get_recipe: Callable[[], Recipe], worker_id: int, num_workers: int) -> Fetcher:
    """A worker's fetcher. If it cannot start, one that answers every task with the error."""
    fetcher: Fetcher
    step = "unpickling the dataset"
    try:
        recipe = get_recipe()
        step = "running worker_init_fn"
        info_reads = _start_as_torch_does(recipe, worker_id, num_workers)
        step = "restoring the dataset's state"
        if states := recipe.worker_states.get(worker_id):
            for part, state in zip(user_state.stateful_parts(recipe.dataset), states, strict=False):
                user_state.put_as_it_was(part, state)
            recipe.replayer.repeat_last_calls()  # Such a state may hold the epoch before.
        step = "examining the dataset"
        fetcher = make_fetcher(recipe, worker_id, info_reads=info_reads)
    except Exception as error:
        fetcher = _Failed(Failure(error, step, fetching=True))
    fetcher.collator.serve_default_collate()
    return fetcher
