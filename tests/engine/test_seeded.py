"""Seeded mode: the same batches however they are loaded."""

import os
import random
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import feedline
from feedline.plan.permutation import shuffle
from feedline.randomness import generators as random_state
from feedline.randomness import per_sample
from tests.engine.support import (
    Items,
    Stream,
    all_draws,
    assert_same,
    flat,
    global_states,
    picture,
    run_epochs,
    seed_everything,
)

MODULE_GENERATOR = np.random.default_rng()


class Transform:
    shared = np.random.RandomState()

    def __init__(self):
        self.generators = {"numpy": np.random.default_rng(), "torch": torch.Generator()}
        self.python = random.Random().random

    def __call__(self):
        numpy, own = self.generators.values()
        shared, module = self.shared.randn(), MODULE_GENERATOR.random()
        return numpy.random(), torch.rand((), generator=own), self.python(), shared, module


class Augmented(Items):
    def __init__(self, length):
        self.length, self.transforms = length, [[Transform()]]

    def __getitem__(self, index):
        return *all_draws(index), *self.transforms[0][0]()


class RandomItems(Items):
    def __getitems__(self, indices):
        return [(index, len(indices), random.random()) for index in indices]


def mixup(samples):
    return data.default_collate(samples), torch.rand(1), feedline.rng().random()


def slow_draws(index):
    time.sleep(0.003)
    return picture(index)[0] + np.random.rand(), *all_draws(index)


def rare_draw(index):
    return np.random.rand() if index == 7_777 else 0.0


def peeks(index):
    with torch.random.fork_rng([]):
        return torch.rand(1) if index == 900 else torch.zeros(1)


def long_sums(index):
    values = np.random.default_rng(index).random(300_000, np.float32)
    return torch.from_numpy(values).sum(), values @ values, np.float64(values) @ np.float64(values)


class Shuffling:
    def __iter__(self):
        for _ in range(6):
            yield np.random.permutation(20)[: random.randint(1, 5)].tolist()


class MadeOnFirstUse(Augmented):
    def __getitem__(self, index):
        if not hasattr(self, "late"):
            self.late = np.random.default_rng()
        return self.late.random(), *super().__getitem__(index)


CASES = {
    "a generator made on first use": lambda: (MadeOnFirstUse(30), {"batch_size": 4}),
    "owned generators": lambda: (Augmented(30), {"batch_size": 4, "shuffle": True}),
    "shared batches": lambda: (Items(30, slow_draws), {"batch_size": 16, "shuffle": True}),
    "collate_fn": lambda: (Items(300), {"batch_size": 4, "collate_fn": mixup}),
    "getitems": lambda: (RandomItems(20), {"batch_size": 4}),
    "unbatched": lambda: (Items(20, all_draws), {"batch_size": None}),
    "sampler": lambda: (Items(20, all_draws), {"batch_sampler": Shuffling()}),
    "weighted": lambda: (Items(9), {"sampler": data.WeightedRandomSampler([1] * 9, 30)}),
    "one draw in 10,000": lambda: (Items(10_000, rare_draw), {"batch_size": 16}),
    "a state that is only read": lambda: (Items(1000, peeks), {"batch_size": 16}),
    "initial_seed": lambda: (Items(600, lambda i: torch.initial_seed() % 999), {"batch_size": 4}),
    "reductions": lambda: (Items(4, long_sums), {"batch_size": 2}),
    "tensors": lambda: (data.TensorDataset(torch.arange(2e5).view(400, -1)), {"batch_size": 16}),
}


@pytest.mark.parametrize("case", CASES)
def test_any_number_of_workers_gives_the_same(case, monkeypatch):
    def load(workers):
        seed_everything(hash(workers) % 1000)
        dataset, options = CASES[case]()
        before = global_states(), torch.get_num_threads()
        batches = run_epochs(feedline.DataLoader(dataset, num_workers=workers, seed=3, **options))
        assert_same((global_states(), torch.get_num_threads()), before)
        return batches

    with monkeypatch.context() as patch:
        patch.setattr(per_sample, "cannot_draw", lambda *_: False)  # The reference seeds them all.
        expected = load(0)
    for workers in (0, 1, 3, "auto"):
        assert_same(load(workers), expected)


def test_spawned_and_persistent_workers_give_the_same():
    def load(**options):
        with feedline.DataLoader(Augmented(20), 4, True, seed=3, **options) as loader:
            return run_epochs(loader)

    assert_same(load(num_workers=2, multiprocessing_context="forkserver"), load())
    assert_same(load(num_workers=2, persistent_workers=True), load())


def test_draws_differ_between_samples_epochs_repeats_seeds_and_generators():
    batches = [
        batch
        for seed in (0, 1 << 32)
        for epoch in run_epochs(
            feedline.DataLoader(Augmented(2), 4, sampler=[0, 0, 1, 1], seed=seed)
        )
        for batch in epoch
    ]
    values = torch.cat([column.flatten().double() for batch in batches for column in batch[1:]])
    assert len(values.unique()) == len(values) == 16 * 11


def test_a_drawn_seed_comes_from_torch_at_the_first_iter():
    def order(seed):
        loader = feedline.DataLoader(range(50), 50, True, num_workers="auto")
        torch.manual_seed(seed)
        assert type(loader.num_workers + 0) is int
        return flat(loader)

    assert order(1) == order(1) != order(2)


@given(st.integers(0, 5))
def test_numpy_states_are_restored_with_their_spare_normal(normals):
    generator, twin = np.random.RandomState(1), np.random.RandomState(1)
    generator.randn(normals), twin.randn(normals)
    generators = random_state.Generators(random_state.handles_of([generator]))
    generators.preserving(lambda: generator.randn(701))
    assert generator.randn(3).tolist() == twin.randn(3).tolist()


@pytest.mark.parametrize("length", [1, 2, 1000, (1 << 20) + 1, 1_500_000])
def test_the_shuffle_is_a_fair_permutation(length):
    positions = np.arange(length)
    first, second = (shuffle(length, 0, epoch)(positions) for epoch in (0, 1))
    assert (np.sort(first) == positions).all()
    if length >= 1000:
        for one, other in ((first, positions), (first, second), (first[1:], first[:-1])):
            assert abs(np.corrcoef(one, other)[0, 1]) < 4 / length**0.5


def test_the_shuffle_never_changes():
    assert shuffle(10, 0, 0)(np.arange(10)).tolist() == [7, 9, 5, 4, 6, 8, 1, 3, 2, 0]
    assert shuffle(2 * 10**9, 0, 0)(np.arange(3)).tolist() == [903318974, 1390725523, 488556841]


def test_two_billion_samples_start_at_once():
    batch = next(iter(feedline.DataLoader(range(2 * 10**9), 64, True, seed=0)))
    assert len(batch.unique()) == 64 and batch.max() > 10**9


def test_set_epoch_selects_the_order():
    loader = feedline.DataLoader(Items(20, all_draws), 5, True, seed=0)
    first, second = run_epochs(loader)
    loader.set_epoch(1)
    assert_same(list(loader), second)
    loader.sampler.set_epoch(0)
    assert list(loader.sampler) == flat(batch[0] for batch in first)
    assert_same(list(loader), first)


def test_workers_share_a_batch():
    dataset = Items(12, lambda index: time.sleep(0.1) or os.getpid())
    (batch,) = feedline.DataLoader(dataset, 12, num_workers=3, seed=0)
    assert len(batch.unique()) == 3


def test_a_slow_sample_holds_up_only_its_own_batch(tmp_path):
    def first_waits_for_the_rest(index):
        (tmp_path / str(index)).touch()
        time.sleep(0.01)
        while index == 0 and not all((tmp_path / str(n)).exists() for n in range(8, 32)):
            time.sleep(0.01)
        return index

    options = {"num_workers": 2, "seed": 0, "prefetch_factor": 4, "timeout": 10}
    assert flat(feedline.DataLoader(Items(64, first_waits_for_the_rest), 8, **options)) == list(
        range(64)
    )


def test_prefetch_factor_counts_for_each_worker(tmp_path):
    dataset = Items(400, lambda index: (tmp_path / str(index)).touch() or index)
    batches = iter(feedline.DataLoader(dataset, 4, num_workers=3, seed=0, prefetch_factor=2))
    for _ in range(5):
        next(batches)
    time.sleep(0.3)
    assert len(os.listdir(tmp_path)) == (5 + 2 * 3) * 4


@pytest.mark.parametrize("workers", [0, 2])
def test_threads_run_together_and_keep_rng_deterministic(workers):
    meeting = threading.Barrier(4)

    def together(index):
        meeting.wait(10)
        return index, feedline.rng().random()

    def load(function, **options):
        return run_epochs(feedline.DataLoader(Items(32, function), 8, True, seed=0, **options))

    expected = load(lambda index: (index, feedline.rng().random()))
    assert_same(load(together, threads=4, num_workers=workers), expected)


def test_threads_seed_generators_that_a_sample_makes():
    dataset = Items(16, lambda index: (np.random.default_rng().random(), random.Random().random()))
    one, four = (feedline.DataLoader(dataset, 8, seed=0, threads=count) for count in (1, 4))
    assert_same(run_epochs(four), run_epochs(one))


def test_threads_keep_whole_batch_reads():
    class OnlyBatches(feedline.BatchSource):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            raise AssertionError("read a sample at a time")

        def read_batch(self, indices, context):
            return indices * 2

    batches = feedline.DataLoader(OnlyBatches(), 16, threads=4)
    assert torch.cat(list(batches)).tolist() == list(range(0, 80, 2))


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1)])
def test_threads_refuse_shared_generators(draw, seed):
    loader = feedline.DataLoader(
        Items(8, lambda index: draw()), 4, threads=2, num_workers=1, seed=seed
    )
    with pytest.raises(RuntimeError, match=r"feedline\.rng\(\)"):
        list(loader)


def test_a_stream_gets_one_worker_and_repeatable_draws():
    auto = feedline.DataLoader(Stream(20, all_draws), 4, num_workers="auto", seed=0)
    assert auto.num_workers == 1
    first, second = run_epochs(auto)
    assert_same(run_epochs(feedline.DataLoader(Stream(20, all_draws), 4, seed=0)), [first, second])
    assert not torch.equal(first[0][1], second[0][1])
