"""A box in a strided array is a list of runs: equally long stretches of adjacent bytes."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices

Shape = tuple[int, ...]


def c_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=16)
def _runs_in_box(size: Shape, strides: Shape, itemsize: int) -> Indices:
    axis, run_bytes = len(size), itemsize
    while axis and (strides[axis - 1] == run_bytes or size[axis - 1] == 1):
        axis -= 1
        run_bytes *= size[axis]
    offsets = np.zeros(1, np.int64)
    for extent, stride in zip(size[:axis], strides, strict=False):
        offsets = (offsets[:, None] + np.arange(extent) * stride).ravel()
    return offsets


def is_one_run(size: Shape, strides: Shape, itemsize: int) -> bool:
    return len(_runs_in_box(size, strides, itemsize)) == 1


def run_offsets(starts: Indices, size: Shape, strides: Shape, itemsize: int) -> Indices:
    """Where each run lies, of the boxes that begin at the byte offsets `starts`."""
    within = _runs_in_box(size, strides, itemsize)
    return starts if len(within) == 1 else (starts[:, None] + within).ravel()


def byte_rows(array: NDArray[Any], count: int) -> NDArray[np.uint8]:
    """A C-ordered array as so many rows of bytes."""
    return array.reshape(count, -1).view(np.uint8)


def box_slices(corner: Any, size: Shape) -> tuple[slice, ...]:
    return tuple([slice(start, start + n) for start, n in zip(corner, size, strict=True)])
