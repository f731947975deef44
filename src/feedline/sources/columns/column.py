"""A column is one field of all samples: an array with a row per sample, wherever it is stored."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import BatchContext, Indices
from feedline.sources.columns.runs import Shape


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in this machine's byte order, which is the only one that torch takes."""
    return np.dtype(dtype.newbyteorder("=").str) if dtype.kind in "biufc" else dtype


def is_tensor_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.char not in "gG"


class Blocks(NamedTuple):
    """Stretches of rows that are decoded together."""

    ends: Indices
    #: What one takes in the cache, and what the cache holds.
    size: int
    cache_size: int


class Column:
    """One field of a dataset. Subclasses implement `read_boxes`, and other reads to be faster.

    A box is a rectangular slice, given by its first index on each axis, the corner, and its size.
    """

    #: Whether it holds data, which `Windows` can cut, and not a fact about each sample.
    has_data = True

    def __init__(self, name: str, length: int, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.name = name
        self.length = length
        #: Of one row; of the first, if they differ.
        self.shape = shape
        self.dtype = native(dtype)
        self.row_bytes = math.prod(shape) * dtype.itemsize
        self.is_text = dtype.kind in "SU" and not shape

    @property
    def batchable(self) -> bool:
        """Whether `batch` gives what the default collation would."""
        return self.is_text or is_tensor_dtype(self.dtype)

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        """Fill `out[n]` with the box of this size at `corners[n]`. Axis 0 counts the rows.

        `out` is C-ordered and not empty, and may lack an axis of extent 1. No box spans two files.
        """
        raise NotImplementedError

    def prefetch_boxes(self, corners: Indices, size: Shape) -> None:
        """Have the storage fetch what `read_boxes` will ask it for."""

    def _boxes_of(self, indices: Indices) -> tuple[Indices, Shape]:
        corners = np.zeros((len(indices), 1 + len(self.shape)), np.int64)
        corners[:, 0] = indices
        return corners, (1, *self.shape)

    def read_rows(self, indices: Indices, out: NDArray[Any]) -> None:
        self.read_boxes(*self._boxes_of(indices), out)

    def prefetch(self, indices: Indices) -> None:
        if self.has_data and self.row_bytes:
            self.prefetch_boxes(*self._boxes_of(indices))

    def batch(self, indices: Indices, context: BatchContext) -> Any:
        if self.is_text:
            return self.rows(indices)
        out = context.empty((len(indices), *self.shape), self.dtype)
        if self.row_bytes:
            self.read_rows(indices, out)
        return out

    def rows(self, indices: Indices) -> list[Any]:
        """Each row's value. Nothing else refers to them."""
        out = np.empty((len(indices), *self.shape), self.dtype)
        if self.row_bytes:
            self.read_rows(indices, out)
        return list(out)

    def row(self, index: Any) -> Any:
        return self.rows(np.array([index], np.int64))[0]

    def box(self, corner: list[int], size: Shape) -> NDArray[Any]:
        out = np.empty((1, *size), self.dtype)
        if out.size:
            self.read_boxes(np.array([corner], np.int64), size, out)
        return out.reshape(size)

    def row_shapes(self) -> Indices:
        """The shape of each row, or just one if they are all the same."""
        return np.array([self.shape], np.int64)

    def file_ends(self) -> Indices:
        """Where the rows of each file end, if the column joins the rows of several."""
        return np.array([self.length])

    def blocks(self) -> Blocks | None:
        """The rows that are decoded together, if any are."""
        return None


def stack_shapes(shapes: Sequence[Shape], column: str, name_of: Any) -> Indices:
    """`row_shapes` for a column of separate arrays. `name_of` names a row in a message."""
    for row, shape in enumerate(shapes):
        if len(shape) != len(shapes[0]):
            raise ValueError(
                f"{column} has shape {shapes[0]} in {name_of(0)} but {shape} in {name_of(row)}"
            )
    return np.array(shapes, np.int64)


class IndexColumn(Column):
    """Each sample's index."""

    has_data = False

    def __init__(self, name: str, length: int) -> None:
        super().__init__(name, length, (), np.dtype(np.int64))

    def batch(self, indices: Indices, context: BatchContext) -> Any:
        return indices.copy()

    def rows(self, indices: Indices) -> list[Any]:
        return list(indices.tolist())

    def row(self, index: Any) -> Any:
        return index


class PathColumn(Column):
    """For each row, the file that it is in. `ends` is None where each has a file of its own."""

    has_data = False

    def __init__(
        self, name: str, prefix: str, files: Sequence[str], ends: Indices | None = None
    ) -> None:
        super().__init__(name, len(files) if ends is None else int(ends[-1]), (), np.dtype(str))
        self.prefix, self.files, self._ends = prefix, files, ends

    def rows(self, indices: Indices) -> list[Any]:
        file_numbers = indices if self._ends is None else self._ends.searchsorted(indices, "right")
        return [self.prefix + self.files[file_number] for file_number in file_numbers.tolist()]

    def row(self, index: Any) -> Any:
        return self.prefix + self.files[index] if self._ends is None else super().row(index)
