"""What a worker does with a recipe before its first task."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable

import numpy as np
import torch

from feedline.batch.result import Failure
from feedline.batch.task import Task
from feedline.fetch.fetcher import Fetcher, Sink
from feedline.fetch.make import make_fetcher
from feedline.fetch.recipe import Recipe
from feedline.randomness.generators import mix
from feedline.system import thread_pools, torch_private


def _seed_torch(seed: int) -> None:
    # `manual_seed` formats the whole stack for each kind of device: 7 ms, after a fork.
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", sys.maxsize), 0
    torch.manual_seed(seed)
    sys.tracebacklimit = limit


def _start_as_torch_does(recipe: Recipe, worker_id: int, num_workers: int) -> None:
    base_seed = mix(recipe.seed, recipe.epoch) >> 2 if recipe.seeded else recipe.seed
    seed = base_seed + worker_id
    thread_pools.limit_in_worker(recipe.seeded)
    random.seed(seed)
    _seed_torch(seed)
    np.random.seed(torch_private.numpy_worker_seed(base_seed, worker_id))
    torch_private.set_worker_info(worker_id, num_workers, seed, recipe.dataset)


class _Failed(Fetcher):
    """Answers every task with the error that kept the worker from starting."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(Recipe(None, list, None, None, False, False, False, 0, 0), in_worker=True)
        self._failure = failure

    def load_task(self, task: Task, sink: Sink) -> None:
        for _ in task.numbers:
            sink.add(self._failure)


def start_fetcher(get_recipe: Callable[[], Recipe], worker_id: int, num_workers: int) -> Fetcher:
    """A worker's fetcher. If it cannot start, one that answers every task with the error."""
    step = "unpickling the dataset"
    try:
        recipe = get_recipe()
        _start_as_torch_does(recipe, worker_id, num_workers)
        step = "running worker_init_fn"
        if recipe.worker_init_fn is not None:
            recipe.worker_init_fn(worker_id)
        step = "examining the dataset"
        fetcher = make_fetcher(recipe, worker_id)
    except Exception as error:
        fetcher = _Failed(Failure(error, step, fetching=True))
    fetcher.collator.serve_default_collate()
    return fetcher
