"""A sample as one stored entry: a table of offsets, a pickle, and the bytes of its arrays."""

from __future__ import annotations

import functools
import io
import itertools
import pickle
import struct
from typing import Any

import numpy as np
import torch

from feedline.storage import Bytes
from feedline.system import torch_private
from feedline.transport.buffers import reduce_array, reduce_tensor

_COUNT = struct.Struct("q")


def _subclass(kind: type[torch.Tensor], plain: torch.Tensor, state: dict[str, Any]) -> Any:
    tensor = plain.as_subclass(kind)
    tensor.__dict__.update(state)
    return tensor


class SamplePickler(pickle.Pickler):
    """Stores only the values of arrays and tensors, out of band, and always alike."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biufc":
            return reduce_array(np.asarray(value))
        if value is torch_private.rebuild_sparse:
            return functools.partial, (torch_private.rebuild_sparse_unlisted,)
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            return NotImplemented
        if not value.is_cpu or value.is_quantized or value.is_nested:
            raise TypeError("it has a tensor that is not a plain one in main memory")
        plain = value.as_subclass(torch.Tensor).detach()
        if type(value) is not torch.Tensor or value.__dict__:
            return _subclass, (type(value), plain, value.__dict__)
        return reduce_tensor(plain.resolve_conj().resolve_neg())


def encode(sample: Any) -> Bytes:
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    SamplePickler(stream, 5, buffer_callback=buffers.append).dump(sample)
    pieces = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    start = _COUNT.size * (2 + len(pieces))
    bounds = list(itertools.accumulate(map(len, pieces), initial=start))
    table = struct.pack(f"{1 + len(bounds)}q", len(bounds), *bounds)
    return np.frombuffer(b"".join([table, *pieces]), np.uint8)


def decode(entry: Bytes) -> Any:
    """The sample, in memory of its own."""
    memory = entry.data
    bounds = memory[_COUNT.size : _COUNT.size * (1 + _COUNT.unpack_from(memory)[0])].cast("q")
    # A copy for each array, so that a label that the user keeps does not hold on to a picture.
    buffers = [entry[bounds[n] : bounds[n + 1]].copy() for n in range(1, len(bounds) - 1)]
    return pickle.loads(memory[bounds[0] : bounds[1]], buffers=buffers)
