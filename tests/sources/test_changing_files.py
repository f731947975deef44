"""A file that is truncated or rewritten during a run gives an error: no crash, no wrong rows."""

import multiprocessing
import os
import threading

import h5py
import numpy as np
import pytest

from feedline import ArrayDataset, HDF5Dataset, NpyDataset
from feedline.system import mapped
from tests.sources.checks import numbers, read_batch

DATA = numbers((2000, 1000), "u1")


def hdf5(**options):
    def make(path):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=DATA, **options)
        return HDF5Dataset(path, "x")

    return make


def npy(open_dataset):
    def make(path):
        np.save(path, DATA)
        return open_dataset(path)

    return make


SOURCES = {
    "contiguous": hdf5(),
    "chunked": hdf5(chunks=(100, 1000)),
    "gzip": hdf5(chunks=(1, 1000), compression="gzip"),
    "h5py": hdf5(chunks=(1, 1000), scaleoffset=0),
    "npy": npy(NpyDataset),
    "memmap": npy(lambda path: ArrayDataset(np.load(path, mmap_mode="r"))),
}


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("lost", [1, 1_000_000])
def test_truncation_between_reads(tmp_path, kind, opened, lost):
    path = tmp_path / "data.npy"
    dataset = SOURCES[kind](path)
    if opened:
        read_batch(dataset, range(64))
    os.truncate(path, path.stat().st_size - lost)
    for indices in ([1999], range(1900, 2000)):
        with pytest.raises(OSError, match=r"data\.npy' was truncated"):
            read_batch(dataset, indices)


@pytest.mark.parametrize("kind", ["contiguous", "npy", "memmap"])
@pytest.mark.skipif(not mapped.CAN_GUARD, reason="only the checks between reads are portable")
def test_truncation_in_the_middle_of_a_read(tmp_path, kind):
    def read_until_it_fails():
        indices = np.arange(2000)
        for _ in range(10):
            dataset = SOURCES[kind](tmp_path / "data.npy")
            truncation = threading.Timer(0.005, os.truncate, (tmp_path / "data.npy", 5000))
            truncation.start()
            with pytest.raises(OSError, match="truncated"):
                while True:
                    assert read_batch(dataset, indices)[-1, -1] == DATA[-1, -1]
            truncation.join()

    process = multiprocessing.get_context("fork").Process(target=read_until_it_fails)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_a_rewritten_file_is_not_read_with_the_old_layout(tmp_path):
    path = tmp_path / "data.npy"
    np.save(path, DATA)
    os.utime(path, (0, 0))
    dataset = NpyDataset(path)
    dataset[0]
    np.save(path, DATA.reshape(1000, 2000))
    with pytest.raises(OSError, match=r"data\.npy' has changed"):
        dataset[0]


def test_the_file_behind_a_link_is_watched_too(tmp_path):
    hdf5()(tmp_path / "data.h5")
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["x"] = h5py.ExternalLink("data.h5", "x")
    dataset = HDF5Dataset(tmp_path / "links.h5", "x")
    dataset[0]
    os.truncate(tmp_path / "data.h5", 5000)
    with pytest.raises(OSError, match=r"data\.h5' was truncated"):
        dataset[1999]
