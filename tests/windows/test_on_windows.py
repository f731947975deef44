"""What users do first, on Windows. `make test-windows` runs it under Wine."""

import copy
import multiprocessing
import os
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms

import feedline
from feedline.system.segment import create_segment, open_segment
from tests.engine.support import (
    ROOT,
    Items,
    Stream,
    all_draws,
    assert_same,
    draws,
    eventually,
    flat,
    picture,
    run_epochs,
    run_script,
    running,
    seed_everything,
    start_script,
)
from tests.project.test_docs import examples

pytestmark = [
    pytest.mark.skipif(sys.platform != "win32", reason="needs Windows"),
    pytest.mark.timeout(300),
]


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path_factory, monkeypatch):
    """It is this test's alone, and must be empty afterwards."""
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield folder
    assert [path for path in folder.rglob("*") if path.is_file()] == []


def test_the_readmes_examples(tmp_path):
    body = textwrap.indent("\n".join(examples(ROOT / "README.md")), "    ")
    assert "samples/s" in run_script(tmp_path, f"if __name__ == '__main__':\n{body}")


def large_and_random(index):
    return *picture(index), *draws(index)


@pytest.mark.parametrize("kind", [Items, Stream])
def test_matching_mode_gives_torchs_batches(kind):
    def epochs(loader_class):
        seed_everything()
        options = {"num_workers": 2, "shuffle": kind is Items or None}
        return run_epochs(loader_class(kind(50, large_and_random), 4, **options))

    assert_same(epochs(feedline.DataLoader), epochs(data.DataLoader))


def seeded(workers, function=all_draws, **options):
    return feedline.DataLoader(
        Items(200, function), 8, True, num_workers=workers, seed=0, **options
    )


@pytest.mark.parametrize("workers", [2, "auto"])
def test_seeded_mode_gives_the_same_on_any_workers(workers):
    assert_same(run_epochs(seeded(workers)), run_epochs(seeded(0)))


def test_a_run_resumes():
    with seeded(2) as first, seeded(1) as second:
        batches = iter(first)
        taken = [next(batches) for _ in range(7)]
        second.load_state_dict(first.state_dict())
        resumed = [list(batches) for _, batches in second.epochs(2)]
    assert_same([taken + resumed[0], resumed[1]], run_epochs(seeded(0)))


def growing(index):
    return np.full((index + 1) * 50_000, index, np.int32)


def test_batches_may_grow_and_be_kept():
    kept = list(feedline.DataLoader(Items(100, growing), None, num_workers=2))
    assert all(torch.equal(batch, torch.from_numpy(growing(n))) for n, batch in enumerate(kept))
    assert len(kept) == 100


class DiesOnce:
    def __init__(self, marker):
        self.marker = marker

    def __call__(self, index):
        if index == 77 and not self.marker.exists():
            self.marker.touch()
            os._exit(3)
        return all_draws(index)


def test_a_worker_that_dies_is_replaced(tmp_path):
    with pytest.warns(RuntimeWarning, match="status 3 while loading index 77"):
        batches = list(seeded(2, DiesOnce(tmp_path / "died")))
    assert_same(batches, list(seeded(0)))


class Counted(Items):
    def __init__(self, log):
        super().__init__(64, picture)
        self.log = log

    def __getitem__(self, index):
        (self.log / f"{index}-{time.time_ns()}").touch()
        return super().__getitem__(index)


@pytest.mark.parametrize("spills", [False, True])
def test_a_cache_is_shared_by_the_workers_of_all_epochs(tmp_path, temporary_folder, spills):
    options = {"limit": "1MB", "spill_dir": temporary_folder} if spills else {}
    with feedline.DataLoader(
        feedline.Cached(Counted(tmp_path), **options), 4, num_workers=2
    ) as ours:
        first = list(ours)
        loads = len(os.listdir(tmp_path))
        assert_same([first, *run_epochs(ours)], 3 * [list(data.DataLoader(Items(64, picture), 4))])
    assert len(os.listdir(tmp_path)) < loads + 32
    del ours
    eventually(lambda: not any(temporary_folder.iterdir()))


def test_the_array_sources(tmp_path):
    values = np.random.default_rng(0).random((64, 128, 128), np.float32)
    np.save(tmp_path / "é.npy", values)
    with h5py.File(tmp_path / "values.h5", "w") as file:
        file["plain"] = values
        file.create_dataset("packed", data=values, chunks=(5, 128, 128), compression="gzip")
    sources = [
        feedline.ArrayDataset(values),
        feedline.NpyDataset(tmp_path / "é.npy"),
        *(feedline.HDF5Dataset(tmp_path / "values.h5", name) for name in ("plain", "packed")),
    ]
    order = torch.randperm(256).tolist()
    expected = torch.from_numpy(values).repeat(4, 1, 1)[order]
    for workers in (0, 2):
        loader = feedline.DataLoader(
            data.ConcatDataset(sources), 8, sampler=order, num_workers=workers
        )
        assert_same(torch.cat(list(loader)), expected)


def test_a_cache_of_a_few_pictures_takes_little_memory(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(8):
        Image.radial_gradient("L").rotate(number).convert("RGB").save(tmp_path / f"a/{number}.jpg")
    transform = transforms.Compose([transforms.Resize(128), transforms.ToTensor()])
    cached = feedline.ImageFolder(tmp_path, transform, cache=True)
    expected = list(feedline.DataLoader(copy.deepcopy(cached), 2))
    with feedline.DataLoader(cached, 2, num_workers=2) as loader:
        assert_same(run_epochs(loader), [expected, expected])


def test_memory_is_committed_only_as_it_is_used():
    segment = create_segment(capacity=1 << 36)
    other = open_segment(segment.address)
    other.write(memoryview(b"ab"), 5000)
    other.commit(0, 5000)
    assert (segment.size, bytes(segment.map(5002)[-2:])) == (8192, b"ab")
    segment.close(), other.close()
    with pytest.raises(FileNotFoundError):
        open_segment(segment.address)


def test_too_large_a_batch_is_refused():
    with pytest.raises(MemoryError, match="16 GiB"):
        create_segment().grow(17 << 30)


def die_with_the_lock(address):
    with open_segment(address).lock():
        os._exit(5)


def test_a_lock_outlives_its_holder():
    segment = create_segment()
    holder = multiprocessing.Process(target=die_with_the_lock, args=(segment.address,))
    holder.start(), holder.join()
    with segment.lock():
        assert holder.exitcode == 5


def test_a_new_shared_tensor_reaches_each_epochs_workers():
    loader = feedline.DataLoader(Items(4), 2, num_workers=1)
    for epoch in range(2):
        loader.dataset.function = torch.full((4,), epoch).share_memory_().__getitem__
        assert flat(loader) == [epoch] * 4


def test_a_killed_trainer_leaves_nothing(tmp_path, temporary_folder):
    source = """
        import os, tempfile, time, feedline
        from tests.engine.support import Items, picture
        if __name__ == "__main__":
            options = {"limit": "1MB", "spill_dir": tempfile.gettempdir()}
            cached = feedline.Cached(Items(4000, picture), **options)
            for number, _ in enumerate(feedline.DataLoader(cached, 4, num_workers=2)):
                if number == 20:
                    print(flush=True), time.sleep(200)
    """
    with start_script(tmp_path, source) as trainer:
        trainer.stdout.readline()
        children = [child.pid for child in psutil.Process(trainer.pid).children()]
        assert len(children) >= 2 and any(Path(temporary_folder).iterdir())
        trainer.kill()
        eventually(lambda: not any(map(running, children)), 60)
    eventually(lambda: not any(temporary_folder.iterdir()))
