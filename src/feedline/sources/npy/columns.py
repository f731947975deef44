"""The two kinds of .npy field: one file with a row per sample, and a folder with a file each."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import BatchContext, Indices
from feedline.sources.column import Column, is_tensor_dtype, native, stack_shapes
from feedline.sources.data_files import ColdWatch, raw_file
from feedline.sources.file_columns import FlatColumn
from feedline.sources.npy.header import Header, read_header
from feedline.sources.runs import Shape, box_slices
from feedline.system import mapped
from feedline.system.files import READ_ONLY, opener_in, read_into, read_parts

_OPEN_COST_IN_READS = 2
# Reading so small a file whole is quicker than mapping it for a slice.
_READ_WHOLE_BYTES = 512 << 10
_MOST_KNOWN_HEADERS = 2048


def _header_of(path: str, read: Callable[[int, int, str], Header] = read_header) -> Header:
    fd = os.open(path, READ_ONLY)
    try:
        return read(fd, os.lseek(fd, 0, os.SEEK_END), path)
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
        self._usual_header_bytes = len(first.raw)
        self._known: dict[bytes, Header] = {}

    def _path(self, index: int) -> str:
        return self._prefix + self._files[index]

    @contextlib.contextmanager
    def _reading(self, indices: Indices) -> Iterator[tuple[list[str], Callable[[str], int]]]:
        """These samples' file names, and a function that opens one."""
        start, files = perf_counter(), self._files
        names = [files[index] for index in indices.tolist()]
        with opener_in(self._prefix, worthwhile=len(names) > 8) as open_file:
            if self._watch.cold_batches and len(names) > 1:
                for name in names:
                    with contextlib.suppress(OSError):  # Reading it will tell.
                        fd = open_file(name)
                        mapped.start_reading(fd, 0, 0)
                        os.close(fd)
            try:
                yield names, open_file
            except OSError as error:
                if error.filename is not None:
                    error.filename = os.path.join(self._prefix, error.filename)
                raise
        self._watch.note(start, len(names) * _OPEN_COST_IN_READS, len(names) * self.row_bytes)

    def batch(self, indices: Indices, context: BatchContext) -> Any:
        with self._reading(indices) as (names, open_file):
            first = _header_of(self._prefix + names[0], self._header)
            out = context.empty((len(names), *first.shape), self.dtype)
            # A file whose header has the same bytes needs no parsing, and one call reads it all.
            direct = first.dtype == self.dtype and not first.fortran_order and first.data_bytes
            expected, file_bytes = first.raw, len(first.raw) + first.data_bytes
            found: Any = bytearray(len(expected))
            rows: Any = out.reshape(len(out), -1)
            for name, row in zip(names, rows, strict=True):
                if direct:
                    fd = open_file(name)
                    try:
                        if read_parts(fd, (found, row), 0) == file_bytes and found == expected:
                            continue
                    finally:
                        os.close(fd)
                array = self._load(name, open_file)
                if array.shape != first.shape:
                    raise ValueError(
                        f"{self.name} has shape {first.shape} in {self._prefix + names[0]!r} but "
                        f"{array.shape} in {self._prefix + name!r}. Pass a transform that makes "
                        "them equal, or a collate_fn."
                    )
                row[:] = array.reshape(-1)
        return out

    def rows(self, indices: Indices) -> list[Any]:
        with self._reading(indices) as (names, open_file):
            return [self._load(name, open_file) for name in names]

    def _load(self, name: str, open_file: Callable[[str], int]) -> NDArray[Any]:
        fd = open_file(name)
        try:
            content = np.empty(os.lseek(fd, 0, os.SEEK_END), np.uint8)
            if not read_into(fd, content, 0):
                raise OSError(f"{self._prefix + name!r} was truncated while it was being read")
            header = self._known.get(content[: self._usual_header_bytes].tobytes())
            if header is None or len(header.raw) + header.data_bytes > len(content):
                header = self._header(fd, len(content), self._prefix + name)
                if len(self._known) < _MOST_KNOWN_HEADERS:
                    self._known[header.raw] = header
        finally:
            os.close(fd)
        shape, dtype, fortran_order, raw, _ = header
        array = np.ndarray(shape, dtype, content, len(raw), None, "F" if fortran_order else "C")
        return array if dtype.isnative or not is_tensor_dtype(dtype) else array.astype(self.dtype)

    def _header(self, fd: int, file_size: int, path: str) -> Header:
        try:
            header = read_header(fd, file_size, path)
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

    def row_shapes(self) -> Indices:
        if self.dtype.kind in "SU":
            raise TypeError(f"Windows cannot cut {self.name}, which holds strings")
        shapes = [_header_of(self._prefix + file, self._header).shape for file in self._files]
        return stack_shapes(shapes, self.name, lambda row: repr(self._path(row)))

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        for boxes, (row, *corner) in zip(out.reshape(-1, *size), corners.tolist(), strict=True):
            for step in range(size[0]):
                self._read_box(row + step, corner, boxes[step : step + 1])

    def _read_box(self, row: int, corner: list[int], out: NDArray[Any]) -> None:
        path, small = self._path(row), self.row_bytes < _READ_WHOLE_BYTES
        stored: Any = (
            self.rows(np.array([row]))[0]
            if small
            else file_column(self.name, path, as_one_row=True)
        )
        fits = len(stored.shape) == len(corner) and all(
            start + n <= extent
            for start, n, extent in zip(corner, out.shape[1:], stored.shape, strict=True)
        )
        if not fits or stored.dtype != self.dtype:
            raise OSError(f"{path!r} has changed since the dataset was made; make it again")
        if small:
            out[0] = stored[box_slices(corner, out.shape[1:])]
        else:
            stored.read_boxes(np.array([[0, *corner]]), out.shape, out)
