import gc
import pickle
import random
import weakref

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

import feedline
from feedline.integrations.drivers import driver_of
from tests.integrations.support import Noisy, NoisyStream, engine_runs, indices, rows


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def two_epochs(loader):
    torch.manual_seed(0)
    return rows(loader), rows(loader), torch.rand(()).item()


def stats(loader):
    return driver_of(loader).stats


@pytest.mark.parametrize("kind", [DataLoader, Doubling])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.parametrize("dataset", [Noisy(), NoisyStream()], ids=["map", "stream"])
def test_batches_and_generators_are_torchs(kind, options, dataset):
    options = options | {"shuffle": isinstance(dataset, Noisy), "batch_size": 5}
    expected = two_epochs(kind(dataset, **options))
    loader = kind(dataset, **options)
    with feedline.install():
        assert two_epochs(loader) == expected
    assert (stats(loader).batches, stats(loader).mode) == (8, "matching")


def test_other_loaders_are_untouched_before_and_after():
    loader = DataLoader(Noisy())
    list(feedline.DataLoader(Noisy()))
    attributes = dict(vars(loader))
    with engine_runs() as runs:
        list(loader)
        with pytest.raises(KeyError), feedline.install("auto"):
            list(loader)
            raise KeyError
        list(loader)
    assert runs == [loader]
    assert vars(loader) == attributes
    assert b"feedline" not in pickle.dumps(loader)


def test_installations_may_be_undone_in_any_order():
    loader = DataLoader(Noisy())
    first, second = feedline.install("auto"), feedline.install()
    with engine_runs() as runs:
        first.undo()
        first.undo()
        list(loader)
        second.undo()
        list(loader)
    assert runs == [loader]
    assert stats(loader).mode == "matching"


def test_on_iterate_hears_of_every_epoch():
    theirs = DataLoader(Noisy(), num_workers=1, persistent_workers=True)
    ours, heard = feedline.DataLoader(Noisy()), []
    with feedline.install(on_iterate=heard.append):
        for loader in (theirs, theirs, ours):
            list(loader)
        for _, batches in ours.epochs(3):
            list(batches)
    list(ours)
    assert heard == [theirs, theirs, ours, ours, ours]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 3}, {"num_workers": 2, "persistent_workers": True}]
)
def test_auto_gives_the_batches_of_our_own_auto(options):
    expected = two_epochs(feedline.DataLoader(Noisy(), 4, shuffle=True, num_workers="auto"))
    loader = DataLoader(Noisy(), 4, shuffle=True, **options)
    with feedline.install(num_workers="auto"):
        assert two_epochs(loader) == expected
    assert stats(loader).mode == "seeded"
    assert stats(loader).workers >= 1


def test_auto_leaves_a_streams_workers_alone():
    expected = two_epochs(DataLoader(NoisyStream(), 3, num_workers=3))
    loader = DataLoader(NoisyStream(), 3, num_workers=3)
    with feedline.install("auto"):
        assert two_epochs(loader) == expected
    assert stats(loader).mode == "matching"


class Nested(Noisy):
    def __getitem__(self, index):
        return sum(indices(rows(DataLoader(Noisy(index + 1), 2))))


def test_auto_starts_no_workers_inside_a_worker():
    with feedline.install("auto"):
        assert rows(DataLoader(Nested(4), 4)) == [[0, 1, 3, 6]]


def test_datapipes_stay_on_torchs_iterator():
    with feedline.install("auto"), engine_runs() as runs:
        assert rows(DataLoader(IterableWrapper(range(4)), 2)) == [[0, 1], [2, 3]]
    assert not runs


def test_the_engine_goes_with_its_loader():
    loader = DataLoader(Noisy(), num_workers=1, persistent_workers=True)
    with feedline.install():
        list(loader)
        references = weakref.ref(loader), weakref.ref(driver_of(loader).engine)
        del loader
        gc.collect()
        assert [reference() for reference in references] == [None, None]


def test_a_number_of_workers_is_refused():
    with pytest.raises(ValueError, match='"auto" or None, not 4'):
        feedline.install(4)


def test_a_script_may_stop_the_workers_as_it_stopped_torchs():
    with feedline.install():
        before = set(psutil.Process().children())
        iterator = iter(DataLoader(Noisy(1000), num_workers=2))
        workers = set(psutil.Process().children()) - before
        iterator._shutdown_workers()
    assert len(workers) == 2
    assert not psutil.wait_procs(workers, timeout=10)[1]


class ShareOfARank:
    num_replicas = 2

    def __init__(self, rank):
        self.rank, self.generator = rank, random.Random(0)

    def __len__(self):
        return 10

    def __iter__(self):
        return iter(self.generator.sample(range(20), 20)[self.rank :: 2])


def test_auto_keeps_ranks_apart_whose_own_seeds_differ():
    seen = []
    with feedline.install("auto"):
        for rank in range(2):
            torch.manual_seed(rank)
            seen += indices(rows(DataLoader(Noisy(), 5, sampler=ShareOfARank(rank))))
    assert sorted(seen) == list(range(20))
