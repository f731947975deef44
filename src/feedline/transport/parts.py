"""One batch from several workers: each writes its rows of the large columns into one segment.

No one knows the layout beforehand. Each worker lays the whole batch out from its own samples, and
the trainer joins the parts only if all did so alike. Otherwise the batch is loaded again, whole.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.batch.collate import LARGE_BYTES, concatenate, map_columns, to_tensors
from feedline.system import host
from feedline.transport.arena import Writer
from feedline.transport.codec import cut_out


class Slot(NamedTuple):
    """A whole column in the segment."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Reference:
    def __init__(self, number: int) -> None:
        self.number = number


class Part(NamedTuple):
    """A raw batch in which references to slots stand for the large columns."""

    batch: Any
    slots: list[Slot]


class PartWriter:
    def __init__(self, writer: Writer, rows: slice, batch_size: int) -> None:
        self._writer, self._rows, self._batch_size = writer, rows, batch_size
        self._slots: list[Slot] = []
        self._shares: list[NDArray[Any]] = []

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        slot = Slot(0, (self._batch_size, *shape[1:]), np.dtype(dtype))
        if slot.size < LARGE_BYTES or shape[0] != self._rows.stop - self._rows.start:
            return np.empty(shape, dtype)
        offset, memory = self._writer.reserve(slot.size)
        share = np.ndarray(slot.shape, dtype, memory)[self._rows]
        host.prefault(share.reshape(-1).view(np.uint8))
        self._slots.append(slot._replace(offset=offset))
        self._shares.append(share)
        return share

    def part(self, raw: Any) -> Part:
        numbers = {(s.ctypes.data, s.shape, s.dtype): n for n, s in enumerate(self._shares)}
        self._shares.clear()

        def refer(columns: Sequence[Any]) -> Any:
            (column,) = columns
            if type(column) is not np.ndarray or not column.flags.c_contiguous:
                return column
            number = numbers.get((column.ctypes.data, column.shape, column.dtype))
            return column if number is None else _Reference(number)

        return Part(map_columns([raw], refer), self._slots)


def join(parts: Sequence[Part], segment: NDArray[np.uint8], copy: bool) -> Any:
    """The finished batch. Raises `ValueError` if the parts do not fit together."""
    slots = parts[0].slots
    if any(part.slots != slots for part in parts):
        raise ValueError("the parts laid the batch out differently")
    memory = cut_out(segment, [(slot.offset, slot.size) for slot in slots], copy)

    def combine(pieces: Sequence[Any]) -> Any:
        if type(pieces[0]) is not _Reference:
            return concatenate(pieces)
        number, *others = {piece.number for piece in pieces}
        if others:
            raise ValueError("the parts put a column in different slots")
        return np.ndarray(slots[number].shape, slots[number].dtype, memory[number])

    return to_tensors(map_columns([part.batch for part in parts], combine))
