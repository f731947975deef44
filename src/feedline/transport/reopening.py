"""Open files in a dataset, pickled as instructions to open them again."""

from __future__ import annotations

import io
import mmap
import os
import sys
import weakref
import zipfile
from typing import Any

import numpy as np


def reduce_open_file(value: Any) -> Any:
    """A reduction for a file that is open for reading, and `NotImplemented` for all else."""
    if isinstance(value, np.ndarray):
        return _reduce_memory_map(value)
    if isinstance(value, (io.FileIO, io.BufferedReader, io.TextIOWrapper)):
        if value.closed or value.writable() or not os.path.isfile(getattr(value, "name", "")):
            return NotImplemented
        options = {"buffering": 0} if isinstance(value, io.FileIO) else {}
        if isinstance(value, io.TextIOWrapper):
            if not isinstance(value.buffer, io.BufferedReader):
                return NotImplemented
            options = {"mode": "r", "encoding": value.encoding, "errors": value.errors}  # type: ignore[dict-item]
        return _file, (os.path.abspath(value.name), value.tell(), {"mode": "rb"} | options)
    if type(value) is np.lib.npyio.NpzFile and value.zip and value.zip.filename:
        return np.load, (os.path.abspath(value.zip.filename), None, value.allow_pickle)
    if type(value) is zipfile.ZipFile and value.mode == "r" and value.filename and value.fp:
        return zipfile.ZipFile, (os.path.abspath(value.filename),)
    if (h5py := sys.modules.get("h5py")) and isinstance(value, (h5py.Group, h5py.Dataset)):
        if not value or value.file.mode != "r" or not os.path.isfile(value.file.filename):
            return NotImplemented
        name = None if isinstance(value, h5py.File) else value.name
        return _hdf5, (os.path.abspath(value.file.filename), name, value.file.swmr_mode)
    return NotImplemented


def _file(path: str, offset: int, options: dict[str, Any]) -> Any:
    file = open(path, **options)  # noqa: SIM115
    file.seek(offset)
    return file


def _hdf5(path: str, name: str | None, swmr: bool) -> Any:
    import h5py

    file = h5py.File(path, "r", swmr=swmr)
    return file if name is None else file[name]


def _reduce_memory_map(array: Any) -> Any:
    # A slice of a memmap repeats the whole one's `offset`, so find the whole one.
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if (
        type(array) not in (np.ndarray, np.memmap)
        or not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap))
        or whole.mode == "c"
        or not (array.size and whole.filename and os.path.isfile(whole.filename))
    ):
        return NotImplemented
    # A worker's writes must not reach the user's file.
    mapping = (whole.filename, "r" if whole.mode == "r" else "c", whole.offset, whole.nbytes)
    start = array.ctypes.data - whole.ctypes.data
    mapped = _mappings.setdefault(mapping, _Mapping(*mapping))
    return _view, (type(array), array.shape, array.dtype, mapped, start, array.strides)


class _Mapping:
    """One object for all views of a file, so that pickle maps it once."""

    def __init__(self, path: Any, mode: str, offset: int, size: int) -> None:
        self._arguments = (path, np.uint8, mode, offset, (size,))

    def __reduce__(self) -> Any:
        return np.memmap, self._arguments


_mappings: weakref.WeakValueDictionary[Any, _Mapping] = weakref.WeakValueDictionary()


def _view(kind: Any, shape: Any, dtype: Any, mapped: Any, start: int, strides: Any) -> Any:
    view = np.ndarray(shape, dtype, mapped, start, strides)
    if kind is np.memmap:
        view = view.view(np.memmap)
        vars(view).update(vars(mapped))
    return view
