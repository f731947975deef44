"""`ArrayDataset`: NumPy arrays, memory maps, tensors and lists, read in place."""

import contextlib
import copy
import functools
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.protocol import BatchContext, Indices
from feedline.sources.columns.column import Column, IndexColumn, stack_shapes
from feedline.sources.columns.runs import Shape, box_slices, byte_rows, run_offsets
from feedline.sources.layout import Marker, split_fields
from feedline.sources.packed_list import PackedList
from feedline.sources.source import FieldSource, Transform
from feedline.system import mapped
from feedline.system.memmaps import MemmapReference, reference_to

# A smaller column costs less to copy than the batch's memory costs to ask for.
_SMALL_COLUMN_BYTES = 32 << 10


class ArrayDataset(FieldSource):
    """Row `i` of each array is sample `i`. `fields` is an array, or a tuple or dict of them."""

    def __init__(
        self,
        fields: Any,
        transform: Transform | None = None,
        *,
        batch_transform: Transform | None = None,
    ) -> None:
        super().__init__(transform, batch_transform)
        if isinstance(fields, list):
            raise TypeError(
                "a list could hold either fields or samples. Pass fields as a tuple, `(x, y)`, and "
                'a list of samples as one of the fields, `{"x": samples}`.'
            )
        layout, leaves = split_fields(fields)
        data = {n: _column(n, leaf) for n, leaf in leaves.items() if leaf is not Marker.INDEX}
        length = next(iter(data.values())).length
        self._set_columns(layout, [data.get(name) or IndexColumn(name, length) for name in leaves])


def _column(name: str, data: Any) -> Column:
    """The column of an array, a memory map, a tensor or a list."""
    if isinstance(data, (np.ndarray, torch.Tensor)) and data.ndim == 0:
        raise ValueError(f"{name} is a single value, but needs a row for each sample")
    if isinstance(data, torch.Tensor):
        if data.layout is not torch.strided or data.is_nested:
            raise TypeError(f"{name} is a sparse or nested tensor, but must be a dense one")
        tensor = data.detach() if data.requires_grad else data
        with contextlib.suppress(TypeError, RuntimeError, BufferError):
            return _TensorViewColumn(name, tensor)
        return _TensorColumn(name, tensor)
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array. Pass `array.filled()`, and its mask as a field."
        )
    if isinstance(data, np.ndarray) and not data.dtype.hasobject:
        mapping = _mapping_of(data)
        return _ArrayColumn(name, data) if mapping is None else _MappedColumn(name, data, mapping)
    if isinstance(data, (list, range)) and set(map(type, data)) in ({int}, {float}, {bool}):
        with contextlib.suppress(OverflowError):  # Left to itself, NumPy would round such integers.
            return _ArrayColumn(name, np.array(data, type(data[0])))
    if isinstance(data, (list, PackedList, np.ndarray)):
        return _ObjectColumn(name, data)
    raise TypeError(
        f"{name} is a {type(data).__name__}, but must be a NumPy array, a tensor or a list"
    )


def _reopened_column(name: str, reference: MemmapReference) -> Column:
    return _column(name, reference.open())


def _mapping_of(array: Any) -> mmap.mmap | None:
    """The mapping of a file that the array is a view of."""
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap):
        with contextlib.suppress(OSError, ValueError):  # Anonymous memory has no size to ask for.
            array.size()
            return array
    return None


class _ArrayColumn(Column):
    """A NumPy array, read in place."""

    def __init__(self, name: str, data: Any) -> None:
        self._data = data
        array = self._array
        super().__init__(name, len(array), array.shape[1:], array.dtype)
        # `take` would first copy the whole of any other array.
        self._takes = array.flags.c_contiguous and array.flags.aligned and array.dtype == self.dtype
        direct = self._takes and not self.is_text
        self._most_small_rows = _SMALL_COLUMN_BYTES // max(self.row_bytes, 1) if direct else 0

    @functools.cached_property
    def _array(self) -> NDArray[Any]:
        return np.asarray(self._data)

    def __reduce__(self) -> tuple[Any, ...]:
        return _column, (self.name, self._data)

    def batch(self, indices: Indices, context: BatchContext) -> Any:
        if len(indices) <= self._most_small_rows:
            return self._array.take(indices, 0)
        return super().batch(indices, context)

    def row(self, index: Any) -> Any:
        # A record is a view of its array; any other scalar is a copy.
        if self.shape or self.dtype.kind == "V":
            return self._array[index : index + 1].astype(self.dtype, "C")[0]
        return self._array[index]

    def box(self, corner: list[int], size: Shape) -> NDArray[Any]:
        return self._array[box_slices(corner, size)].astype(self.dtype, "C")

    def read_rows(self, indices: Indices, out: NDArray[Any]) -> None:
        if self._takes:
            self._array.take(indices, 0, out, "clip")  # "raise" would go through a buffer.
        else:
            out[...] = self._array[indices]

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        array = self._array
        if out.nbytes > len(out) * _SMALL_COLUMN_BYTES or not array.flags.c_contiguous:
            for row, corner in zip(out.reshape(-1, *size), corners.tolist(), strict=True):
                row[...] = array[box_slices(corner, size)]
            return
        places = tuple(extent - n + 1 for extent, n in zip(array.shape, size, strict=True))
        every_box = np.ndarray(places + size, array.dtype, array, strides=array.strides * 2)
        out.reshape(-1, *size)[...] = every_box[tuple(corners.T)]


class _TensorViewColumn(_ArrayColumn):
    """A tensor that NumPy views. The view is renewed if it moves, as `share_memory_` makes it."""

    _address = -1

    @property
    def _array(self) -> NDArray[Any]:
        tensor = self._data
        if tensor.data_ptr() != self._address:
            if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
                raise TypeError("NumPy cannot view this tensor")
            self._view = np.from_dlpack(tensor)  # `.numpy()` would forbid resizing it for ever.
            self._address = tensor.data_ptr()
        return self._view


class _MappedColumn(_ArrayColumn):
    """A memory map, whose file may be truncated while we read."""

    row, box = Column.row, Column.box

    def __init__(self, name: str, data: NDArray[Any], mapping: mmap.mmap) -> None:
        super().__init__(name, data)
        self._most_small_rows = 0
        self._mapping, self._file_size = mapping, mapping.size()
        self._address = self._array.ctypes.data
        self._reference = reference_to(data)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reference is not None and self._reference.is_current():
            return _reopened_column, (self.name, self._reference)
        return _column, (self.name, np.asarray(self._data))

    def read_rows(self, indices: Indices, out: NDArray[Any]) -> None:
        if mapped.CAN_GUARD:
            self._read(indices * self._array.strides[0], (1, *self.shape), out)
        else:
            self._check()
            super().read_rows(indices, out)

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        if mapped.CAN_GUARD:
            self._read(corners.dot(self._array.strides), size, out)
        else:
            self._check()
            super().read_boxes(corners, size, out)

    def _read(self, starts: Indices, size: Shape, out: NDArray[Any]) -> None:
        array = self._array
        stored = out if array.dtype == self.dtype else np.empty_like(out, array.dtype)
        starts += self._address
        addresses = run_offsets(starts, size, array.strides, array.itemsize)
        self._check(mapped.guarded_copy(addresses, byte_rows(stored, len(addresses))))
        if stored is not out:
            out[...] = stored

    def _check(self, whole: bool = True) -> None:
        if not whole or self._mapping.size() < self._file_size:
            file = repr(self._reference.path) if self._reference else "its mapped file"
            raise OSError(f"{file} was truncated, or its disk failed to read it")


class _TensorColumn(Column):
    """A tensor that NumPy cannot view, such as one of bfloat16. Its rows stay tensors."""

    batchable = True

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        dtype = np.dtype((np.void, tensor.element_size()))
        super().__init__(name, len(tensor), tuple(tensor.shape[1:]), dtype)
        self._tensor = tensor

    def batch(self, indices: Indices, context: BatchContext) -> Any:
        return self._tensor.index_select(0, torch.tensor(indices, device=self._tensor.device))

    def rows(self, indices: Indices) -> list[Any]:
        return [self._tensor[index].clone() for index in indices.tolist()]

    def row_shapes(self) -> Indices:
        raise TypeError(
            f"Windows cannot cut {self.name}, a {self._tensor.dtype} tensor on "
            f"{self._tensor.device}, because NumPy cannot view it"
        )


class _ObjectColumn(Column):
    """Any object for each sample: strings, say, or arrays of different shapes."""

    def __init__(self, name: str, items: Any) -> None:
        first = items[0] if len(items) else None
        is_array = isinstance(first, (np.ndarray, np.generic, torch.Tensor))
        example = np.empty((), object)
        if is_array:
            with contextlib.suppress(TypeError, RuntimeError):
                example = np.asarray(first)
        super().__init__(name, len(items), example.shape, example.dtype)
        self._items: Sequence[Any] = items
        self.is_text = isinstance(first, (str, bytes))

    @property
    def batchable(self) -> bool:
        return self.is_text

    def rows(self, indices: Indices) -> list[Any]:
        items = [self._items[index] for index in indices.tolist()]
        # A deep copy of a tensor would copy all the storage that it is a view of.
        return [i.clone() if isinstance(i, torch.Tensor) else copy.deepcopy(i) for i in items]

    def row_shapes(self) -> Indices:
        arrays = [np.asarray(item) for item in self._items] if self.shape else []
        for row, array in enumerate(arrays):
            if array.dtype != arrays[0].dtype:
                raise ValueError(
                    f"{self.name} has dtype {arrays[0].dtype} in item 0 "
                    f"but {array.dtype} in item {row}"
                )
        return stack_shapes([a.shape for a in arrays] or [()], self.name, "item {}".format)

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        for box, (row, *corner) in zip(out.reshape(-1, *size), corners.tolist(), strict=True):
            part = box_slices(corner, size[1:])
            for step in range(size[0]):
                box[step] = np.asarray(self._items[row + step])[part]
