"""Columns whose rows lie in one file after another."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices
from feedline.sources.column import Column
from feedline.sources.data_files import FileSet, LazyFile
from feedline.sources.runs import Shape, c_strides, is_one_run, split_into_runs

# A field of labels costs less to hold in each process than to read for each batch.
_HELD_ROW_BYTES = 64
_HELD_COLUMN_BYTES = 4 << 20


class MultiFileColumn(Column):
    def __init__(
        self, name: str, lengths: Sequence[int], shape: Shape, dtype: np.dtype[Any]
    ) -> None:
        super().__init__(name, sum(lengths), shape, dtype)
        self._stored_dtype = dtype
        self._lengths = np.array(lengths, np.int64)
        self._ends = self._lengths.cumsum()
        self._starts = self._ends - self._lengths

    def file_ends(self) -> Indices:
        return self._ends

    def _locate(self, rows: Indices) -> tuple[Indices, Indices]:
        """Each row's file, and its number there."""
        owners = self._ends.searchsorted(rows, "right")
        return owners, rows - self._starts.take(owners)

    def _read_stored(
        self,
        files: FileSet,
        owners: Indices | None,
        starts: Indices,
        size: Shape,
        strides: Shape,
        out: NDArray[Any],
    ) -> None:
        """Read uncompressed boxes that begin at these offsets in their files."""
        stored = out if self._stored_dtype == self.dtype else np.empty_like(out, self._stored_dtype)
        offsets, runs = split_into_runs(starts, size, strides, stored)
        if owners is None or len(files.files) == 1:
            owners = None
        elif len(offsets) > len(starts):
            owners = owners.repeat(len(offsets) // len(starts))
        files.read_runs(owners, offsets, runs)
        if stored is not out:
            out[...] = stored


class FlatColumn(MultiFileColumn):
    """Each file holds its rows as a plain array at an offset: in C order, or with `strides`."""

    def __init__(
        self,
        name: str,
        files: Sequence[LazyFile],
        offsets: Sequence[int],
        lengths: Sequence[int],
        shape: Shape,
        dtype: np.dtype[Any],
        strides: Shape | None = None,
    ) -> None:
        super().__init__(name, lengths, shape, dtype)
        self._files = FileSet(files)
        self._strides = strides or c_strides((1, *shape), dtype.itemsize)
        # Where each file would have the column's row 0.
        self._origins = np.array(offsets, np.int64) - self._starts * self._strides[0]
        small = self.length * self.row_bytes <= _HELD_COLUMN_BYTES
        self._holds = small and self.row_bytes <= _HELD_ROW_BYTES
        self._held: NDArray[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_held": None}

    def read_rows(self, indices: Indices, out: NDArray[Any]) -> None:
        if not self._holds:
            self._read(indices, indices * self._strides[0], (1, *self.shape), out)
            return
        if self._held is None:
            self._held = self._read_everything()
        self._held.take(indices, 0, out, "clip")
        # What we hold stays right, but the user should still learn that a file has changed.
        self._files.check(int(self._ends.searchsorted(indices.item(0), "right")))

    def _read_everything(self) -> NDArray[Any]:
        everything = np.empty((self.length, *self.shape), self.dtype)
        for start, end in zip(self._starts[:, None], self._ends.tolist(), strict=True):
            part = everything[start.item() : end]
            self._read(start, start * self._strides[0], part.shape, part)
        return everything

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        self._read(corners[:, 0], corners.dot(self._strides), size, out)

    def row(self, index: Any) -> Any:
        return self.box([index, *[0] * len(self.shape)], (1, *self.shape))[0]

    def box(self, corner: list[int], size: Shape) -> NDArray[Any]:
        out = np.empty(size, self._stored_dtype)
        if not out.size or not is_one_run(size, self._strides, out.itemsize):
            return super().box(corner, size)
        owner = bisect.bisect_right(self._ends.data, corner[0])
        offset = self._origins.item(owner) + sum(map(operator.mul, corner, self._strides))
        self._files.read_one(owner, offset, out.reshape(-1).view(np.uint8))
        return out.astype(self.dtype, copy=False)

    def _read(self, rows: Indices, starts: Indices, size: Shape, out: NDArray[Any]) -> None:
        owners = None if len(self._origins) == 1 else self._ends.searchsorted(rows, "right")
        starts += self._origins if owners is None else self._origins.take(owners)
        self._read_stored(self._files, owners, starts, size, self._strides, out)
