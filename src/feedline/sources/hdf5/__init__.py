"""`HDF5Dataset`: datasets in one HDF5 file or in many."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.sources.extras import importing_extra

with importing_extra("hdf5"):
    from feedline.decoders import hdf5_chunks
    from feedline.sources.hdf5.survey import Piece, survey
    from feedline.sources.hdf5.through_h5py import H5pyChunkedColumn, H5pyColumn

from feedline.reporting.sizes import parse_bytes
from feedline.sources.columns.chunked import ChunkedColumn, give_cache
from feedline.sources.columns.column import Column, IndexColumn, PathColumn, native
from feedline.sources.columns.compressed import CompressedColumn
from feedline.sources.columns.files import BoxReader, MixedColumn
from feedline.sources.columns.flat import FlatColumn
from feedline.sources.columns.packed import UnpackedColumn, is_packed, packing_of
from feedline.sources.columns.runs import c_strides
from feedline.sources.layout import Marker, split_fields
from feedline.sources.source import FieldSource, Transform
from feedline.storage import LocalStorage, Storage, listing
from feedline.storage.listing import Path

__all__ = ["HDF5Dataset"]


class HDF5Dataset(FieldSource):
    """Row `i` of each named dataset is sample `i`, counted through one file after another.

    `files` is a path, a glob or a list of paths. `fields` is a dataset's name, or a tuple or dict
    of them. `cache_limit` bounds the shared cache of decoded chunks. `unpack=False` gives the
    stored counts of datasets that have a `scale_factor` or an `add_offset`.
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
        unpack: bool = True,
    ) -> None:
        super().__init__(transform, batch_transform)
        limit = None if cache_limit is None else parse_bytes(cache_limit, "cache_limit")
        layout, leaves = split_fields(fields)
        for label, leaf in leaves.items():
            if not isinstance(leaf, (str, Marker)):
                raise TypeError(f"{label} must be the name of a dataset, not {leaf!r}")
        names = list(dict.fromkeys(leaf for leaf in leaves.values() if isinstance(leaf, str)))
        storage = LocalStorage()
        #: The files, in the order in which their rows are counted.
        self.files = _find_files(storage, files)
        surveyed = [survey(storage, path, names) for path in self.files]
        filled = [pieces for pieces in surveyed if pieces[0].length] or surveyed[:1]
        ends = np.cumsum([pieces[0].length for pieces in filled], dtype=np.int64)
        chunked: list[ChunkedColumn] = []
        data = {
            name: _join(storage, name, pieces, unpack, chunked)
            for name, *pieces in zip(names, *filled, strict=True)
        }
        give_cache(chunked, limit)

        def column(label: str, leaf: Any) -> Column:
            if leaf is Marker.PATH:
                return PathColumn(label, "", [pieces[0].file.path for pieces in filled], ends)
            return IndexColumn(label, int(ends[-1])) if leaf is Marker.INDEX else data[leaf]

        self._set_columns(layout, [column(*leaf) for leaf in leaves.items()], storage)


def _find_files(storage: Storage, files: Path | Iterable[Path]) -> list[str]:
    found: list[str] = []
    # An open file is a mapping, and would pass for a list of its datasets' names.
    for given in [files] if isinstance(files, (str, os.PathLike, Mapping)) else files:
        if not isinstance(given, (str, os.PathLike)):
            raise TypeError("files must be a path, a glob or a list of paths, not an open file")
        path = os.path.expanduser(given)
        if (stat := listing.find(storage, path)) and stat.is_folder:
            example = os.path.join(path, "*.h5")
            raise IsADirectoryError(f"{path!r} is a folder; pass a glob such as {example!r}")
        matches = [path] if stat else listing.glob(storage, path)
        if not matches:
            raise FileNotFoundError(f"no file is or matches {path!r}")
        found += map(os.path.abspath, matches)
    if not found:
        raise ValueError("the list of files is empty")
    return found


def _join(
    storage: Storage, name: str, pieces: Sequence[Piece], unpack: bool, chunked: list[ChunkedColumn]
) -> Column:
    """The field's column over all files. Adds the columns that need the cache to `chunked`."""
    packings = []
    if unpack and any(is_packed(piece.attributes, piece.dtype) for piece in pieces):
        packings = [
            packing_of(p.attributes, p.dtype, f"{name!r} in {p.file.path!r}") for p in pieces
        ]
    first = pieces[0]
    members: dict[Any, list[int]] = {}
    for number, piece in enumerate(pieces):
        may_differ = packings or piece.dtype.kind == first.dtype.kind == "S"
        for what, ours, theirs in (
            ("rows of shape", first.shape, piece.shape),
            ("dtype", native(first.dtype), native(first.dtype if may_differ else piece.dtype)),
        ):
            if ours != theirs:
                raise ValueError(
                    f"{name!r} has {what} {ours} in {first.file.path!r} "
                    f"but {theirs} in {piece.file.path!r}"
                )
        counts = packings[number].counts if packings else None
        members.setdefault((piece.format, counts), []).append(number)
    groups = []
    for group in members.values():
        column = _column(storage, name, [pieces[number] for number in group])
        if isinstance(column, ChunkedColumn):
            chunked.append(column)
        if packings:
            column = UnpackedColumn(column, [packings[number] for number in group])
        groups.append((column, group))
    return MixedColumn([piece.length for piece in pieces], groups) if groups[1:] else column


def _column(storage: Storage, name: str, pieces: Sequence[Piece]) -> Column:
    """The stored values of files that all have the field in one format."""
    label, first, lengths = f"dataset {name!r}", pieces[0], [piece.length for piece in pieces]
    strides = c_strides((1, *first.shape), first.dtype.itemsize)
    reader = BoxReader(storage, [piece.file for piece in pieces], first.dtype, strides)
    if offsets := [piece.offset for piece in pieces if piece.offset is not None]:
        return FlatColumn(label, reader, offsets, lengths, first.shape)
    if tables := [piece.chunk_table for piece in pieces if piece.chunk_table is not None]:
        decode = functools.partial(hdf5_chunks.decode, first.filters)
        table, plain = np.concatenate(tables), not first.filters
        return CompressedColumn(
            label, reader, lengths, first.shape, first.chunks, table, decode, plain
        )
    column = H5pyColumn(label, name, storage, pieces)
    if first.chunks and first.length and all(first.shape) and not first.dtype.hasobject:
        return H5pyChunkedColumn(column, first.chunks)
    return column
