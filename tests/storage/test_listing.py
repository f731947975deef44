import os
from glob import glob as python_glob

import pytest

from feedline.storage import LocalStorage
from feedline.storage.listing import glob, list_files, natural_sorted, pair_by_name


def test_numbers_are_compared_by_value():
    names = ["01.npy", "1.npy", "2.npy", "10.npy", "a2_b9", "a2_b10", "a10_b1", "b", "é3"]
    assert natural_sorted(reversed(names)) == names
    assert natural_sorted(reversed(names[1:])) == names[1:]
    assert natural_sorted([]) == []


def test_listing_ignores_case_hidden_files_and_folders(tmp_path):
    (tmp_path / "inner.npy").mkdir()
    for name in ("10.npy", "2.NPY", "._2.npy", "notes.txt", "inner.npy/3.npy"):
        (tmp_path / name).touch()
    assert list_files(LocalStorage(), tmp_path, (".npy",)) == ["2.NPY", "10.npy"]
    assert list_files(LocalStorage(), tmp_path, (".npy",), recursive=True)[2:] == [
        "inner.npy/3.npy"
    ]


def test_pairing_follows_stems_not_order():
    paired = pair_by_name({"x": ["a.jpg", "a.k.jpg"], "y": ["a.k.png", "a.png"]})
    assert paired == {"x": ["a.jpg", "a.k.jpg"], "y": ["a.png", "a.k.png"]}


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["1.png"], "'y' has no partner for '2.jpg' in 'x'"),
        (["1.png", "2.png", "3.png"], "'x' has no partner for '3.png' in 'y'"),
        (["1.png", "2.png", "2.tif"], "'2.png', '2.tif' in 'y' differ only in suffix"),
    ],
)
def test_a_file_without_one_partner_is_named(y, message):
    with pytest.raises(ValueError, match=message):
        pair_by_name({"x": ["1.jpg", "2.jpg"], "y": y})


@pytest.mark.parametrize(
    "pattern",
    ["*.h5", "**/*.h5", "a/**", "*/?.h5", "[ab]/*/1*.h5", ".*", "*/.hidden/*", "none/*", "*/b/"],
)
@pytest.mark.parametrize("relative", [False, True])
def test_a_glob_matches_the_files_that_pythons_does(tmp_path, monkeypatch, pattern, relative):
    for name in ("1.h5", ".2.h5", "a/2.h5", "a/10.h5", "a/b/1.h5", "a/.hidden/3.h5", "b/c.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    pattern = pattern if relative else f"{tmp_path}/{pattern}"
    expected = natural_sorted(filter(os.path.isfile, python_glob(pattern, recursive=True)))
    assert list(filter(os.path.isfile, glob(LocalStorage(), pattern))) == expected
