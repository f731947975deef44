"""Rows of an Arrow table in any order, with no Python object for each and no copy of the table.

A mapped table has thousands of chunks, which pyarrow's own `take` would first join in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from feedline.protocol import Indices


class Ragged(NamedTuple):
    """Row `n` is `values[starts[n] : stops[n]]`. Nothing else of `values` may be read."""

    values: NDArray[Any]
    starts: Indices
    stops: Indices

    @property
    def lengths(self) -> Indices:
        return self.stops - self.starts

    def rows(self) -> list[NDArray[Any]]:
        values, bounds = self.values, zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        return [values[start:stop] for start, stop in bounds]

    def stack(self, out: NDArray[Any]) -> NDArray[Any]:
        """For rows that are all as long as those of `out`."""
        np.concatenate(self.rows(), out=out.reshape(-1), casting="unsafe")
        return out


class _Scattered:
    """One buffer from each chunk, as a single array from the lowest address to the highest.

    That makes a gather across chunks one NumPy call. The stretches between the buffers are not
    ours, so `items` may only be indexed, and only at places inside a buffer.
    """

    def __init__(self, buffers: Sequence[pa.Buffer | None], dtype: DTypeLike) -> None:
        size = np.dtype(dtype).itemsize
        filled = [buffer for buffer in buffers if buffer] or [pa.py_buffer(bytes(size))]
        lowest = min(buffer.address for buffer in filled)
        span = max(buffer.address + buffer.size for buffer in filled) - lowest
        self.items = np.frombuffer(pa.foreign_buffer(lowest, span, filled), dtype, span // size)
        distances = np.array([buffer.address - lowest if buffer else 0 for buffer in buffers])
        if (distances % size).any():
            raise TypeError("its buffers are not aligned")
        #: Where each buffer begins among the items.
        self.starts: Indices = distances // size


class Places(NamedTuple):
    """Some rows of a table, each as a chunk's number and a row in that chunk."""

    chunks: Indices
    rows: Indices


def _offsets(arrays: Sequence[pa.Array]) -> Indices:
    """Where each array begins in its buffers, if it is a slice of a longer one."""
    return np.array([array.offset for array in arrays])


def _require_values(arrays: Sequence[pa.Array]) -> None:
    if any(array.null_count for array in arrays):
        raise TypeError("it has missing values")


def _numbers(arrays: Sequence[pa.Array]) -> tuple[NDArray[Any], Indices]:
    """The numbers of all the arrays, and where each array's first one is."""
    kind = arrays[0].type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        raise TypeError(f"it holds {kind}")
    _require_values(arrays)
    letter = "f" if pa.types.is_floating(kind) else "iu"[pa.types.is_unsigned_integer(kind)]
    numbers = _Scattered([array.buffers()[1] for array in arrays], f"{letter}{kind.byte_width}")
    return numbers.items, numbers.starts + _offsets(arrays)


class ArrowColumn:
    """A column without missing values. `take` gives an array, or `Ragged` for lists and text."""

    #: That of its numbers. For text, of its UTF-8 bytes.
    dtype: np.dtype[Any]
    is_text = False

    def take(self, places: Places) -> Any:
        raise NotImplementedError


class _Numbers(ArrowColumn):
    def __init__(self, arrays: Sequence[pa.Array]) -> None:
        self._values, self._starts = _numbers(arrays)
        self.dtype = self._values.dtype

    def take(self, places: Places) -> Any:
        return self._values[self._starts[places.chunks] + places.rows]


class _Booleans(ArrowColumn):
    """Arrow packs eight into a byte, from the lowest bit on."""

    def __init__(self, arrays: Sequence[pa.Array]) -> None:
        packed = _Scattered([array.buffers()[1] for array in arrays], np.uint8)
        self._bytes, self._first_bits = packed.items, 8 * packed.starts + _offsets(arrays)
        self.dtype = np.dtype(bool)

    def take(self, places: Places) -> Any:
        bits = self._first_bits[places.chunks] + places.rows
        return self._bytes[bits >> 3] >> (bits & 7) & 1 == 1


class _FixedLists(ArrowColumn):
    def __init__(self, arrays: Sequence[pa.Array]) -> None:
        self._length = arrays[0].type.list_size
        self._values, starts = _numbers([array.values for array in arrays])
        self._starts, self.dtype = starts + self._length * _offsets(arrays), self._values.dtype

    def take(self, places: Places) -> Any:
        starts = self._starts[places.chunks] + self._length * places.rows
        return Ragged(self._values, starts, starts + self._length)


class _Lists(ArrowColumn):
    """Lists of numbers, or strings. Each row begins at an offset, and ends at the next."""

    def __init__(self, arrays: Sequence[pa.Array], is_text: bool, is_large: bool) -> None:
        if is_text:
            text = _Scattered([array.buffers()[2] for array in arrays], np.uint8)
            self._values, self._starts = text.items, text.starts
        else:
            self._values, self._starts = _numbers([array.values for array in arrays])
        bounds = _Scattered([array.buffers()[1] for array in arrays], "i8" if is_large else "i4")
        self._bounds, self._first_bounds = bounds.items, bounds.starts + _offsets(arrays)
        self.dtype, self.is_text = self._values.dtype, is_text

    def take(self, places: Places) -> Any:
        at, starts = self._first_bounds[places.chunks] + places.rows, self._starts[places.chunks]
        return Ragged(self._values, starts + self._bounds[at], starts + self._bounds[at + 1])


def _column(arrays: Sequence[pa.Array]) -> ArrowColumn:
    _require_values(arrays)
    kind, types = arrays[0].type, pa.types
    if types.is_boolean(kind):
        return _Booleans(arrays)
    if types.is_fixed_size_list(kind):
        return _FixedLists(arrays)
    if types.is_list(kind) or types.is_large_list(kind):
        return _Lists(arrays, is_text=False, is_large=types.is_large_list(kind))
    if types.is_string(kind) or types.is_large_string(kind):
        return _Lists(arrays, is_text=True, is_large=types.is_large_string(kind))
    return _Numbers(arrays)


class ArrowRows:
    """A table that has rows. Its columns are indexed on first use."""

    def __init__(self, table: pa.Table) -> None:
        self._batches = [batch for batch in table.to_batches() if len(batch)]
        self._starts = np.cumsum([0, *map(len, self._batches)])
        self._columns: dict[str, ArrowColumn] = {}

    def column(self, name: str) -> ArrowColumn:
        """Raises `TypeError`, which says why, for a column of any other kind."""
        if name not in self._columns:
            self._columns[name] = _column([batch.column(name) for batch in self._batches])
        return self._columns[name]

    def locate(self, rows: Indices) -> Places:
        if rows.min() < 0 or rows.max() >= self._starts[-1]:
            raise IndexError(f"the table has {self._starts[-1]:,} rows, and no row {rows.max():,}")
        chunks = self._starts.searchsorted(rows, "right") - 1
        return Places(chunks, rows - self._starts[chunks])
