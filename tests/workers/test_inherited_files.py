"""Forked workers write to an inherited file as torch's do, and read the right bytes from it."""

import contextlib
import multiprocessing
import os
import subprocess
import tempfile
import time
import zipfile

import numpy as np
import pytest
import torch

import feedline
from tests.engine.support import Items, flat

COUNT = 12
CONTENT = b"." * 8 * COUNT


def opened(mode, **options):
    def make(folder):
        (folder / "file").write_bytes(b"")
        return open(folder / "file", mode, **options)

    return make


FILES = {
    "r+": opened("r+b"),
    "w+ unbuffered": opened("w+b", buffering=0),
    "a+": opened("a+b"),
    "w": opened("wb"),
    "temporary": lambda folder: tempfile.TemporaryFile(dir=folder),  # noqa: SIM115
    "named temporary": lambda folder: tempfile.NamedTemporaryFile(buffering=0, dir=folder),  # noqa: SIM115
}


def record(index):
    return b"%07d\n" % index


def seek_and_write(file, index):
    file.seek(8 * index)
    file.write(record(index))


def write_at_the_end(file, index):
    file.seek(0, os.SEEK_END)
    file.write(record(index))


def write_own_position(file, index):
    file.write(record(file.tell()))


def look_back_or_write(file, index):
    if index % 3:
        file.write(record(index))
    elif file.readable():
        position = file.tell()
        file.seek(0)
        file.read(4)
        file.seek(position)


WRITERS = {
    "write": lambda file, index: file.write(record(index)),
    "os.write": lambda file, index: os.write(file.fileno(), record(index)),
    "pwrite": lambda file, index: os.pwrite(file.fileno(), record(index), 8 * index),
    "np.save": lambda file, index: np.save(getattr(file, "file", file), np.full(3, index)),
    "seek and write": seek_and_write,
    "at the end": write_at_the_end,
    "own position": write_own_position,
    "look back": look_back_or_write,
}


def contents(file):
    file.flush()
    with open(f"/proc/self/fd/{file.fileno()}", "rb") as again:
        return again.read()


def in_turn(action):
    """A dataset whose samples run one after another, so that torch's result is certain."""
    turn = multiprocessing.Value("i")

    def sample(index):
        while turn.value % COUNT != index:
            time.sleep(0.001)
        action(index)
        turn.value += 1
        return index

    return Items(COUNT, sample)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("kind", FILES)
def test_writes_go_where_torchs_do(tmp_path, kind, writer):
    def run(loader_class, content, position):
        with FILES[kind](tmp_path) as file:
            file.write(content)
            file.seek(position)
            file.flush()
            dataset = in_turn(lambda index: (WRITERS[writer](file, index), file.flush()))
            loader = loader_class(dataset, num_workers=2)
            assert flat(loader) == flat(loader) == list(range(COUNT))
            os.write(file.fileno(), b"the trainer's")
            return contents(file)

    for start in [(b"", 0), (CONTENT, 0), (CONTENT, 40), (CONTENT, len(CONTENT))]:
        assert run(feedline.DataLoader, *start) == run(torch.utils.data.DataLoader, *start), start


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("mode", ["w", "w+", "a+"])
@pytest.mark.parametrize("header", ["", "index\n"])
def test_a_log_that_all_write_at_once_loses_no_line(tmp_path, header, mode, seed):
    with (tmp_path / "log").open(mode, buffering=1) as log:
        log.write(header)
        dataset = Items(2000, lambda index: log.write(f"{index}\n"))
        for _ in feedline.DataLoader(dataset, 100, num_workers=3, seed=seed):
            log.write("-1\n")
    lines = (tmp_path / "log").read_text().removeprefix(header).split()
    assert sorted(map(int, lines)) == [-1] * 20 + list(range(2000))


def pause():
    """Long enough for another worker to move a shared position."""
    time.sleep(0.002)


def test_workers_fill_slots_at_once_without_a_lock():
    def fill(index):
        file.seek(8 * index)
        pause()
        return file.write(record(index))

    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(CONTENT)
        list(feedline.DataLoader(Items(COUNT, fill), 2, num_workers=3))
        assert contents(file) == b"".join(map(record, range(COUNT)))


READERS = {
    "read": lambda file, offset: (file.seek(offset), pause(), file.read(8))[-1],
    "fromfile": lambda file, offset: (file.seek(offset), pause(), np.fromfile(file, "S8", 1))[-1][
        0
    ],
    "os.read": lambda file, offset: (
        os.lseek(file.fileno(), offset, os.SEEK_SET),
        pause(),
        os.read(file.fileno(), 8),
    )[-1],
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", [kind for kind in FILES if kind != "w"])
def test_reads_are_right_in_a_file_that_is_open_for_writing_too(tmp_path, kind, reader):
    def read(index):
        return int(READERS[reader](getattr(file, "file", file), index * 8 * 2000))

    with FILES[kind](tmp_path) as file:
        file.write(b"".join(map(record, range(40 * 2000))))
        file.flush()
        loader = feedline.DataLoader(Items(40, read), 2, num_workers=3)
        assert flat(loader) == list(range(0, 40 * 2000, 2000))
        assert os.lseek(file.fileno(), 0, os.SEEK_CUR) == 8 * 40 * 2000


def test_a_small_temporary_file_that_was_never_flushed_is_read_rightly():
    with tempfile.TemporaryFile() as file:
        file.write(b"".join(map(record, range(40))))
        dataset = Items(40, lambda index: (file.flush(), int(READERS["read"](file, 8 * index)))[1])
        assert flat(feedline.DataLoader(dataset, 2, num_workers=3)) == list(range(40))


def test_a_zip_file_that_is_open_for_appending_is_read_rightly(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for index in range(300):
            archive.writestr(str(index), record(index) * 2000)
    with zipfile.ZipFile(tmp_path / "all.zip", "a") as archive:
        dataset = Items(300, lambda index: int(archive.read(str(index))[-8:]))
        assert flat(feedline.DataLoader(dataset, 5, num_workers=3)) == list(range(300))


@pytest.mark.parametrize(("header", "workers", "fails"), [(b"", 2, 0), (b".", 1, 0), (b".", 2, 1)])
def test_what_subprocesses_write_is_right_or_an_error(header, workers, fails):
    expected = header + b"".join(b"%d\n" % index for index in range(COUNT)) * 2
    outcome = pytest.raises(RuntimeError, match='"a\\+"') if fails else contextlib.nullcontext()
    with tempfile.TemporaryFile(buffering=0) as log, outcome:
        log.write(header)
        dataset = in_turn(lambda index: subprocess.run(["echo", str(index)], stdout=log))
        with feedline.DataLoader(dataset, num_workers=workers, persistent_workers=True) as loader:
            assert flat(loader) == flat(loader)
        assert contents(log) == expected
