"""The engine's way to workers: it chooses a kind of pool, and starts one."""

from __future__ import annotations

import multiprocessing
from typing import Any

from feedline.fetch.recipe import Recipe
from feedline.stats import Stats
from feedline.transport.arena import Arena
from feedline.workers.deaths import Recovery
from feedline.workers.local.pool import LocalPool
from feedline.workers.local.processes import Processes
from feedline.workers.pool import Pool


class PoolFactory:
    """Starts one loader's pools, and keeps between them what makes the next one start quickly."""

    def __init__(self, stats: Stats) -> None:
        #: The shared memory that batches arrive in.
        self.arena = Arena()
        self._recovery = Recovery(stats)
        self._idle_processes: list[Processes] = []
        self._idle_actors: set[Any] = set()  # Ray ends an actor when its handle is dropped.

    def start_pool(
        self,
        recipe: Recipe,
        count: int,
        *,
        context: Any = None,
        cluster: str | None = None,
        any_worker: bool = False,
        elastic: bool = False,
        more_pools: bool = True,
    ) -> Pool:
        """Start `count` workers with the recipe as it is now. The caller must `end` the pool.

        context: the loader's `multiprocessing_context`.
        any_worker: whether tasks will name no worker, and go to the first that is free.
        elastic: whether workers may be added later, and dead ones replaced. That is right only if
            a task gives the same batches wherever it runs. A cluster's pool is always elastic.
        more_pools: whether each epoch will start a pool, so that preparing the next one pays.
        """
        if cluster:
            from feedline.workers.ray.pool import RayPool

            return RayPool(recipe, count, self._recovery, self.arena, self._idle_actors)
        processes = self._processes_for(context or multiprocessing.get_context())
        recovery = self._recovery if elastic else None
        idle = self._idle_processes
        return LocalPool(processes, idle, self.arena, recipe, count, any_worker, recovery)

    def _processes_for(self, context: Any) -> Processes:
        while self._idle_processes:
            idle = self._idle_processes.pop()
            if not idle.forks and idle.context.get_start_method() == context.get_start_method():
                return idle
            idle.close()
        return Processes(context)

    def close(self) -> None:
        """Free all that ended pools have left. Further pools can still be started."""
        while self._idle_processes:
            self._idle_processes.pop().close()
        self._idle_actors.clear()
        self.arena.trim(everything=True)
