"""Programs whose states and batches a release has recorded. They use public names only.

To record them, put that release first on the path: `python -m tests.releases.programs FILE`.
"""

import functools
import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

import feedline

EPOCHS = 2
MODULE_GENERATOR = np.random.default_rng()


class Noisy(data.Dataset):
    def __init__(self, length=10):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        draws = torch.rand(()).item(), np.random.randn(), random.random(), feedline.rng().random()
        return index + sum(draws) / 100


class Jitter:
    shared = np.random.RandomState()

    def __init__(self):
        self.generators = {"numpy": np.random.default_rng(), "torch": torch.Generator()}
        self.python, self.bound = random.Random(), random.Random().random
        self.alike = [np.random.default_rng(7), np.random.default_rng(7)]

    def __call__(self, sample):
        numpy, own = self.generators.values()
        draws = [numpy.random(), torch.rand((), generator=own).item(), self.python.gauss(0, 1)]
        draws += [self.bound(), self.shared.randn(), MODULE_GENERATOR.random()]
        return sum(draws) + self.alike[0].random() + 2 * self.alike[1].random()


class Transformed(Noisy):
    def __init__(self):
        self.length, self.transforms = 10, [functools.partial(Jitter())]

    def __getitem__(self, index):
        return self.transforms[0](index)


class MadeOnFirstUse(Noisy):
    generator = None

    def __getitem__(self, index):
        if self.generator is None:
            self.generator = np.random.default_rng(0)
        return self.generator.random()


class Flawed(Noisy):
    def __getitem__(self, index):
        if index == 4:
            raise OSError
        return super().__getitem__(index)


class FollowsTheEpoch(Noisy):
    def set_epoch(self, epoch):
        self.epoch, self.offset = epoch, random.random()

    def __getitem__(self, index):
        return 100 * self.epoch + index + self.offset


class Buckets:
    def __iter__(self):
        for start in (0, 5):
            pool = np.random.permutation(range(start, start + 5)).tolist()
            yield from (pool[:2], pool[2:])


class Counting:
    """A sampler, or with `IterableDataset` a stream, that has a state of its own."""

    given = 0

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


class NoisyStream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        share = range(14)[info.id :: info.num_workers] if info else range(14)
        return map(Noisy().__getitem__, share)


def noisy_collation(samples):
    return torch.tensor(samples) + random.random()


def generator():
    return torch.Generator().manual_seed(5)


def hdf5_file(folder):
    import h5py

    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("x", data=np.arange(6.0), compression="gzip")
    return folder / "rows.h5"


def npy_file(folder):
    np.save(folder / "rows.npy", np.arange(6.0))
    return folder / "rows.npy"


def picture_folder(folder):
    from PIL import Image

    (folder / "pictures/a").mkdir(parents=True, exist_ok=True)
    for number in range(6):
        pixels = np.arange(number, number + 192, dtype=np.uint8).reshape(8, 8, 3)
        Image.fromarray(pixels).save(folder / f"pictures/a/{number}.png")
    return folder / "pictures"


def crops(last=None):
    from torchvision.transforms import v2

    steps = [v2.RandomCrop(2), v2.RandomHorizontalFlip(), v2.PILToTensor()]
    return v2.Compose(steps + ([last] if last else []))


def jittered(samples):
    return torch.tensor(Jitter.shared.rand(len(samples)))


def sampled(make):
    return lambda _: {"dataset": Noisy(), "sampler": make()}


#: Each takes a folder for its files, and gives the loader's arguments.
ORDERS = {
    "sequential": lambda _: {"dataset": Noisy()},
    "shuffled": lambda _: {"dataset": Noisy(), "shuffle": True},
    "drop_last": lambda _: {"dataset": Noisy(), "shuffle": True, "drop_last": True},
    "unbatched": lambda _: {"dataset": Noisy(3), "shuffle": True, "batch_size": None},
    "generator": lambda _: {"dataset": Noisy(), "shuffle": True, "generator": generator()},
    "random sampler": sampled(lambda: data.RandomSampler(range(10), generator=generator())),
    "subset sampler": sampled(lambda: data.SubsetRandomSampler(range(9), generator())),
    "weighted": sampled(lambda: data.WeightedRandomSampler([1] * 10, 9)),
    "distributed": sampled(lambda: data.DistributedSampler(range(10), 2, 1)),
    "stateful sampler": sampled(Counting),
    "batch sampler": lambda _: {"dataset": range(10), "batch_sampler": Buckets(), "batch_size": 1},
}
STREAMS = {
    "replayed stream": lambda _: {"dataset": NoisyStream()},
    "stateful stream": lambda _: {"dataset": CountingStream(), "batch_size": 2},
}
DRAWS = {
    "computed order": lambda _: {"dataset": Noisy(3_000_000), "shuffle": True},
    "sharded": lambda _: {"dataset": Noisy(), "shuffle": True, "shard": True},
    "own generators": lambda _: {"dataset": Transformed()},
    "first use": lambda _: {"dataset": MadeOnFirstUse() + MadeOnFirstUse(), "shuffle": True},
    "containers": lambda _: {"dataset": data.Subset(Transformed() + Noisy(), range(5, 15))},
    "collate_fn": lambda _: {"dataset": Noisy(), "collate_fn": noisy_collation},
    "collate_fn's generator": lambda _: {"dataset": Noisy(), "collate_fn": jittered},
    "skipped": lambda _: {"dataset": Flawed(), "shuffle": True, "on_error": "skip"},
    "set_epoch": lambda _: {"dataset": FollowsTheEpoch()},
    "arrays": lambda _: {"dataset": feedline.ArrayDataset(np.arange(6), Jitter())},
    "batch_transform": lambda _: {
        "dataset": feedline.ArrayDataset(np.arange(6), batch_transform=Jitter())
    },
    "npy": lambda folder: {"dataset": feedline.NpyDataset(npy_file(folder), Jitter())},
    "hdf5": lambda folder: {"dataset": feedline.HDF5Dataset(hdf5_file(folder), "x", Jitter())},
    "cached": lambda _: {"dataset": feedline.Cached(range(6), Jitter())},
    "windows": lambda _: {"dataset": feedline.Windows(np.arange(30), 4, random=True)},
    "transformed windows": lambda _: {
        "dataset": feedline.Windows(np.arange(30), 4, random=True, transform=Jitter())
    },
    "crops": lambda folder: {"dataset": feedline.ImageFolder(picture_folder(folder), crops())},
    "image folder": lambda folder: {
        "dataset": feedline.ImageFolder(picture_folder(folder), crops(Jitter()), Jitter())
    },
    "image dataset": lambda folder: {
        "dataset": feedline.ImageDataset(picture_folder(folder), crops(Jitter()))
    },
    "block shuffle": sampled(lambda: feedline.BlockShuffleSampler(range(10), block_size=2)),
}
#: Each program's arguments, seed and number of workers.
PROGRAMS = {
    **{f"seeded, {name}": (make, 3, 0) for name, make in (ORDERS | STREAMS | DRAWS).items()},
    **{f"seeded, {name}, 2 workers": (make, 3, 2) for name, make in STREAMS.items()},
    **{f"matching, {name}": (make, None, 0) for name, make in (ORDERS | STREAMS).items()},
    **{f"matching, {name}, 2 workers": (make, None, 2) for name, make in STREAMS.items()},
}
MOST_STEPS = 8


def build(name, folder, **changes):
    make, seed, workers = PROGRAMS[name]
    options = {"batch_size": 3, "seed": seed, "num_workers": workers} | make(folder)
    return feedline.DataLoader(**options | changes)


def numbers(batch):
    if isinstance(batch, list):
        return [number for column in batch for number in numbers(column)]
    return torch.as_tensor(batch).flatten().tolist()


def steps(loader):
    """Each step's epoch and batch, and the state after it."""
    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            yield {"epoch": epoch, "batch": numbers(batch), "state": loader.state_dict()}


def record(name, folder):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    recorded = [
        step for _, step in zip(range(MOST_STEPS), steps(build(name, folder)), strict=False)
    ]
    if PROGRAMS[name][1] is None:  # Such states are large, and promise only their own epoch.
        recorded = [step for step in recorded if step["epoch"] == 0]
        for step in recorded[:1] + recorded[2:]:
            del step["state"]
    return recorded


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f"{json.dumps(n)}: {json.dumps(record(n, Path(scratch)))}" for n in PROGRAMS]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
