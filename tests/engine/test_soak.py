"""Faults at random, with every delivered batch checked. FEEDLINE_SOAK=200 runs 200 rounds."""

import gc
import itertools
import os
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import torch

import feedline
from tests.engine.support import Items, assert_same, eventually, holdings

ROUNDS = int(os.environ.get("FEEDLINE_SOAK", "12"))
pytestmark = pytest.mark.filterwarnings("ignore:DataLoader worker")


class Faulty(Items):
    def __init__(self, length, size, delay_s, bad=()):
        self.length, self.size, self.delay_s, self.bad = length, size, delay_s, bad

    def __getitem__(self, index):
        if self.delay_s:
            time.sleep(self.delay_s * (index % 3))
        if index in self.bad:
            raise LookupError(index)
        return np.full(self.size, index + np.random.rand(), np.float32), str(index)


class Killer:
    """Kills workers from a thread, at moments that have nothing to do with their work."""

    def __init__(self, folder, draw):
        self.folder, self.draw, self.kills, self.stop = folder, draw, 0, False

    def __call__(self, worker_id):
        (self.folder / str(os.getpid())).touch()

    def __getstate__(self):
        return {"folder": self.folder}

    def kill_one(self, number=signal.SIGKILL):
        children = {child.pid: child for child in psutil.Process().children(recursive=True)}
        notes = [note for note in self.folder.iterdir() if int(note.name) in children]
        if notes:
            note = self.draw.choice(notes)
            try:
                children[int(note.name)].send_signal(number)
            except psutil.NoSuchProcess:
                return
            if number == signal.SIGKILL:
                note.unlink()
                self.kills += 1

    def run(self, stats):
        # Six kills in a row on one sample would rightly be blamed on it.
        while not self.stop:
            time.sleep(self.draw.uniform(0, 0.02))
            if self.kills < stats.batches * 2:
                self.kill_one()
                self.kills = max(self.kills, stats.batches * 2 - 2)


def outcomes(loader):
    batches = iter(loader)
    while True:
        try:
            yield next(batches)
        except StopIteration:
            return
        except LookupError:
            yield "failed"


def test_200_kills_change_no_batch(tmp_path):
    killer = Killer(tmp_path, random.Random(0))
    options = {"batch_size": 16, "shuffle": True, "seed": 0}
    reference = iter(feedline.DataLoader(Faulty(10**6, 4000, 0), **options))
    loader = feedline.DataLoader(
        Faulty(10**6, 4000, 0.001), num_workers=3, worker_init_fn=killer, **options
    )
    thread = threading.Thread(target=killer.run, args=(loader.stats,))
    with loader:
        batches = iter(loader)
        thread.start()
        try:
            while loader.stats.worker_deaths < 200:
                assert_same(next(batches), next(reference))
            for _ in range(20):
                assert_same(next(batches), next(reference))
        finally:
            killer.stop = True
            thread.join()


@pytest.mark.parametrize("round_number", range(ROUNDS))
def test_mixed_faults(tmp_path, round_number):
    draw = random.Random(round_number)
    length, size = draw.randint(1, 200), draw.choice([1, 600, 40_000])
    bad = draw.sample(range(length), min(length, draw.randint(0, 2)))
    delay_s = draw.choice([0, 0, 0.002])
    seeded, method = draw.random() < 0.6, draw.choice(["fork", "fork", "forkserver"])
    options = {"batch_size": draw.choice([1, 3, 16]), "shuffle": True}
    killer = Killer(tmp_path, draw)
    workers = {
        "num_workers": draw.choice([1, 2, 4, "auto"] if seeded else [1, 2, 4]),
        "persistent_workers": draw.random() < 0.3,
        "prefetch_factor": draw.choice([None, 1, 3]),
    }
    stops = [draw.choice([None, None, draw.randint(0, 9)]) for _ in range(3)]

    torch.manual_seed(0)
    if seeded:
        reference = feedline.DataLoader(Faulty(length, size, 0, bad), seed=0, **options)
    else:
        reference = torch.utils.data.DataLoader(Faulty(length, size, 0, bad), **options, **workers)
    expected = [
        [batch if batch == "failed" else [batch[0].clone(), batch[1]] for batch in epoch]
        for epoch in (itertools.islice(outcomes(reference), stop) for stop in stops)
    ]
    del reference
    gc.collect()
    list(feedline.DataLoader([0], num_workers=1, multiprocessing_context=method))
    before = holdings()

    torch.manual_seed(0)
    kept = []
    with feedline.DataLoader(
        Faulty(length, size, delay_s, bad),
        seed=0 if seeded else None,
        memory_limit=draw.choice([None, "1B", "1MB"]),
        multiprocessing_context=method,
        worker_init_fn=killer,
        **options,
        **workers,
    ) as loader:
        for stop, batches in zip(stops, expected, strict=True):
            for batch, wanted in zip(
                itertools.islice(outcomes(loader), stop), batches, strict=True
            ):
                assert_same(batch, wanted)
                fault = draw.random()
                if fault < 0.2:
                    kept.append((batch, wanted))
                elif fault < 0.25:
                    killer.kill_one(draw.choice([signal.SIGINT, signal.SIGUSR1]))
                elif fault < 0.3 and seeded:
                    killer.kill_one()
                elif fault < 0.33 and (pid := os.fork()) >= 0:
                    os.waitpid(pid, 0) if pid else os._exit(0)
    for batch, wanted in kept:
        assert_same(batch, wanted)
    kept = batch = None
    eventually(lambda: all(now <= before[name] for name, now in holdings().items()))
