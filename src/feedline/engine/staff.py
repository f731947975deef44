"""A session's workers: which pool they are in, how many start, and the line to them."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from feedline.devices.stages import Stage
from feedline.engine.line import Line
from feedline.engine.resources import Resources
from feedline.engine.tally import Tally
from feedline.fetch.recipe import Recipe
from feedline.options import Options
from feedline.reporting.sizes import parse_bytes
from feedline.tuning.monitor import default_memory_limit
from feedline.workers.pool import Pool


class Staff:
    def __init__(
        self,
        loader: DataLoader[Any],
        options: Options,
        resources: Resources,
        tally: Tally,
        stage: Stage | None,
    ) -> None:
        self._options, self._resources, self._tally, self._stage = options, resources, tally, stage
        self._count, self._timeout_s = int(loader.num_workers), loader.timeout
        self._context = loader.multiprocessing_context
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._in_order, self._persistent = loader.in_order, loader.persistent_workers
        #: None until workers are hired.
        self.line: Line | None = None
        #: For `Task.told`.
        self.told: tuple[int, ...] = ()

    def hire(self, recipe: Recipe, blind_batches: int) -> Line:
        """The line to the workers, who start now unless they are running."""
        if self.line is None:
            tuned = self._options.auto and not self._is_stream
            monitor = self._resources.monitor if tuned else None
            pool = self._new_pool(recipe, monitor.tuning.workers if monitor else self._count)
            if self._options.memory_limit is None:
                limit = default_memory_limit()
            else:
                limit, blind_batches = parse_bytes(self._options.memory_limit, "memory_limit"), 1
            self.line = Line(
                pool, self._tally, limit, blind_batches, self._timeout_s, monitor, self._stage
            )
        if self.line.monitor is not None and not self.line.in_flight:
            self.line.monitor.restart()  # The time between epochs is no step.
        return self.line

    def replace(self, recipe: Recipe) -> None:
        """Swap idle workers for new ones. What they have loaded stays valid."""
        assert self.line is not None
        monitor = self.line.monitor
        self.line.pool.end()
        self.told = ()
        self.line.pool = self._new_pool(recipe, monitor.tuning.workers if monitor else self._count)

    def _new_pool(self, recipe: Recipe, count: int) -> Pool:
        return self._resources.pools.start_pool(
            recipe,
            count,
            context=self._context,
            cluster=self._options.cluster,
            any_worker=not self._is_stream and (recipe.seeded or not self._in_order),
            elastic=recipe.seeded and not self._is_stream,
            more_pools=not self._persistent,
        )

    def dismiss(self) -> None:
        """Let the workers go, without waiting for them."""
        if self.line is not None:
            self.line.pool.dismiss()

    def close(self, completed: bool) -> None:
        if self.line is not None:
            self.line.pool.end()
            for inbox in self.line.inboxes.values():
                inbox.clear()
            self._resources.arena.trim(everything=not completed)
