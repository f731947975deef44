"""What a fetcher is made from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """Everything that is fixed while a set of workers lives."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    batch_size: int | None  # Only streams need it; a map dataset's batches come from the plan.
    batched: bool
    drop_last: bool
    seeded: bool
    #: Seeded mode's seed, or the base seed that matching mode drew.
    seed: int
    epoch: int
    threads: int = 1
    skip_errors: bool = False
    #: For workers, `twin_salts` as it was before any `worker_init_fn`.
    twins: Mapping[int, int] | None = None
    #: Whether the trainer finishes `protocol.Scaled` columns.
    scales_late: bool = False
