"""Open files in a dataset, pickled as instructions to open them again."""

from __future__ import annotations

import io
import os
import sys
import zipfile
from typing import Any

import numpy as np

from feedline.system.memmaps import MemmapReference, reference_to


def reduce_open_file(value: Any) -> Any:
    """A reduction for a file that is open for reading, and `NotImplemented` for all else."""
    if type(value) in (np.ndarray, np.memmap) and (reference := reference_to(value)):
        return MemmapReference.open, (reference, value.flags.writeable)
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
