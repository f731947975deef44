"""Undoes HDF5's built-in filters: shuffle, gzip and fletcher32."""

from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

# HDF5's numbers for them, in the order in which h5py applies them.
SHUFFLE, DEFLATE, FLETCHER32 = 2, 1, 3
_CHECKSUM_BYTES = 4


def can_decode(filters: tuple[int, ...]) -> bool:
    return filters == tuple(known for known in (SHUFFLE, DEFLATE, FLETCHER32) if known in filters)


def decode(filters: tuple[int, ...], data: Any, skipped: int, out: NDArray[np.uint8]) -> None:
    """Fill `out`, which has a row of bytes for each element. `skipped` is the chunk's mask."""
    if skipped:
        filters = tuple(number for bit, number in enumerate(filters) if not skipped >> bit & 1)
    if FLETCHER32 in filters:
        data, stored = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
        if not data or imagecodecs.h5checksum_fletcher32(data) != int.from_bytes(stored, "little"):
            raise ValueError("its fletcher32 checksum does not match")
    shuffled = SHUFFLE in filters and out.shape[1] > 1
    if DEFLATE in filters:
        target: Any = np.empty(out.size, np.uint8) if shuffled else out.reshape(-1)
        try:
            data = imagecodecs.deflate_decode(data, out=target)
        except imagecodecs.DeflateError as error:
            raise ValueError(f"gzip cannot unpack it ({error})") from None
    if len(data) != out.size:
        raise ValueError(f"it holds {len(data):,} bytes, not {out.size:,}")
    if shuffled:
        # A plane at a time keeps NumPy's inner loop long.
        for byte, plane in enumerate(np.frombuffer(data, np.uint8).reshape(out.shape[::-1])):
            out[:, byte] = plane
    elif DEFLATE not in filters:
        out.reshape(-1)[:] = np.frombuffer(data, np.uint8)
