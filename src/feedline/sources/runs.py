"""A box in a strided array is a list of runs: equally long stretches of adjacent bytes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices

Shape = tuple[int, ...]
Bytes = NDArray[np.uint8]

# From this length on, a Python loop over runs beats NumPy's indexing and a second copy.
_LONG_RUN_BYTES = 4096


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


def split_into_runs(
    starts: Indices, size: Shape, strides: Shape, out: NDArray[Any]
) -> tuple[Indices, Bytes]:
    """Where each run of the boxes at the byte offsets `starts` lies, and its place in `out`."""
    within = _runs_in_box(size, strides, out.itemsize)
    offsets = starts if len(within) == 1 else (starts[:, None] + within).ravel()
    return offsets, out.reshape(len(offsets), -1).view(np.uint8)


def copy_runs(memory: Bytes, offsets: Indices, out: Bytes) -> None:
    """Fill each row of `out` from an offset in `memory`."""
    run_bytes = out.shape[1]
    if run_bytes >= _LONG_RUN_BYTES:
        source, target = memory.data, out.data.cast("B")
        for place, offset in zip(range(0, out.size, run_bytes), offsets.tolist(), strict=True):
            target[place : place + run_bytes] = source[offset : offset + run_bytes]
    else:
        run = np.dtype((np.void, run_bytes))
        every_run = np.ndarray((len(memory) - run_bytes + 1,), run, memory.data, strides=(1,))
        out.view(run)[:, 0] = every_run[offsets]


def box_slices(corner: Any, size: Shape) -> tuple[slice, ...]:
    return tuple([slice(start, start + n) for start, n in zip(corner, size, strict=True)])
