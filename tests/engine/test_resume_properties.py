"""For samplers and streams of any kind, a resume from every step gives the unbroken run."""

import itertools
import random
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import feedline
from tests.engine.support import Items, assert_same, flat, seed_everything
from tests.engine.test_resume import through_a_checkpoint
from tests.engine.test_set_epoch import Reshuffled

EPOCHS = 3


class Traits(NamedTuple):
    length: int
    #: None, or where it keeps its place: on itself until it "rewinds" at the end, on itself as an
    #: "offset" that the next `iter` skips, on its "iterator", or as its "own iterator".
    state: str | None
    #: None, or a shuffle from a global generator: "eager", "lazy", "by shard", or one whose
    #: generator is "in the state".
    draws: str | None
    #: Whether each epoch has other numbers, which only its state knows.
    counts_epochs: bool


class Numbers:
    def __init__(self, traits):
        self.traits, self.at, self.offset, self.epoch, self.seed = traits, 0, 0, 0, None
        if traits.state and traits.state != "iterator":
            self.state_dict, self.load_state_dict = self.save, self.load

    def save(self):
        state = {"at": self.at, "epoch": self.epoch}
        return (
            state | {"rng": torch.get_rng_state()} if self.traits.draws == "in the state" else state
        )

    def load(self, state):
        self.at = self.offset = state["at"]
        self.epoch = state["epoch"]
        if "rng" in state:
            torch.set_rng_state(state["rng"])

    def order(self):
        info, length, draws = data.get_worker_info(), self.traits.length, self.traits.draws
        first = 100 * info.id if info and isinstance(self, data.IterableDataset) else 0
        first += 1000 * self.epoch * self.traits.counts_epochs
        if draws == "by shard":
            shards = (range(start, min(start + 3, length)) for start in range(0, length, 3))
            return (first + n for shard in shards for n in random.sample(shard, len(shard)))
        shuffled = np.random.permutation(length).tolist() if draws in ("eager", "lazy") else None
        return (first + number for number in shuffled or range(length))

    def noisy(self, number):
        is_noisy = self.traits.draws == "in the state"
        return number + 10_000 * int(torch.randint(9, ())) if is_noisy else number

    def __iter__(self):
        if self.traits.state == "iterator":
            return Place(self.order())
        return self.generate(self.order() if self.traits.draws == "eager" else None)

    def generate(self, order):
        if self.traits.state != "rewinds":
            self.at, self.offset = self.offset, 0
        for number in itertools.islice(order or self.order(), self.at, None):
            self.at += 1
            yield self.noisy(number)
        self.epoch += 1
        self.at = 0 if self.traits.state == "rewinds" else self.at


class OwnIterator(Numbers):
    def __iter__(self):
        self.at, self.numbers = 0, None
        return self

    def __next__(self):
        self.numbers = self.numbers or list(self.order())
        if self.at == len(self.numbers):
            self.epoch += 1
            raise StopIteration
        self.at += 1
        return self.noisy(self.numbers[self.at - 1])

    def load(self, state):
        super().load(state)
        self.numbers = None


class Place:
    def __init__(self, order):
        self.order, self.at, self.skip = order, 0, 0

    def __iter__(self):
        return self

    def __next__(self):
        skip, self.skip = self.skip, 0
        number = next(itertools.islice(self.order, skip, None))
        self.at += 1
        return number

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = self.skip = state["at"]


class NumberStream(Numbers, data.IterableDataset):
    pass


class OwnIteratorStream(OwnIterator, data.IterableDataset):
    pass


@st.composite
def traits(draw):
    state = draw(st.sampled_from([None, "rewinds", "offset", "iterator", "own iterator"]))
    on_itself = state not in (None, "iterator")
    draws = draw(
        st.sampled_from([None, "eager", "lazy", "by shard"] + ["in the state"] * on_itself)
    )
    return Traits(draw(st.integers(1, 8)), state, draws, on_itself and draw(st.booleans()))


def generators():
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def train(loader, dropout):
    """Each step's batch, and a checkpoint after each step and each epoch."""
    steps, checkpoints = [], []
    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            steps.append((epoch, batch.tolist()))
            if dropout:
                torch.rand(1), np.random.rand(), random.random()
            checkpoints.append((len(steps), loader.state_dict(), generators()))
        checkpoints.append((len(steps), loader.state_dict(), generators()))
    return steps, checkpoints


def assert_resumes(make, dropout, every=1):
    seed_everything()
    steps, checkpoints = train(make(), dropout)
    for done, state, (of_torch, of_numpy, of_python) in checkpoints[::every]:
        seed_everything(done + 1)
        loader = make()
        loader.load_state_dict(through_a_checkpoint(state))
        torch.set_rng_state(of_torch), np.random.set_state(of_numpy), random.setstate(of_python)
        assert train(loader, dropout)[0] == steps[done:], f"after {done} steps"


options = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 3),
        "drop_last": st.booleans(),
        "seed": st.sampled_from([None, 0]),
    }
)


def needs_every_item(traits, options):
    """In matching mode, a draw for items that `drop_last` drops only shifts later epochs' draws."""
    draws_late = traits.draws in ("by shard", "in the state") and options["seed"] is None
    return options | {"drop_last": options["drop_last"] and not draws_late}


def sampled(traits, options):
    kind = OwnIterator if traits.state == "own iterator" else Numbers
    return lambda: feedline.DataLoader(
        range(10**6), sampler=kind(traits), **needs_every_item(traits, options)
    )


def streamed(traits, options):
    kind = OwnIteratorStream if traits.state == "own iterator" else NumberStream
    return lambda: feedline.DataLoader(kind(traits), **needs_every_item(traits, options))


@settings(max_examples=150)
@given(st.sampled_from([sampled, streamed]), traits(), options, st.booleans())
def test_in_the_training_process(loader, traits, options, dropout):
    assert_resumes(loader(traits, options), dropout)


@settings(max_examples=20)
@given(st.sampled_from([sampled, streamed]), traits(), options, st.booleans())
def test_on_workers(loader, traits, options, persistent):
    # torch draws a seed for each new set of workers, which a resumed run needs sooner.
    persistent &= options["seed"] is not None
    workers = {"num_workers": 2, "persistent_workers": persistent}
    assert_resumes(loader(traits, options | workers), dropout=True, every=2)


class Counting(Items):
    def __init__(self):
        self.length, self.generator = 8, random.Random(0)

    def __getitem__(self, index):
        return self.generator.randrange(1000)

    def state_dict(self):
        return {"generator": self.generator.getstate()}

    def load_state_dict(self, state):
        self.generator.setstate(state["generator"])


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_a_map_datasets_own_state_is_kept(workers):
    def make():
        dataset = data.Subset(Counting(), range(6))
        return feedline.DataLoader(dataset, 2, keep_repeats=True, **workers)

    assert_resumes(make, dropout=False)


def test_workers_states_need_as_many_workers():
    loader = feedline.DataLoader(Counting(), 2, num_workers=2)
    list(itertools.islice(loader, 2))
    with pytest.raises(ValueError, match=r"each of 2 workers.*num_workers=0"):
        feedline.DataLoader(Counting(), 2).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.parametrize("sampler", [None, data.SubsetRandomSampler])
def test_the_loaders_own_generator_is_kept(workers, sampler):
    def make():
        generator = torch.Generator().manual_seed(1)
        order = {"sampler": sampler(range(7), generator)} if sampler else {"shuffle": True}
        return feedline.DataLoader(range(7), 2, generator=generator, **workers | order)

    assert_resumes(make, dropout=True)


class ShufflesInPlace:
    def __init__(self):
        self.buckets = {0: list(range(5)), 1: np.arange(5, 9)}

    def __iter__(self):
        for bucket in self.buckets.values():
            np.random.shuffle(bucket)
        return map(int, itertools.chain(*self.buckets.values()))


class CountsPasses:
    passes = 0

    def __iter__(self):
        self.passes += 1
        yield from random.Random(self.passes).sample(range(9), 9)


class StreamWithAGenerator(data.IterableDataset):
    def __init__(self):
        self.generator, self.names = random.Random(0), [Path(str(number)) for number in range(9)]

    def __iter__(self):
        self.generator.shuffle(self.names)
        return (int(path.name) for path in self.names)


class Wrapping(data.IterableDataset):
    def __init__(self):
        self.inner = StreamWithAGenerator()

    def __iter__(self):
        return iter(self.inner)


class LoadsOnFirstUse(data.IterableDataset):
    def __init__(self):
        self.is_loaded, self.rows = False, []

    def __iter__(self):
        if not self.is_loaded:
            self.rows.extend(range(6))
            self.is_loaded = True
        if not hasattr(self, "more"):
            self.more = [6, 7, 8]
        return iter(self.rows + self.more)


class SavesOnlyItsEpoch(CountsPasses):
    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


def stateful(kind, state="rewinds"):
    return kind(Traits(8, state, None, False))


def batches_of(sampler):
    return {
        "dataset": torch.arange(9),
        "batch_size": None,
        "sampler": data.BatchSampler(sampler, 3, False),
    }


#: Loaders whose sampler or stream has a state, but no `state_dict` that holds its place.
HIDDEN_STATES = {
    "shuffles in place": lambda: {"dataset": range(9), "sampler": ShufflesInPlace()},
    "counts passes": lambda: {"dataset": range(9), "sampler": CountsPasses()},
    "stream with a generator": lambda: {"dataset": StreamWithAGenerator()},
    "wrapped stream": lambda: {"dataset": Wrapping()},
    "loads on first use": lambda: {"dataset": LoadsOnFirstUse()},
    "saves only its epoch": lambda: {"dataset": range(9), "sampler": SavesOnlyItsEpoch()},
    "chained streams": lambda: {"dataset": stateful(NumberStream) + stateful(NumberStream)},
    "wrapped sampler": lambda: batches_of(stateful(Numbers)),
    "wrapped sampler with an offset": lambda: batches_of(stateful(Numbers, "offset")),
}


@pytest.mark.parametrize(
    "options",
    [{}, {"seed": 0}, {"seed": 0, "num_workers": 1, "persistent_workers": True}],
    ids=["matching", "seeded", "persistent"],
)
@pytest.mark.parametrize("case", HIDDEN_STATES)
def test_a_state_that_no_state_dict_shows(case, options):
    def make():
        return feedline.DataLoader(**{"batch_size": 3} | options | HIDDEN_STATES[case]())

    assert_resumes(make, dropout=True)


def test_a_list_that_began_otherwise_is_not_replaced_by_the_saved_one():
    loader, other = (feedline.DataLoader(StreamWithAGenerator(), 3) for _ in range(2))
    other.dataset.names = [Path("0")] * 3
    list(loader)
    other.load_state_dict(loader.state_dict())
    assert flat(other) == [0, 0, 0]


class OwnGenerator(Reshuffled):
    def __init__(self, length):
        self.length, self.generator = length, np.random.default_rng()

    def set_epoch(self, epoch):
        self.items = self.generator.permutation(self.length)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("kind", [Reshuffled, OwnGenerator])
def test_a_set_epoch_that_draws(kind, workers):
    assert_resumes(lambda: feedline.DataLoader(kind(6), 2, seed=0, **workers), dropout=True)


def test_a_users_set_epoch_that_draws_anew_starts_the_epoch_again():
    dataset, fresh = Reshuffled(20), Reshuffled(20)
    loader, resumed = feedline.DataLoader(dataset, 2), feedline.DataLoader(fresh, 2)
    dataset.set_epoch(0)
    list(itertools.islice(loader, 4))
    resumed.load_state_dict(loader.state_dict())
    fresh.set_epoch(0)
    with pytest.warns(RuntimeWarning, match="Reshuffled does not repeat"):
        assert sorted(flat(resumed)) == list(range(20))


class FromTheClock(data.IterableDataset):
    """Its first `steady` numbers come in order."""

    def __init__(self, steady):
        self.steady = steady

    def __iter__(self):
        info = data.get_worker_info()
        share = list(range(400)[info.id :: info.num_workers] if info else range(400))
        rest = share[self.steady :]
        return iter(share[: self.steady] + random.Random().sample(rest, len(rest)))


@pytest.mark.parametrize("steady", [0, 80])
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("role", ["sampler", "stream", "stream on workers"])
def test_a_replay_that_differs_loses_nothing(role, seed, steady):
    def make():
        if role == "sampler":
            return feedline.DataLoader(range(400), 10, sampler=FromTheClock(steady), seed=seed)
        workers = 2 * (role != "stream")
        return feedline.DataLoader(FromTheClock(steady), 10, seed=seed, num_workers=workers)

    loader, resumed, again = make(), make(), make()
    seen = flat(itertools.islice(loader, 24))
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(RuntimeWarning, match="FromTheClock does not repeat"):
        seen += flat(itertools.islice(resumed, 24))
        again.load_state_dict(resumed.state_dict())
        assert set(seen + flat(again)) == set(range(400))


def test_a_stream_that_reading_uses_up_loses_nothing():
    queue = iter(range(100))

    class Consuming(data.IterableDataset):
        def __iter__(self):
            return (number for number in queue)

    loader, resumed = (feedline.DataLoader(Consuming(), 10) for _ in range(2))
    seen = flat(itertools.islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(RuntimeWarning, match="Consuming does not repeat"):
        assert seen + flat(resumed) == list(range(100))


def test_a_shuffled_webdataset_loses_nothing(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    for shard in range(4):
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as writer:
            for number in range(50 * shard, 50 * shard + 50):
                writer.write({"__key__": str(number), "cls": number})

    def make():
        shards = webdataset.WebDataset(str(tmp_path / "{0..3}.tar"), shardshuffle=4)
        stream = shards.shuffle(40).decode().map(lambda sample: sample["cls"])
        return feedline.DataLoader(stream, 10, num_workers=2, seed=0)

    loader, resumed = make(), make()
    seen = flat(itertools.islice(loader, 8))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        resumed.load_state_dict(loader.state_dict())
        assert set(seen + flat(resumed)) == set(range(200))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("state", ["rewinds", "offset"])
def test_a_break_skips_nothing_that_was_only_read_ahead(state, workers):
    def run(kind, **options):
        sampler = Numbers(Traits(40, state, None, False))
        loader = kind(range(40), 2, sampler=sampler, **options)
        return [flat(itertools.islice(loader, 5)) for _ in range(3)]

    assert_same(run(feedline.DataLoader, seed=0, num_workers=workers), run(data.DataLoader))


def test_reading_the_epoch_starts_no_worker(tmp_path):
    def make():
        stream = NumberStream(Traits(4, None, None, False))
        touch = lambda worker: (tmp_path / "started").touch()  # noqa: E731
        return feedline.DataLoader(stream, 2, num_workers=1, worker_init_fn=touch, seed=0)

    loader, resumed = make(), make()
    list(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    (tmp_path / "started").unlink()
    assert resumed.epoch == 1 and not (tmp_path / "started").exists()
