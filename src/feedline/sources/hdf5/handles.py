"""Opening HDF5 files and finding datasets in them, with errors that name the cause."""

import contextlib
import functools
import importlib
import os
from typing import Any

import h5py

from feedline.storage.listing import natural_sorted, some_of

_MOST_NAMES_LISTED = 30


def open_file(path: str) -> h5py.File:
    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise type(error)(f"cannot open {path!r} as an HDF5 file: {error}") from None


@functools.cache
def load_plugins() -> None:
    """Importing hdf5plugin registers its filters (Blosc, Zstandard, LZ4 and others)."""
    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")


def find_dataset(file: h5py.File, path: str, name: str) -> h5py.Dataset:
    try:
        found = file[name]
    except (KeyError, OSError) as error:
        link = None
        with contextlib.suppress(KeyError, OSError, RuntimeError):
            link = file.get(name, getlink=True)
        if link is not None:
            target = f" in {link.filename!r}" if hasattr(link, "filename") else ""
            cause = f"is a broken link to {link.path!r}{target}" if hasattr(link, "path") else error
            raise OSError(f"{name!r} in {path!r} cannot be opened: {cause}") from None
        raise KeyError(f"{path!r} has no dataset {name!r}. It has {_contents(file)}.") from None
    if not isinstance(found, h5py.Dataset):
        inside = f" It has {_contents(found)}." if isinstance(found, h5py.Group) else ""
        raise KeyError(f"{name!r} in {path!r} is a {type(found).__name__}, not a dataset.{inside}")
    if not found.shape:
        raise ValueError(f"{name!r} in {path!r} is a single value, but needs a row for each sample")
    return found


def _contents(group: h5py.Group) -> str:
    names: list[str] = []
    prefix = "" if group.name == "/" else f"{group.name[1:]}/"

    def note(name: str, item: Any) -> bool | None:
        if isinstance(item, h5py.Dataset):
            names.append(prefix + name)
        return True if len(names) > 100 * _MOST_NAMES_LISTED else None  # True ends the visit.

    group.visititems(note)
    links = [prefix + n for n in group if not isinstance(group.get(n, getlink=True), h5py.HardLink)]
    return some_of(natural_sorted(names + links), _MOST_NAMES_LISTED) or "no datasets"


class Handle:
    """An open file and its datasets. h5py closes it when the last of them has gone."""

    def __init__(self, path: str) -> None:
        load_plugins()
        self.pid = os.getpid()
        self._path, self._file = path, open_file(path)
        self._datasets: dict[str, h5py.Dataset] = {}

    def dataset(self, name: str) -> h5py.Dataset:
        if name not in self._datasets:
            self._datasets[name] = find_dataset(self._file, self._path, name)
        return self._datasets[name]
