"""Seeded mode's shuffle. Stored states rely on it, so it must never change."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

import numpy as np

from feedline.protocol import Indices
from feedline.randomness.generators import mix

_LARGEST_STORED = 1 << 20
_ROUNDS = 6


class _Legacy(threading.local):
    """NumPy promises never to change this generator's streams. It is slow to make."""

    def __init__(self) -> None:
        self.generator = np.random.RandomState(0)


_legacy = _Legacy()


def shuffle(length: int, seed: int, epoch: int) -> Callable[[Indices], Indices]:
    """A function from positions to indices that permutes `range(length)`."""
    key = mix(seed, epoch, length)
    if length <= _LARGEST_STORED:
        _legacy.generator.seed([key >> 32, key & 0xFFFFFFFF])
        return _legacy.generator.permutation(length).take
    side = math.isqrt(length - 1) + 1
    keys = [np.uint64(mix(key, number)) for number in range(_ROUNDS)]

    def scramble(values: Indices) -> Indices:
        """A Feistel network on a square just large enough, which needs no memory."""
        left, right = np.divmod(values.astype(np.uint64), np.uint64(side))
        for round_key in keys:
            noise = (right ^ round_key) * np.uint64(0xBF58476D1CE4E5B9)
            noise = (noise ^ (noise >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
            total = left + (((noise >> np.uint64(32)) * np.uint64(side)) >> np.uint64(32))
            # The sum is below twice the side, and a negative difference wraps to a huge one.
            left, right = right, np.minimum(total, total - np.uint64(side))
        return (left * np.uint64(side) + right).astype(np.int64)

    def lookup(positions: Indices) -> Indices:
        indices = scramble(positions)
        while (outside := indices >= length).any():
            indices[outside] = scramble(indices[outside])
        return indices

    return lookup
