"""The two kinds of .npy field: one file with a row per sample, and a folder with a file each."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import BatchContext, Indices
from feedline.sources.column import Column, is_tensor_dtype, native, stack_shapes
from feedline.sources.data_files import ColdWatch, raw_file
from feedline.sources.file_columns import FlatColumn
from feedline.sources.npy.header import Header, read_header
from feedline.sources.runs import Shape
from feedline.system import mapped
from feedline.system.files import READ_ONLY, read_into, read_parts

_OPEN_COST_IN_READS = 2


def _header_of(path: str) -> Header:
    fd = os.open(path, READ_ONLY)
    try:
        return read_header(fd, os.lseek(fd, 0, os.SEEK_END), path)
    finally:
        os.close(fd)


def file_column(name: str, path: str, *, as_one_row: bool = False) -> FlatColumn:
    file = raw_file(path)  # Before the header is read, so that any later change is noticed.
    header = _header_of(path)
    shape, strides = header.shape, header.strides
    if as_one_row:
        shape, strides = (1, *shape), (0, *strides)
    if not shape:
        raise ValueError(f"{path!r} holds a single value, but needs a row for each sample")
    return FlatColumn(name, [file], [len(header.raw)], shape[:1], shape[1:], header.dtype, strides)


class FolderColumn(Column):
    """Files are read as they are at that moment, and may differ in shape but not in dtype."""

    def __init__(self, name: str, prefix: str, files: Sequence[str]) -> None:
        self._prefix, self._files = prefix, files
        first = _header_of(self._path(0))
        super().__init__(name, len(files), first.shape, first.dtype)
        self.is_text = False  # `np.load` gives an array even for one string.
        self._watch = ColdWatch()

    def _path(self, index: int) -> str:
        return self._prefix + self._files[index]

    def _paths(self, indices: Indices) -> list[str]:
        prefix, files = self._prefix, self._files
        paths = [prefix + files[index] for index in indices.tolist()]
        if self._watch.cold_batches and len(paths) > 1:
            for path in paths:
                with contextlib.suppress(OSError):  # Reading it will tell.
                    fd = os.open(path, READ_ONLY)
                    mapped.start_reading(fd, 0, 0)
                    os.close(fd)
        return paths

    def batch(self, indices: Indices, context: BatchContext) -> Any:
        start = perf_counter()
        paths = self._paths(indices)
        first = self._checked_header(paths[0])
        out = context.empty((len(paths), *first.shape), self.dtype)
        # A file whose header has the same bytes needs no parsing, and one call reads all of it.
        direct = first.dtype == self.dtype and not first.fortran_order and first.data_bytes
        expected, file_bytes = first.raw, len(first.raw) + first.data_bytes
        found: Any = bytearray(len(expected))
        rows: Any = out.reshape(len(out), -1)
        for number, (path, row) in enumerate(zip(paths, rows, strict=True)):
            if direct:
                fd = os.open(path, READ_ONLY)
                try:
                    if read_parts(fd, (found, row), 0) == file_bytes and found == expected:
                        continue
                finally:
                    os.close(fd)
            array = self._load(path)
            if array.shape != first.shape:
                raise ValueError(
                    f"{self.name} has shape {first.shape} in {paths[0]!r} but {array.shape} in "
                    f"{path!r}. Pass a transform that makes them equal, or a collate_fn."
                )
            out[number] = array
        self._watch.note(start, len(paths) * _OPEN_COST_IN_READS, out.nbytes)
        return out

    def rows(self, indices: Indices) -> list[Any]:
        start = perf_counter()
        arrays = list(map(self._load, self._paths(indices)))
        size = sum([array.nbytes for array in arrays])
        self._watch.note(start, len(arrays) * _OPEN_COST_IN_READS, size)
        return arrays

    def _load(self, path: str) -> NDArray[Any]:
        fd = os.open(path, READ_ONLY)
        try:
            shape, dtype, fortran_order, raw, size = self._header(fd, path)
            data = np.empty(size, np.uint8)
            if not read_into(fd, data, len(raw)):
                raise OSError(f"{path!r} was truncated while it was being read")
        finally:
            os.close(fd)
        array = np.ndarray(shape, dtype, data, order="F" if fortran_order else "C")
        return array if dtype.isnative or not is_tensor_dtype(dtype) else array.astype(self.dtype)

    def _header(self, fd: int, path: str) -> Header:
        try:
            header = read_header(fd, os.lseek(fd, 0, os.SEEK_END), path)
        except ValueError as error:
            raise ValueError(f"cannot read {self.name}: {error}") from None
        dtype = header.dtype
        if dtype != self.dtype and native(dtype) != self.dtype:
            both_text = dtype.kind == self.dtype.kind and dtype.kind in "SU"
            if not both_text:
                raise ValueError(
                    f"{self.name} has dtype {self.dtype} in {self._path(0)!r} "
                    f"but {dtype} in {path!r}"
                )
        return header

    def _checked_header(self, path: str) -> Header:
        fd = os.open(path, READ_ONLY)
        try:
            return self._header(fd, path)
        finally:
            os.close(fd)

    def row_shapes(self) -> Indices:
        if self.dtype.kind in "SU":
            raise TypeError(f"Windows cannot cut {self.name}, which holds strings")
        shapes = [self._checked_header(self._prefix + file).shape for file in self._files]
        return stack_shapes(shapes, self.name, lambda row: repr(self._path(row)))

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        for boxes, (row, *corner) in zip(out.reshape(-1, *size), corners.tolist(), strict=True):
            for step in range(size[0]):
                path = self._path(row + step)
                file = file_column(self.name, path, as_one_row=True)
                fits = len(file.shape) == len(corner) and all(
                    start + n <= extent
                    for start, n, extent in zip(corner, size[1:], file.shape, strict=True)
                )
                if not fits or file.dtype != self.dtype:
                    raise OSError(f"{path!r} has changed since the dataset was made; make it again")
                file.read_boxes(np.array([[0, *corner]]), (1, *size[1:]), boxes[step : step + 1])
