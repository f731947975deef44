"""A drop-in replacement for PyTorch's DataLoader: the same batches, sooner."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from feedline.loader import DataLoader
from feedline.packed_list import PackedList
from feedline.protocol import BatchContext, BatchSource
from feedline.sample_rng import rng

if TYPE_CHECKING:
    pass

# Imported on first use, because some of these need optional libraries.
_LAZY = {
    "ArrayDataset": "feedline.sources.arrays",
    "BlockShuffleSampler": "feedline.sources.block_shuffle",
    "Cached": "feedline.sources.cached",
    "HDF5Dataset": "feedline.sources.hdf5",
    "diagnose": "feedline.doctor",
    "install": "feedline.integrations.install",
    "ImageDataset": "feedline.sources.images",
    "ImageFolder": "feedline.sources.images",
    "NpyDataset": "feedline.sources.npy",
    "Windows": "feedline.sources.windows",
}

__all__ = [
    "BatchContext",
    "BatchSource",
    "DataLoader",
    "PackedList",
    "rng",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
