"""Reads samples for the cache, and refuses a dataset whose samples are random."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import numpy as np

from feedline.randomness.generators import Generators, find_generators, global_handles, handles_of
from feedline.randomness.sample_rng import current
from feedline.sources.cached.encoding import encode
from feedline.storage import Bytes

# Only reading twice reveals a generator that is made for each sample, as `default_rng()` is.
# Some later samples are read twice too, for augmentations that are seldom applied.
_FIRST_READ_TWICE, _READ_TWICE_EVERY = 4, 128

# Kept outside the dataset, where seeded mode would find them and seed them a second time.
_generators: weakref.WeakKeyDictionary[DrawWatch, Generators] = weakref.WeakKeyDictionary()


class DrawWatch:
    """Reads a dataset's samples while it watches every generator that they could draw from."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._threads: set[int] = set()
        self._reads = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return DrawWatch, (self._dataset,)

    def read(self, index: int) -> Bytes:
        """The encoded sample."""
        if self not in _generators:
            own = handles_of(find_generators(self._dataset))
            _generators[self] = Generators(global_handles() + own)
        self._threads.add(threading.get_ident())
        self._reads += 1
        sample, moved = self._watched(index, _generators[self])
        if moved and threading.active_count() > 1:  # Another thread may have drawn.
            sample, moved = self._watched(index, _generators[self])
        # Threads that load samples too draw so often that only a comparison can tell.
        if moved and self._threads == {threading.main_thread().ident}:
            raise _refusal(index, "drew random numbers")
        encoded = self._encode(sample, index)
        twice = moved or self._reads <= _FIRST_READ_TWICE or self._reads % _READ_TWICE_EVERY == 0
        if twice and not np.array_equal(self._encode(self._dataset[index], index), encoded):
            raise _refusal(index, "gave two different samples, as if it drew random numbers,")
        return encoded

    def _watched(self, index: int, generators: Generators) -> tuple[Any, bool]:
        """The sample, and whether a generator moved meanwhile."""
        before, key = generators.fingerprint(), current.key
        outer, current.generator = current.generator, None
        try:
            sample = self._dataset[index]
            if current.generator is not None or current.key != key:
                raise _refusal(index, "drew random numbers")
        finally:
            current.generator = outer
        return sample, generators.fingerprint() != before

    def _encode(self, sample: Any, index: int) -> Bytes:
        try:
            return encode(sample)
        except Exception as error:
            message = f"Cached cannot store sample {index}: {error}"
            raise TypeError(message) from error


def _refusal(index: int, deed: str) -> ValueError:
    return ValueError(
        f"the dataset {deed} for index {index}, and caching it would freeze that augmentation. "
        "Leave the fixed work in the dataset and pass the random part to Cached as `transform`."
    )
