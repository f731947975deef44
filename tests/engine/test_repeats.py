"""torch's workers repeat each other's draws and streams. Ours do not."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline
from tests.engine import elsewhere
from tests.engine.support import Items, Stream, both_modes, flat, run_epochs, start_methods
from tests.engine.test_first_use import LAZY, Split
from tests.engine.test_generators import EditsTheSample, Reseeds, holding, torch_draw
from tests.engine.test_matches_torch import assert_matches

GENERATORS = {
    "NumPy's": (lambda: np.random.default_rng(0), lambda g: g.random()),
    "NumPy's older": (lambda: np.random.RandomState(0), lambda g: g.randn()),
    "Python's": (lambda: random.Random(0), lambda g: g.random()),
    "torch's": (lambda: torch.Generator().manual_seed(0), torch_draw),
}
generators = pytest.mark.parametrize("kind", GENERATORS)


def own_generator(kind):
    make, draw = GENERATORS[kind]
    return holding(make(), draw)


@generators
@pytest.mark.parametrize("workers", [1, 2])
def test_each_worker_and_epoch_has_its_own_draws(kind, workers, caplog):
    def values():
        torch.manual_seed(0)
        loader = feedline.DataLoader(own_generator(kind), 2, num_workers=workers)
        return [*flat(loader), *flat(loader)]

    first = values()
    assert len(set(first)) == 24 and values() == first
    assert ["held would draw the same" in message for message in caplog.messages] == [True] * 2


def module_draw(index):
    return elsewhere.noise()


@start_methods
def test_a_modules_generator_too(method):
    options = {"num_workers": 2, "multiprocessing_context": method}
    with feedline.DataLoader(Items(8, module_draw), 2, **options) as loader:
        assert len({*flat(loader), *flat(loader)}) == 16


def test_generators_that_were_seeded_alike_stay_alike():
    dataset = holding([random.Random(1), random.Random(1)], lambda g: g[0].random() - g[1].random())
    assert set(flat(feedline.DataLoader(dataset, 2, num_workers=2))) == {0}


@generators
def test_torchs_repeats_can_be_kept(kind, monkeypatch):
    expected = flat(data.DataLoader(own_generator(kind), 2, num_workers=2))
    loader = feedline.DataLoader(own_generator(kind), 2, num_workers=2, keep_repeats=True)
    assert flat(loader) == expected
    monkeypatch.setenv("FEEDLINE_KEEP_REPEATS", "1")
    with feedline.install():
        assert flat(data.DataLoader(own_generator(kind), 2, num_workers=2)) == expected


@pytest.mark.parametrize(
    ("kind", "reseed"),
    [
        ("NumPy's", lambda dataset, n: setattr(dataset, "held", np.random.default_rng(n))),
        ("NumPy's older", lambda dataset, n: dataset.held.seed(n)),
        ("Python's", lambda dataset, n: dataset.held.seed(n)),
        ("torch's", lambda dataset, n: dataset.held.manual_seed(n)),
    ],
)
def test_what_worker_init_fn_seeds_is_left_alone(kind, reseed, caplog):
    dataset = own_generator(kind)  # Worker 0 gives it the seed that it had.
    assert_matches(dataset, num_workers=2, worker_init_fn=lambda n: reseed(dataset, n))
    assert not caplog.messages


def test_set_up_on_first_use_is_the_same_in_all_workers():
    generator = np.random.default_rng(0)
    assert_matches(Split(8, lambda: generator.permutation(8)), batch_size=2, num_workers=2)


@pytest.mark.parametrize("kind", [*LAZY, Reseeds])
def test_set_up_in_any_form_draws_as_under_torch(kind):
    assert_matches(kind(16), batch_size=2, num_workers=2)


def test_a_generator_is_seeded_once_its_set_up_is_done():
    class Both(Items):
        generator, table = random.Random(0), None

        def __getitem__(self, index):
            if self.table is None:
                self.table = self.generator.random()
            return torch.tensor([self.table, self.generator.random()], dtype=torch.float64)

    tables, draws = torch.cat(list(feedline.DataLoader(Both(16), 2, num_workers=2))).T
    assert len(tables.unique()) == 1 and len(draws[2:].unique()) == 14


def test_a_branch_that_edits_the_sample_is_no_set_up():
    loader = feedline.DataLoader(EditsTheSample(16), 2, num_workers=2)
    assert len({*flat(loader), *flat(loader)}) == 32


def test_numpys_global_generator_is_not_the_datasets_own():
    assert_matches(holding(np.random.uniform, lambda draw: draw()), num_workers=2)


def test_a_single_kept_worker_and_a_streams_replicas_are_left_alone():
    assert_matches(own_generator("Python's"), num_workers=1, persistent_workers=True)
    generator = random.Random(0)
    assert_matches(Stream(12, lambda number: generator.random()), num_workers=2)


class Unsplit(data.IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return iter(self.order())


class Sized(Unsplit):
    def __len__(self):
        return 600


def noisy(count):
    return lambda: (number + random.random() / 2 for number in range(count))


@both_modes
@pytest.mark.parametrize("batch_size", [None, 7])
@pytest.mark.parametrize(
    ("stream", "count"),
    [
        (Unsplit(lambda: range(3)), 3),
        (Unsplit(lambda: range(600)), 600),
        (Unsplit(lambda: torch.randperm(50).tolist()), 50),
        (Sized(lambda: np.random.default_rng().permutation(600).tolist()), 600),
        (Sized(noisy(600)), 600),
    ],
)
def test_a_stream_that_nothing_splits_is_delivered_once(stream, count, batch_size, seed, caplog):
    loader = feedline.DataLoader(stream, batch_size, num_workers=3, seed=seed, memory_limit="1B")
    for epoch in run_epochs(loader):
        assert sorted(map(int, flat(epoch) if batch_size else epoch)) == list(range(count))
    assert ["nothing splits the stream" in message for message in caplog.messages] == [True]


def test_such_a_stream_resumes():
    def make():
        return feedline.DataLoader(Unsplit(lambda: range(60)), 7, num_workers=2)

    loader, resumed = make(), make()
    batches = iter(loader)
    first = next(batches).tolist()
    resumed.load_state_dict(loader.state_dict())
    assert first + flat(resumed) == list(range(60))


def test_its_repeats_can_be_kept_and_then_warn_once():
    loader = feedline.DataLoader(Unsplit(lambda: range(40)), 4, num_workers=2, keep_repeats=True)
    with pytest.warns(UserWarning, match="get_worker_info") as caught:
        assert [len(flat(epoch)) for epoch in run_epochs(loader)] == [80, 80]
    assert [warning.category for warning in caught].count(UserWarning) == 1


class Sharded(Sized):
    def take_share(self, worker):
        self.order = lambda: range(600 * worker, 600 * worker + 600)


def split_by_method(worker):
    data.get_worker_info().dataset.take_share(worker)


def split_by_init(worker):
    data.get_worker_info().dataset.order = lambda: range(600 * worker, 600 * worker + 600)


@pytest.mark.parametrize(
    ("stream", "options"),
    [
        (Stream(900, lambda number: 0), {}),
        (Unsplit(noisy(300)), {}),
        (Unsplit(lambda: torch.randint(2, (300,)).tolist()), {}),
        (Sized(None), {"worker_init_fn": split_by_init}),
        (Sharded(None), {"worker_init_fn": split_by_method}),
        (sharded := Sharded(None), {"worker_init_fn": sharded.take_share}),
    ],
)
@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
def test_other_streams_are_delivered_as_by_torch(stream, options):
    assert_matches(stream, batch_size=4, num_workers=2, **options)


def test_a_stream_that_is_split_in_another_way_loses_nothing():
    def share():
        return range(multiprocessing.current_process()._identity[0] % 2, 600, 2)

    assert sorted(flat(feedline.DataLoader(Sized(share), 7, num_workers=2))) == list(range(600))


@pytest.mark.filterwarnings("ignore:Every worker yields")
def test_a_stream_that_takes_its_share_late_loses_nothing():
    stream = Unsplit(lambda: range(-200, 0)) + Stream(40)
    ours, theirs = (
        flat(kind(stream, 4, num_workers=2)) for kind in (feedline.DataLoader, data.DataLoader)
    )
    assert set(ours) == set(theirs)
