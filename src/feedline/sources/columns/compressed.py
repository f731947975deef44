"""A chunked column whose chunks we find in a table, read from the storage and decode ourselves."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices
from feedline.sources.columns.chunked import ChunkedColumn
from feedline.sources.columns.column import Blocks
from feedline.sources.columns.files import BoxReader, Places
from feedline.sources.columns.runs import Shape, box_slices
from feedline.storage.interface import Bytes, Ranges

#: Gets a chunk's bytes and flags, and fills a row of bytes for each element, or raises ValueError.
Decode = Callable[[Any, int, Bytes], None]


class CompressedColumn(ChunkedColumn):
    """`table` has each chunk's offset, size and flags: file by file, and in C order within each.

    `reader` describes the decoded chunks, which are `plain` if they are stored just like that.
    """

    def __init__(
        self,
        name: str,
        reader: BoxReader,
        lengths: Sequence[int],
        shape: Shape,
        chunks: Shape,
        table: Indices,
        decode: Decode,
        plain: bool,
    ) -> None:
        super().__init__(name, lengths, shape, reader.dtype, chunks)
        self._reader, self._decode = reader, decode
        self._offsets = table[:, 0].copy()
        self._sizes = table[:, 1].astype(np.min_scalar_type(table[:, 1].max()))
        self._flags = table[:, 2].astype(np.uint8)
        self._needs_no_cache = plain and chunks[1:] == shape

    def blocks(self) -> Blocks | None:
        return None if self._needs_no_cache else super().blocks()

    def _places_in_files(self, corners: Indices, size: Shape) -> Places | None:
        """Where the boxes lie, if each is within one chunk that is a plain array of whole rows."""
        if not self._needs_no_cache:
            return None
        file_numbers, rows = self._locate(corners[:, 0])
        slabs, within, starts = self._in_slabs(file_numbers, rows, corners)
        if size[0] > 1 and within.max() + size[0] > self._chunks[0]:
            return None
        return file_numbers, starts + self._offsets.take(slabs)

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        if places := self._places_in_files(corners, size):
            self._reader.read(places, size, out)
        else:
            super().read_boxes(corners, size, out)

    def prefetch_boxes(self, corners: Indices, size: Shape) -> None:
        if places := self._places_in_files(corners, size):
            self._reader.prefetch(places, size)
        elif len(slabs := self._slabs_to_load(corners, size)):
            each = self._chunks_per_slab
            numbers = (slabs[:, None] * each + np.arange(each)).ravel()
            self._reader.storage.prefetch_ranges(*self._ranges(numbers))

    def _load_rows(self, file_numbers: Indices, rows: Indices, out: NDArray[Any]) -> None:
        if self._chunks[1:] != self.shape or self._reader.dtype != self.dtype:
            super()._load_rows(file_numbers, rows, out)
            return
        targets = out.reshape(len(out), -1, 1).view(np.uint8)
        for _ in self._decode_each(rows + self._first_slabs.take(file_numbers), targets):
            pass

    def _load(self, file_number: int, corner: Shape, out: NDArray[Any]) -> None:
        chunks, dtype = self._chunks, self._reader.dtype
        starts = list(itertools.product(*map(range, [0] * out.ndim, out.shape, chunks)))
        numbers = ((np.array(starts) + corner) // chunks).dot(self._grid_strides)
        numbers += self._first_slabs[file_number] * self._chunks_per_slab
        decoded = out if (out.shape, out.dtype) == (chunks, dtype) else np.empty(chunks, dtype)
        targets = [decoded.reshape(-1, 1).view(np.uint8)] * len(starts)
        for start, _ in zip(starts, self._decode_each(numbers, targets), strict=True):
            if decoded is not out:
                part = out[box_slices(start, chunks)]  # Chunks at the edges are stored whole.
                part[...] = decoded[tuple(map(slice, part.shape))]

    def _ranges(self, numbers: Indices) -> tuple[Ranges, Indices]:
        files = self._reader.files
        file_numbers = self._owners_of(numbers // self._chunks_per_slab) if len(files) > 1 else None
        sizes = self._sizes.take(numbers).astype(np.int64)
        return (files, file_numbers, self._offsets.take(numbers)), sizes

    def _owners_of(self, slabs: Any) -> Any:
        return self._first_slabs.searchsorted(slabs, "right") - 1

    def _decode_each(self, numbers: Indices, targets: Any) -> Iterator[None]:
        """Read these chunks at once, and then decode one into its target at each step."""
        ranges, sizes = self._ranges(numbers)
        ends = sizes.cumsum().tolist()
        memory = np.empty(ends[-1], np.uint8).data
        buffers = [memory[begin:end] for begin, end in itertools.pairwise([0, *ends])]
        self._reader.storage.read_ranges(ranges, buffers)
        chunks = zip(buffers, self._flags.take(numbers).tolist(), targets, strict=True)
        for number, chunk in zip(numbers.tolist(), chunks, strict=True):
            try:
                self._decode(*chunk)
            except ValueError as error:
                file_number = self._owners_of(slab := number // self._chunks_per_slab)
                row = (slab - self._first_slabs[file_number]) * self._chunks[0]
                raise OSError(
                    f"{self._reader.files[file_number].path!r} has a corrupt chunk at row {row} "
                    f"(byte {self._offsets[number]:,}): {error}"
                ) from None
            yield
