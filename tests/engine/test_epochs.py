"""`loader.epochs(n)`."""

import itertools
import time

import pytest
import torch
from torch.utils import data

import feedline
from tests.engine.support import (
    GoesOn,
    Items,
    Stream,
    all_draws,
    assert_same,
    draws,
    eventually,
    flat,
    run_epochs,
)


class Growing(Items):
    """Its length and its samples depend on the epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch, self.length = epoch, 10 + 3 * epoch

    def __getitem__(self, index):
        return self.epoch, *all_draws(index)


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize("stop", [None, 2, 0])
@pytest.mark.parametrize(
    "make",
    [
        lambda: {"dataset": Growing(10), "shuffle": True},
        lambda: {"dataset": Items(900), "sampler": data.DistributedSampler(range(900), 2, 0)},
        lambda: {"dataset": Stream(20, all_draws)},
        lambda: {"dataset": data.TensorDataset(torch.arange(30)), "shuffle": True},
    ],
)
def test_the_same_batches_as_the_plain_loop(make, stop, workers):
    plain, ahead = (
        feedline.DataLoader(batch_size=3, seed=0, num_workers=workers, **make()) for _ in range(2)
    )
    plain.set_epoch(1)
    ahead.set_epoch(1)
    expected = [(epoch, list(itertools.islice(plain, stop))) for epoch in range(1, 4)]
    seen = [(epoch, list(itertools.islice(batches, stop))) for epoch, batches in ahead.epochs(4)]
    assert_same(seen, expected)
    assert ahead.epoch == 4 and not list(ahead.epochs(4))


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("stream", [False, True])
def test_loading_starts_at_the_call_and_runs_into_the_next_epoch(tmp_path, seed, stream):
    class Noted(Stream if stream else Items):
        def set_epoch(self, epoch):
            self.function = lambda index: (tmp_path / str(epoch)).touch() or epoch

    epochs = feedline.DataLoader(Noted(8), 2, num_workers=1, seed=seed).epochs(2)
    eventually((tmp_path / "0").exists)
    _, batches = next(epochs)
    for _ in range(4):
        time.sleep(0.1)
        assert next(batches).tolist() == [0, 0]
    eventually((tmp_path / "1").exists)
    assert flat(next(epochs)[1]) == [1] * 8


def test_batches_have_a_length():
    loader = feedline.DataLoader(Growing(10), 3, num_workers=1, seed=0)
    assert [(len(batches), len(list(batches))) for _, batches in loader.epochs(2)] == [
        (4, 4),
        (5, 5),
    ]


def test_set_epoch_with_another_number_is_an_error():
    sampler = data.DistributedSampler(range(8), 1, 0)
    loader = feedline.DataLoader(range(8), 2, sampler=sampler, num_workers=1)
    for epoch, batches in loader.epochs(2):
        sampler.set_epoch(epoch)
        loader.set_epoch(epoch)
        with pytest.raises(ValueError, match=rf"set_epoch\(9\).*epoch {epoch}"):
            loader.set_epoch(9)
        reference = data.DistributedSampler(range(8), 1, 0)
        reference.set_epoch(epoch)
        assert flat(batches) == list(reference)
    with pytest.raises(ValueError, match=r"set_epoch\(9\).*epoch 2"):
        for _, batches in loader.epochs(3):
            sampler.set_epoch(9)
            list(batches)


def test_epochs_that_an_earlier_loop_has_used_up_are_mentioned(caplog):
    loader = feedline.DataLoader(range(8), 2)
    next(iter(loader))
    assert [(epoch, len(list(batches))) for epoch, batches in loader.epochs(2)] == [(0, 4), (1, 4)]
    assert list(loader.epochs(2)) == []
    (message,) = caplog.messages
    assert "yields nothing" in message


INTERRUPTED = {
    "shuffled": lambda: {"dataset": Items(12, all_draws), "shuffle": True},
    "follows the epoch": lambda: {"dataset": Growing(10)},
    "stateful sampler": lambda: {"dataset": Items(99), "sampler": GoesOn(9)},
    "stream": lambda: {"dataset": Stream(12, all_draws)},
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("case", INTERRUPTED)
@pytest.mark.parametrize("keeps_the_object", [False, True])
def test_an_interrupted_loop_goes_on_where_it_stopped(case, workers, keeps_the_object):
    def make():
        return feedline.DataLoader(batch_size=3, seed=0, num_workers=workers, **INTERRUPTED[case]())

    def steps(epochs):
        return ((epoch, batch) for epoch, batches in epochs for batch in batches)

    expected, loader, seen = list(steps(make().epochs(3))), make(), []
    while len(seen) < len(expected):
        epochs = loader.epochs(3)
        seen += itertools.islice(steps(epochs), 2)
        epochs = epochs if keeps_the_object else None
        assert loader.epoch == loader.state_dict()["epoch"]
    assert_same(seen, expected)


def test_the_plain_loop_takes_up_an_interrupted_epoch():
    expected = flat(feedline.DataLoader(range(20), 2, True, seed=0))
    loader = feedline.DataLoader(range(20), 2, True, seed=0)
    for _, batches in loader.epochs(2):
        first = flat(itertools.islice(batches, 3))
        break
    assert first + flat(loader) == expected and loader.epoch == 1


class Lazy(data.Sampler):
    def __iter__(self):
        for start in (0, 16):
            yield from (start + torch.randperm(16)).tolist()


@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": Lazy()}])
def test_matching_modes_orders_and_the_models_draws_ignore_timing(order):
    def run(load_s, step_s):
        torch.manual_seed(0)
        dataset = Items(32, lambda index: time.sleep(load_s) or index)
        loader = feedline.DataLoader(dataset, 2, num_workers=2, **order)
        return [
            (batch.tolist(), time.sleep(step_s), torch.rand(1).item())
            for _, batches in loader.epochs(3)
            for batch in batches
        ]

    assert run(0, 0) == run(0, 0.004) == run(0.003, 0) == run(0.001, 0.002)


def test_matching_mode_gives_torchs_persistent_epochs_to_a_model_that_draws_nothing():
    options = {"batch_size": 4, "shuffle": True, "num_workers": 2}
    torch.manual_seed(0)
    expected = run_epochs(data.DataLoader(Items(40, draws), persistent_workers=True, **options), 3)
    torch.manual_seed(0)
    epochs = feedline.DataLoader(Items(40, draws), **options).epochs(3)
    assert_same([list(batches) for _, batches in epochs], expected)
