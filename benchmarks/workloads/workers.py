"""The price of workers: starting them under spawn, and the memory that each one takes."""

import functools
import time

import numpy as np
import psutil
import torch
from torch.utils.data import Dataset

import feedline
from benchmarks.harness import Race, Target, epoch_contents
from benchmarks.workloads.seeded import Blocking, time_to_first_batch

KINDS = {"torch": torch.utils.data.DataLoader, "feedline": feedline.DataLoader}


def later_epochs(method):
    options = {"num_workers": 2, "multiprocessing_context": method}
    contenders = {
        name: functools.partial(kind, Blocking(256, 0), 32, **options)
        for name, kind in KINDS.items()
    }
    return Race(
        contenders, [Target("feedline", 20)], time_to_first_batch, epoch_contents, "s", False
    )


def after_training_for(seconds):
    """Outside Linux, the next epoch's workers start during this one, so its length matters."""

    def second_epochs_first_batch(loader):
        for _ in loader:
            time.sleep(seconds / len(loader))
        return time_to_first_batch(loader)

    race = later_epochs("spawn")
    race.measure, race.reuse = second_epochs_first_batch, False
    return race


class Arrays(Dataset):
    """2 GB in all. Every sample reads one value from every page."""

    def __init__(self, count):
        self.arrays = [np.ones(250_000_000 // count) for _ in range(count)]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return sum(array[::512].sum() for array in self.arrays)


def shared_megabytes():
    return psutil.virtual_memory().shared / 1e6


def private_megabytes(process):
    return sum(page.anonymous for page in process.memory_maps()) / 1e6


def rank_main(rank, name, count, barrier, results):
    options = {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True}
    loader = KINDS[name](Arrays(count), **options)
    total = sum(map(float, loader))
    barrier.wait()
    results.put(
        (total, sum(map(private_megabytes, psutil.Process().children())), shared_megabytes())
    )
    barrier.wait()


def spawned_ranks(name, ranks, count):
    """The samples' sum, and the memory that all workers add to that of the ranks themselves."""
    context = torch.multiprocessing.get_context("spawn")
    results, before = context.SimpleQueue(), shared_megabytes()
    torch.multiprocessing.spawn(rank_main, (name, count, context.Barrier(ranks), results), ranks)
    totals, private, shared = zip(*(results.get() for _ in range(ranks)), strict=True)
    return sum(totals), sum(private) + max(shared) - before


def big_arrays(ranks, count):
    contenders = {
        name: lambda name=name: functools.cache(lambda: spawned_ranks(name, ranks, count))
        for name in KINDS
    }
    targets = [Target("feedline", 1.5)]
    return Race(contenders, targets, lambda run: run()[1], lambda run: run()[0], "MB", False)


class Paths(Dataset):
    """Its one sample reads every path, and tells how far the worker's private memory grew."""

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return 1

    def __getitem__(self, index):
        before = psutil.Process().memory_full_info().uss
        characters = sum(len(self.paths[number]) for number in range(len(self.paths)))
        return characters, max(psutil.Process().memory_full_info().uss - before, 4096) / 1e6


def packed_list():
    paths = [f"/data/train/{number % 1000:04}/{number:09}.jpg" for number in range(5_000_000)]
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "fork"}
    contenders = {
        "list": functools.partial(feedline.DataLoader, Paths(paths), **options),
        "feedline PackedList": functools.partial(
            feedline.DataLoader, Paths(feedline.PackedList(paths)), **options
        ),
    }
    growth, characters = (lambda loader, n=n: next(iter(loader))[n] for n in (1, 0))
    return Race(contenders, [Target("feedline PackedList", 20)], growth, characters, "MB", False)


WORKLOADS = {
    "spawn-later-epochs": functools.partial(later_epochs, "spawn"),
    "forkserver-later-epochs": functools.partial(later_epochs, "forkserver"),
    "spawn-after-1-s": functools.partial(after_training_for, 1),
    "spawn-after-20-s": functools.partial(after_training_for, 20),
    "array-one-rank": functools.partial(big_arrays, 1, 1),
    "arrays-two-ranks": functools.partial(big_arrays, 2, 2000),
    "packed-list": packed_list,
}
