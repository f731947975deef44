"""What loading a map dataset and a stream have in common: collation, and where outcomes go."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.batch.collate import Allocate, Collator, to_tensors
from feedline.batch.result import Cost, Failure, Raw
from feedline.batch.task import Task, describe
from feedline.fetch.recipe import Recipe

# The cells of `Fetcher.cells`. In a worker they are shared, so that the trainer can name the
# sample after a crash, and can ask the worker to stop.
BATCH, ROW, STOP = range(3)
NO_ROW = -1


class Stopped(BaseException):
    """The trainer wants no more from this task."""


class Sink:
    """Collects a task's outcomes, in order."""

    def __init__(self) -> None:
        self.outcomes: list[Any] = []

    def add(self, outcome: Any) -> bool:
        """Returns whether to go on with the task."""
        self.outcomes.append(outcome)
        return True


class Fetcher:
    """Turns tasks into outcomes: a batch or a `Failure` each. A worker's batch may be `Raw`."""

    #: Whether batches can be made in pieces, by several workers.
    divisible = False

    def __init__(self, in_worker: bool) -> None:
        self.in_worker = in_worker
        self.allocate: Allocate = np.empty
        self.cells: Any = [0, NO_ROW, 0]
        self.cost = Cost()
        self.collator = Collator(tensors=not in_worker)
        #: What the trainer needs to know besides each outcome, if anything.
        self.notes: list[Any] = []

    def load_task(self, task: Task, sink: Sink) -> None:
        raise NotImplementedError

    def count_into(self, cost: Cost) -> None:
        """Add to this cost from now on."""
        self.cost = cost

    def allocate_with(self, allocate: Allocate) -> None:
        """Take batches' memory from this function from now on."""
        self.allocate = allocate

    def show_progress_in(self, cells: Any) -> None:
        """Keep the numbers of the current batch and row in these cells, which others can read."""
        self.cells = cells

    def take_notes(self) -> list[Any]:
        notes, self.notes = self.notes, []
        return notes

    def close(self) -> None:
        pass


class RecipeFetcher(Fetcher):
    """A fetcher that has started, and so has a recipe. It collates for its subclasses."""

    def __init__(self, recipe: Recipe, worker_id: int | None) -> None:
        super().__init__(in_worker=worker_id is not None)
        self.recipe, self.worker_id = recipe, worker_id
        self.default_collation = recipe.collates_by_default
        self.batch_transform: Callable[[Any], Any] | None = None

    def follow(self, task: Task) -> bool:
        """Bring the dataset to the task's epoch. Returns whether it may have changed."""
        return self.recipe.replayer.follow(task.epoch_calls) if self.in_worker else True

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
