"""`loader.epochs(n)`."""

import itertools
import time

import pytest
import torch
from torch.utils import data

import feedline
from tests.engine.support import Items, Stream, all_draws, assert_same, eventually, flat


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
        for target in (sampler, loader):
            target.set_epoch(epoch)
            with pytest.raises(ValueError, match=rf"set_epoch\(9\).*epoch {epoch}"):
                target.set_epoch(9)
        reference = data.DistributedSampler(range(8), 1, 0)
        reference.set_epoch(epoch)
        assert flat(batches) == list(reference)
    sampler.set_epoch(9)
    assert sampler.epoch == 9


def test_epochs_that_a_look_or_an_earlier_loop_has_used_up_are_mentioned(caplog):
    loader = feedline.DataLoader(range(8), 2)
    next(iter(loader))
    assert [(epoch, len(list(batches))) for epoch, batches in loader.epochs(2)] == [(1, 4)]
    assert list(loader.epochs(2)) == []
    look, earlier_loop = caplog.messages
    assert "loader.set_epoch(0)" in look
    assert "yields nothing" in earlier_loop
