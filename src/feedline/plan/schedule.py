"""A loader's seed and epoch, and how far the present epoch has got."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Cursor:
    """A place in an epoch. The iterator advances it; `plan.checkpoint` saves and restores it."""

    epoch: int
    #: The sampler's items that all ranks together had consumed before this iterator.
    start: int = 0
    #: How many items each further batch stands for.
    step: int = 1
    delivered: int = 0
    #: How many batches this iterator delivers in all, once that is known.
    total: int | None = None
    #: Whether `start` may be the very end. Only trying tells, for an iterable without a length.
    maybe_finished: bool = False
    #: Matching mode: the generators' states as the sampler first ran, and the workers' seed.
    draws: Any = None
    base_seed: int | None = None
    #: Matching mode: the `epoch` attributes of the sampler and the dataset.
    told: list[int | None] = field(default_factory=list)
    #: A sampler's own state after so many delivered batches, and the position reached.
    marks: dict[int, Any] = field(default_factory=dict)
    #: Numbers for the sampler's first items, which show whether a replay gives the same order.
    opening: list[int] = field(default_factory=list)
    #: With `in_order=False`: the numbers of delivered batches that follow the first gap.
    ahead: set[int] = field(default_factory=set)
    #: A stream's replicas, each as its delivered batches and its own state, and who is next.
    replicas: list[Any] = field(default_factory=list)
    turn: int = 0

    @property
    def finished(self) -> bool:
        return self.total is not None and self.delivered >= self.total


class Schedule:
    """Shared by a loader and its sampler, so that it survives a framework's rebuilding."""

    def __init__(self) -> None:
        #: None in matching mode, and until a seed has been drawn.
        self.seed: int | None = None
        #: Whether a framework has seen to it that all ranks have the same one.
        self.seed_is_common = False
        #: What the next `iter()` runs.
        self.epoch = 0
        #: The epoch whose order the sampler gives when something else iterates over it.
        self.sampler_epoch = 0
        #: Where the next `iter()` takes up, after `load_state_dict`.
        self.pending: Cursor | None = None
        #: The latest iterator's.
        self.cursor: Cursor | None = None
        #: The epoch that `loader.epochs()` is in, which no call may contradict.
        self.fixed: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cursor": None, "fixed": None}  # Those are of a live iterator.

    def set_epoch(self, epoch: int) -> None:
        epoch = operator.index(epoch)
        if epoch < 0:
            raise ValueError(f"an epoch cannot be negative, got {epoch}")
        if self.fixed is not None:
            check_fixed_epoch(epoch, self.fixed)
            return
        if self.pending is not None and self.pending.epoch != epoch:
            self.pending = None
        # Lightning names the epoch just after `iter()`, which must not lose the place in it.
        if self.cursor is not None and (self.cursor.epoch != epoch or self.cursor.delivered):
            self.cursor = None
        self.epoch = self.sampler_epoch = epoch

    def upcoming(self) -> Cursor:
        return self.pending or Cursor(self.epoch)

    def enter(self, cursor: Cursor) -> None:
        self.cursor, self.pending, self.epoch = cursor, None, cursor.epoch + 1


def check_fixed_epoch(given: object, fixed: int) -> None:
    if given != fixed:
        raise ValueError(
            f"set_epoch({given}) was called while loader.epochs() is in epoch {fixed}, whose "
            "loading has begun. Remove the call, or loop with `for batch in loader`."
        )
