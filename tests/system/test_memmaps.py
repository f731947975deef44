"""References to memory maps lead to the mapped values, or to an error."""

import os
import pickle

import numpy as np
import pytest

from feedline.system import host
from feedline.system.memmaps import reference_to

VALUES = np.arange(6000.0).reshape(60, 100)


@pytest.fixture(params=["asking the kernel", "by descriptors"])
def path(request, tmp_path, monkeypatch):
    if request.param == "by descriptors":
        monkeypatch.setattr(host, "mapped_path", lambda mapping: None)
    np.save(tmp_path / "values.npy", VALUES)
    return tmp_path / "values.npy"


def replace(path):
    np.save(path.with_name("new.npy"), -VALUES)
    os.replace(path.with_name("new.npy"), path)


def sent(value):
    return pickle.loads(pickle.dumps(value))


def test_views_keep_their_values_and_share_one_mapping(path):
    whole = np.load(path, mmap_mode="r")
    views = [whole, whole[::-2, 3:], np.asarray(whole).T, whole[59, 99:]]
    opened = [reference.open() for reference in sent(list(map(reference_to, views)))]
    for view, original in zip(opened, views, strict=True):
        assert type(view) is type(original) and np.array_equal(view, original)
        assert np.shares_memory(view, opened[0])


def test_writes_to_a_reopened_map_stay_out_of_the_file(path):
    sent(reference_to(np.load(path, mmap_mode="r+"))).open(writable=True)[:] = 0
    assert np.array_equal(np.load(path), VALUES)


@pytest.mark.parametrize("change", [replace, os.remove])
def test_a_file_that_is_gone_is_not_named(path, change):
    old = np.load(path, mmap_mode="r")
    earlier = reference_to(old)
    change(path)
    assert reference_to(old) is None
    with pytest.raises(OSError, match=r"values\.npy"):
        sent(earlier).open()


def test_the_old_and_the_new_file_may_both_be_mapped(path):
    old = np.load(path, mmap_mode="r")
    replace(path)
    new = np.load(path, mmap_mode="r")
    assert reference_to(old) is None and new[0, 1] == -1


def test_another_machine_may_hold_a_copy_but_no_other_file(path, monkeypatch):
    mapped = np.load(path, mmap_mode="r")
    reference = reference_to(mapped)
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    path.unlink()
    np.save(path, VALUES)
    assert np.array_equal(sent(reference).open(), VALUES)
    replace(path)
    with pytest.raises(OSError, match="no longer the file"):
        sent(reference).open()
