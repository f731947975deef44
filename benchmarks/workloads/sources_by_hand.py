"""The datasets that people write for torch's loader, which the `sources` workloads race."""

import bisect
import os
import random
import time

import h5py
import numpy as np
from torch.utils.data import Dataset

WORKLOADS = {}


class Columns(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class HDF5Rows(Dataset):
    """Each worker opens a file once and keeps its datasets, which is faster than `file[name]`."""

    def __init__(self, paths):
        self.paths, self.ends, self.opened = paths, [0], {}
        for path in paths:
            with h5py.File(path) as file:
                self.ends.append(self.ends[-1] + len(file["x"]))

    def __len__(self):
        return self.ends[-1]

    def datasets(self, number):
        if number not in self.opened:
            file = h5py.File(self.paths[number])
            self.opened[number] = file["x"], file["y"]
        return self.opened[number]

    def __getitem__(self, index):
        number = bisect.bisect(self.ends, index) - 1
        x, y = self.datasets(number)
        return x[index - self.ends[number]], y[index - self.ends[number]]


class HDF5Windows(HDF5Rows):
    """Window `index` of the episodes; or, with `count`, that many at random in each episode."""

    def __init__(self, path, steps, length, count=None):
        super().__init__([path])
        self.starts, self.length, self.count = steps - length + 1, length, count

    def __len__(self):
        return self.ends[-1] * (self.count or self.starts)

    def __getitem__(self, index):
        episode, start = divmod(index, self.count or self.starts)
        if self.count:
            start = random.randrange(self.starts)
        x, y = self.datasets(0)
        return x[episode, start : start + self.length], y[episode, start : start + self.length]


class TokenWindows(Dataset):
    def __init__(self, tokens, length, stride):
        self.tokens, self.length, self.stride = tokens, length, stride

    def __len__(self):
        return (len(self.tokens) - self.length) // self.stride + 1

    def __getitem__(self, index):
        start = index * self.stride
        return np.array(self.tokens[start : start + self.length])


class NpyPairs(Dataset):
    def __init__(self, root, transform=None):
        self.root, self.transform = str(root), transform
        self.names = sorted(os.listdir(root / "x"))

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        name = self.names[index]
        sample = np.load(f"{self.root}/x/{name}"), np.load(f"{self.root}/y/{name}")
        return sample if self.transform is None else self.transform(sample)


class Slow(Dataset):
    """Keeps a core busy for 5 ms for each sample."""

    def __len__(self):
        return 512

    def __getitem__(self, index):
        end = time.perf_counter() + 0.005
        while time.perf_counter() < end:
            pass
        return np.full((64, 64, 3), index % 256, np.uint8), index
