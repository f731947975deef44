"""Reading chunked data through a cache of decoded blocks that all workers share.

A block is a slab where possible: all the chunks that cover the same rows, laid out row by row, so
that a sample is one copy. Where a slab exceeds the cache, or only a patch of one is wanted, a
block is a single chunk.
"""

import itertools
import math
import operator
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.protocol import Indices
from feedline.sources.columns.column import Blocks
from feedline.sources.columns.files import MultiFileColumn
from feedline.sources.columns.runs import Shape, byte_rows, c_strides, run_offsets
from feedline.storage import budget
from feedline.storage.stores import ByteRing
from feedline.system.mapped import plain_copy

# A worker decodes a slab in its own memory, so only a few may work on larger ones at a time.
_LARGE_SLAB_BYTES = 256 << 20
_ENTRY_OVERHEAD_BYTES = 32
_COMMON_RING_KEYS = 1 << 24

Slices = tuple[slice, ...]


class _Block(NamedTuple):
    """A block that some boxes need."""

    key: int
    file_number: int
    corner: Shape
    shape: Shape
    #: For each box that it overlaps: the overlap's place in that box's array, and in the block.
    parts: list[tuple[NDArray[Any], Slices]]

    def hand_out(self, data: NDArray[Any]) -> None:
        for target, place in self.parts:
            target[...] = data[place]


class ChunkedColumn(MultiFileColumn):
    """A column stored in chunks. Subclasses implement `_load`, and datasets call `give_cache`."""

    def __init__(
        self, name: str, lengths: Sequence[int], shape: Shape, dtype: np.dtype[Any], chunks: Shape
    ) -> None:
        super().__init__(name, lengths, shape, dtype)
        self._chunks = chunks
        grid = tuple(-(-extent // step) for extent, step in zip(shape, chunks[1:], strict=True))
        self._grid_strides = c_strides((1, *grid), 1)
        self._chunks_per_slab = math.prod(grid)
        self._slab_counts = -(-self._lengths // chunks[0])
        self._first_slabs = self._slab_counts.cumsum() - self._slab_counts
        self._slab_count = int(self._slab_counts.sum())
        self._slab_bytes = min(chunks[0], max(lengths)) * self.row_bytes
        self._slab_strides = c_strides((1, *shape), dtype.itemsize)
        #: The slabs' keys, and then the chunks' if they are not the same.
        self.key_count = self._slab_count
        if self._chunks_per_slab > 1:
            self.key_count *= 1 + self._chunks_per_slab
        self.cache_bytes = self.length * self.row_bytes + self.key_count * _ENTRY_OVERHEAD_BYTES

    def use_cache(self, ring: ByteRing, first_key: int, holds_everything: bool) -> None:
        self._ring, self._first_key, self._holds_everything = ring, first_key, holds_everything
        small = self._slab_bytes <= _LARGE_SLAB_BYTES
        self._slabs_for_boxes = self._chunks_per_slab == 1 or (small and holds_everything)
        self._slabs_for_rows = self._slabs_for_boxes or ring.fits(self._slab_bytes)

    def _load(self, file_number: int, corner: Shape, out: NDArray[Any]) -> None:
        """Fill `out` from the box at `corner` in a file. It consists of whole chunks."""
        raise NotImplementedError

    def _load_rows(self, file_numbers: Indices, rows: Indices, out: NDArray[Any]) -> None:
        """Like `_load`, for single rows that share no chunk with another."""
        rest = (0,) * len(self.shape)
        for file_number, row, target in zip(file_numbers.tolist(), rows.tolist(), out, strict=True):
            self._load(file_number, (row, *rest), target)

    def blocks(self) -> Blocks | None:
        rows = self._chunks[0]
        ends = [
            np.append(np.arange(start + rows, end, rows), end)
            for start, end in zip(self._starts.tolist(), self._ends.tolist(), strict=True)
        ]
        return Blocks(np.concatenate(ends), self._slab_bytes, self._ring.limit)

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        file_numbers, rows = self._locate(corners[:, 0])
        out = out.reshape(-1, *size)
        whole_rows = size[1:] == self.shape
        own_chunks = whole_rows and size[0] == self._chunks[0] == 1
        if own_chunks and not self._holds_everything:
            self._load_rows(file_numbers, rows, out)  # They would be evicted before the next epoch.
            return
        slabs = self._slabs_for_rows if whole_rows else self._slabs_for_boxes
        left = np.arange(len(out))
        if slabs and size[0] <= self._chunks[0] and self._ring.fits(self._slab_bytes):
            left = np.flatnonzero(~self._copy_from_slabs(file_numbers, rows, corners, size, out))
        if len(left) and own_chunks:
            file_numbers, rows = file_numbers[left], rows[left]
            loaded = out if len(left) == len(out) else np.empty((len(left), *size), self.dtype)
            self._load_rows(file_numbers, rows, loaded)
            keys = self._first_slabs.take(file_numbers) + rows + self._first_key
            self._ring.put(keys, byte_rows(loaded, len(left)))
            if loaded is not out:
                out[left] = loaded
        elif len(left):
            local = corners[left]
            local[:, 0] = rows[left]
            boxes = zip(file_numbers[left].tolist(), local.tolist(), left.tolist(), strict=True)
            blocks = self._split(
                [(file_number, corner, out[n]) for file_number, corner, n in boxes], slabs
            )
            # Blocks that another worker is decoding come last, when they are likely to be ready.
            for block in [block for block in blocks if not self._serve(block, wait=False)]:
                self._serve(block, wait=True)

    def _in_slabs(
        self, file_numbers: Indices, rows: Indices, corners: Indices
    ) -> tuple[Indices, ...]:
        """Each box's slab, its first row there, and its offset in bytes there."""
        slabs, within = np.divmod(rows, self._chunks[0])
        starts = corners.dot(self._slab_strides) + (within - corners[:, 0]) * self.row_bytes
        return slabs + self._first_slabs.take(file_numbers), within, starts

    def _slabs_to_load(self, corners: Indices, size: Shape) -> Indices:
        """The slabs in which the boxes begin, if all of each will be decoded and is not cached."""
        slabs: Indices = np.unique(self._in_slabs(*self._locate(corners[:, 0]), corners)[0])
        wanted = size[1:] == self.shape or self._slabs_for_boxes
        ring = self._ring
        return slabs.compress(wanted & ~ring.valid(ring.tickets(slabs + self._first_key)))

    def _copy_from_slabs(
        self, file_numbers: Indices, rows: Indices, corners: Indices, size: Shape, out: NDArray[Any]
    ) -> NDArray[np.bool_]:
        """Copy the boxes that lie inside one cached slab, and say which those were."""
        ring = self._ring
        slabs, within, starts = self._in_slabs(file_numbers, rows, corners)
        tickets = ring.tickets(slabs + self._first_key)
        if size[0] > 1:
            crossing = within + size[0] > self._chunks[0]
            tickets[crossing] = starts[crossing] = 0
        newest = tickets.argmax()
        if ring.valid(tickets[newest]):  # The other boxes get rubbish, which is replaced later.
            starts += ring.offsets(tickets)
            starts[tickets == 0] = starts[newest]  # Memory that was never written may not be read.
            offsets = run_offsets(starts, size, self._slab_strides, out.itemsize)
            plain_copy(ring.memory, offsets, byte_rows(out, len(offsets)))
        return ring.valid(tickets)  # type: ignore[no-any-return]

    def _split(self, boxes: list[tuple[int, list[int], NDArray[Any]]], slabs: bool) -> list[_Block]:
        """The blocks that the boxes overlap. A box is its file, its corner and its array."""
        steps = (self._chunks[0], *self.shape) if slabs else self._chunks
        parts: dict[tuple[int, Shape], list[tuple[NDArray[Any], Slices]]] = defaultdict(list)
        for file_number, corner, target in boxes:
            for overlap in itertools.product(*map(_overlaps, corner, target.shape, steps)):
                place, in_box, in_block = zip(*overlap, strict=True)
                parts[file_number, place].append((target[in_box], in_block))
        blocks = []
        for (file_number, place), wanted in parts.items():
            key = self._first_slabs.item(file_number) + place[0]
            if not slabs:
                in_slab = sum(map(operator.mul, place[1:], self._grid_strides[1:]))
                key = self._slab_count + key * self._chunks_per_slab + in_slab
            start = tuple(number * step for number, step in zip(place, steps, strict=True))
            extents = (self._lengths.item(file_number), *self.shape)
            shape = tuple(map(lambda n, at, end: min(n, end - at), steps, start, extents))
            blocks.append(_Block(self._first_key + key, file_number, start, shape, wanted))
        return blocks

    def _serve(self, block: _Block, wait: bool) -> bool:
        """Fill the boxes' parts from the block. False if another is decoding it just now."""
        if self._serve_from_cache(block):
            return True
        ring, claim = self._ring, block.key
        size = math.prod(block.shape) * self.dtype.itemsize
        if size > _LARGE_SLAB_BYTES:
            claim = ring.count + block.key % max(ring.limit // (2 * size), 1)
        with ring.claim(claim, wait) if ring.fits(size) else nullcontext(True) as granted:
            if granted and not self._serve_from_cache(block):
                data = np.empty(block.shape, self.dtype)
                self._load(block.file_number, block.corner, data)
                ring.put(np.array([block.key]), byte_rows(data, 1))
                block.hand_out(data)
        return granted

    def _serve_from_cache(self, block: _Block) -> bool:
        ring = self._ring
        ticket = int(ring.tickets(block.key))
        if ring.valid(ticket):
            block.hand_out(np.ndarray(block.shape, self.dtype, ring.memory, ring.offsets(ticket)))
        return bool(ring.valid(ticket))


def _overlaps(start: int, extent: int, step: int) -> list[tuple[int, slice, slice]]:
    """Along one axis: each block that a box meets, and their overlap in the box and the block."""
    found = []
    for number in range(start // step, (start + extent - 1) // step + 1):
        origin = number * step
        low, high = max(start, origin), min(start + extent, origin + step)
        found.append((number, slice(low - start, high - start), slice(low - origin, high - origin)))
    return found


_common: weakref.WeakValueDictionary[None, ByteRing] = weakref.WeakValueDictionary()


def give_cache(columns: Sequence[ChunkedColumn], limit: int | None) -> None:
    """Give a dataset's columns room for all their blocks, or as much as its own limit allows.

    Datasets that have no limit and exceed the memory budget take turns in one common ring.
    """
    if not columns:
        return
    needed, keys = sum(c.cache_bytes for c in columns), sum(c.key_count for c in columns)
    if limit is not None or needed <= budget.next_share():
        ring, first_key = ByteRing(keys, min(needed, limit or needed)), 0
    else:
        ring, first_key = _keys_in_common_ring(keys)
    budget.promise(ring, ring.limit)
    for column in columns:
        column.use_cache(ring, first_key, holds_everything=needed <= ring.limit)
        first_key += column.key_count


def _keys_in_common_ring(keys: int) -> tuple[ByteRing, int]:
    ring = _common.get(None)
    while ring is None or (first_key := ring.take_keys(keys)) is None:
        ring = _common[None] = ByteRing(max(keys, _COMMON_RING_KEYS), budget.default_limit())
    return ring, first_key
