"""What a fetcher asks about randomness. Each mode has its own answers, in a subclass."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices
from feedline.randomness.draws import Draws
from feedline.randomness.generators import OPENCV_DRAWS, key_number, mix, seed_opencv
from feedline.randomness.sample_rng import current
from feedline.randomness.search import MAKERS, Found, Search, SearchCache

T = TypeVar("T")

#: When the dataset is searched again, for generators that its samples have made.
SEARCHES_AFTER_TASKS = (1, 8, 64, 512)


class Seeder:
    """Seeds the generators of the process that loads. It is made in the trainer, and copied.

    A fetcher calls `start_worker` once if it is in a worker, `enter` for each epoch, and `loading`
    around each task. Within that, if `seeds_samples`, it calls `seed_sample` before each sample.
    After each batch of a map dataset it calls `end_batch`.
    """

    #: Whether each sample has seeds of its own, so that the order of loading does not matter.
    is_per_sample = False
    _NOT_PICKLED: tuple[str, ...] = ("search",)

    def __init__(self, seed: int, dataset: Any, collate_fn: Any, search_cache: SearchCache) -> None:
        self.seed, self._roots, self._search_cache = seed, (dataset, collate_fn), search_cache
        self._in_worker = self.seeds_samples = False
        self._epoch_seed = 0
        #: What the trainer is to log, once.
        self._log_lines: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has other objects, so it searches for itself."""
        return {name: value for name, value in vars(self).items() if name not in self._NOT_PICKLED}

    @functools.cached_property
    def search(self) -> Search:
        return Search(self._roots, self._search_cache)

    def _search_again(self) -> None:
        self.search = Search(self._roots, self._search_cache)

    def new_generator(self) -> Found | None:
        """One that the dataset has got since it was searched, if its code can make any."""
        if not self.search.names & MAKERS:
            return None
        known = {id(found.generator) for found in self.search.found}
        now = Search(self._roots, self._search_cache).found
        return next((found for found in now if id(found.generator) not in known), None)

    @property
    def draws_nothing(self) -> bool:
        """Whether that is proven, of the samples and of the collation."""
        return False

    def end_batch(self) -> str | None:
        """Returns why this batch and all further ones cannot be trusted, once that is so."""
        return None

    def seed_sample_in_thread(self, seed: int) -> None:
        """Seed what each thread has of its own: `feedline.rng()` and OpenCV's generator."""
        current.enter(seed)
        if self.search.names & OPENCV_DRAWS and (opencv := sys.modules.get("cv2")):
            seed_opencv(opencv, seed)

    def take_log_lines(self) -> list[str]:
        log_lines, self._log_lines = self._log_lines, []
        return log_lines

    def prepare(self) -> None:
        """Do in the trainer what each forked worker would otherwise do."""

    def base_seed(self, epoch: int) -> int:
        """torch's `base_seed`: each worker is seeded with this plus its id."""
        return self.seed

    def start_worker(self, worker_seed: int, worker_init_fn: Callable[[], None] | None) -> None:
        self._in_worker = True
        if worker_init_fn is not None:
            worker_init_fn()

    def seed_in_worker_info(self, worker_seed: int) -> int:
        return worker_seed

    def enter(self, epoch: int, dataset_changed: bool, pure: bool) -> None:
        self._epoch_seed = mix(self.seed, epoch)

    def loading(self, function: Callable[[], T]) -> T:
        return function()

    def streaming(self, function: Callable[[], T]) -> T:
        """Like `loading`, for a stream. Its `Draws` see to the generators."""
        return function()

    def sample_seed(self, position: int, key: Any) -> int:
        return mix(self._epoch_seed + position, key if type(key) is int else key_number(key))

    def sample_seeds(self, positions: Indices, indices: Indices) -> NDArray[np.uint64] | None:
        """`sample_seed` for many samples, if samples have seeds of their own."""
        return None

    def seed_sample(self, position: int, key: Any) -> None:
        pass

    def seed_batch(self, position: int, label: Any) -> None:
        """Before code that gets a whole batch, such as a `collate_fn`."""

    def stream_draws(self, epoch: int, replica: int, batch_size: int, saved: Any) -> Draws:
        """The generators under which one replica of a stream runs."""
        raise NotImplementedError
