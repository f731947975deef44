"""A recipe as it is sent to a cluster, where nothing can be shared with the trainer."""

from __future__ import annotations

import pickle
import zlib
from typing import Any

import numpy as np
import torch

from feedline.fetch.recipe import Recipe
from feedline.transport import buffers, classes, shipping

_WATCHED_BYTES = 4096


class _Pickler(shipping.DatasetPickler):
    @staticmethod
    def can_import(definition: Any) -> bool:
        in_script = definition.__module__ in ("__main__", "__mp_main__")
        return not in_script and classes.is_importable(definition)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.UntypedStorage):  # Shared or not, it must be copied.
            if value.is_shared():
                self.handles.append(value)
            return buffers.reduce_storage(value)
        if isinstance(value, np.memmap):
            value.flush()  # Other machines read the file, not this one's cache of it.
        return super().reducer_override(value)


class ClusterShipment:
    """A pickled recipe, and a watch on the shared tensors of which it holds mere copies."""

    def __init__(self, recipe: Recipe) -> None:
        pieces, self._shared = shipping.serialise(recipe, _Pickler)
        for local in self._shared:
            if not isinstance(local, torch.UntypedStorage):
                kind = f"{type(local).__module__}.{type(local).__qualname__}"
                what = f"a tensor on {local.device}" if isinstance(local, torch.Tensor) else kind
                raise pickle.PicklingError(
                    f'cluster="ray" cannot send the dataset: it holds {what}, which exists on this '
                    "machine alone. Keep tensors on the CPU, and pass changing values through "
                    "set_epoch."
                )
        #: As arrays, they lie in the object store without further pickling.
        self.pieces = [np.frombuffer(piece, np.uint8) for piece in pieces]
        self._follows_epoch = hasattr(recipe.dataset, "set_epoch")
        self._epoch: int | None = None
        self._checksums = self._sample()

    def _sample(self) -> list[int]:
        """Of all of a small tensor's bytes, and of evenly spaced ones of a large tensor."""
        arrays = [buffers.storage_bytes(storage) for storage in self._shared if storage.nbytes()]
        return [zlib.crc32(a[:: a.size // _WATCHED_BYTES | 1].tobytes()) for a in arrays]

    def check(self, epoch: int) -> None:
        """Raises if the trainer has written to a shared tensor, expecting workers to see it."""
        before, self._checksums = self._checksums, self._sample()
        # The workers repeat `set_epoch` on their copies.
        repeated, self._epoch = self._follows_epoch and epoch != self._epoch, epoch
        if before != self._checksums and not repeated:
            raise RuntimeError(
                'A shared tensor of the dataset has changed, but workers under cluster="ray" hold '
                "copies of it. Pass changing values through set_epoch."
            )
