"""What samples and datasets are made of."""

from __future__ import annotations

import itertools
import math
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.system.objects import members as members

_DEEPEST = 6
_LONG_CONTAINER = 10_000
# Of a long container, so many items stand for all.
_ITEMS_SAMPLED = 200
_MOST_OBJECTS = 20_000
# Reading an array leaves its data's pages shared, so only the object around them is copied.
_ARRAY_HEADER_BYTES = 128
_ARRAYS = (torch.Tensor, np.ndarray)
_CONTAINERS = (list, tuple, dict, deque)
_CODE = (type, types.ModuleType, types.FunctionType, torch.nn.Module)
_LEAVES = (*_ARRAYS, np.generic, str, bytes, int, float, type(None))


def walk(root: Any, widest: int | None = None) -> Iterator[tuple[str, Any]]:
    """`root` and the data that it holds, nearest first, each with a path such as `.files[3]`.

    Only the first `widest` members of each object are visited. Nothing is entered twice.
    """
    entered, queue = set(), deque([("", root, 0)])
    while queue:
        path, value, depth = queue.popleft()
        if id(value) in entered or isinstance(value, _CODE):
            continue
        yield path, value
        if depth < _DEEPEST and not isinstance(value, _LEAVES) and not _is_pillow(value):
            entered.add(id(value))
            step = "[{!r}]" if isinstance(value, _CONTAINERS) else ".{}"
            for label, member in itertools.islice(members(value), widest):
                queue.append((path + step.format(label), member, depth + 1))


def held_by(root: Any) -> Iterator[tuple[str, Any]]:
    """A `walk` that stays short however large `root` is, for datasets."""
    return itertools.islice(walk(root, _ITEMS_SAMPLED), _MOST_OBJECTS)


def _is_pillow(value: Any) -> bool:
    return hasattr(type(value), "getbands")


def _shape(value: Any) -> tuple[int, ...]:
    if _is_pillow(value):
        return (*value.size, len(value.getbands()))
    strided = isinstance(value, _ARRAYS) and not getattr(value, "is_nested", False)
    return tuple(value.shape) if strided else ()


def data_bytes(sample: Any) -> int:
    """What it takes as part of a batch."""
    return sum(
        math.prod(shape) * getattr(x, "itemsize", 1) if (shape := _shape(x)) else sys.getsizeof(x)
        for _, x in walk(sample)
    )


def picture_pixels(value: Any) -> int:
    """Its pixels, if it is one picture or several, in any order of axes."""
    shape = sorted(_shape(value))
    if len(shape) > 2:
        shape.remove(next((size for size in (3, 4, 2, 1) if size in shape), shape[0]))
    return math.prod(shape) if len(shape) > 1 else 0


class BigList(NamedTuple):
    """A container whose objects each worker copies, by writing their reference counts."""

    bytes: int
    name: str
    items: int


def big_lists(dataset: Any) -> list[BigList]:
    """The largest first."""
    found = []
    for path, value in {id(x): (path, x) for path, x in held_by(dataset)}.values():
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = value.ravel()
        elif not isinstance(value, _CONTAINERS):
            continue
        if len(value) >= _LONG_CONTAINER:
            items = value.items() if isinstance(value, dict) else value
            some = list(itertools.islice(items, 0, None, len(value) // _ITEMS_SAMPLED))
            objects = {id(x): x for item in some for _, x in held_by(item)}.values()
            sizes = (_ARRAY_HEADER_BYTES if _shape(x) else sys.getsizeof(x) for x in objects)
            found.append(
                BigList(sum(sizes) * len(value) // len(some), f"dataset{path}", len(value))
            )
    return sorted(found, reverse=True)
