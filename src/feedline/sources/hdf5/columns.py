"""A column for each way in which an HDF5 dataset can be stored, other than as a plain array."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices
from feedline.sources.column import Blocks, Column
from feedline.sources.data_files import FileSet, LazyFile
from feedline.sources.file_columns import MultiFileColumn
from feedline.sources.hdf5 import codec
from feedline.sources.hdf5.block_cache import ChunkedColumn
from feedline.sources.hdf5.handles import Handle
from feedline.sources.hdf5.survey import Piece
from feedline.sources.runs import Shape, box_slices


class DecodedColumn(ChunkedColumn):
    """Chunks that we read and decode without h5py."""

    def __init__(self, name: str, files: Sequence[LazyFile], pieces: Sequence[Piece]) -> None:
        first = pieces[0]
        assert first.chunks is not None
        super().__init__(name, [p.length for p in pieces], first.shape, first.dtype, first.chunks)
        self._files = FileSet(files)
        self._filters = first.filters
        table = np.concatenate([p.chunk_table for p in pieces if p.chunk_table is not None])
        self._offsets = table[:, 0].copy()
        self._sizes = table[:, 1].astype(np.min_scalar_type(table[:, 1].max()))
        self._masks = table[:, 2].astype(np.uint8)
        self._chunks_are_rows = self._chunks[1:] == self.shape

    def blocks(self) -> Blocks | None:
        return None if self._chunks_are_rows and not self._filters else super().blocks()

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        if self._chunks_are_rows and not self._filters:  # Each chunk is a plain array.
            owners, rows = self._locate(corners[:, 0])
            slabs, within, starts = self._in_slabs(owners, rows, corners)
            if size[0] == 1 or within.max() + size[0] <= self._chunks[0]:
                starts += self._offsets.take(slabs)
                self._read_stored(self._files, owners, starts, size, self._slab_strides, out)
                return
        super().read_boxes(corners, size, out)

    def _load_rows(self, owners: Indices, rows: Indices, out: NDArray[Any]) -> None:
        if not self._chunks_are_rows or self._stored_dtype != self.dtype:
            super()._load_rows(owners, rows, out)
            return
        numbers = rows + self._first_slabs.take(owners)
        targets = out.reshape(len(out), -1, 1).view(np.uint8)
        for chunk, target in zip(self._read_chunks(owners, numbers), targets, strict=True):
            self._decode(chunk, target)

    def _load(self, owner: int, corner: Shape, out: NDArray[Any]) -> None:
        chunks = self._chunks
        starts = list(itertools.product(*map(range, [0] * out.ndim, out.shape, chunks)))
        numbers = ((np.array(starts) + corner) // chunks).dot(self._grid_strides)
        numbers += self._first_slabs[owner] * self._chunks_per_slab
        direct = out.shape == chunks and self._stored_dtype == self.dtype
        decoded = out if direct else np.empty(chunks, self._stored_dtype)
        target = decoded.reshape(-1, 1).view(np.uint8)
        stored = self._read_chunks(np.full(len(numbers), owner), numbers)
        for chunk, start in zip(stored, starts, strict=True):
            self._decode(chunk, target)
            if not direct:
                part = out[box_slices(start, chunks)]  # Chunks at the edges are stored whole.
                part[...] = decoded[tuple(map(slice, part.shape))]

    def _read_chunks(self, owners: Indices, numbers: Indices) -> Any:
        """Each chunk's number, bytes and filter mask."""
        buffers = self._files.read_each(
            owners if len(self._files.files) > 1 else None,
            self._offsets.take(numbers),
            self._sizes.take(numbers).astype(np.int64),
        )
        return zip(numbers.tolist(), buffers, self._masks.take(numbers).tolist(), strict=True)

    def _decode(self, chunk: tuple[int, Any, int], out: NDArray[np.uint8]) -> None:
        number, data, mask = chunk
        try:
            codec.decode(data, self._filters, mask, out)
        except codec.CorruptChunk as error:
            slab = number // self._chunks_per_slab
            owner = int(self._first_slabs.searchsorted(slab, "right")) - 1
            row = (slab - self._first_slabs[owner]) * self._chunks[0]
            raise OSError(
                f"{self._files.files[owner].path!r} has a corrupt chunk at row {row} "
                f"(byte {self._offsets[number]:,}): {error}"
            ) from None


class _ThroughH5py:
    """Reads boxes of one dataset name, in several files."""

    def __init__(self, dataset: str, files: Sequence[LazyFile], pieces: Sequence[Piece]) -> None:
        self._dataset, self._files = dataset, files
        self._watched = [
            [file, *(LazyFile(path, Handle) for path in piece.linked_paths)]
            for file, piece in zip(files, pieces, strict=True)
        ]

    def open(self, owner: int) -> h5py.Dataset:
        file = self._files[owner]
        if file.open().pid != os.getpid():  # HDF5 does not promise that handles survive a fork.
            file.close()
        return file.open().dataset(self._dataset)

    def read(self, owner: int, selections: Sequence[Any]) -> list[Any]:
        try:
            dataset = self.open(owner)
            return [dataset[selection] for selection in selections]
        except OSError as error:
            raise OSError(f"h5py cannot read {self._files[owner].path!r}: {error}") from None
        finally:
            for file in self._watched[owner]:  # HDF5 reads zeros past the end of a file.
                file.check(os.stat(file.path))

    def read_boxes(self, owner: int, corners: Sequence[Any], size: Shape) -> list[Any]:
        rank = len(self.open(owner).shape)  # An array dtype adds axes that HDF5 cannot select in.
        boxes = [box_slices(corner, size) for corner in corners]
        found = self.read(owner, [box[:rank] for box in boxes])
        return [data[(..., *box[rank:])] for data, box in zip(found, boxes, strict=True)]


class H5pyChunkedColumn(ChunkedColumn):
    """Chunks that only h5py can decode, cached like ours."""

    def __init__(
        self, name: str, dataset: str, files: Sequence[LazyFile], pieces: Sequence[Piece]
    ) -> None:
        first = pieces[0]
        assert first.chunks is not None
        super().__init__(name, [p.length for p in pieces], first.shape, first.dtype, first.chunks)
        self._reader = _ThroughH5py(dataset, files, pieces)

    def _load(self, owner: int, corner: Shape, out: NDArray[Any]) -> None:
        [out[...]] = self._reader.read_boxes(owner, [corner], out.shape)

    def _load_rows(self, owners: Indices, rows: Indices, out: NDArray[Any]) -> None:
        _read_rows(self._reader, owners, rows, out[:, 0])


def _by_owner(owners: Indices) -> dict[int, list[int]]:
    places: dict[int, list[int]] = {}
    for place, owner in enumerate(owners.tolist()):
        places.setdefault(owner, []).append(place)
    return places


def _read_rows(reader: _ThroughH5py, owners: Indices, rows: Indices, out: NDArray[Any]) -> None:
    for owner, places in _by_owner(owners).items():
        for place, value in zip(places, reader.read(owner, rows[places].tolist()), strict=True):
            out[place] = value


class H5pyColumn(MultiFileColumn):
    """Anything else, a row at a time."""

    def __init__(
        self, name: str, dataset: str, files: Sequence[LazyFile], pieces: Sequence[Piece]
    ) -> None:
        super().__init__(name, [p.length for p in pieces], pieces[0].shape, pieces[0].dtype)
        self._reader = _ThroughH5py(dataset, files, pieces)
        self.is_text = not self.shape and h5py.check_string_dtype(self.dtype) is not None

    def read_rows(self, indices: Indices, out: NDArray[Any]) -> None:
        _read_rows(self._reader, *self._locate(indices), out)

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        local, boxes = corners.copy(), out.reshape(-1, *size)
        owners, local[:, 0] = self._locate(corners[:, 0])
        for owner, places in _by_owner(owners).items():
            found = self._reader.read_boxes(owner, local[places].tolist(), size)
            for place, box in zip(places, found, strict=True):
                boxes[place] = box


class MixedColumn(MultiFileColumn):
    """Files that store the field in different ways. Each way has a column over its own files."""

    def __init__(
        self,
        name: str,
        pieces: Sequence[Piece],
        dtype: np.dtype[Any],
        groups: Sequence[tuple[Column, list[int]]],
    ) -> None:
        super().__init__(name, [piece.length for piece in pieces], pieces[0].shape, dtype)
        self._groups = groups
        self.is_text = groups[0][0].is_text
        # For each file: its group, and the place of its first row in that group's column.
        self._group_of = np.zeros(len(pieces), np.int64)
        self._start_in_group = np.zeros(len(pieces), np.int64)
        for number, (column, members) in enumerate(groups):
            self._group_of[members] = number
            self._start_in_group[members] = column.file_ends() - self._lengths[members]

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        owners, rows = self._locate(corners[:, 0])
        local = corners.copy()
        local[:, 0] = rows + self._start_in_group.take(owners)
        for number, places in _by_owner(self._group_of.take(owners)).items():
            column = self._groups[number][0]
            part = np.empty((len(places), *out.shape[1:]), column.dtype)
            column.read_boxes(local[places], size, part)
            out[places] = part

    def blocks(self) -> Blocks | None:
        ends, found = [self._ends], []
        for column, members in self._groups:
            if (blocks := column.blocks()) is not None:
                owners = np.array(members)[column.file_ends().searchsorted(blocks.ends)]
                ends.append(blocks.ends + (self._starts - self._start_in_group)[owners])
                found.append(blocks)
        if not found:
            return None
        return max(found, key=lambda b: b.size)._replace(ends=np.unique(np.concatenate(ends)))
