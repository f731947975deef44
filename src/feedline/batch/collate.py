"""`default_collate`, faster, and into memory that the caller chooses.

Plain containers of uniform numbers, arrays and tensors are handled here. Every other column goes
to torch's own function, so the two cannot disagree about unusual samples.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from feedline.batch.task import describe
from feedline.system import torch_private

Allocate = Callable[[tuple[int, ...], Any], NDArray[Any]]

#: From this size on, a column is built in the batch's memory and is not copied again.
LARGE_BYTES = 128 << 10
# From this size on, copying a sample while it is in the cache beats stacking at the end.
_LARGE_ROW_BYTES = 16 << 10

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {getattr(torch, n): np.dtype(n) for n in _NAMES}
_ARRAY_DTYPES = frozenset(NUMPY_DTYPES.values())
_SCALAR_DTYPES: dict[type, np.dtype[Any]] = {dtype.type: dtype for dtype in _ARRAY_DTYPES} | {
    bool: np.dtype(bool),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
}
_ARRAY_TYPES = (np.ndarray, np.memmap)
_dtype_of = operator.attrgetter("dtype")
_shape_of = operator.attrgetter("shape")
_from_numpy = torch.from_numpy


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is nothing but values in host memory."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_text_column(value: Sequence[Any]) -> bool:
    return bool(value) and isinstance(value[0], (str, bytes))


def to_tensors(raw: Any) -> Any:
    """Turn a raw batch's arrays into tensors that share their memory."""
    kind = type(raw)
    if kind is np.ndarray:
        return _from_numpy(raw)
    if kind is dict:
        return {
            k: _from_numpy(v) if type(v) is np.ndarray else to_tensors(v) for k, v in raw.items()
        }
    if kind is list and raw and (type(raw[0]) is np.ndarray or not is_text_column(raw)):
        return [_from_numpy(v) if type(v) is np.ndarray else to_tensors(v) for v in raw]
    if is_named_tuple(raw):
        return kind(*map(to_tensors, raw))
    return raw


def default_collate_is_stock() -> bool:
    """Whether the only changes to `default_collate_fn_map` are for types that we pass on."""
    if torch.overrides.has_torch_function((None,)):  # A mode, as of `set_default_device`, is on.
        return False
    functions = list(torch_private.collate_fn_map.values())
    if tuple(getattr(f, "stock", f) for f in functions[:7]) != torch_private.STOCK_COLLATE_FNS:
        return False
    handled = (dict, list, tuple, *_ARRAY_TYPES, *_SCALAR_DTYPES)
    return not any(
        issubclass(kind, added) or (isinstance(added, type) and issubclass(added, tuple))
        for added in list(torch_private.collate_fn_map)[7:]
        for kind in handled
    )


def is_default_collation(collate_fn: Any) -> bool:
    return collate_fn is default_collate and default_collate_is_stock()


class _Column:
    """A large field, filled row by row as the samples arrive."""

    def __init__(self, first: Any, array: NDArray[Any]) -> None:
        self.kind, self.dtype, self.shape = type(first), first.dtype, first.shape
        self.array = array
        self.rows: Any = _from_numpy(array) if self.kind is torch.Tensor else array

    def take(self, value: Any, row: int) -> Any:
        """Copy the value in and return self as its placeholder, unless that would convert it."""
        if type(value) is not self.kind or value.dtype != self.dtype:
            return value
        if (self.kind is torch.Tensor and not is_plain(value)) or value.shape != self.shape:
            return value
        self.rows[row] = value
        return self


class RowPlacer:
    """Moves each sample's large arrays into the batch at once, so that they can be freed."""

    def __init__(self, first: Any, count: int, allocate: Allocate) -> None:
        self._count, self._allocate = count, allocate
        self._plan = self._find(first)

    def _find(self, value: Any) -> Any:
        """A `_Column`, a dict from a container's keys to plans, or None for nothing large."""
        kind = type(value)
        if kind is dict or kind is list or kind is tuple or is_named_tuple(value):
            items = value.items() if kind is dict else enumerate(value)
            return {name: plan for name, item in items if (plan := self._find(item))} or None
        if kind in _ARRAY_TYPES and value.dtype in _ARRAY_DTYPES:
            dtype = value.dtype
        elif kind is torch.Tensor and is_plain(value) and value.dtype in NUMPY_DTYPES:
            dtype = NUMPY_DTYPES[value.dtype]
        else:
            return None
        if value.nbytes < _LARGE_ROW_BYTES:
            return None
        return _Column(value, self._allocate((self._count, *value.shape), dtype))

    def place(self, sample: Any, row: int) -> Any:
        return sample if self._plan is None else self._place(sample, self._plan, row)

    def _place(self, value: Any, plan: Any, row: int) -> Any:
        if type(plan) is _Column:
            return plan.take(value, row)
        kind = type(value)
        if kind is dict:
            return {k: self._place(v, plan[k], row) if k in plan else v for k, v in value.items()}
        if kind is list or kind is tuple or is_named_tuple(value):
            items = [self._place(v, plan[k], row) if k in plan else v for k, v in enumerate(value)]
            return kind(*items) if is_named_tuple(value) else items
        return value


class Collator:
    """Collates samples into a raw batch or, with `tensors=True`, into a finished one."""

    def __init__(self, tensors: bool) -> None:
        self._tensors = tensors
        self.allocate: Allocate = np.empty
        #: The present batch's keys, for naming samples in an error.
        self.keys: Any = ()

    def collate(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        kind = type(first)
        dtype = _SCALAR_DTYPES.get(kind)
        if dtype is not None:
            count = len(samples)
            if operator.countOf(map(type, samples), kind) == count:
                try:
                    array = np.fromiter(samples, dtype, count)
                except OverflowError:
                    return self._by_torch(samples)
                return _from_numpy(array) if self._tensors else array
        elif kind is dict:
            return {name: self.collate([sample[name] for sample in samples]) for name in first}
        elif kind is tuple or kind is list:
            try:
                columns = list(zip(*samples, strict=True))
            except ValueError:
                raise self._unequal([len(sample) for sample in samples], "length") from None
            return [self.collate(column) for column in columns]
        elif kind is str or kind is bytes:
            return samples
        elif kind is torch.Tensor:
            return self._finished(self._stack_tensors(samples))
        elif kind in _ARRAY_TYPES:
            return self._finished(self._stack_arrays(samples))
        elif kind is _Column:
            if operator.countOf(map(type, samples), _Column) == len(samples):
                return self._finished(first.array)
            return self.collate([first.rows[i] if s is first else s for i, s in enumerate(samples)])
        elif is_named_tuple(first):
            return kind(*[self.collate(column) for column in zip(*samples, strict=False)])
        return self._by_torch(samples)

    def _finished(self, column: Any) -> Any:
        if self._tensors:
            return _from_numpy(column) if type(column) is np.ndarray else column
        if type(column) is torch.Tensor and column.dtype in NUMPY_DTYPES and is_plain(column):
            return column.numpy()
        return column

    def _by_torch(self, samples: Sequence[Any]) -> Any:
        functions = torch_private.collate_fn_map | {torch.Tensor: self._tensor_entry}
        return torch_private.collate_with_map(samples, collate_fn_map=functions)

    def _unequal(self, sizes: list[Any], what: str) -> RuntimeError:
        other = next(row for row, size in enumerate(sizes) if size != sizes[0])
        first, second = (
            f"sample {describe(self.keys[row])} (entry {row})"
            if len(self.keys) == len(sizes)
            else f"entry {row}"
            for row in (0, other)
        )
        return RuntimeError(
            f"cannot collate samples of unequal size: {first} has {what} {sizes[0]}, but {second} "
            f"has {what} {sizes[other]}. Make them equal, or pass a collate_fn that pads."
        )

    def _check_shapes(self, samples: Sequence[Any]) -> None:
        if len(set(map(_shape_of, samples))) > 1:
            raise self._unequal([list(sample.shape) for sample in samples], "shape")

    def _stack_arrays(self, arrays: Sequence[Any]) -> Any:
        first, count = arrays[0], len(arrays)
        if (
            first.dtype not in _ARRAY_DTYPES
            or operator.countOf(map(type, arrays), type(first)) < count
            or operator.countOf(map(_dtype_of, arrays), first.dtype) < count
        ):
            stock = torch_private.STOCK_COLLATE_FNS[1]
            return stock(arrays, collate_fn_map={torch.Tensor: self._tensor_entry})
        if first.nbytes * count < LARGE_BYTES:
            try:
                return np.array(arrays)
            except ValueError:
                self._check_shapes(arrays)
                raise
        self._check_shapes(arrays)
        column = self.allocate((count, *first.shape), first.dtype)
        for row, array in enumerate(arrays):
            column[row] = array
        return column

    def _stack_tensors(self, tensors: Sequence[Any]) -> Any:
        first, count = tensors[0], len(tensors)
        if first.is_nested or first.layout is not torch.strided:
            return torch_private.STOCK_COLLATE_FNS[0](tensors)  # It raises the right error.
        if (
            first.nbytes * count >= LARGE_BYTES
            and first.dtype in NUMPY_DTYPES
            and all(isinstance(t, torch.Tensor) and is_plain(t) for t in tensors)
            and operator.countOf(map(_dtype_of, tensors), first.dtype) == count
        ):
            self._check_shapes(tensors)
            column = self.allocate((count, *first.shape), NUMPY_DTYPES[first.dtype])
            torch.stack(list(tensors), out=_from_numpy(column))
            return column
        try:
            return torch.stack(tensors)  # type: ignore[arg-type]
        except RuntimeError:
            self._check_shapes(tensors)
            raise

    def _tensor_entry(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        return to_tensors(self._stack_tensors(batch))

    def _storage(self, size: int) -> torch.UntypedStorage | None:
        if self.allocate is np.empty:  # No batch is being collated.
            return None
        if size < LARGE_BYTES:
            return torch.UntypedStorage(size)
        return _from_numpy(self.allocate((size,), np.uint8)).untyped_storage()

    def serve_default_collate(self) -> None:
        """Make `default_collate` itself stack through this object. For workers only.

        There torch's would allocate in /dev/shm and cast every sample to the first one's dtype.
        """
        torch_private.replace_shared_storages(self._storage)  # For MONAI's, PyG's and the like.
        live = torch_private.collate_fn_map
        tensor_fn, array_fn = torch_private.STOCK_COLLATE_FNS[:2]
        if not live or getattr(live[torch.Tensor], "stock", live[torch.Tensor]) is not tensor_fn:
            return
        live[torch.Tensor] = _Replacement(tensor_fn, self._stack_tensors)
        if getattr(live[np.ndarray], "stock", live[np.ndarray]) is array_fn:
            live[np.ndarray] = _Replacement(array_fn, self._stack_arrays)


class _Replacement:
    """An entry of `default_collate_fn_map` that gives what the `stock` one gives."""

    def __init__(self, stock: Callable[..., Any], stack: Callable[[Sequence[Any]], Any]) -> None:
        self.stock, self._stack = stock, stack

    def __call__(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        return to_tensors(self._stack(batch))


def map_columns(batches: Sequence[Any], combine: Callable[[Sequence[Any]], Any]) -> Any:
    """One raw batch from several of one structure, by combining each column's pieces.

    Raises `ValueError` if the structures differ.
    """
    first = batches[0]
    kind = type(first)
    if any(type(batch) is not kind for batch in batches):
        raise ValueError("the pieces differ in type")
    if kind is dict:
        if any(list(batch) != list(first) for batch in batches):
            raise ValueError("the pieces differ in their keys")
        return {name: map_columns([batch[name] for batch in batches], combine) for name in first}
    if is_named_tuple(first) or (kind is list and not is_text_column(first)):
        columns = [map_columns(pieces, combine) for pieces in zip(*batches, strict=True)]
        return columns if kind is list else kind(*columns)
    return combine(batches)


def concatenate(pieces: Sequence[Any]) -> Any:
    """Join a column's pieces. Raises `ValueError` where collating them together could differ."""
    first = pieces[0]
    if type(first) in (list, tuple) and all(map(is_text_column, pieces)):
        return type(first)(text for piece in pieces for text in piece)
    if type(first) is not np.ndarray and not (type(first) is torch.Tensor and is_plain(first)):
        raise ValueError("the pieces are not plain columns")
    if len({(piece.dtype, piece.shape[1:]) for piece in pieces}) > 1:
        raise ValueError("the pieces differ in dtype or shape")
    return np.concatenate(pieces) if type(first) is np.ndarray else torch.cat(list(pieces))
