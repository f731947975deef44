"""Dead workers and bad samples."""

import ctypes
import functools
import itertools
import os
import signal
import time

import numpy as np
import psutil
import pytest
from torch.utils import data

import feedline
from feedline.system import host
from tests.engine.support import Items, all_draws, assert_same, flat, picture, start_methods


def dies_once(folder, delay_s, index):
    time.sleep(delay_s)
    if index % 17 == 5 and folder and not (folder / str(index)).exists():
        (folder / str(index)).touch()
        os.kill(os.getpid(), signal.SIGKILL if index % 2 else signal.SIGSEGV)
    return picture(index)[0] if delay_s else 0, *all_draws(index)


@start_methods
@pytest.mark.parametrize("delay_s", [0, 0.004])
def test_a_dead_worker_is_replaced_and_its_work_redone(tmp_path, method, delay_s):
    def load(folder, **options):
        dataset = Items(32, functools.partial(dies_once, folder, delay_s))
        with feedline.DataLoader(dataset, 8, True, seed=0, **options) as loader:
            return list(loader), loader.stats.worker_deaths

    with pytest.warns(RuntimeWarning, match="being redone") as caught:
        batches, deaths = load(tmp_path, num_workers=2, multiprocessing_context=method)
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
    assert deaths == 2
    assert_same(batches, load(None)[0])


@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_redone_work_spares_the_batches_that_the_dead_worker_had_sent(tmp_path):
    def row(index):
        if index == 8030 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            time.sleep(0.1)  # The task's earlier batches leave meanwhile.
            os.kill(os.getpid(), signal.SIGKILL)
        return np.full(64, index)

    loader = feedline.DataLoader(Items(12_000, row), 8, num_workers=2, seed=0, collate_fn=np.stack)
    firsts = []
    for number, batch in enumerate(loader):
        firsts += batch[:, 0].tolist()
        time.sleep(0.002 * (500 < number < 1010))
    assert firsts == list(range(12_000))
    assert loader.stats.worker_deaths == 1


@pytest.mark.filterwarnings("ignore:.*being redone", "ignore:DataLoader worker")
def test_a_sample_that_always_kills_is_named():
    dataset = Items(3000, lambda index: ctypes.string_at(0) if index == 1234 else index)
    with pytest.raises(RuntimeError, match=r"3 times on index 1234\..*SIGSEGV"):
        list(feedline.DataLoader(dataset, 16, True, num_workers=2, seed=0))


@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_workers_that_cannot_start_end_in_an_error():
    loader = feedline.DataLoader(
        range(9), num_workers=1, seed=0, worker_init_fn=lambda _: os._exit(4)
    )
    with pytest.raises(RuntimeError, match=r"keep dying.*status 4"):
        list(loader)


@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_fewer_workers_after_the_kernel_ran_out_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "oom_kills", lambda: len(os.listdir(tmp_path)))

    def sample(index):
        time.sleep(0.002)
        if index in (20, 60, 100) and not (tmp_path / str(index)).exists():
            (tmp_path / str(index)).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index, os.getpid()

    loader = feedline.DataLoader(Items(120, sample), 4, num_workers=3, seed=0)
    assert flat(indices for indices, _ in loader) == list(range(120))
    assert len(set(flat(pids for _, pids in loader))) == 1


@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_a_replacement_does_not_see_the_parents_later_changes():
    dataset = Items(40, lambda index: time.sleep(0.01) or (index, os.getpid()))
    batches = iter(feedline.DataLoader(dataset, 2, num_workers=1, seed=0))
    _, pids = next(batches)
    dataset.function = lambda index: (-1, 0)
    psutil.Process(int(pids[0])).kill()
    assert flat(indices for indices, _ in batches) == list(range(2, 40))


def mostly_good(index):
    if index % 7 == 3:
        raise OSError(f"truncated \x1b[2J file {index}")
    return all_draws(index)


class BatchedItems(Items):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("kind", [Items, BatchedItems])
@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("allowed", [None, range(3, 40, 2)])
def test_bad_samples_get_the_same_substitutes_everywhere(caplog, kind, batch_size, allowed):
    def load(workers):
        caplog.clear()
        options = {"sampler": allowed, "num_workers": workers, "seed": 0, "on_error": "skip"}
        loader = feedline.DataLoader(kind(60, mostly_good), batch_size, **options)
        epochs = [list(loader), list(loader)]
        bad = [index for index in allowed or range(60) if index % 7 == 3]
        assert sorted(skipped.key for skipped in loader.stats.skipped) == bad
        assert len(caplog.records) == len(bad) and "\x1b" not in caplog.text
        return epochs

    epochs = load(0)
    assert_same(load(2), epochs)
    for wanted, index in zip(allowed or range(60), flat(b[0] for b in epochs[0]), strict=True):
        assert index == wanted if wanted % 7 != 3 else index in (allowed or range(60))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"threads": 2}])
def test_skipping_in_matching_mode(options):
    dataset = Items(20, lambda index: np.ones(9)[index % 10] * index)
    loader = feedline.DataLoader(data.Subset(dataset, range(20)), 5, on_error="skip", **options)
    assert [len(batch) for batch in loader] == [5] * 4
    assert sorted(skipped.key for skipped in loader.stats.skipped) == [9, 19]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("good_in_ten", [0, 3])
def test_a_dataset_that_mostly_fails_still_raises(workers, good_in_ten):
    dataset = Items(100, lambda index: range(good_in_ten)[index % 10])
    with pytest.raises(RuntimeError, match="out of range"):
        list(itertools.chain(feedline.DataLoader(dataset, 4, num_workers=workers, on_error="skip")))
