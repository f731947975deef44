"""A source's `prefetch` names the bytes that it then reads, and costs nothing on warm files."""

import itertools
import os
import pickle

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, StackDataset, Subset
from torchvision.transforms import v2

import feedline
from feedline import HDF5Dataset, NpyDataset, Windows
from feedline.sources.containers import as_source
from feedline.storage import LocalStorage, local
from feedline.system import mapped
from tests.images.support import folder_of
from tests.sources.checks import numbers
from tests.sources.test_hdf5 import write
from tests.sources.test_npy import save, save_folder

X = numbers((40, 12, 30))
INDICES = np.array([7, 2, 19, 2])


def hdf5(root, *formats):
    parts = np.split(X, len(formats))
    paths = [write(root / f"{n}.h5", parts[n], **options) for n, options in enumerate(formats)]
    return HDF5Dataset(paths, ("x", HDF5Dataset.INDEX))


GZIP = {"chunks": (3, 6, 30), "compression": 1}
DATASETS = {
    "contiguous": lambda root: hdf5(root, {}, {}),
    "plain chunks": lambda root: hdf5(root, {"chunks": (4, 12, 30)}),
    "gzip": lambda root: hdf5(root, GZIP, GZIP, GZIP, GZIP),
    "mixed": lambda root: hdf5(root, {}, GZIP, {}, GZIP),
    "npy": lambda root: NpyDataset((save_folder(root / "x", X), save(root / "y.npy", X))),
    "windows": lambda root: Windows(hdf5(root, {}), (2, 5)),
    "whole fields": lambda root: Windows(NpyDataset((save(root / "x.npy", X),) * 2), 4, fields=0),
    "containers": lambda root: Subset(
        StackDataset(ConcatDataset([Subset(hdf5(root, {}), range(5, 15))] * 3)), range(29, 0, -1)
    ),
    "cached": lambda root: feedline.Cached(NpyDataset(save_folder(root, X))),
    "image folder": lambda root: feedline.ImageFolder(folder_of(root, 20, (8, 8)), v2.ToImage()),
    "image dataset": lambda root: feedline.ImageDataset(folder_of(root, 20, (8, 8)), v2.ToImage()),
}


@pytest.fixture
def requests(monkeypatch):
    """The (inode, start, end) of what the system is asked to read ahead, and of what is read."""
    ahead, read = [], []

    def start_reading(fd, offset, size):
        ahead.append((os.fstat(fd).st_ino, offset, offset + size if size else np.inf))

    def noting(real):
        def wrapper(fd, buffers, offset):
            size = len(buffers) if real is read_into else sum(map(len, buffers))
            read.append((os.fstat(fd).st_ino, offset, offset + size))
            return real(fd, buffers, offset)

        return wrapper

    read_into = local.read_into
    monkeypatch.setattr(mapped, "start_reading", start_reading)
    monkeypatch.setattr(local, "read_into", noting(read_into))
    monkeypatch.setattr(local, "read_parts", noting(local.read_parts))
    monkeypatch.setattr(local, "_MAPPED_RANGE_BYTES", 0)
    monkeypatch.setattr(local, "_WIDE_REQUEST_BYTES", 1)
    return ahead, read


def set_read_time(monkeypatch, seconds):
    monkeypatch.setattr(local, "perf_counter", itertools.count(0, seconds).__next__)


def read(source, indices):
    if source.read_batch(indices, feedline.BatchContext()) is None:
        list(source.read_samples(indices))


@pytest.mark.parametrize("name", DATASETS)
def test_what_is_prefetched_is_what_is_read(tmp_path, monkeypatch, requests, name):
    source, (ahead, done) = as_source(DATASETS[name](tmp_path)), requests
    monkeypatch.setattr(LocalStorage, "is_slow", True)
    set_read_time(monkeypatch, 0)
    done.clear()
    source.prefetch(INDICES)
    prefetched = list(ahead)
    assert prefetched and not done
    read(source, INDICES)
    assert ahead == prefetched
    covering = {
        (need, hint)
        for need in done
        for hint in prefetched
        if hint[0] == need[0] and hint[1] <= need[1] and need[2] <= hint[2]
    }
    assert ({need for need, _ in covering}, {hint for _, hint in covering}) == ({*done}, {*ahead})


@pytest.mark.parametrize("name", ["contiguous", "npy", "containers", "image folder"])
def test_only_slow_reads_turn_prefetching_on(tmp_path, monkeypatch, requests, name):
    set_read_time(monkeypatch, 0)
    source, (ahead, _) = as_source(DATASETS[name](tmp_path)), requests
    for seconds, prefetches in [(0, False), (1, True), (0, False)]:
        set_read_time(monkeypatch, seconds)
        for _ in range(1 if seconds else 20):
            read(source, INDICES)
        ahead.clear()
        source.prefetch(INDICES)
        assert bool(ahead) == prefetches


def test_a_slow_batch_is_prefetched_as_it_is_read_if_nobody_did(tmp_path, monkeypatch, requests):
    set_read_time(monkeypatch, 1)
    source, (ahead, _) = DATASETS["contiguous"](tmp_path), requests
    read(source, INDICES)
    read(source, INDICES + 1)
    assert len(ahead) == 3


def test_a_missing_file_is_reported_by_the_read_and_not_by_the_hint(tmp_path, monkeypatch):
    source = DATASETS["npy"](tmp_path)
    monkeypatch.setattr(LocalStorage, "is_slow", True)
    (tmp_path / "x/7.npy").unlink()
    (tmp_path / "y.npy").unlink()
    source.prefetch(INDICES)
    with pytest.raises(FileNotFoundError, match=r"7\.npy"):
        read(source, INDICES)


def test_timings_stay_out_of_the_pickle_by_which_ranks_compare_datasets(tmp_path, monkeypatch):
    save_folder(tmp_path, X)
    pickles = []
    for seconds in (0, 1):
        set_read_time(monkeypatch, seconds)
        pickles.append(pickle.dumps(NpyDataset(tmp_path)))
    assert pickles[0] == pickles[1]
