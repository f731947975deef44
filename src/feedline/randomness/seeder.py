"""Seeded mode's randomness: a sample's draws depend only on (seed, epoch, position, index).

Seeding costs about 8 us a sample, so cheap samples that have drawn nothing so far are loaded
unseeded, under watch. If a generator has moved at the end of such a run, the run is loaded again
and seeding stays on. Either way the result is what seeding every sample would give.
"""

from __future__ import annotations

import contextlib
import operator
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.fetch.recipe import Recipe
from feedline.protocol import Indices
from feedline.randomness.generators import Generators, global_handles, handles_of, mix, twin_salts
from feedline.randomness.sample import current
from feedline.randomness.search import Blanks, locate_generators

# Seeding a slower sample costs under 4%, which is not worth fetching any sample twice.
_CHEAP_SAMPLE_S = 200e-6
_PROBED_SAMPLES = 3
_BATCH = -1  # Stands for the index when the whole batch is seeded.


def key_number(key: Any) -> int:
    """An integer for any key, alike in every process, which `hash` is not."""
    if isinstance(key, str):
        key = key.encode("utf-8", "surrogatepass")
    if isinstance(key, bytes):
        return zlib.crc32(key)
    if isinstance(key, (np.ndarray, torch.Tensor)):
        key = key.tolist()
    if isinstance(key, (tuple, list)):
        return mix(*map(key_number, key))
    try:
        return operator.index(key)
    except TypeError:
        return 0


class _Spy:
    """Stands in for a function or object through which code can read a state without a draw."""

    def __init__(self, target: Any, seeder: Seeder) -> None:
        self._target, self._seeder = target, seeder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._seeder.peeked = True
        return self._target(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        self._seeder.peeked = True
        return getattr(self._target, name)


# `torch.initial_seed` and `fork_rng` look the first up at each call.
_STATE_READERS = (
    (torch.random, "default_generator"),
    (random, "getstate"),
    (np.random, "get_state"),
)


class Seeder:
    """Seeds the global generators, the dataset's and the `collate_fn`'s, and `feedline.rng()`."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._twins = recipe, recipe.twins
        self._owned: dict[int, Any] = {}
        self.generators = Generators(global_handles())
        self._adopt()
        # Datasets make generators on first use, and the first run may do so anywhere.
        self._first_run = True
        #: None until the first run has shown whether samples draw.
        self.needed: bool | None = None
        self.peeked = False
        self._mark: list[Any] = []
        self._probes_s: list[float] = []

    def enter(self, epoch: int, dataset_changed: bool) -> None:
        self._epoch_key = mix(self._recipe.seed, epoch)
        if dataset_changed:
            self._adopt()

    def _adopt(self) -> bool:
        """Returns whether any generator is new."""
        recipe, before, self._blanks = self._recipe, self._owned, Blanks()
        owned = locate_generators(recipe.dataset, recipe.collate_fn, blanks=self._blanks)
        if self._twins is None:
            self._twins = twin_salts(owned)
        if owned or before:
            own = handles_of(owned.values(), [self._twins.get(way, way) for way in owned])
            self._owned, self.generators = owned, Generators(global_handles() + own)
        return not owned.keys() <= before.keys()

    def may_have_more(self) -> bool:
        return self._first_run or self._blanks.filled()

    def found_more(self) -> bool:
        """Adopt generators that are new. If there are any, the last run used them unseeded."""
        look, self._first_run = self.may_have_more(), False
        return look and self._adopt()

    def sample_key(self, position: int, key: Any) -> int:
        return mix(self._epoch_key + position, key if type(key) is int else key_number(key))

    def sample_keys(self, positions: Indices, indices: Indices) -> NDArray[np.uint64]:
        return mix(positions.view(np.uint64) + np.uint64(self._epoch_key), indices.view(np.uint64))

    def seed_sample(self, position: int, key: Any) -> None:
        current.key = seed = self.sample_key(position, key)
        current.generator = None
        self.generators.seed(seed)

    def seed_batch(self, position: int, salt: Any = None) -> None:
        self.seed_sample(position, (_BATCH, salt))

    def mark(self) -> None:
        self.peeked = False
        self._mark = [current.key, self.generators.fingerprint()]

    def untouched(self) -> bool:
        """Whether nothing has used a generator since `mark`."""
        return (
            not self.peeked
            and current.generator is None
            and [current.key, self.generators.fingerprint()] == self._mark
        )

    @property
    def probing(self) -> bool:
        """Whether the next sample should stand between `mark` and `probed`."""
        return self.needed is None and len(self._probes_s) < _PROBED_SAMPLES

    def probed(self, seconds: float) -> None:
        self._probes_s.append(seconds)
        if not self.untouched():
            self.needed = True

    def end_run(self) -> None:
        current.key = current.generator = None
        if self.needed is None:
            self.needed = min(self._probes_s, default=0) > _CHEAP_SAMPLE_S

    @contextlib.contextmanager
    def unseeded(self) -> Iterator[None]:
        """Watch a run that is not seeded; `untouched()` then says whether it may be used."""
        current.key = current.generator = None  # So `feedline.rng()` draws from torch's.
        # A state that no sample's own seeding, followed by its draws, can lead back to.
        self.generators.seed(self._epoch_key)
        self.mark()
        originals = [getattr(module, name) for module, name in _STATE_READERS]
        for (module, name), original in zip(_STATE_READERS, originals, strict=True):
            setattr(module, name, _Spy(original, self))
        try:
            yield
        finally:
            for (module, name), original in zip(_STATE_READERS, originals, strict=True):
                if not isinstance(original, _Spy):  # Else another thread's, which restores it.
                    setattr(module, name, original)


def seed_rng_only(key: int) -> None:
    """Seed `feedline.rng()` for this thread and leave the shared generators alone."""
    current.key, current.generator = key, None
