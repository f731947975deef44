"""What loading a map dataset and a stream have in common: collation, and where outcomes go."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from feedline.batch.collate import Allocate, Collator, default_collate_is_stock, to_tensors
from feedline.batch.result import Cost, Failure, Raw
from feedline.batch.task import Task, describe
from feedline.fetch.recipe import Recipe
from feedline.randomness.seeder import Seeder
from feedline.sources.containers import epoch_listeners

# The cells of `Fetcher.held`. In a worker they are shared, so that the trainer can name the
# sample after a crash, and can ask the worker to stop.
BATCH, ROW, STOP = range(3)
NO_ROW = -1


class Stopped(BaseException):
    """The trainer wants no more from this task."""


class Sink:
    """Collects a run's outcomes, in order."""

    def __init__(self) -> None:
        self.outcomes: list[Any] = []
        #: How many outcomes have left for good, and are no longer in the list.
        self.sent = 0
        #: While set, outcomes may leave only when it returns true.
        self.check: Callable[[], bool] | None = None

    def add(self, outcome: Any) -> bool:
        """Returns whether to go on with the run."""
        self.outcomes.append(outcome)
        return True

    def settle(self, verdict: Callable[[], bool]) -> bool:
        """End `check`, and drop the outcomes that have not left unless the verdict is true."""
        passed = verdict()
        if not passed:
            self.outcomes.clear()
        self.check = None
        return passed


class Fetcher:
    """An outcome is a batch or a `Failure`. In a worker, a batch may be `Raw`."""

    #: Whether batches can be made in pieces, by several workers.
    divisible = False
    #: Whether no user code runs and nothing is drawn.
    pure = False

    def __init__(self, recipe: Recipe, in_worker: bool) -> None:
        self.recipe, self.in_worker = recipe, in_worker
        self.default_collation = (
            recipe.batched and recipe.collate_fn is default_collate and default_collate_is_stock()
        )
        self.batch_transform: Callable[[Any], Any] | None = None
        self.allocate: Allocate = np.empty
        self.held: Any = [0, NO_ROW, 0]
        self.cost = Cost()
        self.seeder: Seeder | None = None
        self.epoch: int | None = None
        self._told = 0
        self.collator = Collator(tensors=not in_worker)

    def load_task(self, run: Task, sink: Sink) -> None:
        raise NotImplementedError

    def begin(self, run: Task) -> bool:
        """Get ready for the run's epoch. Returns whether the dataset may have changed."""
        self.epoch = run.epoch
        missed, self._told = run.told[self._told :], len(run.told)
        for epoch in missed if self.in_worker else ():
            for dataset in epoch_listeners(self.recipe.dataset):
                dataset.set_epoch(epoch)
        return bool(missed)

    def collate(self, samples: Any, keys: Any) -> Any:
        collator = self.collator
        collator.keys, collator.allocate = keys, self.allocate
        try:
            if self.default_collation and type(samples) is list:
                batch = collator.collate(samples)
                if self.in_worker or self.batch_transform:
                    return self.finish(batch)
                return batch
            batch = self.recipe.collate_fn(samples)
            return self._transformed(batch) if self.batch_transform else batch
        except Exception as error:
            return self.collation_failure(error, keys)
        finally:
            # A `default_collate` inside `__getitem__` has no place in the batch's memory.
            collator.keys, collator.allocate = (), np.empty

    def finish(self, raw: Any) -> Any:
        if self.batch_transform:
            return self._transformed(to_tensors(raw))
        return Raw(raw) if self.in_worker else to_tensors(raw)

    def _transformed(self, batch: Any) -> Any:
        assert self.batch_transform is not None
        if (result := self.batch_transform(batch)) is None:
            raise TypeError("batch_transform returned None, but must return the batch")
        return result

    def collation_failure(self, error: Exception, keys: Any) -> Failure:
        return Failure(error, f"collating the indices {describe(keys)}")

    def close(self) -> None:
        pass
