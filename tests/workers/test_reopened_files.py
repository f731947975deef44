"""A file that a spawned worker opens again is the same file with the same options, or an error."""

import base64
import contextlib
import gzip
import io
import os
import pickle
import zipfile

import h5py
import numpy as np
import pytest

import feedline
from feedline.transport import shipping
from tests.engine.support import Items


def sent(value):
    return shipping.deserialise(*shipping.serialise(value))


@pytest.mark.parametrize("newline", [None, "", "\n", "\r", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-16", "ascii"])
@pytest.mark.parametrize("lines_read", [0, 1, 9])
def test_a_text_file_reads_on_as_the_original_does(tmp_path, newline, encoding, lines_read):
    (tmp_path / "text").write_bytes("a\r\né\rb\n\n".encode(encoding.replace("ascii", "utf-8")))
    with open(tmp_path / "text", encoding=encoding, errors="replace", newline=newline) as file:
        for _ in range(lines_read):
            file.readline()
        with sent(file) as copy:
            assert copy.readlines() == file.readlines()
            assert (copy.seek(0), list(copy)) == (file.seek(0), list(file))
            assert (copy.name, copy.mode) == (file.name, file.mode)


def test_a_binary_file_keeps_its_buffer_and_its_place(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(200)))
    with open(tmp_path / "bytes", "rb", 16) as file, open(file.name, "rb", 0) as raw:
        file.read(16), raw.read(7)
        with sent(file) as copy, sent(raw) as raw_copy:
            assert copy.peek() == bytes(range(16, 32))
            assert type(raw_copy) is io.FileIO and raw_copy.read(1) == b"\7"


# Holds "secret.txt", with the text "hello" under the password "sesame".
LOCKED_ZIP = (
    "UEsDBBQAAQAAAAAAIQCGphA2EQAAAAUAAAAKAAAAc2VjcmV0LnR4dLrhFKgyVrWNuR80TrG3DGxHUEsBAhQAFAABAAAA"
    "AAAhAIamEDYRAAAABQAAAAoAAAAAAAAAAAAAAAAAAAAAAHNlY3JldC50eHRQSwUGAAAAAAEAAQA4AAAAOQAAAAAA"
)


def test_a_zip_file_keeps_its_password_and_its_names(tmp_path):
    (tmp_path / "locked.zip").write_bytes(base64.b64decode(LOCKED_ZIP))
    with zipfile.ZipFile(tmp_path / "locked.zip") as archive:
        archive.setpassword(b"sesame")
        archive.NameToInfo["alias"] = archive.getinfo("secret.txt")
        with sent(archive) as copy:
            assert copy.read("secret.txt") == copy.read("alias") == b"hello"


def test_an_npz_keeps_its_options(tmp_path):
    np.savez(tmp_path / "all.npz", objects=np.array([{}, None]))
    options = {"allow_pickle": True, "encoding": "latin1", "max_header_size": 20_000}
    with np.load(tmp_path / "all.npz", **options) as archive, sent(archive) as copy:
        assert copy["objects"].tolist() == copy.f.objects.tolist() == [{}, None]
        assert copy.pickle_kwargs == archive.pickle_kwargs


def hdf5_settings(dataset):
    access = dataset.file.id.get_access_plist()
    of_file = access.get_cache(), access.get_file_locking(), dataset.file.libver
    cache = dataset.id.get_access_plist().get_chunk_cache()
    return repr((dataset.file.driver, dataset.file.swmr_mode, *of_file, cache, dataset[:]))


@pytest.mark.parametrize(
    "options",
    [
        {"rdcc_nbytes": 12345, "rdcc_nslots": 7, "rdcc_w0": 0.25, "locking": False},
        {"swmr": True, "libver": "latest"},
        {"driver": "core", "backing_store": False},
        {"driver": "stdio"},
    ],
)
def test_an_hdf5_file_keeps_its_driver_and_caches(tmp_path, options):
    with h5py.File(tmp_path / "all.h5", "w", libver="latest") as file:
        file.create_dataset("group/rows", data=np.arange(9), chunks=(3,))
    with h5py.File(tmp_path / "all.h5", **options) as file:
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_chunk_cache(11, 4096, 0.5)
        rows = h5py.Dataset(h5py.h5d.open(file.id, b"group/rows", access))
        expected, pickled = hdf5_settings(rows), shipping.serialise(rows)
    copy = shipping.deserialise(*pickled)  # After the close, or HDF5 would share the open file.
    assert hdf5_settings(copy) == expected
    copy.file.close()


def write_zip(path, value):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x", str(value))


def write_hdf5(path, value):
    with h5py.File(path, "w") as file:
        file["x"] = [value]


def through_a_file(save):
    def write(path, value):
        with open(path, "wb") as file:
            save(file, [value])

    return write


def write_text(path, value):
    path.write_text(str(value))


# How to write a number, how to open the file, and how to read the number.
KINDS = {
    "text": (write_text, open, lambda file: file.read()),
    "binary": (write_text, lambda name: open(name, "rb"), lambda file: file.read()),  # noqa: SIM115
    "zip": (write_zip, zipfile.ZipFile, lambda archive: archive.read("x")),
    "npz": (through_a_file(np.savez), np.load, lambda archive: archive["arr_0"][0]),
    "memmap": (through_a_file(np.save), lambda name: np.load(name, "r"), lambda array: array[0]),
    "hdf5": (write_hdf5, h5py.File, lambda file: file["x"][0]),
    "hdf5 core": (write_hdf5, lambda name: h5py.File(name, driver="core"), lambda f: f["x"][0]),
    "hdf5 stdio": (write_hdf5, lambda name: h5py.File(name, driver="stdio"), lambda f: f["x"][0]),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Unclosed files.
@pytest.mark.parametrize("moment", ["before pickling", "after pickling"])
@pytest.mark.parametrize("change", ["replace", "delete", "rename", "chdir"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_the_same_file_or_an_error(tmp_path, monkeypatch, kind, change, moment):
    write, open_file, read = KINDS[kind]
    (other := tmp_path / "other").mkdir()
    write(tmp_path / "data", 1), write(other / "data", 2)
    monkeypatch.chdir(tmp_path)
    original = open_file("data")
    pickled = shipping.serialise(original) if moment == "after pickling" else None
    if change == "chdir":
        monkeypatch.chdir(other)
    elif change == "delete":
        os.remove("data")
    else:
        if change == "rename":
            os.rename("data", "old")
        os.replace(other / "data", "data")
    must_work = change == "chdir" and (pickled or " " not in kind)
    with contextlib.suppress(*() if must_work else (pickle.PicklingError, OSError)):
        assert int(read(shipping.deserialise(*pickled or shipping.serialise(original)))) == 1
    del original


@pytest.mark.parametrize("mode", ["r+", "w+", "a", "r+b", "gzip"])
def test_a_file_that_cannot_be_opened_again_is_named(tmp_path, mode):
    (path := tmp_path / "file").write_bytes(gzip.compress(b"text"))
    with gzip.open(path, "rt") if mode == "gzip" else path.open(mode) as file:
        loader = feedline.DataLoader(Items(1, file), num_workers=1, multiprocessing_context="spawn")
        with pytest.raises(pickle.PicklingError, match=r"cannot send dataset\.function"):
            iter(loader)
