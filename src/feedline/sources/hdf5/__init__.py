"""`HDF5Dataset`: datasets in one HDF5 file or in many."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.sources.extras import importing_extra

with importing_extra("hdf5"):
    from feedline.sources.hdf5 import columns, handles

from feedline.reporting.sizes import parse_bytes
from feedline.sources import cache_budget
from feedline.sources.column import Column, IndexColumn, PathColumn, native
from feedline.sources.data_files import LazyFile, raw_file
from feedline.sources.file_columns import FlatColumn
from feedline.sources.hdf5.block_cache import ChunkedColumn
from feedline.sources.hdf5.survey import Piece, survey
from feedline.sources.layout import Layout, Marker
from feedline.sources.listing import natural_sorted
from feedline.sources.source import FieldSource, Transform
from feedline.sources.store import ByteRing

__all__ = ["HDF5Dataset"]

Path = str | os.PathLike[str]


class HDF5Dataset(FieldSource):
    """Row `i` of each named dataset is sample `i`, counted through one file after another.

    `files` is a path, a glob or a list of paths. `fields` is a dataset's name, or a tuple or dict
    of them. `cache_limit` bounds the shared cache of decoded chunks.
    """

    #: In `fields`, stands for the path of the sample's file.
    PATH = Marker.PATH

    def __init__(
        self,
        files: Path | Iterable[Path],
        fields: Any,
        transform: Transform | None = None,
        *,
        batch_transform: Transform | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        super().__init__(transform, batch_transform)
        limit = None if cache_limit is None else parse_bytes(cache_limit, "cache_limit")
        layout = Layout(tuple(fields) if isinstance(fields, list) else fields)
        leaves = layout.take_leaves()
        for label, leaf in leaves:
            if not isinstance(leaf, (str, Marker)):
                raise TypeError(f"{label} must be the name of a dataset, not {leaf!r}")
        names = list(dict.fromkeys(leaf for _, leaf in leaves if isinstance(leaf, str)))
        #: The files, in the order in which their rows are counted.
        self.files = _find_files(files)
        surveyed = [_File(path, names) for path in self.files]
        filled = [file for file in surveyed if file.length] or surveyed[:1]
        ends = np.cumsum([file.length for file in filled], dtype=np.int64)
        chunked: list[ChunkedColumn] = []
        data = {name: _join(name, filled, chunked) for name in names}
        if chunked:
            _share_cache(chunked, limit)

        def column(label: str, leaf: Any) -> Column:
            if leaf is Marker.PATH:
                return PathColumn(label, "", [file.raw.path for file in filled], ends)
            return IndexColumn(label, int(ends[-1])) if leaf is Marker.INDEX else data[leaf]

        self._set_columns(layout, [column(*leaf) for leaf in leaves])


def _find_files(files: Path | Iterable[Path]) -> list[str]:
    found: list[str] = []
    # An open file is a mapping, and would pass for a list of its datasets' names.
    for given in [files] if isinstance(files, (str, os.PathLike, Mapping)) else files:
        if not isinstance(given, (str, os.PathLike)):
            raise TypeError("files must be a path, a glob or a list of paths, not an open file")
        path = os.path.expanduser(given)
        if os.path.isdir(path):
            example = os.path.join(path, "*.h5")
            raise IsADirectoryError(f"{path!r} is a folder; pass a glob such as {example!r}")
        matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
        if not matches:
            raise FileNotFoundError(f"no file is or matches {path!r}")
        found += map(os.path.abspath, natural_sorted(matches))
    if not found:
        raise ValueError("the list of files is empty")
    return found


class _File:
    """One file's piece of each field."""

    def __init__(self, path: str, names: Sequence[str]) -> None:
        # These note the file's state before we look inside, so that no later change is missed.
        self.raw, self.for_h5py = raw_file(path), LazyFile(path, handles.Handle)
        with handles.open_file(path) as file:
            if file.mode != "r":
                raise OSError(f"{path!r} is still open for writing in this process; close it first")
            self.pieces = {
                name: survey(file, path, name, handles.find_dataset(file, path, name))
                for name in names
            }
        self.length = self.pieces[names[0]].length
        for name, piece in self.pieces.items():
            if piece.length != self.length:
                raise ValueError(
                    f"fields have unequal lengths in {path!r}: {names[0]!r} has {self.length:,} "
                    f"rows, but {name!r} has {piece.length:,}"
                )
            if piece.last_byte > self.raw.size:
                raise OSError(
                    f"{path!r} is truncated or corrupt: {name!r} claims to reach byte "
                    f"{piece.last_byte:,}, but the file has {self.raw.size:,}"
                )


def _join(name: str, files: Sequence[_File], chunked: list[ChunkedColumn]) -> Column:
    """The field's column over all files. Adds the columns that need the cache to `chunked`."""
    pieces = [file.pieces[name] for file in files]
    first = pieces[0]
    members: dict[Any, list[int]] = {}
    for number, piece in enumerate(pieces):
        both_text = piece.dtype.kind == first.dtype.kind == "S"
        for what, ours, theirs in (
            ("rows of shape", first.shape, piece.shape),
            ("dtype", native(first.dtype), native(first.dtype if both_text else piece.dtype)),
        ):
            if ours != theirs:
                raise ValueError(
                    f"{name!r} has {what} {ours} in {files[0].raw.path!r} "
                    f"but {theirs} in {files[number].raw.path!r}"
                )
        members.setdefault(piece.storage, []).append(number)
    groups = [(_column(name, [files[n] for n in group]), group) for group in members.values()]
    chunked += [column for column, _ in groups if isinstance(column, ChunkedColumn)]
    if len(groups) == 1:
        return groups[0][0]
    widest = max((piece.dtype for piece in pieces), key=lambda dtype: dtype.itemsize)
    return columns.MixedColumn(groups[0][0].name, pieces, widest, groups)


def _column(name: str, files: Sequence[_File]) -> Column:
    """For files that all store the field in the same way."""
    pieces: list[Piece] = [file.pieces[name] for file in files]
    label, first = f"dataset {name!r}", pieces[0]
    raw, for_h5py = [file.raw for file in files], [file.for_h5py for file in files]
    if first.offset is not None:
        offsets = [piece.offset for piece in pieces if piece.offset is not None]
        lengths = [piece.length for piece in pieces]
        return FlatColumn(label, raw, offsets, lengths, first.shape, first.dtype)
    if first.chunk_table is not None:
        return columns.DecodedColumn(label, raw, pieces)
    if first.chunks and first.length and all(first.shape) and not first.dtype.hasobject:
        return columns.H5pyChunkedColumn(label, name, for_h5py, pieces)
    return columns.H5pyColumn(label, name, for_h5py, pieces)


def _share_cache(chunked: Sequence[ChunkedColumn], limit: int | None) -> None:
    needed = sum(column.cache_bytes for column in chunked)
    size = min(needed, limit or cache_budget.default_limit())
    ring = ByteRing(sum(column.key_count for column in chunked), size)
    cache_budget.promise(ring, size)
    first_key = 0
    for column in chunked:
        column.use_cache(ring, first_key, holds_everything=size == needed)
        first_key += column.key_count
