"""Columns whose rows lie in one file after another."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices
from feedline.sources.columns.column import Blocks, Column
from feedline.sources.columns.runs import Shape, byte_rows, run_offsets
from feedline.storage import File, Storage
from feedline.storage.interface import Ranges

#: Boxes that lie uncompressed in files: each one's file, and its offset there.
Places = tuple[Indices | None, Indices]


class MultiFileColumn(Column):
    """A column in which file `n`, the owner of those rows, holds the next `lengths[n]` of them."""

    def __init__(
        self, name: str, lengths: Sequence[int], shape: Shape, dtype: np.dtype[Any]
    ) -> None:
        super().__init__(name, sum(lengths), shape, dtype)
        self._lengths = np.array(lengths, np.int64)
        self._ends = self._lengths.cumsum()
        self._starts = self._ends - self._lengths

    def file_ends(self) -> Indices:
        return self._ends

    def _locate(self, rows: Indices) -> tuple[Indices, Indices]:
        """Each row's file, and its number there."""
        file_numbers = self._ends.searchsorted(rows, "right")
        return file_numbers, rows - self._starts.take(file_numbers)


class BoxReader:
    """Reads boxes of an array that lies in files uncompressed, with this dtype and strides."""

    def __init__(
        self, storage: Storage, files: Sequence[File], dtype: np.dtype[Any], strides: Shape
    ) -> None:
        self.storage, self.files, self.dtype, self.strides = storage, files, dtype, strides

    def _ranges(self, places: Places, size: Shape) -> Ranges:
        file_numbers, starts = places
        offsets = run_offsets(starts, size, self.strides, self.dtype.itemsize)
        if file_numbers is None or len(self.files) == 1:
            return self.files, None, offsets
        return self.files, file_numbers.repeat(len(offsets) // len(starts)), offsets

    def read(self, places: Places, size: Shape, out: NDArray[Any]) -> None:
        stored = out if self.dtype == out.dtype else np.empty_like(out, self.dtype)
        ranges = self._ranges(places, size)
        self.storage.read_ranges(ranges, byte_rows(stored, len(ranges[2])))
        if stored is not out:
            out[...] = stored

    def prefetch(self, places: Places, size: Shape) -> None:
        ranges = self._ranges(places, size)
        total = len(places[1]) * math.prod(size) * self.dtype.itemsize
        self.storage.prefetch_ranges(ranges, total // len(ranges[2]))


def group_places(numbers: Indices) -> dict[int, list[int]]:
    """For each number that occurs, the places where it does."""
    places: dict[int, list[int]] = {}
    for place, number in enumerate(numbers.tolist()):
        places.setdefault(number, []).append(place)
    return places


class MixedColumn(MultiFileColumn):
    """Files that store a field in different formats. `groups` has each one's column and files."""

    def __init__(self, lengths: Sequence[int], groups: Sequence[tuple[Column, list[int]]]) -> None:
        first, dtypes = groups[0][0], {column.dtype for column, _ in groups}
        dtype = first.dtype if len(dtypes) == 1 else np.result_type(*dtypes)
        super().__init__(first.name, lengths, first.shape, dtype)
        self._groups, self.is_text = groups, first.is_text
        # For each file: its group, and how far its rows are from their places in that one's column.
        self._group_of, self._shifts = np.zeros((2, len(lengths)), np.int64)
        for number, (column, members) in enumerate(groups):
            self._group_of[members] = number
            self._shifts[members] = self._ends[members] - column.file_ends()

    def _split(self, corners: Indices) -> list[tuple[Column, list[int], Indices]]:
        """Each group's column, the places of its boxes, and their corners in it."""
        file_numbers, local = self._locate(corners[:, 0])[0], corners.copy()
        local[:, 0] -= self._shifts.take(file_numbers)
        groups = group_places(self._group_of.take(file_numbers))
        return [(self._groups[n][0], places, local[places]) for n, places in groups.items()]

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        for column, places, local in self._split(corners):
            part = np.empty((len(places), *out.shape[1:]), column.dtype)
            column.read_boxes(local, size, part)
            out[places] = part

    def prefetch_boxes(self, corners: Indices, size: Shape) -> None:
        for column, _, local in self._split(corners):
            column.prefetch_boxes(local, size)

    def blocks(self) -> Blocks | None:
        ends, found = [self._ends], []
        for column, members in self._groups:
            if (blocks := column.blocks()) is not None:
                file_numbers = np.array(members)[column.file_ends().searchsorted(blocks.ends)]
                ends.append(blocks.ends + self._shifts[file_numbers])
                found.append(blocks)
        if not found:
            return None
        return max(found, key=lambda b: b.size)._replace(ends=np.unique(np.concatenate(ends)))
