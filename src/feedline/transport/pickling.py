"""Reductions that batches and datasets share: tensors as plain buffers, and classes by identity."""

from __future__ import annotations

import functools
import pickle
import sys
import types
from typing import Any

import numpy as np
import torch

from feedline.batch.collate import NUMPY_DTYPES
from feedline.system import torch_private

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def reduce_plain_tensor(tensor: torch.Tensor) -> Any:
    """Sends the values alone, never the rest of the storage, and keeps the memory format."""
    dtype = None
    if tensor.dtype not in NUMPY_DTYPES and tensor.itemsize in _SAME_WIDTH:
        dtype, tensor = tensor.dtype, tensor.view(_SAME_WIDTH[tensor.itemsize])
    array = dense = tensor.numpy()
    if not array.flags.c_contiguous:
        dense = array.transpose(np.argsort([-stride for stride in array.strides], kind="stable"))
        if not dense.flags.c_contiguous:
            array = dense = array.copy()
    layout = (array.shape, array.dtype.char, array.strides if array.size else None)
    return _tensor, (pickle.PickleBuffer(dense.data), *layout, dtype)


def _tensor(data: Any, shape: Any, char: str, strides: Any, dtype: Any) -> torch.Tensor:
    tensor = torch.from_numpy(np.ndarray(shape, char, data, 0, strides))
    return tensor if dtype is None else tensor.view(dtype)


def reduce_storage(storage: Any) -> Any:
    """Serves every other kind of CPU tensor, whose own reduction ends in storages."""
    if isinstance(storage, torch.TypedStorage):
        return torch_private.typed, (torch_private.untyped(storage), storage.dtype)
    if storage.device.type != "cpu" or not storage.nbytes():
        return NotImplemented
    # `.numpy()` would forbid resizing the user's tensor for ever, and NumPy 1's `from_dlpack` is
    # read-only, which would make each worker copy it.
    layout = {"data": (storage.data_ptr(), False), "shape": (storage.nbytes(),), "typestr": "|u1"}
    data = np.asarray(types.SimpleNamespace(__array_interface__=layout, owner=storage))
    return _storage, (pickle.PickleBuffer(data.data),)


def _storage(data: Any) -> torch.UntypedStorage:
    if memoryview(data).readonly:
        data = bytearray(data)
    return torch.frombuffer(data, dtype=torch.uint8).untyped_storage()


def is_importable(definition: Any) -> bool:
    """Whether the class or function is what its own name leads to."""
    found: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


#: In a spawned worker: for each class that came by value, its `id` in the trainer.
trainer_ids: dict[type, int] = {}


def reduce_class(kind: type) -> Any:
    """Refers to a local class, which a worker has only because the trainer has it."""
    if kind not in trainer_ids and (kind.__module__ == "builtins" or is_importable(kind)):
        return NotImplemented
    return _trainer_class, (trainer_ids.get(kind, id(kind)), kind.__name__)


@functools.lru_cache(maxsize=64)  # An entry keeps its class alive, so the id stays its own.
def _trainer_class(identity: int, name: str) -> type:
    pending: list[type] = [object]
    seen = set()
    while pending:
        kind = pending.pop()
        if id(kind) == identity and kind.__name__ == name:
            return kind
        if id(kind) not in seen:
            seen.add(id(kind))
            pending += type.__subclasses__(kind)
    raise pickle.UnpicklingError(f"the class {name} was made in a worker, and exists only there")
