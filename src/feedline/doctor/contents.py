"""What samples and datasets are made of."""

from __future__ import annotations

import itertools
import math
import pickle
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

_DEEPEST = 6
_LONG_CONTAINER = 10_000
_ITEMS_WEIGHED = 200
_ARRAYS = (torch.Tensor, np.ndarray)
_OPAQUE = (*_ARRAYS, type, types.ModuleType, types.FunctionType, torch.nn.Module)


def _members(value: Any) -> Any:
    """What a container or a plain object holds, or None for anything else."""
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, (list, tuple, set)):
        return value
    if isinstance(value, _OPAQUE) or hasattr(value, "getbands"):  # The latter is Pillow's.
        return None
    return vars(value).values() if getattr(value, "__dict__", None) else None


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    members = _members(value) if depth < _DEEPEST else None
    if members is None:
        yield value
    else:
        for member in members:
            yield from leaves(member, depth + 1)


def _shape(leaf: Any) -> tuple[int, ...]:
    if hasattr(leaf, "getbands"):
        return (*leaf.size, len(leaf.getbands()))
    strided = isinstance(leaf, _ARRAYS) and not getattr(leaf, "is_nested", False)
    return tuple(leaf.shape) if strided else ()


def data_bytes(value: Any) -> int:
    """What it takes as part of a batch."""
    return sum(
        math.prod(_shape(leaf)) * getattr(leaf, "itemsize", 1)
        if _shape(leaf)
        else sys.getsizeof(leaf)
        for leaf in leaves(value)
    )


def picture_pixels(leaf: Any) -> int:
    """Its pixels, if it is one picture or several, in any order of axes."""
    shape = sorted(_shape(leaf))
    if len(shape) > 2:
        shape.remove(next((size for size in (3, 4, 2, 1) if size in shape), shape[0]))
    return math.prod(shape) if len(shape) > 1 else 0


def fingerprint(sample: Any) -> int:
    mark = 0
    for leaf in leaves(sample):
        # A tensor's pickle holds an address.
        plain = (
            leaf.detach().to_dense().to(torch.complex128).numpy() if torch.is_tensor(leaf) else leaf
        )
        mark = zlib.crc32(pickle.dumps(plain), mark)
    return mark


class BigList(NamedTuple):
    """A container whose objects each worker copies, by writing their reference counts."""

    name: str
    items: int
    bytes: int


def _object_bytes(value: Any, seen: dict[int, Any], depth: int = 0) -> int:
    if id(value) in seen:
        return 0
    seen[id(value)] = value
    if isinstance(value, _ARRAYS):
        return 128  # The header alone: reading leaves the data's pages shared.
    members = _members(value) if depth < _DEEPEST else None
    inner = itertools.islice(members or (), _ITEMS_WEIGHED)
    return sys.getsizeof(value) + sum(_object_bytes(member, seen, depth + 1) for member in inner)


def attributes(root: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each object that `root` holds, nearest first and with its path, short of long containers."""
    seen, queue = {id(root)}, [(name, root, 0)]
    for path, value, depth in itertools.islice(queue, _LONG_CONTAINER):
        yield path, value
        if isinstance(value, (list, tuple, dict)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            named = [(f"{path}[{key!r}]", item) for key, item in itertools.islice(items, 32)]
        elif _members(value) is not None and hasattr(value, "__dict__"):
            named = [(f"{path}.{key}", item) for key, item in vars(value).items()]
        else:
            continue
        for inner_path, item in named if depth < _DEEPEST else ():
            if id(item) not in seen:
                seen.add(id(item))
                queue.append((inner_path, item, depth + 1))


def big_lists(dataset: Any) -> list[BigList]:
    """The largest first."""
    found = []
    for path, value in attributes(dataset, "dataset"):
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = value.ravel()
        elif not isinstance(value, (list, tuple, dict)):
            continue
        if len(value) >= _LONG_CONTAINER:
            items = value.items() if isinstance(value, dict) else value
            some = list(itertools.islice(items, 0, None, len(value) // _ITEMS_WEIGHED))
            seen: dict[int, Any] = {}
            weight = sum(_object_bytes(item, seen) for item in some) * len(value) // len(some)
            found.append(BigList(path, len(value), weight))
    return sorted(found, key=lambda big: -big.bytes)
