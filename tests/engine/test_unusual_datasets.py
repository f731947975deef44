"""Ways of writing datasets and samplers that torch's loader tolerates, and a faster one may not."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline
from tests.engine.support import Items, assert_same, both_modes, flat, global_states, run_epochs
from tests.engine.test_ranks import as_rank


class Reshuffled(Items):
    def __init__(self, generator):
        self.length, self.items, self.generator = 96, list(range(96)), generator

    def set_epoch(self, epoch):
        self.generator(epoch).shuffle(self.items)

    def __getitem__(self, index):
        time.sleep(2e-4)
        return self.items[index]


def global_generator(epoch):
    return random


@both_modes
def test_a_set_epoch_that_draws_leaves_workers_with_one_list(seed):
    loader = feedline.DataLoader(Reshuffled(global_generator), 8, num_workers=2, seed=seed)
    epochs = [flat(batches) for _, batches in loader.epochs(3)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(96))] * 3
    assert epochs[1] != epochs[2]


@pytest.mark.parametrize("generator", [global_generator, random.Random])
def test_kept_workers_follow_set_epoch_even_through_epochs_without_a_task(generator):
    def run(**options):
        options |= {"collate_fn": torch.tensor, "seed": 0}
        return run_epochs(feedline.DataLoader(Reshuffled(generator), 96, **options), 6)

    before = global_states()
    assert_same(run(num_workers=3, persistent_workers=True), run())
    assert_same(global_states(), before)


class SeedsItself(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        random.seed(1234)
        for shard in range(5):
            rows = list(range(100 * shard, 100 * shard + 100))
            random.shuffle(rows)
            yield from rows[info.id :: info.num_workers]


def test_replicas_of_a_stream_that_seed_themselves_alike_stay_alike():
    assert sorted(flat(feedline.DataLoader(SeedsItself(), 10, num_workers=2, seed=0))) == [
        *range(500)
    ]


class Endless(data.IterableDataset):
    def __iter__(self):
        return iter(random.random, None)


@pytest.mark.parametrize("dataset", [Endless(), Items(9, lambda index: random.random())])
def test_a_worker_init_fn_still_sets_ranks_apart(dataset):
    def first_batch(rank, workers):
        with as_rank(rank, 2):
            options = {"num_workers": workers, "worker_init_fn": random.seed, "seed": 0}
            return next(iter(feedline.DataLoader(dataset, 3, **options))).tolist()

    assert first_batch(0, 1) != first_batch(1, 1) == first_batch(1, 0)


class Counter(data.IterableDataset):
    """Its state takes `state_s` to get."""

    def __init__(self, state_s):
        self.state_s, self.start, self.states_taken = state_s, 0, 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.next in range(start + 1, 41):
            yield self.next + random.random()

    def state_dict(self):
        self.states_taken += 1
        time.sleep(self.state_s)
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]


class NeedsArguments(Counter):
    def state_dict(self, num_samples, from_beginning):
        raise AssertionError


def noisy_collation(samples):
    return torch.tensor(samples) + random.random()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("kind", "state_s"), [(Counter, 0), (Counter, 0.02), (NeedsArguments, 0)])
def test_a_random_stream_resumes_exactly_whatever_its_state_costs(workers, kind, state_s):
    def make():
        options = {"num_workers": workers, "collate_fn": noisy_collation, "seed": 0}
        return feedline.DataLoader(kind(state_s), 4, **options)

    loader = make()
    batches, states = zip(*[(batch, loader.state_dict()) for batch in loader], strict=True)
    if state_s and not workers:
        assert loader.dataset.states_taken < 5
    for done in (1, 6):
        resumed = make()
        resumed.load_state_dict(states[done - 1])
        assert_same(tuple(resumed), batches[done:])


class Views:
    def __init__(self, make):
        self.order = make(64)

    def __iter__(self):
        for _ in range(20):
            self.order[:] = self.order[np.random.permutation(64)]
            yield from (self.order[start : start + 8] for start in range(0, 64, 8))


@pytest.mark.parametrize("make", [np.arange, torch.arange])
def test_a_batch_sampler_may_reshuffle_the_array_that_it_yields_views_of(make):
    seen = flat(feedline.DataLoader(Items(64), batch_sampler=Views(make), seed=0))
    assert (np.sort(np.reshape(seen, (20, 64))) == np.arange(64)).all()


class InPlace:
    def __init__(self):
        self.order = list(range(100))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


@both_modes
def test_a_sampler_that_shuffles_its_own_list_resumes(seed):
    random.seed(0)
    loader, resumed = (
        feedline.DataLoader(range(100), 10, sampler=InPlace(), seed=seed) for _ in range(2)
    )
    list(loader)
    seen = flat(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + flat(resumed)) == list(range(100))


def test_state_that_the_loop_shares_with_workers_is_no_staler_than_under_torch():
    step = torch.zeros((), dtype=torch.int64).share_memory_()
    for batch in feedline.DataLoader(Items(4000, lambda index: int(step)), 8, num_workers=2):
        assert step - batch.min() <= 2 * 2 + 1
        step.add_(1)


@pytest.mark.parametrize("kind", [data.TensorDataset, lambda x: feedline.ArrayDataset((x,))])
@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda x: x.set_(x * 2)])
def test_a_tensor_may_move_in_mid_epoch(kind, move):
    values, litter = torch.arange(2000.0), []
    for number, (batch,) in enumerate(feedline.DataLoader(kind(values), 10)):
        assert torch.equal(batch, values[10 * number :][:10])
        if number == 3:
            move(values)
            litter += [torch.full((2000,), -1.0) for _ in range(50)]


class Twins(Items):
    def __init__(self):
        self.length = 32
        self.picture, self.mask, self.other = map(np.random.default_rng, (7, 7, 8))

    def __getitem__(self, index):
        return self.picture.random(), self.mask.random(), self.other.random()


@pytest.mark.parametrize("workers", [0, 2])
def test_generators_that_were_seeded_alike_draw_alike(workers):
    loader = feedline.DataLoader(Twins(), 8, num_workers=workers, seed=0)
    batches = [batch for _, epoch in loader.epochs(2) for batch in epoch]
    picture, mask, other = map(flat, zip(*batches, strict=True))
    assert picture == mask
    assert len({*picture, *other}) == 128


class Lazy(data.Dataset):
    generator = None

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.generator = self.generator or np.random.default_rng(0)
        return self.generator.random()


def test_a_generator_that_is_made_late_in_the_epoch_is_seeded():
    in_process, on_workers = (
        flat(feedline.DataLoader(Lazy() + Lazy(), 8, num_workers=workers, seed=0))
        for workers in (0, 2)
    )
    assert in_process == on_workers
    assert len(set(in_process)) == 400
