"""An iterator that is dropped after at most one batch leaves the loader as it was."""

import itertools

import pytest
import torch
from torch.utils import data

import feedline
from tests.engine.support import GoesOn, Items, Stream, all_draws, assert_same, flat, run_epochs
from tests.engine.test_set_epoch import Reshuffled


class StreamThatGoesOn(GoesOn, data.IterableDataset):
    pass


CASES = {
    "shuffled": lambda: {"dataset": Items(12, all_draws), "shuffle": True},
    "drawn seed": lambda: {"dataset": Items(12), "shuffle": True, "shard": True, "seed": None},
    "distributed": lambda: {
        "dataset": Items(12),
        "sampler": data.DistributedSampler(range(12), 2, 0),
    },
    "stateful sampler": lambda: {"dataset": Items(99), "sampler": GoesOn(9)},
    "set_epoch that shuffles": lambda: {"dataset": Reshuffled(12)},
    "stream": lambda: {"dataset": Stream(12, all_draws)},
    "stateful stream": lambda: {"dataset": StreamThatGoesOn(12)},
}
WORKERS = [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]


def make(case, workers):
    torch.manual_seed(0)
    return feedline.DataLoader(**{"batch_size": 3, "seed": 0} | workers | CASES[case]())


@pytest.mark.parametrize("workers", WORKERS, ids=["in process", "workers", "persistent"])
@pytest.mark.parametrize("case", CASES)
def test_a_peek_before_each_epoch_changes_nothing(case, workers):
    expected, loader = run_epochs(make(case, workers), 3), make(case, workers)
    for epoch in range(3):
        state = loader.state_dict()
        iter(loader)
        assert_same(next(iter(loader)), expected[epoch][0])
        assert loader.epoch == epoch
        assert_same(loader.state_dict(), state)
        assert_same(list(loader), expected[epoch])


@pytest.mark.parametrize("workers", WORKERS[:2], ids=["in process", "workers"])
@pytest.mark.parametrize(
    "case", sorted(set(CASES) - {"set_epoch that shuffles", "stateful stream"})
)
def test_a_peek_in_mid_epoch_changes_nothing(case, workers):
    expected, loader, seen = run_epochs(make(case, workers)), make(case, workers), []
    for batch in loader:
        seen.append(batch)
        state = loader.state_dict()
        next(iter(loader), None)
        assert_same(loader.state_dict(), state)
    assert_same([seen, list(loader)], expected)


@pytest.mark.parametrize("seed", [None, 0])
def test_a_peek_leaves_a_loaded_state_for_the_loop(seed):
    loader, resumed = (feedline.DataLoader(range(20), 2, True, seed=seed) for _ in range(2))
    first = flat(itertools.islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    for _ in range(3):
        next(iter(resumed))
    assert resumed.state_dict() == loader.state_dict()
    assert sorted(first + flat(resumed)) == list(range(20))


@pytest.mark.parametrize("workers", WORKERS, ids=["in process", "workers", "persistent"])
@pytest.mark.parametrize(
    "options",
    [
        {"dataset": range(1000), "shuffle": True},
        {"dataset": range(1000), "sampler": data.DistributedSampler(range(1000), 2, 0)},
        {"dataset": Items(9, lambda index: torch.rand(()))},
        {"dataset": Stream(9, lambda index: torch.rand(()))},
    ],
    ids=["shuffled", "distributed", "random samples", "random stream"],
)
def test_a_loop_of_peeks_gets_fresh_batches(options, workers):
    loader = feedline.DataLoader(batch_size=4, seed=0, **options | workers)
    batches = [tuple(next(iter(loader)).tolist()) for _ in range(8)]
    # The second cannot be told from the start of the epoch, which the first must not change.
    assert len(set(batches)) == 7 and batches[0] == batches[1]
    assert loader.epoch == 0


def test_an_epoch_after_many_peeks_is_whole_and_resumes():
    loader = feedline.DataLoader(range(20), 2, True, seed=0)
    for _ in range(5):
        next(iter(loader))
    batches = iter(loader)
    first = flat(itertools.islice(batches, 3))
    resumed = feedline.DataLoader(range(20), 2, True, seed=0)
    resumed.load_state_dict(loader.state_dict())
    rest = flat(batches)
    assert flat(resumed) == rest and sorted(first + rest) == list(range(20))
    assert loader.epoch == 1


def test_a_state_after_one_batch_of_a_live_iterator_is_after_that_batch():
    loader = feedline.DataLoader(range(20), 2, seed=0)
    batches = iter(loader)
    next(batches)
    assert loader.state_dict()["position"] == 2


def test_two_live_iterators_are_two_epochs():
    expected = run_epochs(feedline.DataLoader(range(20), 2, True, seed=0))
    loader = feedline.DataLoader(range(20), 2, True, seed=0)
    assert_same(list(map(list, zip(*zip(loader, loader, strict=True), strict=True))), expected)
    assert loader.epoch == 2
