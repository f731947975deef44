"""Numbers the windows of some sequences, with memory for each sequence but not for each window."""

import bisect
import math

import numpy as np

from feedline.protocol import Indices
from feedline.sources.columns.runs import Shape


class WindowGrid:
    """A sequence has a row in the source and an extent along each axis that is cut.

    A place is a window's row, and then its start along each of those axes. Where windows run
    `across_rows`, a sequence's row is where it begins, and a place's row is where the window does.
    """

    def __init__(
        self, rows: Indices, extents: Indices, length: Shape, stride: Shape, across_rows: bool
    ) -> None:
        self.rows, self._extents, self._length = rows, extents, length
        self._stride, self._across_rows = stride, across_rows
        self._steps = np.maximum((extents - length) // stride + 1, 0)
        if math.prod(self._steps.max(axis=0, initial=0).tolist()) * len(rows) >= 1 << 63:
            raise ValueError("there are too many windows to number; pass a larger stride")
        self._set_counts(self._steps.prod(axis=1))

    def _set_counts(self, counts: Indices) -> None:
        self._ends = counts.cumsum()
        self._firsts = self._ends - counts
        self.count = int(counts.sum())

    def ration(self, count: int | None) -> None:
        """Give each sequence `count` numbers, or as many as tile it. `places` then needs draws."""
        tiles = (self._extents // self._length).prod(axis=1)
        self._set_counts(tiles if count is None else (tiles > 0) * count)

    def places(self, indices: Indices, draws: Indices | None = None) -> Indices:
        """`draws` are large random numbers, which choose among each sequence's windows."""
        single = len(self.rows) == 1
        sequences = 0 if single else self._ends.searchsorted(indices, "right")
        places = np.empty((len(indices), 1 + len(self._stride)), np.int64)
        if draws is not None:
            within = draws % self._steps[sequences].prod(axis=-1)
        else:
            within = indices if single else indices - self._firsts.take(sequences)
        for axis in range(len(self._stride) - 1, 0, -1):
            within, step = np.divmod(within, self._steps[sequences, axis])
            places[:, 1 + axis] = step * self._stride[axis]
        starts = within if self._stride[0] == 1 else within * self._stride[0]
        if self._across_rows:
            places[:, 0] = places[:, 1] = starts + self.rows[sequences]
        else:
            places[:, 0], places[:, 1] = self.rows[sequences], starts
        return places

    def place(self, index: int, draw: int | None) -> list[int]:
        """One of `places`, which NumPy would take ten times as long to find."""
        sequence = bisect.bisect_right(self._ends.data, index)
        steps = self._steps[sequence].tolist()
        within = index - self._firsts.item(sequence) if draw is None else draw % math.prod(steps)
        place = [self.rows.item(sequence), *steps]
        for axis in reversed(range(len(steps))):
            within, step = divmod(within, steps[axis])
            place[1 + axis] = step * self._stride[axis]
        if self._across_rows:
            place[0] = place[1] = place[0] + place[1]
        return place

    def block_ends(self, row_ends: Indices) -> Indices:
        """Where blocks of windows end, given where the source's blocks of rows do."""
        if not self._across_rows:
            blocks = row_ends.searchsorted(self.rows, "right")
            ends = self._ends[np.flatnonzero(np.diff(blocks, append=-1))]
        else:
            sequences = self.rows.searchsorted(row_ends, "right") - 1
            steps = np.maximum(self._steps[sequences, 0], 1)
            passed = np.minimum(-(-(row_ends - self.rows[sequences]) // self._stride[0]), steps)
            counts = (self._ends - self._firsts)[sequences]
            ends = self._firsts[sequences] + (counts * (passed / steps)).round().astype(np.int64)
        return np.unique(np.append(ends[ends > 0], self.count))
