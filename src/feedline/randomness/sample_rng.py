"""`feedline.rng()`: a NumPy generator that belongs to the sample being loaded."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import tempfile
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from feedline.randomness.generators import mix
from feedline.system.interrupts import restoring

T = TypeVar("T")

# Where `default_rng()` and `Random()` get a seed if they are given none.
_numpy_seeding: Any = np.random.bit_generator
_system_bits, _seed_random = _numpy_seeding.randbits, random.Random.seed
_global_random: Any = random.random.__self__  # type: ignore[attr-defined]


class _Current(threading.local):
    """The sample that this thread is loading."""

    #: Its seed, in seeded mode and with `threads=`.
    seed: int | None = None
    #: The same, until `draw_integer` moves it on.
    key: int | None = None
    generator: np.random.Generator | None = None
    #: How many generators it has made without a seed.
    entropy_taken = 0
    _entropy_before: int | None = None

    def __init__(self) -> None:
        with torch.inference_mode(False):
            #: For `draw_integer`. Making a tensor takes several times as long as filling it.
            self.scalar = torch.empty((), dtype=torch.int64, device="cpu")

    def enter(self, seed: int | None) -> None:
        self.seed = self.key = seed
        self.generator, self.entropy_taken, self._entropy_before = None, 0, None

    def begin_set_up(self) -> None:
        """Until `end_set_up`, new generators get the same seeds whichever sample this is."""
        self._entropy_before, self.entropy_taken = self.entropy_taken, 0

    def end_set_up(self) -> bool:
        """Returns whether any was made."""
        taken, self.entropy_taken = self.entropy_taken, self._entropy_before or 0
        self._entropy_before = None
        return taken > 0

    def next_entropy(self) -> int:
        """The seed for a generator that the sample makes without one."""
        assert self.seed is not None
        self.entropy_taken += 1
        return mix(self.seed if self._entropy_before is None else 0, -self.entropy_taken)


current = _Current()


def rng() -> np.random.Generator:
    """The current sample's random generator. Call it inside `__getitem__` or a transform.

    In seeded mode it depends only on the seed, the epoch, the sample's position and its index,
    with `threads=` too. Elsewhere, torch's loader included, each call seeds a new one from
    torch's global generator, so it follows `torch.manual_seed` and differs between workers.
    """
    if current.key is None:
        return np.random.default_rng(draw_integer())
    if current.generator is None:
        current.generator = np.random.default_rng(current.key)
    return current.generator


def _bits_of_sample(count: int) -> int:
    return _system_bits(count) if current.seed is None else current.next_entropy()


def _seed_from_sample(self: random.Random, a: Any = None, version: int = 2) -> None:
    _seed_random(
        self, current.next_entropy() if a is None and current.seed is not None else a, version
    )


def _seed_global(a: Any = None, version: int = 2) -> None:
    _seed_from_sample(_global_random, a, version)


@functools.lru_cache(maxsize=1)
def _seed_temporary_names(pid: int) -> None:
    """`tempfile` makes its generator on first use in each process. That must not follow a seed."""
    with contextlib.suppress(OSError):  # There is no temporary folder.
        tempfile.mktemp()


def seeding_new_generators(function: Callable[[], T]) -> T:
    """Call a function in which generators made without a seed take one from the current sample."""
    _seed_temporary_names(os.getpid())
    stock = _numpy_seeding.randbits, random.Random.seed, random.seed

    def install(*functions: Any) -> None:
        _numpy_seeding.randbits, random.Random.seed, random.seed = functions  # type: ignore[method-assign]

    def call() -> T:
        install(_bits_of_sample, _seed_from_sample, _seed_global)
        return function()

    return restoring(call, lambda: install(*stock))


def draw_integer() -> int:
    """63 random bits that follow the same seeds as `rng()`, at a fraction of its cost."""
    if current.key is None:  # Not `draw_seed`, which follows the default device, as torch does.
        return int(current.scalar.random_().item())
    current.key = mix(current.key)
    return current.key >> 1
