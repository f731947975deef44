"""Matching mode on users' own datasets, and the same workloads in seeded mode."""

import functools

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, TensorDataset, default_collate

from benchmarks.contenders import CORES, feedline_loaders, thread_loaders, torch_loaders
from benchmarks.harness import Race, Target, epoch_contents, throughput


class Pairs(Dataset):
    def __init__(self, rows):
        self.array = np.random.default_rng(0).random((rows, 2))

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return {"feature": self.array[index][0], "target": self.array[index][1]}


class Tokens(Dataset):
    def __init__(self, rows):
        random = np.random.default_rng(0)
        self.sequences = [random.integers(1, 30_000, n) for n in random.integers(8, 301, rows)]

    def __len__(self):
        return len(self.sequences)

    def __getitem__(self, index):
        return torch.from_numpy(self.sequences[index]), index % 2


def pad(samples):
    sequences, labels = zip(*samples, strict=True)
    return pad_sequence(sequences, batch_first=True), torch.tensor(labels)


class Volumes(Dataset):
    """Two views of a 2 MB volume, each randomly flipped and scaled."""

    def __init__(self, rows):
        self.rows = rows
        self.volumes = np.random.default_rng(0).random((16, 1, 80, 80, 80), np.float32)

    def __len__(self):
        return self.rows

    def augment(self, volume):
        axis, scale = np.random.randint(1, 3), np.float32(np.random.uniform(0.9, 1.1))
        return torch.from_numpy(np.flip(volume, axis) * scale)

    def __getitem__(self, index):
        volume = self.volumes[index % len(self.volumes)]
        return self.augment(volume), self.augment(volume)


def shapes(loader):
    """Evidence where random augmentation differs between contenders."""
    return torch.tensor([[*column.shape, column.itemsize] for batch in loader for column in batch])


def with_auto(dataset, batch_size, **options):
    """Seeded mode with fixed counts and "auto", and the target that relates them."""
    counts = sorted({0, 1, CORES})
    fixed = feedline_loaders(dataset, batch_size, counts, "feedline seeded", seed=0, **options)
    auto = feedline_loaders(dataset, batch_size, ["auto"], **options)
    return fixed | auto, Target("feedline auto", 0.9, ("feedline seeded",))


def tiny(rows, batch_size, everyone=False):
    dataset = Pairs(rows)
    counts = (0, 2, 8) if everyone else (0, 2)
    contenders = torch_loaders(dataset, batch_size, (0, CORES) if rows <= 1e6 else (0,))
    contenders |= feedline_loaders(dataset, batch_size, counts)
    targets = [Target(f"feedline {count}", 4 if count else 2.5, ("torch ",)) for count in counts]
    if everyone:
        seeded, auto = with_auto(dataset, batch_size)
        contenders |= thread_loaders(dataset, batch_size) | seeded
        targets += [
            Target("feedline 2", 2),
            Target(f"feedline seeded {CORES}", 0.8, ("feedline 2",)),
            Target("feedline seeded 0", 0.8, ("feedline 0",)),
            auto,
        ]
    return Race(contenders, targets, throughput(rows), epoch_contents)


def tensors():
    rows = 300_000
    dataset = TensorDataset(torch.rand(rows, 64), torch.randint(10, (rows,)))
    seeded, auto = with_auto(dataset, 128)
    contenders = torch_loaders(dataset, 128) | feedline_loaders(dataset, 128, [0]) | seeded
    targets = [Target("feedline 0", 40, ("torch ",)), auto]
    return Race(contenders, targets, throughput(rows), epoch_contents)


def custom(dataset, ratio, evidence, collate_fn=default_collate, auto_ratio=None):
    seeded, auto = with_auto(dataset, 32, collate_fn=collate_fn)
    contenders = (
        torch_loaders(dataset, 32, collate_fn=collate_fn)
        | thread_loaders(dataset, 32, collate_fn)
        | feedline_loaders(dataset, 32, [2], collate_fn=collate_fn)
        | seeded
    )
    targets = [Target("feedline 2", ratio, ("torch ",)), Target("feedline 2", 1), auto]
    if auto_ratio:
        targets.append(Target("feedline auto", auto_ratio, ("torch ", "grain")))
    return Race(contenders, targets, throughput(len(dataset)), evidence)


WORKLOADS = {
    "tiny": functools.partial(tiny, 1_000_000, 32, everyone=True),
    "tensors": tensors,
    "tokens": lambda: custom(Tokens(150_000), 1.25, epoch_contents, pad),
    "volumes": lambda: custom(Volumes(768), 1.75, shapes, auto_ratio=2),
} | {
    f"sizes-1e{power}-{batch_size}": functools.partial(tiny, 10**power, batch_size)
    for power in (5, 7)
    for batch_size in (32, 64, 128)
}
