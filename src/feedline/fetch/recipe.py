"""What a fetcher is made from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from feedline.batch.collate import is_default_collation
from feedline.plan import user_state
from feedline.plan.set_epoch.target import SetEpochReplayer
from feedline.randomness.seeder import Seeder


@dataclass(frozen=True)
class Recipe:
    """Everything that is fixed while a set of workers lives. Each of them gets a copy."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    batch_size: int | None  # Only streams need it; a map dataset's batches come from the plan.
    batched: bool
    drop_last: bool
    seeder: Seeder
    replayer: SetEpochReplayer
    #: The first epoch that they serve.
    epoch: int
    #: By worker, the dataset's own states to go on from.
    worker_states: Mapping[int, Any]
    #: Whether a worker sends those states with each batch of a map dataset.
    reports_state: bool = False
    threads: int = 1
    skip_errors: bool = False
    #: Whether the trainer finishes `protocol.Scaled` columns.
    scales_late: bool = False

    @property
    def shares_state(self) -> bool:
        """Whether the dataset has memory in common with its copies, such as a shared tensor."""
        return self.seeder.search.shares_state

    @property
    def has_stateful_stream(self) -> bool:
        is_stream = isinstance(self.dataset, IterableDataset)
        return is_stream and bool(user_state.stateful_parts(self.dataset))

    @property
    def collates_by_default(self) -> bool:
        return self.batched and is_default_collation(self.collate_fn)
