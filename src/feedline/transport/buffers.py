"""Reductions that pickle arrays and tensors as plain buffers, which can travel out of band.

torch's own pickle is slow, holds all that a view is a view of, and differs from run to run.
"""

from __future__ import annotations

import pickle
import types
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.batch.collate import NUMPY_DTYPES
from feedline.system import torch_private

STORAGES = (torch.TypedStorage, torch.UntypedStorage)
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _layout(array: NDArray[Any]) -> tuple[Any, ...]:
    """The arguments of `_array`. The values are copied only if they are read-only or have gaps."""
    dense = array
    if not (array.flags.c_contiguous and array.flags.writeable):
        dense = array.transpose(np.argsort([-stride for stride in array.strides], kind="stable"))
        # pickle would restore a read-only buffer as read-only.
        if not (dense.flags.c_contiguous and dense.flags.writeable):
            return _layout(array.copy("K"))
    strides = None if dense is array else array.strides
    return pickle.PickleBuffer(dense.data), array.shape, array.dtype.str, strides


def _array(data: Any, shape: Any, dtype: str, strides: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, data, 0, strides)


def reduce_array(array: NDArray[Any]) -> Any:
    """The values, as a writable array with the same order of axes in memory."""
    if array.dtype.kind in "biufc" and not array.dtype.metadata:
        return _array, _layout(array)
    return array.copy("K").__reduce_ex__(5)


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """A plain tensor's values and memory format, without the rest of its storage."""
    dtype = None
    if tensor.dtype not in NUMPY_DTYPES and tensor.itemsize in _SAME_WIDTH:
        dtype, tensor = tensor.dtype, tensor.view(_SAME_WIDTH[tensor.itemsize])
    return _tensor, (dtype, *_layout(tensor.numpy()))


def _tensor(dtype: torch.dtype | None, *layout: Any) -> torch.Tensor:
    tensor = torch.from_numpy(_array(*layout))
    return tensor if dtype is None else tensor.view(dtype)


def storage_bytes(storage: torch.UntypedStorage) -> NDArray[np.uint8]:
    """A writable view of a storage in main memory."""
    # `.numpy()` would forbid resizing the user's tensor for ever, and NumPy 1's `from_dlpack` is
    # read-only, which would make each worker copy it.
    layout = {"data": (storage.data_ptr(), False), "shape": (storage.nbytes(),), "typestr": "|u1"}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout, owner=storage))


def reduce_storage(storage: Any) -> Any:
    """Serves every other kind of CPU tensor, whose own reduction ends in storages."""
    if isinstance(storage, torch.TypedStorage):
        return torch_private.typed, (torch_private.untyped(storage), storage.dtype)
    if storage.device.type != "cpu":
        return NotImplemented
    if not storage.nbytes():
        return torch.UntypedStorage, (0,)
    return _storage, (pickle.PickleBuffer(storage_bytes(storage).data),)


def _storage(data: Any) -> torch.UntypedStorage:
    if memoryview(data).readonly:
        data = bytearray(data)
    return torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
