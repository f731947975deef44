"""The engine's way to workers: it chooses a kind of pool, and starts one."""

from __future__ import annotations

import functools
import multiprocessing
import pickle
from typing import Any

from feedline.fetch.recipe import Recipe
from feedline.reporting.display import logger
from feedline.stats import Stats
from feedline.system import thread_pools
from feedline.transport.arena import Arena
from feedline.transport.as_forked import Snapshot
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
        self._forks_fail = False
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
        starter = self._starter(recipe, context, more_pools)
        if elastic and isinstance(starter, Forker):
            thread_pools.find_libraries()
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

    def _starter(self, recipe: Recipe, context: Any, more_pools: bool) -> Forker | Spawner:
        usual = context or multiprocessing.get_context()
        if usual.get_start_method() != "fork":
            return self._keeping_clean(Spawner(usual, recipe, more_pools))
        if context is not None:
            return Forker(context, recipe, successor=None)
        if self._forks_fail:
            return self._instead_of_forks(recipe, more_pools)
        snapshot = Snapshot(recipe.seeder.search)
        return Forker(
            usual, recipe, functools.partial(self._stop_forking, recipe, snapshot, more_pools)
        )

    def _keeping_clean(self, spawner: Spawner) -> Spawner:
        self._clean = spawner.clean
        return spawner

    def _instead_of_forks(self, recipe: Recipe, more_pools: bool) -> Spawner:
        context = multiprocessing.get_context("spawn")
        return self._keeping_clean(Spawner(context, recipe, more_pools, replaces_forks=True))

    def _stop_forking(
        self, recipe: Recipe, snapshot: Snapshot, more_pools: bool, fault: str
    ) -> Spawner:
        try:
            spawner = snapshot.within(lambda: self._instead_of_forks(recipe, more_pools))
        except pickle.PicklingError as error:
            raise RuntimeError(
                f"DataLoader: {fault}. Clean processes would avoid that, but we {error}"
            ) from error
        if not self._forks_fail:
            logger.warning(
                "Feedline: %s, so this loader's workers start as clean processes.", fault
            )
        self._forks_fail = True
        return spawner

    def _reap(self) -> None:
        while self._exiting:
            self._exiting.pop().close()

    def close(self) -> None:
        """Free all that ended pools have left. Further pools can still be started."""
        self._reap()
        self._clean = None
        self._spare_actors.clear()
        self.arena.trim(everything=True)
