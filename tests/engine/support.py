"""Datasets and checks that many tests share."""

import multiprocessing
import os
import random
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

import feedline

ROOT = Path(__file__).parents[2]
start_methods = pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
both_modes = pytest.mark.parametrize("seed", [None, 0], ids=["matching", "seeded"])


class Items(Dataset):
    """`function(index)` for each of `length` indices."""

    def __init__(self, length, function=int):
        self.length, self.function = length, function

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def draws(index):
    return index, torch.rand(2), np.random.rand(), np.random.randn(), random.random()


def all_draws(index):
    return *draws(index), feedline.rng().random()


def picture(index):
    """Large enough that a batch of four travels without a copy."""
    return np.full((128, 128), index, np.float32), index


class Stream(IterableDataset):
    """Each replica yields `function(number)` for its own share of the numbers."""

    def __init__(self, length, function=int):
        self.length, self.function = length, function

    def __iter__(self):
        info = get_worker_info()
        first, step = (info.id, info.num_workers) if info else (0, 1)
        # Uneven shares, so that replicas end at different times.
        return map(self.function, range(first, self.length // (first + 1), step))


class GoesOn(Sampler):
    """So many numbers an epoch, from where the last epoch stopped."""

    def __init__(self, length):
        self.length, self.next, self.stop = length, 0, length

    def __iter__(self):
        while self.next < self.stop:
            self.next += 1
            yield self.next - 1
        self.stop += self.length

    def state_dict(self):
        return {"next": self.next, "stop": self.stop}

    def load_state_dict(self, state):
        self.next, self.stop = state["next"], state["stop"]


def assert_same(ours, theirs):
    """Equal in type, structure, dtype and every bit."""
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(ours, Mapping):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, (list, tuple)):
        assert len(ours) == len(theirs)
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    else:
        assert ours == theirs


def seed_everything(seed=0):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def global_states():
    return [torch.get_rng_state(), list(np.random.get_state()), random.getstate()]


def run_epochs(loader, count=2):
    return [list(loader) for _ in range(count)]


def flat(batches):
    return [value for batch in batches for value in batch.tolist()]


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def holdings():
    """What must be the same before a loader is made and after it is gone."""
    process = psutil.Process()
    return {
        "descriptors": process.num_fds(),
        "threads": threading.active_count(),
        "processes": {child.pid for child in process.children(recursive=True)},
        "segments": Path("/proc/self/maps").read_text().count("feedline-")
        + Path("/proc/self/maps").read_text().count("memfd:feedline"),
    }


def start_script(folder, source, *arguments, prefix=(), **options):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [*prefix, sys.executable, script, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=folder,
        **options,
    )


def run_script(folder, source, *arguments, **options):
    with start_script(folder, source, *arguments, **options) as process:
        try:
            output, errors = process.communicate(timeout=110)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return output
