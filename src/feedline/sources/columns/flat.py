"""A column that lies in its files as a plain array."""

import bisect
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices
from feedline.sources.columns.files import BoxReader, MultiFileColumn, Places
from feedline.sources.columns.runs import Shape, is_one_run

# A field of labels costs less to hold in each process than to read for each batch.
_HELD_ROW_BYTES = 64
_HELD_COLUMN_BYTES = 4 << 20


class FlatColumn(MultiFileColumn):
    """Each of the reader's files holds its rows one after another, from its offset on."""

    def __init__(
        self,
        name: str,
        reader: BoxReader,
        offsets: Sequence[int],
        lengths: Sequence[int],
        shape: Shape,
    ) -> None:
        super().__init__(name, lengths, shape, reader.dtype)
        self._reader, self._strides = reader, reader.strides
        # Where each file would have the column's row 0.
        self._origins = np.array(offsets, np.int64) - self._starts * self._strides[0]
        small = self.length * self.row_bytes <= _HELD_COLUMN_BYTES
        self._holds = small and self.row_bytes <= _HELD_ROW_BYTES
        self._held: NDArray[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_held": None}

    def _places(self, rows: Indices, starts: Indices) -> Places:
        """`starts` are the boxes' offsets in the whole column."""
        if len(self._origins) == 1:
            return None, starts + self._origins
        file_numbers = self._ends.searchsorted(rows, "right")
        return file_numbers, starts + self._origins.take(file_numbers)

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        self._reader.read(self._places(corners[:, 0], corners.dot(self._strides)), size, out)

    def prefetch_boxes(self, corners: Indices, size: Shape) -> None:
        if self._held is None:
            self._reader.prefetch(self._places(corners[:, 0], corners.dot(self._strides)), size)

    def read_rows(self, indices: Indices, out: NDArray[Any]) -> None:
        reader = self._reader
        if not self._holds:
            reader.read(self._places(indices, indices * self._strides[0]), (1, *self.shape), out)
            return
        if self._held is None:
            held = np.empty((self.length, *self.shape), self.dtype)
            for start, end in zip(self._starts[:, None], self._ends.tolist(), strict=True):
                part = held[start.item() : end]
                reader.read(self._places(start, start * self._strides[0]), part.shape, part)
            self._held = held
        self._held.take(indices, 0, out, "clip")
        # What we hold stays right, but the user should still learn that a file has changed.
        reader.storage.check(reader.files[bisect.bisect_right(self._ends.data, indices.item(0))])

    def row(self, index: Any) -> Any:
        return self.box([index, *[0] * len(self.shape)], (1, *self.shape))[0]

    def box(self, corner: list[int], size: Shape) -> NDArray[Any]:
        reader = self._reader
        out = np.empty(size, reader.dtype)
        if not out.size or not is_one_run(size, self._strides, out.itemsize):
            return super().box(corner, size)
        file_number = bisect.bisect_right(self._ends.data, corner[0])
        offset = self._origins.item(file_number) + sum(map(operator.mul, corner, self._strides))
        reader.storage.read_range(reader.files[file_number], offset, out.reshape(-1).view(np.uint8))
        return out.astype(self.dtype, copy=False)
