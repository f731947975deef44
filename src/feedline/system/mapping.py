"""An array over memory that a system call has mapped."""

import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray


class _Owner:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}


def array_at(address: int, size: int, unmap: Callable[[], object]) -> NDArray[np.uint8]:
    """`unmap` is called when its last view dies. Unlike `mmap.mmap`, it holds no descriptor."""
    owner = _Owner(address, size)
    weakref.finalize(owner, unmap).atexit = False
    return np.asarray(owner)
