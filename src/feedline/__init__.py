"""A drop-in replacement for PyTorch's DataLoader: the same batches, sooner."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from feedline.integrations.frameworks import watch_frameworks
from feedline.loader import DataLoader, creation_observers
from feedline.protocol import BatchContext, BatchSource
from feedline.randomness import sample_rng
from feedline.sources.packed_list import PackedList

if TYPE_CHECKING:
    from feedline.doctor import diagnose
    from feedline.integrations.install import install
    from feedline.sources.arrays import ArrayDataset
    from feedline.sources.block_shuffle import BlockShuffleSampler
    from feedline.sources.cached import Cached
    from feedline.sources.hdf5 import HDF5Dataset
    from feedline.sources.images import ImageDataset, ImageFolder
    from feedline.sources.npy import NpyDataset
    from feedline.sources.windows import Windows

rng = sample_rng.rng
# Frameworks are patched only in a program that has one of our loaders, or calls `install()`.
creation_observers.append(watch_frameworks)

# Imported on first use, because some of these need optional libraries.
_LAZY = {
    "ArrayDataset": "feedline.sources.arrays",
    "BlockShuffleSampler": "feedline.sources.block_shuffle",
    "Cached": "feedline.sources.cached",
    "HDF5Dataset": "feedline.sources.hdf5",
    "ImageDataset": "feedline.sources.images",
    "ImageFolder": "feedline.sources.images",
    "NpyDataset": "feedline.sources.npy",
    "Windows": "feedline.sources.windows",
    "diagnose": "feedline.doctor",
    "install": "feedline.integrations.install",
}

__all__ = [
    "ArrayDataset",
    "BatchContext",
    "BatchSource",
    "BlockShuffleSampler",
    "Cached",
    "DataLoader",
    "HDF5Dataset",
    "ImageDataset",
    "ImageFolder",
    "NpyDataset",
    "PackedList",
    "Windows",
    "diagnose",
    "install",
    "rng",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
