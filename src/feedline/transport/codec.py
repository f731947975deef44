"""Batches to bytes and back. Whatever the objects, their arrays' data goes through the arena."""

from __future__ import annotations

import functools
import io
import itertools
import pickle
from collections.abc import Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.batch.collate import LARGE_BYTES, is_plain, is_text_column, to_tensors
from feedline.system import torch_private
from feedline.transport import buffers, classes
from feedline.transport.arena import Writer

_INLINE_BYTES = 2 << 10
_LONGEST_INLINE_PICKLE_BYTES = 4 << 10
# An array this many times smaller than its batch's largest is copied, so that keeping it does
# not keep the segment.
_MINOR_SHARE = 8

Span = tuple[int, int]  # An offset in a segment, and a size.


#: A pickle, or where it is, and where its out-of-band buffers are.
Encoded = tuple[Any, list[Span]]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if is_plain(value) and not value.__dict__:
                return buffers.reduce_tensor(value)
            if not value.is_cpu:  # torch shares device memory between processes.
                return pickle.loads, (bytes(ForkingPickler.dumps(value)),)
        elif value is torch_private.rebuild_sparse:
            return functools.partial, (torch_private.rebuild_sparse_unlisted,)
        elif isinstance(value, type):
            return classes.reduce_class(value)
        elif isinstance(value, buffers.STORAGES):
            return buffers.reduce_storage(value)
        elif type(value) is np.ndarray and not (value.flags.writeable and value.flags.forc):
            return buffers.reduce_array(value)  # NumPy's would be read-only, or in the pickle.
        return NotImplemented


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, 5).dump(value)
    return file.getvalue()


def encode(value: Any, writer: Writer) -> Encoded:
    """A snapshot: later changes to the value's own memory do not reach it."""
    spans: list[Span] = []
    place = writer.place

    def set_aside(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if data.nbytes < _INLINE_BYTES:
            return True
        spans.append((place(data), data.nbytes))
        return False

    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback=set_aside).dump(value)
    pickled = file.getvalue()
    if len(pickled) > _LONGEST_INLINE_PICKLE_BYTES:
        return (place(memoryview(pickled)), len(pickled)), spans
    return pickled, spans


def cut_out(memory: NDArray[np.uint8], spans: Sequence[Span], copy: bool) -> list[Any]:
    """The spans' bytes: views for the large ones unless `copy`, and copies for the rest."""
    pieces = [memory[offset : offset + size] for offset, size in spans]
    if copy:
        return list(map(np.ndarray.copy, pieces))
    least = max(LARGE_BYTES, max(map(len, pieces), default=0) // _MINOR_SHARE)
    return [piece if len(piece) >= least else piece.copy() for piece in pieces]


def decode(encoded: Encoded, memory: NDArray[np.uint8], copy: bool) -> Any:
    pickled, spans = encoded
    if not isinstance(pickled, bytes):
        pickled = memory[pickled[0] : pickled[0] + pickled[1]].data
    return pickle.loads(pickled, buffers=cut_out(memory, spans, copy))


def pack(batches: Sequence[Any]) -> tuple[str, Any]:
    """Many small raw batches as a few arrays, which costs far less than pickling each tensor."""
    first, count = batches[0], len(batches)
    kind = type(first)
    is_fields = kind is list and first and not is_text_column(first)
    if count > 1 and all(type(batch) is kind for batch in batches):
        if kind is np.ndarray:
            if first.ndim and len({(batch.dtype, batch.shape) for batch in batches}) == 1:
                return "stacked", np.array(batches)
        elif kind is dict and first:
            names = list(first)
            if all(list(batch) == names for batch in batches):
                return "dict", {name: pack([batch[name] for batch in batches]) for name in names}
        elif is_fields and len(set(map(len, batches))) == 1:
            return "list", [pack(column) for column in zip(*batches, strict=True)]
    return "each", list(map(to_tensors, batches))


def pack_joined(raw: Any, count: int) -> tuple[str, Any]:
    """`pack` for one raw batch that holds the rows of `count` equal ones. May raise `TypeError`."""
    if type(raw) is np.ndarray:
        return "stacked", raw.reshape(count, len(raw) // count, *raw.shape[1:])
    if type(raw) is dict and raw:
        return "dict", {name: pack_joined(column, count) for name, column in raw.items()}
    if type(raw) is list and raw:
        return "list", [pack_joined(column, count) for column in raw]
    raise TypeError(f"a {type(raw).__name__} cannot be cut into batches")


def unpack(packed: tuple[str, Any]) -> Iterator[Any]:
    form, content = packed
    if form == "stacked":
        # A kept row keeps all the others, which is harmless only while they are few bytes.
        small = content.nbytes < LARGE_BYTES
        return map(torch.from_numpy, content if small else map(np.ndarray.copy, content))
    if form == "dict":
        rows = zip(*map(unpack, content.values()), strict=True)
        return map(dict, map(zip, itertools.repeat(list(content)), rows))
    if form == "list":
        return map(list, zip(*map(unpack, content), strict=True))
    return iter(list(content))
