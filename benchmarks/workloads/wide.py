"""Inputs at the extremes. Each way to run ours should beat torch's loader run the same way."""

import functools
import itertools
import time

import numpy as np
import torch
from torch.utils import data

import feedline
from benchmarks.harness import Race, Target


class Made(data.Dataset):
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Stream(data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        info = data.get_worker_info()
        first, step = (info.id, info.num_workers) if info else (0, 1)
        return map(row, range(first, self.length, step))


class Backwards(data.Sampler):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return reversed(range(self.length))


ROW = np.zeros(16, np.float32)


def row(index):
    return ROW + 1, index


def nested(index):
    return functools.reduce(lambda inner, _: {"a": [inner, (index, 0.5)]}, range(12), ROW)


def wide_dict(index):
    return dict.fromkeys(map(str, range(200)), index)


def ragged(index):
    return {"boxes": torch.ones(index % 7, 4), "labels": list(range(index % 7))}


def picture(index):
    return np.full((3, 128, 128), index, np.float32)


class Installed:
    """torch's own class, iterated under `feedline.install()`."""

    def __init__(self, *arguments, **options):
        self.loader = data.DataLoader(*arguments, **options)

    def __iter__(self):
        with feedline.install():
            return iter(self.loader)


def race(dataset, batch_size, epochs=1, batches=None, keep=False, **options):
    def measure(loader):
        start, kept = time.perf_counter(), []
        ahead = getattr(loader, "use_epochs", False)
        for _, epoch in (
            loader.epochs(loader.epoch + epochs) if ahead else enumerate([loader] * epochs)
        ):
            for batch in itertools.islice(epoch, batches):
                if keep:
                    kept.append(batch)
        return (time.perf_counter() - start) * 1000

    def count(loader):
        return sum(1 for _ in itertools.islice(loader, batches))

    def with_epochs(**own):
        loader = feedline.DataLoader(dataset, batch_size, **options, **own)
        loader.use_epochs = True
        return loader

    if not isinstance(dataset, data.IterableDataset) and "sampler" not in options:
        options["shuffle"] = True
    ways = {
        "0": {},
        "2": {"num_workers": 2},
        "2 persistent": {"num_workers": 2, "persistent_workers": True},
    }
    if epochs > 50:
        del ways["2"]  # Forking for each of so many epochs takes either loader minutes.
    build = functools.partial(functools.partial, **options)
    contenders, targets = {}, []
    for way, own in ways.items():
        contenders[f"torch {way}."] = build(data.DataLoader, dataset, batch_size, **own)
        contenders[f"feedline {way}"] = build(feedline.DataLoader, dataset, batch_size, **own)
        targets.append(Target(f"feedline {way}", 1, (f"torch {way}.",)))
    contenders |= {
        "feedline install 0": build(Installed, dataset, batch_size),
        "feedline seeded 0": build(feedline.DataLoader, dataset, batch_size, seed=0),
        "feedline auto epochs": functools.partial(with_epochs, num_workers="auto"),
    }
    targets += [
        Target("feedline install 0", 1, ("torch 0",)),
        Target("feedline seeded 0", 1, ("torch 0",)),
        Target("feedline auto epochs", 1, ("torch 2",)),
    ]
    return Race(contenders, targets, measure, count, "ms", False)


def weighted(length):
    return data.WeightedRandomSampler(torch.rand(length), length)


def hundred_million():
    result = race(Made(100_000_000, row), 64, batches=100)
    # torch's sampler holds 4 GB of Python ints, so one of its loaders is all that we keep.
    names = ("torch 0.", "feedline 0", "feedline 2", "feedline seeded 0", "feedline auto epochs")
    result.contenders = {name: result.contenders[name] for name in names}
    result.targets = [Target(name, 1) for name in names[1:]]
    return result


WORKLOADS = {
    "batch-1": lambda: race(Made(2000, row), 1),
    "unbatched": lambda: race(Made(2000, row), None),
    "batch-4096": lambda: race(Made(200_000, row), 4096),
    "ten-samples": lambda: race(Made(10, row), 4, epochs=10),
    "two-batch-epochs": lambda: race(Made(64, row), 32, epochs=500),
    "strings": lambda: race(Made(100_000, "sentence {}".format), 64),
    "ragged": lambda: race(Made(1000, ragged), 16, collate_fn=list),
    "nested": lambda: race(Made(3000, nested), 64),
    "200-keys": lambda: race(Made(1000, wide_dict), 128),
    "stream": lambda: race(Stream(51_200), 64),
    "weighted": lambda: race(Made(50_000, row), 64, sampler=weighted(50_000)),
    "custom-sampler": lambda: race(Made(50_000, row), 64, sampler=Backwards(50_000)),
    "keep-everything": lambda: race(Made(2000, picture), 32, keep=True),
    "100-million": hundred_million,
}
