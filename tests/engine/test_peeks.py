"""An iterator that is dropped after at most one batch leaves the loader as it was."""

import itertools

import pytest
import torch
from torch.utils import data

import feedline
from tests.engine.support import GoesOn, Items, Stream, all_draws, assert_same, flat, run_epochs
from tests.engine.test_resume_properties import HIDDEN_STATES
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
} | HIDDEN_STATES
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
    "case", sorted(set(CASES) - {"set_epoch that shuffles", "stateful stream", *HIDDEN_STATES})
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


def shuffled(**options):
    return feedline.DataLoader(range(20), 2, True, seed=0, **options)


@pytest.mark.parametrize("workers", WORKERS, ids=["in process", "workers", "persistent"])
@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_peek_whose_iterator_is_kept_costs_no_batch(workers, resumes, overlaps):
    expected = flat(itertools.chain(*run_epochs(shuffled())))
    earlier, loader = shuffled(), shuffled(**workers)
    done = flat(itertools.islice(earlier, 3 * resumes))
    loader.load_state_dict(earlier.state_dict())
    examples = iter(loader)
    next(examples)
    epochs = (
        (b for _, b in loader.epochs(2)) if overlaps else (loader for _ in range(loader.epoch, 2))
    )
    assert done + [value for batches in epochs for value in flat(batches)] == expected


@pytest.mark.parametrize("second_goes_first", [False, True])
def test_iterators_that_are_made_in_turn_do_not_run_in_step(second_goes_first):
    expected, loader, iterators = run_epochs(shuffled()), shuffled(), []
    for _ in range(2):
        iterators.append(iter(loader))
        next(iterators[-1])
    leader, other = reversed(iterators) if second_goes_first else iterators
    assert_same([next(leader), *other, *leader], [expected[0][1], *expected[1], *expected[0][2:]])


def test_a_pass_inside_the_first_step_leaves_the_loop_its_epoch():
    expected, loader, seen = run_epochs(shuffled()), shuffled(), []
    for batch in loader:
        assert seen or len(list(loader)) == 10
        seen.append(batch)
    assert_same([seen, list(loader)], expected)


def test_a_loop_of_peeks_resumes():
    def steps(loader):
        return [next(iter(loader)).tolist() for _ in range(12)]

    loader, resumed = (feedline.DataLoader(range(1000), 4, True, num_workers="auto") for _ in "ab")
    steps(loader)
    resumed.load_state_dict(loader.state_dict())
    assert steps(resumed) == steps(loader)


def test_a_loop_of_peeks_through_one_variable_gets_fresh_batches():
    loader, batches = feedline.DataLoader(range(1000), 4, True, seed=0), set()
    for _ in range(8):
        iterator = iter(loader)
        batches.add(tuple(next(iterator).tolist()))
    assert len(batches) == 7


def test_a_pass_inside_epochs_leaves_no_trace_in_the_state():
    loader, plain = shuffled(), shuffled()
    for _, batches in loader.epochs(3):
        assert_same(list(batches), list(plain))
        assert len(list(loader)) == 10
        assert loader.state_dict() == plain.state_dict()


@pytest.mark.parametrize("workers", WORKERS, ids=["in process", "workers", "persistent"])
def test_an_iterator_that_has_not_begun_follows_a_loaded_state(workers):
    earlier, loader = shuffled(), shuffled(**workers)
    batches, waiting = iter(earlier), iter(loader)
    list(itertools.islice(batches, 3))
    loader.load_state_dict(earlier.state_dict())
    assert_same(list(waiting), list(batches))


def test_a_kept_peek_that_is_dropped_in_the_first_step_leaves_the_epoch_whole():
    loader, seen = make("stream with a generator", {}), []
    examples = iter(loader)
    next(examples)
    for batch in loader:
        seen, examples = seen + batch.tolist(), None
    assert sorted(seen) == list(range(9))
