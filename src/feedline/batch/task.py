"""The unit of work: some batches of one epoch, as the sampler's keys."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Task(NamedTuple):
    """Some batches of one epoch. `StreamOrder` says what a stream's keys and positions are."""

    #: The epoch's number as far as randomness goes. See `Start.random_epoch`.
    epoch: int
    #: Each batch's number in the epoch, counted from where this iterator started.
    numbers: range
    #: For each batch, what the sampler gave. An array has a row for each.
    keys: Any
    #: The position of each batch's first sample in the epoch's global order.
    positions: Sequence[int]
    #: The distance between the positions of a batch's samples.
    stride: int = 1
    #: The keys that may replace a bad sample. A `range` means that the sampler gives all of these.
    substitutes: Sequence[Any] | None = None
    #: The calls to the dataset's `set_epoch` since the workers got their copies. All of them, since
    #: a worker may have missed an epoch, and the calls may build on each other.
    epoch_calls: tuple[Any, ...] = ()

    def cut(self, part: slice) -> Task:
        return Task(
            self.epoch, self.numbers[part], self.keys[part], self.positions[part], *self[4:]
        )

    def part(self, rows: slice) -> Task:
        """Some rows of this task's only batch."""
        keys = self.keys[:, rows] if type(self.keys) is np.ndarray else [self.keys[0][rows]]
        return self._replace(keys=keys, positions=[self.positions[0] + rows.start * self.stride])


_short = reprlib.Repr()
_short.maxlist = _short.maxtuple = 16
_short.maxstring = _short.maxother = 200


def describe(key: Any) -> str:
    """A key, or a batch of them, for a message."""
    if type(key) is int:
        return str(key)
    return _short.repr(key.tolist() if isinstance(key, (np.ndarray, np.integer)) else key)


def name_sample(keys: Any, row: int, batched: bool) -> str:
    """Words for a batch's sample, or for the whole batch if `row` is negative."""
    if not batched:
        return f"index {describe(keys)}"
    if row < 0 or not hasattr(keys, "__getitem__"):
        return f"the indices {describe(keys)}"
    return f"index {describe(keys[row])}"
