"""Every argument that is a size in bytes takes the same forms, and refuses a forgotten unit."""

import pytest

import feedline
from feedline.reporting.sizes import parse_bytes
from tests.images.support import folder_of
from tests.sources.test_hdf5 import write

TAKERS = {
    "memory_limit": lambda size, root: feedline.DataLoader(range(4), memory_limit=size),
    "limit": lambda size, root: feedline.Cached(range(4), limit=size),
    "cache": lambda size, root: feedline.ImageFolder(folder_of(root, 2), cache=size),
    "cache_limit": lambda size, root: feedline.HDF5Dataset(
        write(root / "a.h5", [1]), "x", cache_limit=size
    ),
}


@pytest.mark.parametrize("name", TAKERS)
@pytest.mark.parametrize("size", [8, 0.5, "8", " 1.5 ", 9999])
def test_a_small_bare_number_asks_for_its_unit(tmp_path, name, size):
    with pytest.raises(ValueError, match=rf'^{name}=.* needs a unit, as in "[\d.]+GB"'):
        TAKERS[name](size, tmp_path)


@pytest.mark.parametrize(
    ("size", "expected"),
    [("8B", 8), ("8k", 8000), ("1.5 KiB", 1536), (10_000, 10_000), ("10000", 10_000), (2e9, 2e9)],
)
def test_sizes_with_a_unit_and_large_numbers_are_read(size, expected):
    assert parse_bytes(size, "limit") == expected


@pytest.mark.parametrize("size", [0, -1, "0GB", "0.5B", "GB", True, float("nan"), float("inf")])
def test_anything_else_is_refused(size):
    with pytest.raises(ValueError, match="limit must be a positive number"):
        parse_bytes(size, "limit")
