"""Set-up on first use is the same in all workers, or an error. Nothing else is taken for it."""

import functools
import io
import itertools
import random

import numpy as np
import pytest
import torch

import feedline
from tests.engine.support import Items, assert_same, flat, run_epochs


class Split(Items):
    split = None

    def __getitem__(self, index):
        if self.split is None:
            self.split = self.function()
        return self.split[index], random.random()


class ShuffledAfterwards(Items):
    def __init__(self, length):
        self.length, self.order = length, []

    def __getitem__(self, index):
        if not self.order:
            self.order = list(range(self.length))
            random.shuffle(self.order)
        return self.order[index]


class Lazy(Items):
    """Its subclasses shuffle on first use with a seeded generator, which torch gets right."""

    def __init__(self, length):
        self.length, self.generator, self.seed = length, np.random.default_rng(0), 0
        self.order = None


class AfterAnEarlyReturn(Lazy):
    def load(self):
        if self.order is not None:
            return
        self.order = list(range(self.length))
        self.generator.shuffle(self.order)

    def __getitem__(self, index):
        self.load()
        return self.order[index]


class InAnElse(Lazy):
    def __getitem__(self, index):
        if self.order is not None:
            name = "old"
        else:
            self.order, name = list(range(self.length)), f"split {self.seed}"
            self.generator.shuffle(self.order)
        return self.order[index] + 0 * len(name)


class ForEachEpoch(Lazy):
    done, epoch = -1, 0

    def __getitem__(self, index):
        if self.done != self.epoch:
            self.order = self.generator.permutation(self.length)
            self.done = self.epoch
        return self.order[index]


class ForEachClass(Lazy):
    def __init__(self, length):
        super().__init__(length)
        self.order = [None, None]

    def __getitem__(self, index):
        order = self.order
        if order[index % 2] is None:
            order[index % 2] = self.generator.random()
        return order[index % 2]


LAZY = [AfterAnEarlyReturn, InAnElse, ForEachEpoch, ForEachClass]


@pytest.mark.parametrize("kind", LAZY)
def test_set_up_that_draws_is_an_error_in_any_form(kind):
    with pytest.raises(RuntimeError, match="is set up on first use"):
        list(feedline.DataLoader(kind(8), 2, seed=0))


class SeededOnTheSpot(Lazy):
    table = None

    def __getitem__(self, index):
        if self.order is None:
            self.order = np.random.RandomState(self.seed).permutation(self.length)
        if self.table is None:
            torch.manual_seed(0)
            self.table = torch.rand(self.length)
        return self.order[index] + self.table[index] + torch.rand(())


@pytest.mark.parametrize("seed", [0, None])
def test_set_up_with_a_seed_of_its_own_is_the_same_in_all_workers(seed):
    def load(workers):
        dataset = SeededOnTheSpot(8)
        dataset.seed = seed
        return flat(feedline.DataLoader(dataset, 2, num_workers=workers, seed=0))

    assert load(0) == load(3)


class Mosaic(Items):
    """Caches what it reads, in branches that also augment."""

    def __init__(self, length):
        self.length, self.pictures, self.cache = length, [None] * length, {}

    def load(self, index):
        if self.pictures[index] is None:
            self.pictures[index] = index
        return self.pictures[index]

    def __getitem__(self, index):
        count, extra = len(self.pictures), self.cache.get(-index)
        if random.random() < 2:
            extra = self.load(random.randrange(count)) + random.random()
        if index in self.cache:
            sample = self.cache[index] + random.random()
        else:
            self.cache[index] = index
            sample = index + random.random()
        return sample + extra


class OpensAndSeeds(Items):
    file = None

    def __getitem__(self, index):
        if self.file is None:
            self.file, self.generator = io.BytesIO(), np.random.default_rng()
        return self.generator.random()


class SharesAnAngle(Items):
    angle = shift = None

    def turn(self, reuse):
        if self.angle is None:
            self.angle = random.random()
        if not reuse or self.shift is None:
            self.shift = random.random()
        return self.angle + self.shift

    def __getitem__(self, index):
        self.angle = None
        return self.turn(reuse=False) + self.turn(reuse=True)


class LoadsAModel(Items):
    model = None

    def __getitem__(self, index):
        if self.model is None:
            self.model = torch.nn.Linear(1, 1)
            self.model.load_state_dict({"weight": torch.ones(1, 1)}, strict=False)
        return self.model(torch.rand(1)).item()


@pytest.mark.parametrize("kind", [Mosaic, OpensAndSeeds, SharesAnAngle, LoadsAModel])
def test_what_only_resembles_random_set_up_is_seeded_like_any_other(kind):
    first, second = (
        flat(itertools.chain(*run_epochs(feedline.DataLoader(kind(8), 2, num_workers=n, seed=0))))
        for n in (0, 2)
    )
    assert first == second and len(set(first)) == 16


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Split(8, lambda: np.random.permutation(8)), "split in"),
        (lambda: Split(8, lambda: np.random.default_rng().permutation(8)), "split in"),
        (lambda: Split(8, functools.partial(np.random.default_rng(0).permutation, 8)), "split in"),
        (lambda: ShuffledAfterwards(8), "order in"),
    ],
)
def test_set_up_that_draws_is_an_error_that_names_it(make, name, on_error, workers):
    with pytest.raises(RuntimeError, match=f"{name} .*__getitem__ is set up on first use"):
        list(feedline.DataLoader(make(), 2, num_workers=workers, seed=0, on_error=on_error))


class Caching(Items):
    def __init__(self, length):
        self.length, self.cache, self.shard, self.file = length, {}, None, None

    def __getitem__(self, index):
        if self.file is None:
            self.file = np.random.default_rng(0).permutation(self.length)
        if self.shard is None or self.shard[0] != index // 4:
            self.shard = [index // 4]
        if index in self.cache:
            return self.cache[index] + random.random()
        self.cache[index] = self.file[index]
        return self.cache[index] + random.random()


def test_set_up_that_draws_nothing_is_fine_beside_augmentation():
    first, second = (
        run_epochs(feedline.DataLoader(Caching(16), 2, True, num_workers=workers, seed=0))
        for workers in (0, 2)
    )
    assert_same(first, second)
