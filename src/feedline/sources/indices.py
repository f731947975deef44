"""From a sampler's keys, or a `Subset`'s, to checked arrays of indices."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import numpy as np
import torch

from feedline.protocol import Indices

KINDS_OF_INDICES = (list, range, tuple, np.ndarray, torch.Tensor)

# Converting `random_split`'s list takes longer than an epoch; comparing it with a copy does not.
_converted: weakref.WeakKeyDictionary[Any, tuple[list[Any], Any]] = weakref.WeakKeyDictionary()


def checked_indices(keys: Any, length: int) -> Indices | None:
    """The keys as indices in `range(length)`, or None if they are anything else."""
    if isinstance(keys, list) and keys and not isinstance(keys[0], (int, np.integer)):
        return None
    try:
        if isinstance(keys, range):
            keys = np.arange(keys.start, keys.stop, keys.step)
        indices = np.asarray(keys)
    except (ValueError, TypeError):
        return None
    if indices.dtype.kind not in "iu" or not indices.size:
        return None
    if indices.min() < 0 or indices.max() >= length:
        return None
    return indices.astype(np.int64, copy=False)


def converted(subset: Any) -> Indices | None:
    """A `Subset`'s list of indices, as it is now. None if it holds anything else."""
    keys = subset.indices
    if subset not in _converted or _converted[subset][1] is None or _converted[subset][0] != keys:
        _converted[subset] = keys.copy(), checked_indices(keys, np.iinfo(np.int64).max)
    return _converted[subset][1]  # type: ignore[no-any-return]


def look_up(keys: Any, indices: Indices) -> Any:
    """These of a `Subset`'s keys. None if that fails, or if they are of another kind."""
    with contextlib.suppress(IndexError, BufferError, RuntimeError):
        if type(keys) is np.ndarray:
            return keys[indices]
        if type(keys) is torch.Tensor:
            return np.from_dlpack(keys)[indices]
        if type(keys) is range and indices.max() < len(keys):
            return keys.start + keys.step * indices
        if type(keys) in (list, tuple):
            return [keys[index] for index in indices.tolist()]
    return None
