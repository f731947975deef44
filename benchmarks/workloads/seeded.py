"""What seeded mode makes possible: tuning, shared batches, `epochs()` and resuming."""

import functools
import itertools
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

import feedline
from benchmarks.contenders import CORES, Epochs, feedline_loaders, torch_loaders
from benchmarks.harness import Race, Target, epoch_contents, throughput


class Blocking(Dataset):
    """Waits for each sample, as for slow storage."""

    def __init__(self, length, seconds, size=16):
        self.length, self.seconds, self.size = length, seconds, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.seconds:
            time.sleep(self.seconds)
        return np.full(self.size, index, np.float32)


def lengths(loader):
    return torch.tensor([len(batch) for batch in itertools.islice(loader, 2)])


def blocking():
    dataset = Blocking(4096, 0.01)
    contenders = (
        torch_loaders(dataset, 64, [32])
        | feedline_loaders(dataset, 64, ["auto"])
        | feedline_loaders(dataset, 64, [CORES, "auto"], "feedline threads=64", threads=64)
    )
    targets = [
        Target("feedline auto", 0.9),
        Target(f"feedline threads=64 {CORES}", 3),
        Target("feedline threads=64 auto", 3),
    ]
    # A new loader for each round, so that "auto" has to find its count each time.
    return Race(contenders, targets, throughput(len(dataset)), epoch_contents, reuse=False)


def time_to_first_batch(loader):
    start = time.perf_counter()
    batches = iter(loader)
    next(batches)
    return time.perf_counter() - start


def first_batch():
    dataset = Blocking(512, 0.02)
    contenders = torch_loaders(dataset, 64, [8]) | feedline_loaders(dataset, 64, [8], seed=0)
    return Race(
        contenders, [Target("feedline 8", 4)], time_to_first_batch, lengths, "s", False, reuse=False
    )


def epoch_boundaries():
    def waiting(loader):
        ours = isinstance(loader, feedline.DataLoader)
        epochs = loader.epochs(loader.epoch + 5) if ours else enumerate([loader] * 5)
        waited, asked = [], time.perf_counter()
        for _, batches in epochs:
            waited.append(0)
            for _batch in batches:
                waited[-1] += time.perf_counter() - asked
                time.sleep(0.05)
                asked = time.perf_counter()
        return sum(waited[1:]) * 1000

    dataset = Blocking(8 * 32, 0.004)
    contenders = torch_loaders(dataset, 32, [4]) | feedline_loaders(dataset, 32, [4], seed=0)
    return Race(contenders, [Target("feedline 4", 20)], waiting, epoch_contents, "ms", False)


def peak_megabytes(action):
    """The rise in the machine's anonymous and shared memory, each page counted once."""

    def in_use():
        lines = Path("/proc/meminfo").read_text().splitlines()
        return sum(
            int(x.split()[1]) * 1024 for x in lines if x.startswith(("AnonPages:", "Shmem:"))
        )

    before, peak, done = in_use(), [0], threading.Event()

    def watch():
        while not done.wait(0.01):
            peak[0] = max(peak[0], in_use())

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        action()
    finally:
        done.set()
        thread.join()
    return (peak[0] - before) / 1e6


def peak_memory():
    def slow_steps(loader):
        return peak_megabytes(lambda: [time.sleep(0.25) for _ in itertools.islice(loader, 12)])

    dataset = Blocking(32 * 40, 0, 100_000_000 // 32 // 4)
    contenders = torch_loaders(dataset, 32, [8]) | feedline_loaders(dataset, 32, [8], seed=0)
    return Race(
        contenders, [Target("feedline 8", 4)], slow_steps, lengths, "MB", False, reuse=False
    )


def busy_step(floats):
    def step():
        # By CPU time, since a counted loop's speed varies by a third with what ran before it.
        end = time.thread_time() + 0.005
        while time.thread_time() < end:
            for _ in range(100):
                pass

    def measure(loader):
        start = time.perf_counter()
        for _batch in loader:
            step()
        return len(dataset) / (time.perf_counter() - start)

    dataset = Blocking(32 * 600, 0, floats)
    preloaded = list(feedline.DataLoader(dataset, 32))
    contenders = {"preloaded": lambda: preloaded} | torch_loaders(dataset, 32, [1])
    contenders |= feedline_loaders(dataset, 32, ["auto"])
    return Race(
        contenders, [Target("feedline auto", 0.95, ("preloaded",))], measure, epoch_contents
    )


def resume():
    from torchdata.stateful_dataloader import StatefulDataLoader

    length, batch_size = 10_000_000, 1000

    class Numbers(Dataset):
        def __len__(self):
            return length

        def __getitems__(self, indices):
            return indices

    def resuming(kind, **options):
        build = functools.partial(kind, Numbers(), batch_size, True, collate_fn=len, **options)
        loader = build()
        for _ in itertools.islice(loader, length // batch_size * 9 // 10):
            pass
        state = loader.state_dict()

        def start():
            resumed = build()
            resumed.load_state_dict(state)
            return resumed

        return functools.partial(Epochs, start)

    contenders = {
        "torchdata": resuming(StatefulDataLoader),
        "feedline matching": resuming(feedline.DataLoader),
        "feedline seeded": resuming(feedline.DataLoader, seed=0),
    }
    targets = [Target("feedline matching", 2), Target("feedline seeded", 2)]
    return Race(contenders, targets, time_to_first_batch, sum, "s", False)


WORKLOADS = {
    "blocking": blocking,
    "first-batch": first_batch,
    "epoch-boundaries": epoch_boundaries,
    "peak-memory": peak_memory,
    "busy-step": functools.partial(busy_step, 3 * 32 * 32),
    "busy-step-heavy": functools.partial(busy_step, 20_000),
    "resume": resume,
}
