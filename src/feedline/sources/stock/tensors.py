"""torch's `TensorDataset`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from feedline.batch.collate import LARGE_BYTES, NUMPY_DTYPES, is_plain
from feedline.protocol import BatchContext, Indices
from feedline.sources.reader import Reader
from feedline.system.imitations import Obstacle

_address_of = torch.Tensor.data_ptr


class Tensors(Reader):
    """Takes each tensor's rows in one call."""

    #: The tensors, their addresses, and each one's NumPy view and row size (or itself and 0).
    _known: tuple[Any, list[int], list[tuple[Any, int]]] = (None, [], [])

    def __init__(self, dataset: TensorDataset) -> None:
        usable = type(dataset.tensors) is tuple and all(
            type(tensor) is torch.Tensor
            and tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_quantized)
            and len(tensor) == len(dataset)
            for tensor in dataset.tensors
        )
        if not usable:
            raise Obstacle("the TensorDataset holds something other than dense tensors")
        super().__init__(dataset)

    @property
    def pure(self) -> bool:
        return True

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        tensors, (known, addresses, columns) = self.dataset.tensors, self._known
        # `share_memory_()` and `.data =` move a tensor, and free the memory behind our arrays.
        if list(map(_address_of, tensors)) != addresses or tensors is not known:
            columns = list(map(_viewed, tensors))
            self._known = tensors, list(map(_address_of, tensors)), columns
        count, batch = len(indices), []
        for column, row_bytes in columns:
            if not row_bytes:
                batch.append(column.index_select(0, torch.tensor(indices, device=column.device)))
            elif row_bytes * count < LARGE_BYTES:
                batch.append(column.take(indices, 0))
            else:
                out = context.empty((count, *column.shape[1:]), column.dtype)
                batch.append(column.take(indices, 0, out, "clip"))  # "raise" would buffer.
        return batch


def _viewed(tensor: torch.Tensor) -> tuple[Any, int]:
    if is_plain(tensor) and tensor.dtype in NUMPY_DTYPES and tensor.is_contiguous():
        # `.numpy()` would forbid resizing the user's tensor for ever.
        return np.from_dlpack(tensor), max(1, tensor.nbytes // len(tensor))
    return tensor, 0
