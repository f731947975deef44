"""Seeded mode's randomness: a sample's draws depend only on (seed, epoch, position, index)."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices
from feedline.randomness.draws import BEGINNING, Draws, SeededDraws
from feedline.randomness.first_use import FirstUse, SetUp
from feedline.randomness.generators import (
    OPENCV_DRAWS,
    Generators,
    global_handles,
    mix,
    salted,
    seed_opencv,
)
from feedline.randomness.guards import Block, Runs
from feedline.randomness.own import DatasetGenerators
from feedline.randomness.proof import cannot_draw
from feedline.randomness.sample_rng import current, seeding_new_generators
from feedline.randomness.search import MAKERS, Search
from feedline.randomness.seeder import SEARCHES_AFTER_TASKS, Seeder
from feedline.system.interrupts import restoring
from feedline.system.thread_pools import OneThread

T = TypeVar("T")

_BATCH = -1  # Stands for the index when the whole batch is seeded.


def _on_one_thread(function: Callable[[], T]) -> T:
    """Call a function with a worker's thread count. The current sample is put back afterwards."""
    threads, outer = OneThread(), (current.seed, current.key, current.generator)

    def call() -> T:
        threads.apply()
        return function()

    def put_back() -> None:
        threads.undo()
        current.seed, current.key, current.generator = outer

    return restoring(call, put_back)


class _ReplicaDraws(SeededDraws):
    """A stream's: the global generators are seeded once, and `feedline.rng()` for each batch."""

    def __init__(self, key: int, batch_size: int, swaps: bool) -> None:
        handles = global_handles()
        super().__init__(handles, [salted(key, handle.salt) for handle in handles], swaps)
        self._key, self._batch_size = key, batch_size

    def around(self, position: int, function: Callable[[], T]) -> T:
        batch = position // self._batch_size + 1
        current.enter(self._key if position == BEGINNING else mix(self._key, batch))
        return self.under(function)


class SampleSeeder(Seeder):
    """Seeds the global generators, those that the search finds, new ones and `feedline.rng()`."""

    is_per_sample = True
    _NOT_PICKLED = ("search", "_own", "_first_use", "_globals", "_may_draw", "_opencv")
    _set_up_fault: str | None = None
    _searched_after: frozenset[Block] = frozenset()

    @functools.cached_property
    def _globals(self) -> Generators:
        return Generators(global_handles())

    @functools.cached_property
    def _own(self) -> DatasetGenerators:
        own = DatasetGenerators(self._search_cache.made)
        own.look_at(self.search)
        return own

    @functools.cached_property
    def _first_use(self) -> FirstUse:
        return FirstUse(self.search, self)

    @functools.cached_property
    def _may_draw(self) -> tuple[bool, bool]:
        """Whether the samples may, and whether they or the collation may."""
        in_samples = not cannot_draw(self._roots[0], self._search_cache)
        return in_samples, in_samples or not cannot_draw(self._roots, self._search_cache)

    @property
    def draws_nothing(self) -> bool:
        return not self._may_draw[1]

    def _search_again(self) -> None:
        own = self._own  # It must have seen the generators as they were.
        super()._search_again()
        own.look_at(self.search)
        for name in ("_first_use", "_may_draw"):
            vars(self).pop(name, None)

    def prepare(self) -> None:
        if self._may_draw[1]:
            _ = self._own, self._first_use

    def base_seed(self, epoch: int) -> int:
        return mix(self.seed, epoch) >> 2

    def start_worker(self, worker_seed: int, worker_init_fn: Callable[[], None] | None) -> None:
        OneThread().apply()
        if worker_init_fn is not None:
            _ = self._own  # It notes which generators are alike before that can change.
        super().start_worker(worker_seed, worker_init_fn)
        if worker_init_fn is not None:
            self._search_again()

    def seed_in_worker_info(self, worker_seed: int) -> int:
        return worker_seed if current.seed is None or not self.seeds_samples else current.seed >> 2

    def enter(self, epoch: int, dataset_changed: bool, pure: bool) -> None:
        super().enter(epoch, dataset_changed, pure)
        if dataset_changed:
            self._search_again()
        self.seeds_samples, self._tasks = not pure and self._may_draw[0], 0

    def loading(self, function: Callable[[], T]) -> T:
        if not self._may_draw[1]:
            return _on_one_thread(function)
        # OpenCV's cannot be put back, so the trainer's is touched only for code that needs it.
        wanted = self._in_worker or self.search.names & OPENCV_DRAWS
        self._opencv = sys.modules.get("cv2") if wanted else None

        def load() -> T:
            return self._own.loading(lambda: self._watched(function), not self._in_worker)

        def seeded() -> T:
            return seeding_new_generators(lambda: _on_one_thread(load))

        return seeded() if self._in_worker else self._globals.preserving(seeded)

    def streaming(self, function: Callable[[], T]) -> T:
        return _on_one_thread(function)

    def _watched(self, function: Callable[[], T]) -> T:
        modules = len(sys.modules)
        result = self._first_use.watching(function)
        self._tasks += 1
        may_have_made = self.search.names & MAKERS and self._tasks in SEARCHES_AFTER_TASKS
        if may_have_made or len(sys.modules) > modules:
            search = Search(self._roots, self._search_cache)
            self._own.adopt(search.found, search.bound, late=True)
        return result

    def sample_seeds(self, positions: Indices, indices: Indices) -> NDArray[np.uint64]:
        return mix(positions.view(np.uint64) + np.uint64(self._epoch_seed), indices.view(np.uint64))

    def seed_sample(self, position: int, key: Any) -> None:
        seed = self.sample_seed(position, key)
        current.enter(seed)
        self._globals.seed(seed)
        self._own.seed(seed)
        if self._opencv is not None:
            seed_opencv(self._opencv, seed)

    def seed_batch(self, position: int, label: Any) -> None:
        if self._may_draw[1]:
            self.seed_sample(position, (_BATCH, label))

    def end_batch(self) -> str | None:
        if self._may_draw[1] and (missed := self._own.missed) is not None:
            return (
                f"the generator {missed.path} was made while a sample was loading, in a way that "
                "seeded mode cannot seed. Make it in __init__, or draw from feedline.rng()."
            )
        return self._set_up_fault

    def _shared_states(self) -> Any:
        rng = current.generator and current.generator.bit_generator.state
        return self._globals.fingerprint(), current.key, rng

    def set_up_begins(self, block: Block | None) -> None:
        self._saved = self._globals.save(), self._own.saver()
        # We cannot tell whether such a block's own seeding covers all its draws, so we seed too.
        if block and (block.sets_seed or block.passes_seed) and block.runs is not Runs.FOR_EACH_KEY:
            seed = 0 if block.runs is Runs.ONCE else self._epoch_seed
            self._globals.seed(mix(seed))
            self._own.seed(mix(seed))
        self._before_set_up = self._shared_states(), self._own.states()
        current.begin_set_up()

    def set_up_ends(self, set_up: SetUp | None) -> None:
        (shared, own), (states, put_back_own) = self._before_set_up, self._saved
        drew, took_entropy = shared != self._shared_states(), current.end_set_up()
        drawn = [found for found, state in self._own.states().items() if state != own.get(found)]
        # Only one sample in each worker does the set-up, which must not shift that one's draws.
        self._globals.restore(states)
        put_back_own()
        known = len(self._own)
        keeps_data = set_up is not None and self._adopt_what_was_stored(set_up)
        if set_up is None or self._may_have_hidden_one(set_up.block, took_entropy):
            search = Search(self._roots, self._search_cache)
            made = self._own.adopt(search.found, search.bound)
            # What goes to a closure's variable or a slot is not among the stored values.
            keeps_data = keeps_data and not (made and set_up and not set_up.stored)
        if set_up is None or set_up.block.sets_seed or not keeps_data:
            return
        if set_up.block.runs is Runs.FOR_EACH_KEY:
            # Albumentations draws even for a plain resize, and caches of those are common.
            drawn = [found for found in drawn if not self.search.is_held_by_a_library(found)]
        is_unseeded = took_entropy and not set_up.block.passes_seed and len(self._own) == known
        if drew or drawn or is_unseeded:
            self._set_up_fault = (
                f"{set_up.name} is set up on first use with random draws, so each worker would "
                "get another. Move that to __init__, or give it a fixed seed on the spot, as with "
                "np.random.default_rng(0) or torch.manual_seed(0)."
            )

    def _may_have_hidden_one(self, block: Block, took_entropy: bool) -> bool:
        """Whether to search the whole dataset for a new generator. For a cache, only once."""
        if block.runs is Runs.FOR_EACH_KEY and block in self._searched_after:
            return False
        self._searched_after |= {block}
        return took_entropy or bool(block.names & MAKERS)

    def _adopt_what_was_stored(self, set_up: SetUp) -> bool:
        """Returns whether the set-up may have left anything behind but generators."""
        known, data = len(self._own), False
        for value, path in set_up.stored:
            search = Search(value, self._search_cache, path)
            if path is None and search.found:  # A global gets its path from the code that names it.
                search = Search(self._roots, self._search_cache)
            made = self._own.adopt(search.found, search.bound)
            data = data or not (made or type(value) in (bool, int))
        return data or len(self._own) == known

    def stream_draws(self, epoch: int, replica: int, batch_size: int, saved: Any) -> Draws:
        # The global generators are seeded once for each replica, and the stream's own not at all,
        # since its replicas may need to shuffle alike.
        key = mix(self.seed, epoch, replica)
        return _ReplicaDraws(key, batch_size, swaps=not self._in_worker)
