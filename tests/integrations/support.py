"""Datasets whose batches show any slip in order or seeding, and ways to watch and launch runs."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from feedline.engine.iterator import epoch_observers

ROOT = Path(__file__).parents[2]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
os.environ.update(OFFLINE)


def library(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About the names of torch's that it imports.
        return pytest.importorskip(name)


def draw():
    return torch.randint(1 << 30, ()).item()


class Noisy(Dataset):
    """Each sample is its index and a random draw."""

    def __init__(self, length=20, broken=None):
        self.length, self.broken = length, broken

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError("a broken file")
        return torch.tensor([index, draw()])


class Epochal(Noisy):
    """A dataset with `set_epoch`, whose samples are 100 times the epoch plus the index."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__(100 * self.epoch + index)


class Derived(Noisy):
    """Like `Epochal`, but its `set_epoch` does more than store the number."""

    def set_epoch(self, epoch):
        self.epoch, self.first = epoch, 100 * epoch

    def __getitem__(self, index):
        return super().__getitem__(self.first + index)


class Reshuffled(Noisy):
    """Its `set_epoch` shuffles what the last call left, so an epoch depends on all before it."""

    def __init__(self, length):
        super().__init__(length)
        self.order = list(range(length))

    def set_epoch(self, epoch):
        random.shuffle(self.order)

    def __getitem__(self, index):
        return super().__getitem__(self.order[index])


class Onward:
    """A sampler with a state, whose epochs go on through the dataset from where the last ended."""

    def __init__(self, length):
        self.length, self.next = length, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        for _ in range(self.length - self.next % self.length):
            self.next += 1
            yield self.next - 1

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class NoisyStream(IterableDataset):
    """Like `Noisy`, dealt out among the workers, and without a length."""

    def __init__(self, length=20, first=0):
        self.length, self.first = length, first

    def __iter__(self):
        info = get_worker_info()
        start, step = (0, 1) if info is None else (info.id, info.num_workers)
        for index in range(start, self.length, step):
            yield torch.tensor([self.first + index, draw()])


class CountingStream(IterableDataset):
    """A stream that saves its own place, which names the rank that it belongs to."""

    def __init__(self, first, length=20):
        self.first, self.stop, self.next = first, first + length, None

    def __iter__(self):
        self.next = self.next or self.first
        while self.next < self.stop:
            self.next += 1
            yield torch.tensor([self.next - 1, draw()])
        self.next = None

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def plain(value):
    """A batch as nested Python values, with the types of its tensors and containers."""
    if isinstance(value, torch.Tensor):
        return type(value).__name__, str(value.dtype), value.tolist(), plain(vars(value))
    if isinstance(value, Mapping):
        return type(value).__name__, {name: plain(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value).__name__, list(map(plain, value))
    if hasattr(value, "to_dict"):
        return type(value).__name__, plain(value.to_dict())
    return value.tolist() if hasattr(value, "tolist") else value


def rows(batches):
    return [batch.tolist() for batch in batches]


def indices(batches):
    return [index for batch in batches for index, _ in batch]


@contextlib.contextmanager
def engine_runs():
    """Collects the loader of each epoch that begins on the engine, and installs nothing."""
    loaders = []
    epoch_observers.append(loaders.append)
    try:
        yield loaders
    finally:
        epoch_observers.remove(loaders.append)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*command):
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *address, *command]


def python(*arguments, folder, timeout=100):
    """Run Python in a process group of its own, so that a hang leaves no rank behind."""
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)
