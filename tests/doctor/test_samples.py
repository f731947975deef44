"""Faults that are planted in a dataset show in the profile of its samples."""

import glob
import os
import shutil
import signal
import sys
import time

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

import feedline
from feedline.doctor import contents, sample_profile
from feedline.doctor.call_log import KINDS
from feedline.doctor.evidence import Evidence
from feedline.doctor.findings import examine
from feedline.doctor.hot_lines import hottest_lines
from feedline.doctor.loader_spec import LoaderSpec
from feedline.doctor.places import Place
from feedline.doctor.profilers import Frame, sample_stacks
from tests.doctor.support import AMPLE_S, Numbers, in_child, place_of


@pytest.fixture(autouse=True)
def counted_samples(monkeypatch):
    """A fixed number of samples, under pyinstrument, which a busy machine cannot starve."""
    monkeypatch.setattr(sample_profile, "_MOST_SAMPLES", 40)
    monkeypatch.setattr(sample_profile, "sample_stacks", without_py_spy)


def without_py_spy(work):
    shutil.which = lambda *_, **__: None  # It runs in a child.
    return sample_stacks(work)


def examined(dataset, **arguments):
    spec = LoaderSpec.of(torch.utils.data.DataLoader(dataset, 4, **arguments))
    return Evidence(spec, in_child(sample_profile.profile_samples, spec, AMPLE_S))


def findings(evidence):
    return {finding.kind: finding for finding in examine(evidence)}


class Lister:
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return len(os.listdir(self.folder))

    def __getitem__(self, index):
        time.sleep(0.003)  # The hottest line need not be the one that lists.
        paths = glob.glob(f"{self.folder}/*.txt")
        return len(paths[index])


def test_listing_a_folder_in_getitem_and_in_len(tmp_path):
    for number in range(2000):
        (tmp_path / f"{number}.txt").touch()
    found = findings(examined(Lister(tmp_path)))
    assert found["listing-in-getitem"].place.endswith(place_of(Lister.__getitem__, "glob.glob"))
    assert found["listing-in-len"].place.endswith(place_of(Lister.__len__, "def "))
    assert "__init__" in found["listing-in-getitem"].remedy


def write_rows(path, chunk_rows):
    rows = np.random.default_rng(0).integers(0, 9, (2000, 512)).astype("f8")
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=rows, chunks=(chunk_rows, 512), compression="lzf")
    return path


class Reopener(Numbers):
    def __init__(self, path):
        self.path, self.length = path, 2000

    def __getitem__(self, index):
        files = [h5py.File(self.path) for _ in range(10)]  # Enough for the profiler to see.
        return files[0]["x"][index]


class Keeper(Reopener):
    rows = None

    def __getitem__(self, index):
        if self.rows is None:
            self.rows = h5py.File(self.path, rdcc_nbytes=1 << 20)["x"]
        return self.rows[index]


def test_hdf5_file_opened_for_every_sample(tmp_path):
    found = findings(examined(Reopener(write_rows(tmp_path / "a.h5", 1))))
    assert found["hdf5-reopened"].place.endswith(place_of(Reopener.__getitem__, "h5py.File"))
    assert "HDF5Dataset" in found["hdf5-reopened"].remedy
    assert "hdf5-chunks" not in found


def test_hdf5_chunks_that_span_many_rows_matter_only_when_reads_miss_the_cache(tmp_path):
    evidence = examined(Keeper(write_rows(tmp_path / "a.h5", 200)), sampler=[0, 700, 1400] * 30)
    found = findings(evidence)
    assert "(200, 512)" in found["hdf5-chunks"].evidence
    assert "chunks=(1, 512)" in found["hdf5-chunks"].remedy
    assert found["hdf5-chunks"].place.endswith(place_of(Keeper.__getitem__, "[index]"))
    assert "hdf5-reopened" not in found
    evidence.profile.calls = [call._replace(seconds=20e-6) for call in evidence.profile.calls]
    assert "hdf5-chunks" not in findings(evidence)


class Thumbnails(Numbers):
    def __init__(self, path, size):
        self.path, self.length = path, 1000
        Image.linear_gradient("L").resize(size).convert("RGB").save(path)

    def __getitem__(self, index):
        with Image.open(self.path) as picture:
            return {"image": picture.resize((64, 64), Image.NEAREST)}


def test_huge_pictures(tmp_path):
    found = findings(examined(Thumbnails(tmp_path / "a.jpg", (1500, 1000))))["huge-pictures"]
    assert "1.5 megapixels, 366 times what it keeps" in found.evidence
    assert found.place.endswith(place_of(Thumbnails.__getitem__, "resize"))
    assert "huge-pictures" not in findings(examined(Thumbnails(tmp_path / "b.jpg", (500, 375))))


class Annotated(Numbers):
    def __init__(self, container):
        self.records = container({"path": f"{n:09}.jpg", "box": [n, n]} for n in range(100_000))
        self.alias, self.length = self.records, len(self.records)

    def __getitem__(self, index):
        return self.records[index]["path"]


def test_big_python_list_and_its_remedy():
    def evidence(container):
        return examined(torch.utils.data.Subset(Annotated(container), range(5000)), num_workers=2)

    listed = evidence(list)
    assert len(listed.profile.big_lists) == 1
    assert "dataset.dataset.records holds 100,000 items" in findings(listed)["big-list"].evidence
    assert "big-list" not in findings(evidence(feedline.PackedList))


def test_a_sample_is_weighed_through_any_nesting():
    class Box:
        __slots__ = ("pixels", "self")

    box, tensor = Box(), torch.zeros(250_000)
    box.pixels, box.self = np.zeros(10**6, "u1"), box
    sample = {"input": tensor, "more": [tensor, box, Image.new("L", (1000, 1000))]}
    assert contents.data_bytes(sample) == pytest.approx(4e6, abs=2000)


def test_times_leave_out_the_wait_for_a_core_and_tell_cpu_from_blocking(monkeypatch):
    clocks = {"wall": 0, "cpu": 0, "runnable": 0}
    monkeypatch.setattr(sample_profile, "perf_counter", lambda: clocks["wall"])
    monkeypatch.setattr(sample_profile, "process_time", lambda: clocks["cpu"])
    monkeypatch.setattr(sample_profile.host, "runnable_seconds", lambda: clocks["runnable"])

    class Crowded(Numbers):
        def __getitem__(self, index):
            for name, seconds in (("wall", 0.01), ("cpu", 0.001), ("runnable", 0.006)):
                clocks[name] += seconds
            return index

    profile = examined(Crowded()).profile
    assert (profile.mean_s, profile.blocked, profile.crowded) == pytest.approx((0.004, 0.75, 0.6))
    assert [one.key for one in profile.times] == [str(key) for key in range(1, 40)]


def test_short_stream_is_read_again_without_its_opening():
    class Short(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    profile = examined(Short()).profile
    assert [one.key for one in profile.times][:5] == ["2", "3", "1", "2", "3"]
    assert (profile.length, profile.batches, profile.batch_size) == (None, None, 4)


def test_time_goes_to_the_users_innermost_line():
    def read():
        pass

    def stack(*frames):
        entry = Frame("read", Place(__file__, 1))
        return [entry, *(Frame(name, Place(file, line)) for name, file, line in frames)]

    outer, inner = ("__getitem__", "/data.py", 5), ("load", "/data.py", 9)
    opening = ("__init__", "/site-packages/h5py/_hl/files.py", 1)
    stacks = [
        (stack(outer, inner, opening), 5),
        (stack(outer, inner), 2),
        (stack(outer), 3),
        (stack(outer)[1:], 99),  # Not inside a sample.
    ]

    def lines(pattern):
        return [(one.place, one.share, one.inside) for one in hottest_lines(stacks, read, pattern)]

    assert lines("") == [("/data.py:9", 0.7, "__init__"), ("/data.py:5", 0.3, "")]
    assert lines(KINDS["hdf5 open"]) == [("/data.py:9", 0.5, "__init__")]


def wait():
    time.sleep(0.05)


@pytest.mark.parametrize("attaches", [True, False])
def test_each_profiler_finds_the_line(monkeypatch, attaches):
    def read():
        wait()

    def work():
        for _ in range(10):
            read()

    if not attaches:
        monkeypatch.setattr(shutil, "which", lambda *_, **__: "false")
    stacks, exact = in_child(sample_stacks, work)
    if attaches and not exact:
        pytest.skip("py-spy may not attach here")
    assert exact == attaches
    assert hottest_lines(stacks, read)[0].place.endswith(place_of(wait, "sleep"))


SLOW_TO_LISTEN = f"""#!{sys.executable}
import signal, sys, time
signal.signal({signal.SIGINT}, lambda *_: signal.signal({signal.SIGINT}, lambda *_: sys.exit(1)))
print("Sampling", flush=True)
while True:
    time.sleep(0.01)
"""


def test_py_spy_that_misses_the_first_signal_is_still_stopped(monkeypatch, tmp_path):
    program = tmp_path / "py-spy"
    program.write_text(SLOW_TO_LISTEN)
    program.chmod(0o755)
    monkeypatch.setattr(shutil, "which", lambda *_, **__: program)
    _, exact = in_child(sample_stacks, wait)
    assert not exact
