"""Open files in a dataset, pickled as instructions to open the same files with the same options."""

from __future__ import annotations

import gc
import io
import os
import pickle
import sys
import threading
import zipfile
from typing import Any

import numpy as np

from feedline.system.file_identity import FileIdentity, identify, identify_open_file
from feedline.system.memmaps import MemmapReference, reference_to

_NEWLINES = ("", "\n", "\r", "\r\n")


def reduce_open_file(value: Any, hdf5_files: dict[Any, Any]) -> Any:
    """A reduction for an open file, and `NotImplemented` for all else.

    Each layer names the one beneath it, down to the raw file. `hdf5_files` belongs to one pickle.
    """
    kind = type(value)
    if kind in (np.ndarray, np.memmap) and (reference := reference_to(value)):
        return MemmapReference.open, (reference, value.flags.writeable)
    if kind is io.FileIO:
        file = _require(not value.writable() and identify_open_file(value.fileno(), value.name))
        return _raw_file, (file, value.name, value.tell())
    if kind is io.BufferedReader:
        return _buffered_file, (value.raw, value.__sizeof__() - kind.__basicsize__, value.tell())
    if kind is io.TextIOWrapper and value not in (sys.stdout, sys.stderr):
        return _reduce_text_file(value)  # cloudpickle would send a copy of the text.
    if kind is zipfile.ZipFile and value.mode == "r":
        return _zip_file, (vars(value) | {"_lock": None},)
    if kind is np.lib.npyio.NpzFile:
        return _npz_file, (vars(value) | {"f": type(value.f)},)
    if (h5py := sys.modules.get("h5py")) and isinstance(value, (h5py.Group, h5py.Dataset)):
        _require(value and value.file.mode == "r")
        if isinstance(value, h5py.File):
            return _reduce_hdf5_file(value)
        file = hdf5_files.setdefault(value.id.fileno, value.file)  # So that it is opened once.
        _require(value.name and file.get(value.name) == value)
        is_dataset = isinstance(value, h5py.Dataset)
        cache = value.id.get_access_plist().get_chunk_cache() if is_dataset else None
        return _hdf5_member, (file, value.name, cache)
    return NotImplemented


def _require(found: Any) -> Any:
    if not found:
        raise pickle.PicklingError(
            "a file can be opened again only if it is open for reading alone, and has not been "
            "deleted or replaced"
        )
    return found


def _raw_file(file: FileIdentity, name: Any, offset: int) -> io.FileIO:
    raw = io.FileIO(file.path)
    file.verify()
    raw.name = raw.fileno() if isinstance(name, int) else name
    raw.seek(offset)
    return raw


def _buffered_file(raw: io.FileIO, buffer_size: int, offset: int) -> Any:
    file = io.BufferedReader(raw, buffer_size)
    file.seek(offset)
    return file


def _reduce_text_file(file: Any) -> Any:
    _require(not file.writable())
    position = file.tell()
    # No attribute shows the `newline` argument. It is among the strings that the file refers to,
    # where the text that was read ahead could be mistaken for it. Seeking discards that text.
    file.seek(0)
    strings = [item for item in gc.get_referents(file) if type(item) is str]
    file.seek(position)
    newline = next((string for string in strings if string in _NEWLINES), None)
    options = (file.encoding, file.errors, newline, file.line_buffering)
    return _text_file, (file.buffer, options, position), vars(file)


def _text_file(buffer: Any, options: tuple[Any, ...], position: int) -> Any:
    file = io.TextIOWrapper(buffer, *options)
    file.seek(position)
    return file


def _zip_file(state: dict[str, Any]) -> zipfile.ZipFile:
    archive = zipfile.ZipFile.__new__(zipfile.ZipFile)
    vars(archive).update(state, _lock=threading.RLock())
    return archive


def _npz_file(state: dict[str, Any]) -> Any:
    archive = np.lib.npyio.NpzFile.__new__(np.lib.npyio.NpzFile)
    vars(archive).update(state, f=state["f"](archive))  # `f` holds a weak reference to it.
    return archive


def _reduce_hdf5_file(file: Any) -> Any:
    if file.driver not in ("sec2", "windows", "stdio", "core"):
        raise pickle.PicklingError(f"an HDF5 file with the driver {file.driver!r} cannot be sent")
    access = file.id.get_access_plist()
    options = dict(
        zip(("rdcc_nslots", "rdcc_nbytes", "rdcc_w0"), access.get_cache()[1:], strict=True)
    )
    pages = ("page_buf_size", "min_meta_keep", "min_raw_keep")
    options |= zip(pages, access.get_page_buffer_size(), strict=True)
    locks, best_effort = access.get_file_locking()
    options |= {"locking": "best-effort" if locks and best_effort else bool(locks)}
    options |= {"driver": file.driver, "libver": file.libver, "swmr": file.swmr_mode}
    if file.driver == "core":
        options |= zip(("block_size", "backing_store"), access.get_fapl_core(), strict=True)
    if file.driver == "sec2" and sys.platform != "win32":
        found = identify_open_file(file.id.get_vfd_handle(), file.filename)
        return _hdf5_file, (_require(found), options)
    # The other drivers show no descriptor. But HDF5 notices when a file is opened twice.
    _require(os.path.isfile(file.filename))
    found = identify(file.filename)
    with _hdf5_file(found, options) as again:
        _require(again.id.fileno == file.id.fileno)
    return _hdf5_file, (found, options)


def _hdf5_file(file: FileIdentity, options: dict[str, Any]) -> Any:
    import h5py

    opened = h5py.File(file.path, "r", **options)
    file.verify()
    return opened


def _hdf5_member(file: Any, name: str, chunk_cache: tuple[int, int, float] | None) -> Any:
    import h5py

    if chunk_cache is None:
        return file[name]
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_chunk_cache(*chunk_cache)
    return h5py.Dataset(h5py.h5d.open(file.id, name.encode(), access), readonly=True)
