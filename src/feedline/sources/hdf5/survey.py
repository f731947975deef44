"""Asks h5py, once, how a dataset is stored, and decides whether we can read its bytes ourselves."""

import dataclasses
import math
import os
from typing import Any

import h5py
import numpy as np

from feedline.decoders import hdf5_chunks
from feedline.protocol import Indices
from feedline.sources.columns.packed import ATTRIBUTES
from feedline.sources.columns.runs import Shape, c_strides
from feedline.sources.hdf5.handles import find_dataset, load_plugins, open_file
from feedline.storage import File, Storage


@dataclasses.dataclass
class Piece:
    """One field in one file. With neither `offset` nor `chunk_table`, h5py must read it."""

    file: File
    length: int
    shape: Shape
    dtype: np.dtype[Any]
    #: Empty unless it is stored in chunks.
    chunks: Shape
    #: Other files that hold its data.
    linked_files: list[File]
    #: Those of its attributes that say how it is packed.
    attributes: dict[str, Any]
    offset: int | None = None
    filters: tuple[int, ...] = ()
    #: For each chunk, in C order: its offset, its size, and the mask of filters that it skipped.
    chunk_table: Indices | None = None

    @property
    def last_byte(self) -> int:
        """Where the bytes that we read ourselves end."""
        if self.chunk_table is not None:
            return int(self.chunk_table[:, :2].sum(axis=1).max())
        size = self.length * math.prod(self.shape) * self.dtype.itemsize
        return 0 if self.offset is None else self.offset + size

    @property
    def format(self) -> tuple[Any, ...]:
        """Equal for pieces that one column can read."""
        direct = self.offset is not None, self.chunk_table is not None
        return self.dtype.str, direct, self.chunks, self.filters


def survey(storage: Storage, path: str, names: list[str]) -> list[Piece]:
    """One file's piece of each field."""
    file, pieces = File(storage, path), []
    with open_file(path) as opened:
        if opened.mode != "r":
            raise OSError(f"{path!r} is still open for writing in this process; close it first")
        for name in names:
            pieces.append(piece := _piece(storage, file, opened, name))
            if piece.length != pieces[0].length:
                raise ValueError(
                    f"fields have unequal lengths in {path!r}: {names[0]!r} has "
                    f"{pieces[0].length:,} rows, but {name!r} has {piece.length:,}"
                )
            if piece.last_byte > file.size:
                raise OSError(
                    f"{path!r} is truncated or corrupt: {name!r} claims to reach byte "
                    f"{piece.last_byte:,}, but the file has {file.size:,}"
                )
    return pieces


def _piece(storage: Storage, file: File, opened: h5py.File, name: str) -> Piece:
    dataset = find_dataset(opened, file.path, name)
    dtype, (length, *shape) = dataset.dtype, dataset.shape
    properties = dataset.id.get_create_plist()
    layout = properties.get_layout()
    chunks = properties.get_chunk() + dtype.shape if layout == h5py.h5d.CHUNKED else ()
    filters = tuple(properties.get_filter(n)[0] for n in range(properties.get_nfilters()))
    for place, number in enumerate(filters):
        if not h5py.h5z.filter_avail(number):
            load_plugins()
        if not h5py.h5z.filter_avail(number) and _some_chunk_needs(dataset, place):
            raise OSError(
                f"{name!r} in {file.path!r} needs HDF5 filter {number}, which h5py lacks. "
                "`pip install hdf5plugin` adds the common ones."
            )
    linked = [File(storage, path) for path in _linked_paths(opened, dataset, properties)]
    keys = dataset.attrs if h5py.h5a.get_num_attrs(dataset.id) else ()  # Listing none is slow.
    attributes = {key: dataset.attrs[key] for key in keys if key in ATTRIBUTES}
    piece = Piece(file, length, (*shape, *dtype.shape), dtype.base, chunks, linked, attributes)
    if linked or opened.userblock_size or not dataset.size or not _is_stored_as(dataset, dtype):
        return piece
    if layout == h5py.h5d.CONTIGUOUS and not properties.get_external_count():
        piece.offset = dataset.id.get_offset()  # None until it has been written.
    elif chunks and hdf5_chunks.can_decode(filters) and hasattr(dataset.id, "chunk_iter"):
        piece.chunk_table = _chunk_table(dataset, chunks, bool(filters))
        piece.filters = filters
    return piece


def _some_chunk_needs(dataset: h5py.Dataset, place: int) -> bool:
    """A writer skips an optional filter that it lacks, or that gains nothing, and notes that."""
    store = dataset.id
    if hasattr(store, "chunk_iter"):  # It stops at the first result that is not None.
        return bool(store.chunk_iter(lambda chunk: not chunk.filter_mask >> place & 1 or None))
    masks = (store.get_chunk_info(number).filter_mask for number in range(store.get_num_chunks()))
    return any(not mask >> place & 1 for mask in masks)


def _is_stored_as(dataset: h5py.Dataset, dtype: np.dtype[Any]) -> bool:
    """Not so for a 12-bit integer or a float with its own exponent, which HDF5 converts."""
    return dtype.kind in "biufc" and dataset.id.get_type() == h5py.h5t.py_create(dtype, True)


def _linked_paths(file: h5py.File, dataset: h5py.Dataset, properties: Any) -> list[str]:
    home = file.filename if dataset.id.fileno == file.id.fileno else dataset.file.filename
    paths = [] if home == file.filename else [os.path.abspath(home)]
    if properties.get_layout() == h5py.h5d.VIRTUAL:
        names = {properties.get_virtual_filename(n) for n in range(properties.get_virtual_count())}
        sources = [os.path.join(os.path.dirname(home), name) for name in sorted(names)]
        paths += filter(os.path.isfile, sources)
    return paths


def _chunk_table(dataset: h5py.Dataset, chunks: Shape, filtered: bool) -> Indices | None:
    grid = tuple(-(-extent // step) for extent, step in zip(dataset.shape, chunks, strict=True))
    if dataset.id.get_num_chunks() != math.prod(grid):
        return None  # h5py knows the fill value of the unwritten ones.
    if dataset.maxshape.count(None) == 1 and dataset.maxshape[0] is not None:
        # The newer file format indexes these chunks with the growing axis first, and
        # `chunk_iter` does not undo that: it reports them at each other's places.
        return None
    words: list[int] = []
    table = np.empty((math.prod(grid), 3), np.int64)

    def flush() -> None:
        found = np.array(words, np.int64).reshape(-1, 3 + len(chunks))
        table[(found[:, 3:] // chunks).dot(c_strides(grid, 1))] = found[:, :3]
        words.clear()

    def note(chunk: Any) -> None:
        words.extend((chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset))
        if len(words) > 1 << 20:
            flush()

    dataset.id.chunk_iter(note)
    flush()
    # A writer may ask HDF5 to leave partial chunks unfiltered, and no mask then says so.
    has_partial = any(extent % step for extent, step in zip(dataset.shape, chunks, strict=True))
    if filtered and has_partial and table[-1, 1] == math.prod(chunks) * dataset.dtype.itemsize:
        return None
    return table
