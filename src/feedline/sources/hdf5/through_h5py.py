"""Columns for the datasets that only h5py can read."""

import os
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices
from feedline.sources.columns.chunked import ChunkedColumn
from feedline.sources.columns.files import MultiFileColumn, group_places
from feedline.sources.columns.runs import Shape, box_slices
from feedline.sources.hdf5.handles import Handle
from feedline.sources.hdf5.survey import Piece
from feedline.storage import Storage
from feedline.storage.open_files import handle


class H5pyColumn(MultiFileColumn):
    """One dataset of several files, read with a call of h5py for each row or box."""

    def __init__(self, name: str, dataset: str, storage: Storage, pieces: Sequence[Piece]) -> None:
        super().__init__(name, [p.length for p in pieces], pieces[0].shape, pieces[0].dtype)
        self._dataset, self._storage = dataset, storage
        self._files = [[piece.file, *piece.linked_files] for piece in pieces]
        self.is_text = not self.shape and h5py.check_string_dtype(self.dtype) is not None

    def read_rows(self, indices: Indices, out: NDArray[Any]) -> None:
        file_numbers, rows = self._locate(indices)
        for file_number, places in group_places(file_numbers).items():
            self._read(file_number, rows[places].tolist(), out, places)

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        local = corners.copy()
        file_numbers, local[:, 0] = self._locate(corners[:, 0])
        for file_number, places in group_places(file_numbers).items():
            boxes = [box_slices(corner, size) for corner in local[places].tolist()]
            self._read(file_number, boxes, out.reshape(-1, *size), places)

    def _read(
        self, file_number: int, keys: list[Any], out: NDArray[Any], places: list[int]
    ) -> None:
        file = self._files[file_number][0]
        try:
            opened = handle(file, Handle)
            if opened.pid != os.getpid():  # HDF5 does not promise that handles survive a fork.
                del opened
                opened = handle(file, Handle, anew=True)
            dataset = opened.dataset(self._dataset)
            for place, key in zip(places, keys, strict=True):
                if type(key) is int:
                    out[place] = dataset[key]
                else:  # An array dtype adds axes that HDF5 cannot select in.
                    out[place] = dataset[key[: dataset.ndim]][(..., *key[dataset.ndim :])]
        except OSError as error:
            raise OSError(f"h5py cannot read {file.path!r}: {error}") from None
        finally:
            for watched in self._files[file_number]:  # HDF5 reads zeros past the end of a file.
                watched.compare(*self._storage.stat(watched.path)[:2])


class H5pyChunkedColumn(ChunkedColumn):
    """An `H5pyColumn` of chunks, which are cached like those that we decode."""

    def __init__(self, column: H5pyColumn, chunks: Shape) -> None:
        lengths = np.diff(column.file_ends(), prepend=0).tolist()
        super().__init__(column.name, lengths, column.shape, column.dtype, chunks)
        self._column = column

    def _load(self, file_number: int, corner: Shape, out: NDArray[Any]) -> None:
        first_row = self._starts[file_number] + corner[0]
        self._column.read_boxes(np.array([(first_row, *corner[1:])]), out.shape, out)

    def _load_rows(self, file_numbers: Indices, rows: Indices, out: NDArray[Any]) -> None:
        self._column.read_rows(rows + self._starts.take(file_numbers), out[:, 0])
