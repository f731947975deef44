"""Numbers that tell samples apart, and that are alike in every process, which `hash` is not."""

from __future__ import annotations

import contextlib
import marshal
import pickle
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

#: So many samples of each of a stream's replicas are enough to tell whether they are the same.
COMPARED_SAMPLES = 256
_CONVINCING_SAMPLES = 8
# Of a longer array or list, only about so many items count, at even distances.
_MOST_ITEMS = 4096
_DEEPEST = 8
_SCALARS = frozenset((int, float, bool, complex, str, bytes, type(None)))


def _spread(items: Any) -> Any:
    # An odd distance does not fall into step with the channels or rows of most pictures.
    return items if len(items) <= _MOST_ITEMS else items[:: len(items) // _MOST_ITEMS | 1]


def _content(value: Any, depth: int) -> Any:
    """The value in types that `marshal` writes."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        flat = _spread(value.detach().reshape(-1)).cpu().contiguous()
        return tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        return value.shape, _spread(np.asarray(value).reshape(-1)).tobytes()
    if depth < _DEEPEST:
        if isinstance(value, (list, tuple)):
            items = _spread(value)
            plain = _SCALARS.issuperset(map(type, items))
            return list(items) if plain else [_content(item, depth + 1) for item in items]
        if isinstance(value, Mapping):
            return _content([*value.keys(), *value.values()], depth)
        if isinstance(value, (set, frozenset)):
            return sorted(map(fingerprint, value))
        if hasattr(kind, "__array_interface__") or hasattr(kind, "__array__"):
            array = np.asarray(value)  # A picture or a table.
            return _content(array.tolist() if array.dtype.hasobject else array, depth + 1)
        if getattr(value, "__dict__", None):
            return _content(vars(value), depth + 1)
    return pickle.dumps(value, 4)


def fingerprint(value: Any) -> int:
    """A checksum of the value's content or, if that cannot be read, of its type's name."""
    with contextlib.suppress(Exception):
        # Later versions of the format mark shared references, which differ between runs.
        return zlib.crc32(marshal.dumps(_content(value, 0), 2))
    return zlib.crc32(type(value).__name__.encode())


def same_samples(first: Sequence[int], second: Sequence[int], complete: bool) -> bool:
    """Whether two replicas' fingerprints show the same samples, in any order."""
    count = min(len(first), len(second))
    if first[:count] == second[:count] and len(set(first[:count])) > 1:
        return count >= _CONVINCING_SAMPLES or (complete and len(first) == len(second))
    distinct = len(set(first)) >= 0.9 * len(first) and count >= _CONVINCING_SAMPLES
    if count >= COMPARED_SAMPLES:
        return distinct and len(set(first) & set(second)) >= count / 2
    return complete and distinct and sorted(first) == sorted(second)
