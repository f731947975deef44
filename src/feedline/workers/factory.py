"""The engine's way to workers: it chooses a kind of pool, and starts one."""

from __future__ import annotations

import multiprocessing
from typing import Any

from feedline.fetch.recipe import Recipe
from feedline.stats import Stats
from feedline.system import thread_pools
from feedline.transport.arena import Arena
from feedline.workers.deaths import Recovery
from feedline.workers.local.forking import Forker
from feedline.workers.local.pool import LocalPool
from feedline.workers.local.processes import Processes
from feedline.workers.local.spawning import CleanProcesses, Spawner
from feedline.workers.pool import Pool


class PoolFactory:
    """Starts one loader's pools, and keeps between them what makes the next one start quickly."""

    def __init__(self, stats: Stats) -> None:
        #: The shared memory that batches arrive in.
        self.arena = Arena()
        self._recovery = Recovery(stats)
        #: The processes of ended pools, whose last workers were left to exit.
        self._exiting: list[Processes] = []
        self._clean: CleanProcesses | None = None  # They live while some loader refers to them.
        self._spare_actors: set[Any] = set()  # Ray ends an actor when its handle is dropped.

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

            spares = self._spare_actors if more_pools else None
            return RayPool(recipe, count, self._recovery, self.arena, spares)
        self._reap()
        context = context or multiprocessing.get_context()
        starter: Forker | Spawner
        if context.get_start_method() == "fork":
            starter = Forker(context, recipe)
            if elastic:
                thread_pools.find_libraries()
        else:
            starter = Spawner(context, recipe, more_pools)
            self._clean = starter.clean
        processes = Processes(starter, shared_queue=any_worker)
        recovery = self._recovery if elastic else None
        count = min(count, recovery.most_workers) if recovery else count
        try:
            for _ in range(count):
                processes.add(count)
            if elastic and isinstance(starter, Forker):
                starter.freeze()
        except BaseException:
            processes.close()
            raise
        return LocalPool(processes, self.arena, recipe, recovery, self._exiting.append)

    def _reap(self) -> None:
        while self._exiting:
            self._exiting.pop().close()

    def close(self) -> None:
        """Free all that ended pools have left. Further pools can still be started."""
        self._reap()
        self._clean = None
        self._spare_actors.clear()
        self.arena.trim(everything=True)
