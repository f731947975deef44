"""The two kinds of .npy field: one file with a row per sample, and a folder with a file each."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.decoders import npy
from feedline.protocol import BatchContext, Indices
from feedline.sources.columns.column import (
    Column,
    PathColumn,
    is_tensor_dtype,
    native,
    stack_shapes,
)
from feedline.sources.columns.files import BoxReader
from feedline.sources.columns.flat import FlatColumn
from feedline.sources.columns.runs import Shape, box_slices, c_strides
from feedline.storage import Bytes, File, Storage

# Reading so small a file whole is quicker than mapping it for a slice.
_READ_WHOLE_BYTES = 512 << 10


def _read_header(storage: Storage, path: str) -> npy.Header:
    def start(size: int) -> bytes:
        buffer = bytearray(size)
        return bytes(buffer[: storage.read_files_into([path], [[buffer]])[0]])

    return npy.parse_header(start, storage.stat(path).size, path)


def file_column(name: str, storage: Storage, path: str, *, as_one_row: bool = False) -> FlatColumn:
    file = File(storage, path)
    shape, dtype, order, raw, _ = _read_header(storage, path)
    step = -1 if order == "F" else 1
    strides = c_strides(shape[::step], dtype.itemsize)[::step]
    if as_one_row:
        shape, strides = (1, *shape), (0, *strides)
    if not shape:
        raise ValueError(f"{path!r} holds a single value, but needs a row for each sample")
    reader = BoxReader(storage, [file], dtype, strides)
    return FlatColumn(name, reader, [len(raw)], shape[:1], shape[1:])


class FolderColumn(Column):
    """A file for each row, read as it is at that moment. They may differ in shape, not in dtype."""

    def __init__(self, name: str, storage: Storage, paths: PathColumn) -> None:
        self._storage, self._paths = storage, paths
        first = _read_header(storage, paths.row(0))
        super().__init__(name, paths.length, first.shape, first.dtype)
        self.is_text = False  # `np.load` gives an array even for one string.

    def batch(self, indices: Indices, context: BatchContext) -> Any:
        paths = self._paths.rows(indices)
        first = self._header(paths[0])
        out = context.empty((len(paths), *first.shape), self.dtype)
        unlike = list(range(len(paths)))
        if first.dtype == self.dtype and first.order == "C" and out.size:
            # A file whose header has the same bytes needs no parsing, and is read into its row.
            headers = [bytearray(len(first.raw)) for _ in paths]
            buffers = list(zip(headers, out.reshape(len(out), -1), strict=True))
            sizes, whole = self._storage.read_files_into(paths, buffers), first.file_bytes
            unlike = [row for row in unlike if sizes[row] != whole or headers[row] != first.raw]
        for row in unlike:
            array = self.row(indices[row])
            if array.shape != first.shape:
                raise ValueError(
                    f"{self.name} has shape {first.shape} in {paths[0]!r} but {array.shape} in "
                    f"{paths[row]!r}. Pass a transform that makes them equal, or a collate_fn."
                )
            out[row] = array
        return out

    def rows(self, indices: Indices) -> list[Any]:
        paths = self._paths.rows(indices)
        return list(map(self._array, paths, self._storage.read_files(paths)))

    def prefetch_boxes(self, corners: Indices, size: Shape) -> None:
        if size[1:] == self.shape or self.row_bytes < _READ_WHOLE_BYTES:
            self._storage.prefetch_files(self._paths.rows(corners[:, 0]))

    def _array(self, path: str, content: Bytes) -> NDArray[Any]:
        shape, dtype, order, raw, _ = self._header(path, content)
        array = np.ndarray(shape, dtype, content, len(raw), None, order)
        return array if dtype.isnative or not is_tensor_dtype(dtype) else array.astype(self.dtype)

    def _header(self, path: str, content: Bytes | None = None) -> npy.Header:
        try:
            if content is None:
                header = _read_header(self._storage, path)
            else:
                header = npy.parse_header(lambda size: content[:size].tobytes(), len(content), path)
        except ValueError as error:
            raise ValueError(f"cannot read {self.name}: {error}") from None
        dtype = header.dtype
        both_text = dtype.kind == self.dtype.kind and dtype.kind in "SU"
        if dtype != self.dtype and native(dtype) != self.dtype and not both_text:
            raise ValueError(
                f"{self.name} has dtype {self.dtype} in {self._paths.row(0)!r} "
                f"but {dtype} in {path!r}"
            )
        return header

    def row_shapes(self) -> Indices:
        if self.dtype.kind in "SU":
            raise TypeError(f"Windows cannot cut {self.name}, which holds strings")
        paths = self._paths.rows(np.arange(self.length))
        shapes = [self._header(path).shape for path in paths]
        return stack_shapes(shapes, self.name, lambda row: repr(paths[row]))

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        for boxes, (row, *corner) in zip(out.reshape(-1, *size), corners.tolist(), strict=True):
            for step in range(size[0]):
                self._read_box(row + step, corner, boxes[step : step + 1])

    def _read_box(self, row: int, corner: list[int], out: NDArray[Any]) -> None:
        path, small = self._paths.row(row), self.row_bytes < _READ_WHOLE_BYTES
        stored: Any = (
            self.row(row) if small else file_column("", self._storage, path, as_one_row=True)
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
