"""The loader calls `set_epoch` until the user does."""

import itertools
import multiprocessing
import random
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline
from tests.engine.support import Items, flat, run_epochs


class Plain(Items):
    def __init__(self, length=4, first=0):
        self.length, self.epoch = length, first

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


class OtherName(Items):
    current = None

    def set_epoch(self, number):
        self.current, self.reads = number, 0

    def __getitem__(self, index):
        self.reads += 1
        return self.current


class Derived(Items):
    seed = 7

    def set_epoch(self, epoch):
        self.seed = 100 + epoch

    def __getitem__(self, index):
        return self.seed - 100


class Wrapper(Items):
    def __init__(self, length):
        self.length, self.parts = length, [Plain()]

    def set_epoch(self, epoch):
        for part in self.parts:
            part.set_epoch(epoch)

    def __getitem__(self, index):
        return self.parts[0][index]


class Shared(Items):
    def __init__(self, length):
        self.length, self.shared = length, multiprocessing.Value("i", 0)

    def set_epoch(self, epoch):
        self.shared.value = epoch

    def __getitem__(self, index):
        return self.shared.value


class InADict(Items):
    def __init__(self, length):
        self.length, self.config = length, {"epoch": 0}

    def set_epoch(self, epoch):
        self.config["epoch"] = epoch

    def __getitem__(self, index):
        return self.config["epoch"]


class Ramp(Items):
    strength = 0.0

    def set_epoch(self, epoch):
        self.strength = epoch / 8

    def __getitem__(self, index):
        return int(self.strength * 8)


class InATensor(Items):
    def __init__(self, length):
        self.length, self.shared = length, torch.tensor(0).share_memory_()

    def set_epoch(self, epoch):
        self.shared.fill_(epoch)

    def __getitem__(self, index):
        return int(self.shared)


class InATransform(Items):
    class Transform:
        number = 0

    def __init__(self, length):
        self.length, self.transform = length, self.Transform()

    def set_epoch(self, epoch):
        self.transform.number = epoch

    def __getitem__(self, index):
        return self.transform.number


class Reshuffled(Items):
    """Each call builds on the one before."""

    def __init__(self, length):
        self.length, self.items = length, list(range(length))

    def set_epoch(self, epoch):
        random.shuffle(self.items)

    def __getitem__(self, index):
        return self.items[index]


kinds = pytest.mark.parametrize(
    "kind", [Plain, OtherName, Derived, Wrapper, Shared, InADict, Ramp, InATensor, InATransform]
)
placements = pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["in process", "workers", "persistent"],
)


def epoch_of(loader):
    (number,) = set(flat(loader))
    return number


@kinds
@placements
def test_it_is_called_until_the_user_calls_it(kind, workers):
    dataset, method = kind(4), vars(kind)["set_epoch"]
    loader = feedline.DataLoader(data.Subset(dataset, range(4)), 2, seed=0, **workers)
    seen = [epoch_of(loader) for _ in range(3)]
    for number in (30, 31):
        dataset.set_epoch(number)
        seen.append(epoch_of(loader))
    assert [*seen, epoch_of(loader)] == [0, 1, 2, 30, 31, 31]
    assert vars(kind)["set_epoch"] is method


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="equal small ints are one object")
@pytest.mark.parametrize("kind", [Plain, OtherName, Wrapper])
def test_a_call_with_the_number_that_it_has_already_counts_too(kind):
    dataset = kind(4)
    loader = feedline.DataLoader(dataset, 2, seed=0)
    list(loader)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert epoch_of(loader) == epoch


@pytest.mark.parametrize("first", [-1, 0, None])
def test_the_number_that_a_dataset_starts_with_is_no_call(first):
    loader = feedline.DataLoader(Plain(first=first), 2, seed=0)
    assert [epoch_of(loader) for _ in range(3)] == [0, 1, 2]


def test_a_class_that_counts_from_one_is_called_and_an_earlier_call_stands():
    class FromOne(Plain):
        def __init__(self):
            self.length = 4
            self.epoch = 1

    assert epoch_of(feedline.DataLoader(FromOne(), 2, seed=0)) == 0
    dataset = FromOne()
    dataset.set_epoch(7)
    assert [epoch_of(feedline.DataLoader(dataset, 2, seed=0)) for _ in range(2)] == [7, 7]


def test_matching_mode_calls_nothing():
    loader = feedline.DataLoader(Plain(first=-1), 2)
    assert [epoch_of(loader) for _ in range(2)] == [-1, -1]


@kinds
def test_the_users_number_stands_for_every_loader(kind):
    dataset = kind(8)
    train, validation = (feedline.DataLoader(dataset, 2, seed=0) for _ in range(2))
    for number in (30, 31):
        dataset.set_epoch(number)
        assert [epoch_of(loader) for loader in (train, validation, validation)] == [number] * 3


@kinds
@placements
@pytest.mark.parametrize("validated", [4, 40])
def test_validation_never_changes_a_running_epoch(kind, workers, validated):
    dataset = kind(40)
    train = feedline.DataLoader(dataset, 2, seed=0, **workers)
    validation = feedline.DataLoader(data.Subset(dataset, range(validated)), 20, seed=0)
    for epoch in range(2):
        seen = set()
        for step, batch in enumerate(train):
            seen |= set(batch.tolist())
            if step % 6 == 0:
                list(validation)
        assert seen == {epoch}


def test_validation_does_not_reshuffle_under_a_running_epoch():
    dataset = Reshuffled(40)
    train = feedline.DataLoader(dataset, 2, seed=0, collate_fn=torch.tensor)
    validation = feedline.DataLoader(data.Subset(dataset, range(4)), 2, seed=0)
    assert sorted(flat(batch for batch in train if list(validation))) == list(range(40))


@kinds
def test_an_idle_validation_iterator_does_not_hold_training_back(kind):
    dataset = kind(40)
    train = feedline.DataLoader(dataset, 2, seed=0)
    idle = iter(feedline.DataLoader(data.Subset(dataset, range(20)), 2, seed=0))
    list(itertools.islice(idle, 3))
    assert [epoch_of(train) for _ in range(3)] == [0, 1, 2]


def test_a_reshuffle_that_cannot_be_undone_is_an_error():
    loader = feedline.DataLoader(Reshuffled(40), 2, seed=0, collate_fn=torch.tensor)
    with pytest.raises(RuntimeError, match="changed its order for good"):
        for _ in loader:
            next(iter(loader))


def test_kept_workers_whose_calls_come_out_differently_are_an_error():
    class Unseeded(Reshuffled):
        def set_epoch(self, epoch):
            np.random.default_rng().shuffle(self.items)

    with pytest.raises(RuntimeError, match="gives each worker another order"):
        for _, batches in feedline.DataLoader(Unseeded(40), 2, num_workers=2, seed=0).epochs(2):
            list(batches)


class Again:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        while True:
            yield from self.inner


class Endless(feedline.DataLoader):
    """One iterator for all epochs, as timm's and Ultralytics' loaders have."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.steps = len(self.batch_sampler)
        object.__setattr__(self, "batch_sampler", Again(self.batch_sampler))
        self.running = super().__iter__()

    def __iter__(self):
        return itertools.islice(self.running, self.steps)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_pass_over_the_shuffle_is_a_new_order(workers):
    first, second = (
        list(map(flat, run_epochs(Endless(range(32), 4, True, num_workers=count, seed=0), 5)))
        for count in (workers, 0)
    )
    assert first == second and len(set(map(tuple, first))) == 5


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("numbers", [[5, 6, 9, 2], None])
def test_reading_ahead_does_not_outrun_the_users_set_epoch(workers, numbers):
    sampler, reference = (data.DistributedSampler(range(64), 2, 0) for _ in range(2))
    loader = Endless(range(64), 4, sampler=sampler, num_workers=workers, seed=0)
    for number in numbers or range(4):
        time.sleep(0.05)
        if numbers:
            sampler.set_epoch(number)
        reference.set_epoch(number)
        assert flat(loader) == list(reference)


def test_a_distributed_sampler_that_is_never_called_warns_once():
    sampler = data.DistributedSampler(range(8), 2, 0)
    loader = feedline.DataLoader(range(8), 2, sampler=sampler)
    next(iter(loader))
    assert flat(loader) == list(sampler)
    with pytest.warns(UserWarning) as caught:
        assert list(map(flat, run_epochs(loader, 3))) == [list(sampler)] * 3
    assert ["still at epoch 0" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_distributed_sampler_that_needs_no_call_does_not_warn(shuffle):
    sampler = data.DistributedSampler(range(8), 2, 0, shuffle)
    loader = feedline.DataLoader(range(8), 2, sampler=sampler)
    for epoch in range(4):
        if shuffle:
            sampler.set_epoch(epoch)
        assert flat(loader) == list(sampler)


@kinds
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="an unchanged small int does not show")
def test_the_users_numbers_stand_after_a_pass_for_statistics(kind):
    dataset, seen = kind(4), []
    loader = feedline.DataLoader(dataset, 2, seed=0)
    list(loader)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        seen.append(epoch_of(loader))
    assert seen == [0, 1, 2]
