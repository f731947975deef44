"""Columns whose rows lie in one file after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices
from feedline.sources.column import Column
from feedline.sources.data_files import FileSet, LazyFile
from feedline.sources.runs import Shape, c_strides, split_into_runs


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

    def read_rows(self, indices: Indices, out: NDArray[Any]) -> None:
        self._read(indices, indices * self._strides[0], (1, *self.shape), out)

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        self._read(corners[:, 0], corners.dot(self._strides), size, out)

    def _read(self, rows: Indices, starts: Indices, size: Shape, out: NDArray[Any]) -> None:
        owners = None if len(self._origins) == 1 else self._ends.searchsorted(rows, "right")
        starts += self._origins if owners is None else self._origins.take(owners)
        self._read_stored(self._files, owners, starts, size, self._strides, out)
