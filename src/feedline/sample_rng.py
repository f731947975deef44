"""`feedline.rng()`: a NumPy generator that belongs to the sample being loaded."""

from __future__ import annotations

import threading

import numpy as np

from feedline.random_state import draw_seed


class _Current(threading.local):
    #: The current sample's seed, in seeded mode.
    key: int | None = None
    generator: np.random.Generator | None = None


current = _Current()


def rng() -> np.random.Generator:
    """The current sample's random generator. Call it inside `__getitem__` or a transform.

    In seeded mode it depends only on the seed, the epoch, the sample's position and its index,
    with `threads=` too. Elsewhere, torch's loader included, each call seeds a new one from
    torch's global generator, so it follows `torch.manual_seed` and differs between workers.
    """
    if current.key is None:
        return np.random.default_rng(draw_seed())
    if current.generator is None:
        current.generator = np.random.default_rng(current.key)
    return current.generator
