"""Batches to bytes and back. Whatever the objects, their arrays' data goes through the arena."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.fetch.collate import LARGE_BYTES, is_plain, is_text_column, to_tensors
from feedline.transport import pickling
from feedline.transport.arena import Region, Writer

_INLINE_BYTES = 2 << 10
_LONGEST_INLINE_PICKLE_BYTES = 16 << 10
# An array this many times smaller than its batch's largest is copied, so that keeping it does
# not keep the segment.
_MINOR_SHARE = 8

Span = tuple[int, int]  # An offset in a segment, and a size.


class Encoded(NamedTuple):
    pickled: bytes | Span
    buffers: list[Span]

    @property
    def size(self) -> int:
        own = len(self.pickled) if isinstance(self.pickled, bytes) else self.pickled[1]
        return own + sum(size for _, size in self.buffers)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if is_plain(value) and not value.__dict__:
                return pickling.reduce_plain_tensor(value)
            if not value.is_cpu:  # torch shares device memory between processes.
                return pickle.loads, (bytes(ForkingPickler.dumps(value)),)
        elif isinstance(value, type):
            return pickling.reduce_class(value)
        elif isinstance(value, (torch.TypedStorage, torch.UntypedStorage)):
            return pickling.reduce_storage(value)
        elif type(value) is np.ndarray and not (value.flags.writeable and value.flags.forc):
            # It would arrive read-only, or travel inside the pickle.
            return value.copy("K").__reduce_ex__(5)
        return NotImplemented


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, 5).dump(value)
    return file.getvalue()


def encode(value: Any, writer: Writer) -> Encoded:
    """A snapshot: later changes to the value's own memory do not reach it."""
    buffers: list[Span] = []

    def place(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if data.nbytes < _INLINE_BYTES:
            return True
        buffers.append((writer.place(np.frombuffer(data, np.uint8)), data.nbytes))
        return False

    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback=place).dump(value)
    pickled = file.getvalue()
    if len(pickled) > _LONGEST_INLINE_PICKLE_BYTES:
        return Encoded((writer.place(np.frombuffer(pickled, np.uint8)), len(pickled)), buffers)
    return Encoded(pickled, buffers)


def cut_out(region: Region, spans: Sequence[Span], lease: bool) -> list[NDArray[np.uint8]]:
    """The spans' bytes: views that lease the region if they are large and may, else copies."""
    if not spans:
        return []
    mapping = region.map(max(offset + size for offset, size in spans))
    largest = max(size for _, size in spans)
    if not lease or largest < LARGE_BYTES:
        return [mapping[offset : offset + size].copy() for offset, size in spans]
    leased, least = region.lease(), max(LARGE_BYTES, largest // _MINOR_SHARE)
    return [
        leased[offset : offset + size] if size >= least else mapping[offset : offset + size].copy()
        for offset, size in spans
    ]


def decode(encoded: Encoded, region: Region, lease: bool) -> Any:
    pickled: Any = encoded.pickled
    if not isinstance(pickled, bytes):
        offset, size = pickled
        pickled = region.map(offset + size)[offset : offset + size].data
    return pickle.loads(pickled, buffers=cut_out(region, encoded.buffers, lease))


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


def unpack(packed: tuple[str, Any]) -> Sequence[Any]:
    form, content = packed
    if form == "stacked":
        # A kept row keeps all the others, which is harmless only while they are few bytes.
        rows = content if content.nbytes <= LARGE_BYTES else map(np.ndarray.copy, content)
        return list(map(torch.from_numpy, rows))
    if form == "dict":
        batches: list[dict[Any, Any]] = []
        for name, column in content.items():
            values = unpack(column)
            batches = batches or [{} for _ in values]
            for batch, value in zip(batches, values, strict=True):
                batch[name] = value
        return batches
    if form == "list":
        return list(map(list, zip(*map(unpack, content), strict=True)))
    return content  # type: ignore[no-any-return]
