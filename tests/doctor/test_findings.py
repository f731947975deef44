"""Each fault is planted in a dataset, and must be named with its remedy."""

import glob
import itertools
import os
import time

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, TensorDataset, get_worker_info

import feedline
from feedline.system import host
from tests.doctor.support import SECONDS, Numbers, compute, diagnose, finding, kinds, place_of

# Enough for the faults that show in single samples, whatever becomes of the sweep.
BRIEFLY = 1.5


class Lister:
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return len(os.listdir(self.folder))

    def __getitem__(self, index):
        paths = glob.glob(f"{self.folder}/*.txt")
        return len(paths[index])


def test_listing_a_folder_in_getitem_and_in_len(tmp_path):
    for number in range(300):
        (tmp_path / f"{number}.txt").touch()
    report = diagnose(Lister(tmp_path), seconds=BRIEFLY)
    in_getitem, in_len = finding(report, "listing-in-getitem"), finding(report, "listing-in-len")
    assert in_getitem.place.endswith(place_of(Lister.__getitem__, "glob.glob"))
    assert in_len.place.endswith(place_of(Lister.__len__, "listdir"))
    assert "__init__" in in_getitem.remedy
    assert report.findings[0] is in_getitem
    assert in_getitem.title in report.verdict
    assert (report.hot_lines[0].place, report.hot_lines[0].inside) == (in_getitem.place, "glob")


def write_rows(path, chunk_rows):
    rows = np.random.default_rng(0).integers(0, 9, (6000, 512)).astype("f8")
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=rows, chunks=(chunk_rows, 512), compression="lzf")
    return path


class Reopener(Numbers):
    def __init__(self, path):
        self.path, self.length = path, 6000

    def __getitem__(self, index):
        with h5py.File(self.path) as file:
            return file["x"][index]


class Keeper(Reopener):
    rows = None

    def __getitem__(self, index):
        if self.rows is None:
            self.rows = h5py.File(self.path, rdcc_nbytes=1 << 20)["x"]
        return self.rows[index]


def test_hdf5_file_opened_for_every_sample(tmp_path):
    report = diagnose(Reopener(write_rows(tmp_path / "a.h5", 1)), seconds=BRIEFLY, shuffle=True)
    found = finding(report, "hdf5-reopened")
    assert found.place.endswith(place_of(Reopener.__getitem__, "h5py.File"))
    assert "HDF5Dataset" in found.remedy
    assert "hdf5-chunks" not in kinds(report)


def test_hdf5_chunks_that_span_many_rows_matter_only_when_shuffled(tmp_path):
    dataset = Keeper(write_rows(tmp_path / "a.h5", 200))
    report = diagnose(dataset, seconds=BRIEFLY, shuffle=True)
    found = finding(report, "hdf5-chunks")
    assert "(200, 512)" in found.evidence
    assert "BlockShuffleSampler" in found.remedy
    assert "chunks=(1, 512)" in found.remedy
    assert "hdf5-reopened" not in kinds(report)
    assert "hdf5-chunks" not in kinds(diagnose(dataset, seconds=BRIEFLY))


class Thumbnails(Numbers):
    def __init__(self, path, size):
        self.path, self.length = path, 1000
        Image.linear_gradient("L").resize(size).convert("RGB").save(path)

    def __getitem__(self, index):
        with Image.open(self.path) as picture:
            return np.array(picture.resize((64, 64), Image.NEAREST))


def test_huge_pictures(tmp_path):
    report = diagnose(Thumbnails(tmp_path / "a.jpg", (2000, 1500)), seconds=BRIEFLY)
    found = finding(report, "huge-pictures")
    assert "3 megapixels" in found.evidence
    assert "feedline.ImageFolder" in found.remedy


def test_workers_that_cost_more_than_they_give():
    report = diagnose(TensorDataset(torch.randn(50_000, 8), torch.zeros(50_000)), num_workers=2)
    assert "num_workers=0" in finding(report, "workers-cost-more").remedy
    (suggested,) = [row for row in report.sweep if row.role == "suggested"]
    assert (suggested.library, suggested.workers) == ("feedline", 0)
    assert report.code.startswith("loader = feedline.DataLoader(dataset, batch_size=4, num_workers")


class Remote(Numbers):
    def __getitem__(self, index):
        time.sleep(0.004)
        return index


def test_slow_storage():
    report = diagnose(Remote())
    found = finding(report, "slow-storage")
    assert found.place.endswith(place_of(Remote.__getitem__, "sleep"))
    assert 'num_workers="auto"' in found.remedy
    assert report.blocked > 0.8
    rates = {(row.library, row.num_workers): row.samples_per_second for row in report.sweep}
    assert rates["torch", 0] <= 1 / 0.004
    peaks = {row.workers: row.peak_bytes for row in report.sweep if row.library == "torch"}
    assert peaks[max(peaks)] > peaks[0] > 0
    assert max(rates.values()) > 1.3 * rates["torch", 0]


class Uneven(Numbers):
    def __getitem__(self, index):
        compute(0.03 if index % 100 == 37 else 0.0001)
        return index


def test_a_few_very_slow_samples():
    report = diagnose(Uneven(), seconds=BRIEFLY)
    assert "index 37 (" in finding(report, "slow-samples").evidence
    assert "slow-storage" not in kinds(report)
    assert report.blocked < 0.3


def start_slowly(worker):
    time.sleep(0.5)


def test_slow_start_at_every_epoch_unless_workers_are_kept():
    arguments = {"num_workers": 1, "worker_init_fn": start_slowly, "seconds": 4}
    found = finding(diagnose(Numbers(40), **arguments), "slow-start")
    assert "loader.epochs" in found.remedy
    assert "persistent_workers" in found.remedy
    assert "slow-start" not in kinds(diagnose(Numbers(40), persistent_workers=True, **arguments))


class Volumes(Numbers):
    def __getitem__(self, index):
        return torch.zeros(1 << 18)


def test_batches_in_flight_that_will_not_fit_are_never_loaded():
    batch_size = host.free_memory() // 8 >> 20
    arguments = {"batch_size": batch_size, "num_workers": 2, "prefetch_factor": 8}
    report = diagnose(Volumes(10**7), lambda batch: pytest.fail("loaded"), **arguments)
    found = finding(report, "memory-in-flight")
    assert report.findings[0] is found
    assert "18 batches" in found.evidence
    assert "memory_limit" in found.remedy


class Annotated(Numbers):
    def __init__(self, container):
        self.records = container({"path": f"{n:09}.jpg", "box": [n, n]} for n in range(100_000))
        self.length = len(self.records)

    def __getitem__(self, index):
        return self.records[index]["path"]


def test_big_python_list_and_its_remedy():
    def report_on(container):
        subset = torch.utils.data.Subset(Annotated(container), range(5000))
        return diagnose(subset, num_workers=2, seconds=BRIEFLY)

    found = finding(report_on(list), "big-list")
    assert "dataset.dataset.records holds 100,000 items" in found.evidence
    assert "PackedList" in found.remedy
    assert "big-list" not in kinds(report_on(feedline.PackedList))


class Noisy(Numbers):
    def __init__(self):
        self.rng, self.other, self.length = np.random.default_rng(0), torch.Generator(), 1000

    def __getitem__(self, index):
        return self.rng.random() + np.random.rand()


class SeededByIndex(Noisy):
    def __getitem__(self, index):
        self.other.manual_seed(index)
        return torch.rand((), generator=self.other)


def reseed(worker):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


def seed_alike(worker):
    reseed(worker)
    np.random.seed(0)


@pytest.mark.parametrize(
    ("dataset", "init", "culprit"),
    [
        (Noisy, None, "starts dataset.rng from"),
        (Noisy, seed_alike, "starts NumPy's global generator from"),
        (Noisy, reseed, None),
        (SeededByIndex, None, None),
    ],
)
def test_draws_that_repeat_across_workers(dataset, init, culprit):
    report = diagnose(dataset(), num_workers=2, worker_init_fn=init, seconds=4)
    assert not any("could not be checked" in note for note in report.notes)
    if culprit is None:
        assert "repeated-draws" not in kinds(report)
        return
    found = finding(report, "repeated-draws")
    assert culprit in found.evidence
    assert "seed=" in found.remedy
    assert "repeat" in report.verdict
    assert all(row.num_workers in (0, "auto") for row in report.sweep if row.role == "suggested")


class Stream(IterableDataset):
    def __init__(self, shares):
        self.shares = shares

    def __iter__(self):
        info = get_worker_info()
        share = (info.id, None, info.num_workers) if info and self.shares else (None,)
        return itertools.islice(({"x": torch.tensor([n])} for n in range(5000)), *share)


def test_stream_repeated_by_every_worker():
    report = diagnose(Stream(shares=False), num_workers=2, seconds=BRIEFLY)
    assert "get_worker_info" in finding(report, "repeated-stream").remedy
    assert all(row.workers < 2 for row in report.sweep if row.role != "yours")
    assert "repeated-stream" not in kinds(diagnose(Stream(True), num_workers=2, seconds=BRIEFLY))


class Word:
    def __init__(self, number):
        self.number = number

    def __setstate__(self, state):
        vars(self).update(state)
        compute(50e-6)


class Sentences(Numbers):
    def __getitem__(self, index):
        return [Word(number) for number in range(50)]


def test_trainer_that_unpickles_heavy_batches():
    def step(batch):
        time.sleep(0.015)

    report = diagnose(Sentences(), step, num_workers=2, collate_fn=list)
    assert "200 separate objects" in finding(report, "heavy-batches").evidence
    assert report.ceiling > 1.3


class Computed(Numbers):
    def __getitem__(self, index):
        compute(0.004)
        return index


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
def test_workers_that_compete_with_the_step_for_cores():
    cores = os.sched_getaffinity(0)

    def confine(worker=None):  # A forked child may get all cores back, as under conda's torch.
        os.sched_setaffinity(0, {min(cores)})

    confine()
    try:
        report = diagnose(
            Computed(), lambda _: compute(0.02), num_workers=2, worker_init_fn=confine, seconds=5
        )
    finally:
        os.sched_setaffinity(0, cores)
    assert "set_num_threads" in finding(report, "competing-for-cores").remedy


def test_step_that_is_the_bottleneck():
    report = diagnose(Remote(), lambda batch: time.sleep(0.05), num_workers=2, seconds=4)
    assert kinds(report) == {"step-bound"}, str(report)
    assert report.verdict == "Your loop does not wait for data: the step is the bottleneck."
    assert [loop.role for loop in report.loops] == ["preloaded", "yours"]
    assert report.loops[0].batch_s >= 0.05


def test_loop_without_workers_is_told_what_workers_gain():
    report = diagnose(Remote(), lambda batch: time.sleep(0.016), seconds=6)
    preloaded, yours, suggested = report.loops
    assert yours.wait_s >= 0.016
    assert preloaded.wait_s < 0.002
    assert suggested.batch_s < yours.batch_s
    assert finding(report, "too-few-workers").gain <= report.ceiling


def test_healthy_pipelines_get_no_finding(tmp_path):
    pictures = Thumbnails(tmp_path / "a.jpg", (500, 375))
    in_memory = TensorDataset(torch.randn(5000, 8))
    for loader in (
        feedline.DataLoader(pictures, 16, shuffle=True, num_workers="auto"),
        torch.utils.data.DataLoader(in_memory, 32, shuffle=True),
    ):
        report = feedline.diagnose(loader, seconds=SECONDS)
        assert not report.findings, str(report)
        assert "no fault" in report.verdict
