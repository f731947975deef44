"""Names a view of an `np.memmap` by its file, so that a pickle need not hold its data."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class MemmapReference(NamedTuple):
    path: str
    inode: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    def is_current(self) -> bool:
        return os.path.exists(self.path) and os.stat(self.path).st_ino == self.inode

    def open(self) -> NDArray[Any]:
        whole = np.memmap(self.path, mode="r")
        try:
            return np.ndarray(self.shape, self.dtype, whole, self.offset, self.strides)
        except (TypeError, ValueError):
            raise OSError(f"{self.path!r} was truncated after it was mapped") from None


def reference_to(array: NDArray[Any]) -> MemmapReference | None:
    """None unless the array is in a named file. A copy-on-write map may hold edits of its own."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole, np.memmap) or whole.mode == "c" or whole.filename is None:
        return None
    path = os.fspath(whole.filename)
    if not os.path.exists(path):
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return MemmapReference(
        path, os.stat(path).st_ino, offset, array.shape, array.strides, array.dtype
    )
