"""`state_dict` and `load_state_dict`."""

import io
import itertools
import json
import random
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline
from tests.engine.support import (
    Items,
    Stream,
    all_draws,
    assert_same,
    draws,
    flat,
    global_states,
    run_script,
    seed_everything,
)

EPOCHS = 2


def through_a_checkpoint(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def plain_loop(loader):
    for epoch in range(loader.epoch, EPOCHS):
        yield epoch, loader


def train(loader, loop=plain_loop):
    """Each step's epoch and batch, and the state after it."""
    steps, states = [], []
    for epoch, batches in loop(loader):
        before = len(steps)
        for batch in batches:
            steps.append((epoch, batch))
            states.append(loader.state_dict())
        assert len(steps) > before, "an epoch was empty"
    return steps, states


class Buckets:
    """No length, and draws as it goes."""

    def __iter__(self):
        for start in (0, 5):
            pool = np.random.permutation(range(start, start + 5)).tolist()
            yield from (pool[:2], pool[2:])


class Counting:
    """A sampler, or with `IterableDataset` a stream, that only its own state can restore."""

    def __init__(self):
        self.given, self.replayed = 0, False

    def __iter__(self):
        info = data.get_worker_info()
        while self.given < 8:
            self.given += 1
            yield self.given + (100 * info.id if info else 0)
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class CountingStream(Counting, data.IterableDataset):
    pass


SEEDED = {
    "shuffled": lambda: {"dataset": Items(10, all_draws), "batch_size": 3, "shuffle": True},
    "drop_last": lambda: {"dataset": Items(10, all_draws), "batch_size": 3, "drop_last": True},
    "unbatched": lambda: {"dataset": Items(3, all_draws), "batch_size": None, "shuffle": True},
    "buckets": lambda: {"dataset": Items(10, all_draws), "batch_sampler": Buckets()},
    "distributed": lambda: {
        "dataset": Items(10, all_draws),
        "batch_size": 2,
        "sampler": data.DistributedSampler(range(10), 2, 1),
    },
    "stateful": lambda: {"dataset": Items(10, all_draws), "batch_size": 2, "sampler": Counting()},
}


@pytest.mark.parametrize("case", SEEDED)
@pytest.mark.parametrize(
    ("before", "after", "loop"),
    [(2, 0, plain_loop), (0, 1, lambda loader: loader.epochs(EPOCHS))],
    ids=["plain", "epochs"],
)
def test_a_seeded_run_resumes_from_every_step(case, before, after, loop):
    steps, states = train(feedline.DataLoader(num_workers=before, seed=4, **SEEDED[case]()), loop)
    for done, state in enumerate(states, 1):
        loader = feedline.DataLoader(num_workers=after, **SEEDED[case]())
        loader.load_state_dict(through_a_checkpoint(state))
        rest, later_states = train(loader, loop)
        assert_same(rest, steps[done:])
        if len(rest) > 1:  # A state of a resumed run works too.
            loader = feedline.DataLoader(**SEEDED[case]())
            loader.load_state_dict(later_states[0])
            assert_same(train(loader)[0], steps[done + 1 :])


MATCHING = {
    "shuffled": lambda: {"batch_size": 3, "shuffle": True},
    "generator": lambda: {"batch_size": 3, "shuffle": True, "generator": torch.Generator()},
    "weighted": lambda: {"batch_size": 3, "sampler": data.WeightedRandomSampler([1] * 10, 9)},
    "subset": lambda: {"batch_size": 3, "sampler": data.SubsetRandomSampler(range(9))},
    "buckets": lambda: {"batch_sampler": Buckets()},
    "stateful": lambda: {"batch_size": 2, "sampler": Counting()},
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("case", MATCHING)
def test_matching_mode_finishes_the_interrupted_epoch_exactly(case, workers):
    steps, states = train(feedline.DataLoader(range(10), num_workers=workers, **MATCHING[case]()))
    for done, state in enumerate(states[:-1], 1):
        seed_everything(done)
        loader = feedline.DataLoader(range(10), **MATCHING[case]())
        loader.load_state_dict(through_a_checkpoint(state))
        epoch = steps[done][0]
        assert loader.epoch == epoch
        if epoch == steps[done - 1][0]:
            first = next(batches := iter(loader))
            again = loader.state_dict()
            rest = [batch for number, batch in steps[done:] if number == epoch]
            assert_same([first, *batches], rest)
            loader.load_state_dict(again)
            assert_same(list(loader) if loader.epoch == epoch else [], rest[1:])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(
    "make", [lambda: Stream(8, draws), CountingStream], ids=["replayed", "stateful"]
)
def test_a_stream_resumes_from_every_step(make, seed, workers):
    def build():
        return feedline.DataLoader(make(), 4, num_workers=workers, seed=seed)

    steps, states = train(build())
    for done, state in enumerate(states, 1):
        loader = build()
        loader.load_state_dict(through_a_checkpoint(state))
        rest = train(loader)[0]
        exact = sum(seed is not None or epoch == steps[done - 1][0] for epoch, _ in rest)
        assert [epoch for epoch, _ in rest] == [epoch for epoch, _ in steps[done:]]
        assert_same(rest[:exact], steps[done : done + exact])


def test_out_of_order_batches_are_neither_lost_nor_repeated():
    def build():
        dataset = Items(16, lambda index: time.sleep(0.3 * (index == 2)) or index)
        return feedline.DataLoader(dataset, 2, num_workers=2, in_order=False)

    loader, resumed = build(), build()
    first = flat(itertools.islice(loader, 4))
    assert 2 not in first
    resumed.load_state_dict(loader.state_dict())
    assert sorted(first + flat(resumed)) == list(range(16))
    assert resumed.state_dict()["epoch"] == 1


@pytest.mark.parametrize("seed", [None, 0])
def test_skipped_samples_are_never_loaded_and_a_state_costs_nothing(seed):
    loaded = []
    loader = feedline.DataLoader(Items(1000, lambda i: loaded.append(i) or i), 10, True, seed=seed)
    before = global_states()
    assert loader.state_dict()["position"] == 0 and not loaded
    assert_same(global_states(), before)
    seen = flat(itertools.islice(loader, 90))
    loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    loaded.clear()
    assert flat(loader) == loaded
    assert sorted(seen + loaded) == list(range(1000))


def test_persistent_workers_take_up_a_loaded_state():
    source = feedline.DataLoader(Items(9, all_draws), 2, True, num_workers="auto")
    steps, states = train(source)
    loader = feedline.DataLoader(
        Items(9, all_draws), 2, True, num_workers="auto", persistent_workers=True
    )
    for done in (7, 2):
        next(iter(loader))
        loader.load_state_dict(states[done - 1])
        assert_same(train(loader)[0], steps[done:])


def test_in_a_new_process(tmp_path):
    source = """
        import torch, feedline
        from tests.engine.support import Items, all_draws
        from tests.engine.test_resume import train

        loader = feedline.DataLoader(Items(10, all_draws), 3, True)
        states = torch.load("states")
        rests = [loader.load_state_dict(state) or train(loader)[0] for state in states]
        torch.save(rests, "rests")
    """
    steps, states = train(feedline.DataLoader(Items(10, all_draws), 3, True, num_workers="auto"))
    torch.save(states, tmp_path / "states")
    run_script(tmp_path, source)
    assert_same(torch.load(tmp_path / "rests"), [steps[done + 1 :] for done in range(len(steps))])


def test_format_version_1_stays_readable():
    loader = feedline.DataLoader(range(10), 3, True)
    loader.load_state_dict(
        {
            "version": 1,
            "seed": 0,
            "epoch": 0,
            "position": 6,
            "dataset_length": 10,
            "batch_size": 3,
            "order": "shuffled",
        }
    )
    assert flat(loader) == flat(feedline.DataLoader(range(10), 3, True, seed=0))[6:]


@pytest.mark.parametrize(
    ("change", "edit", "message"),
    [
        ({"dataset": range(11)}, {}, "dataset_length=10.*11"),
        ({"batch_size": 4}, {}, "batch_size=3.*4"),
        ({"shuffle": False}, {}, "shuffled.*sequential"),
        ({"seed": 6}, {}, "seed=5.*seed=6"),
        ({}, {"version": 3}, "version 3.*version 2"),
        ({}, {"seed": None}, "matching mode.*seeded mode"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, edit, message):
    options = {"dataset": range(10), "batch_size": 3, "shuffle": True, "seed": 5}
    loader, other = feedline.DataLoader(**options), feedline.DataLoader(**options | change)
    list(itertools.islice(loader, 2))
    untouched = other.state_dict()
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(loader.state_dict() | edit)
    assert other.state_dict() == untouched
    with pytest.raises(ValueError, match="not the state_dict"):
        other.load_state_dict({"model": random.random()})
