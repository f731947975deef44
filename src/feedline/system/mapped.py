"""Copying from a mapped file that may be truncated under us, and advice on what to read next."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.system.files import ON_LINUX

_MOST_VECTORS = 1024  # IOV_MAX.
_MOST_BYTES_PER_CALL = 1 << 30  # The kernel stops at 2 GiB.
_VECTOR_BYTES = 16
# From this length on, a Python loop over rows beats NumPy's indexing and a second copy.
_LONG_ROW_BYTES = 4096


def _address(array: NDArray[Any]) -> int:
    # Several times faster than `array.ctypes.data`.
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


def guarded_copy(addresses: NDArray[np.int64], out: NDArray[np.uint8]) -> bool:
    """Fill each row of `out` from an address. False where a plain copy would raise SIGBUS.

    The kernel does the copying, as if from one process to another, so a page that is past the
    end of its file, or that the disk cannot read, only fails the call. Needs `CAN_GUARD`.
    """
    count, run_bytes = out.shape
    if run_bytes > _MOST_BYTES_PER_CALL:
        return all(
            guarded_copy(address + start, row[None, start : start + _MOST_BYTES_PER_CALL])
            for address, row in zip(addresses[:, None], out, strict=True)
            for start in range(0, run_bytes, _MOST_BYTES_PER_CALL)
        )
    vectors = np.empty((count + 1, 2), np.int64)
    vectors[1:, 0] = addresses
    vectors[1:, 1] = run_bytes
    words, first, target = vectors.data, _address(vectors), _address(out)
    step = min(_MOST_VECTORS, _MOST_BYTES_PER_CALL // run_bytes)
    for start in range(0, count, step):
        runs = min(step, count - start)
        words[0, 0] = target + start * run_bytes
        words[0, 1] = size = runs * run_bytes
        sources = first + (start + 1) * _VECTOR_BYTES
        copied = _write_to_process(os.getpid(), sources, runs, first, 1, 0)
        if copied != size:
            if copied < 0 and (code := ctypes.get_errno()) != errno.EFAULT:
                raise OSError(code, os.strerror(code))
            return False
    return True


def _can_guard() -> bool:
    """A container's seccomp profile may forbid the call."""
    source, out = np.ones(1, np.uint8), np.zeros((1, 1), np.uint8)
    try:
        return guarded_copy(np.array([_address(source)]), out) and bool(out[0, 0])
    except OSError:
        return False


CAN_GUARD = False
if ON_LINUX and ctypes.sizeof(ctypes.c_void_p) == 8:
    _write_to_process = ctypes.CDLL(None, use_errno=True).process_vm_writev
    _write_to_process.restype = ctypes.c_ssize_t
    _write_to_process.argtypes = [ctypes.c_int, *[ctypes.c_size_t] * 5]
    CAN_GUARD = _can_guard()


def plain_copy(
    memory: NDArray[np.uint8], offsets: NDArray[np.int64], out: NDArray[np.uint8]
) -> None:
    """Fill each row of `out` from an offset in `memory`, with no guard."""
    row_bytes = out.shape[1]
    if row_bytes >= _LONG_ROW_BYTES:
        source, target = memory.data, out.data.cast("B")
        for place, offset in zip(range(0, out.size, row_bytes), offsets.tolist(), strict=True):
            target[place : place + row_bytes] = source[offset : offset + row_bytes]
    else:
        row = np.dtype((np.void, row_bytes))
        every_row = np.ndarray((len(memory) - row_bytes + 1,), row, memory.data, strides=(1,))
        out.view(row)[:, 0] = every_row[offsets]


def map_for_random_reads(fd: int) -> NDArray[np.uint8]:
    """The whole file, read-only. A page that is missing is read alone, without its neighbours."""
    mapping = mmap.mmap(fd, 0, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_RANDOM"):
        mapping.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapping, np.uint8)


def start_reading(fd: int, offset: int, size: int) -> None:
    """Have the system read these bytes into its cache, without waiting. Size 0 means all."""
    if ON_LINUX:
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, offset, size, os.POSIX_FADV_WILLNEED)
