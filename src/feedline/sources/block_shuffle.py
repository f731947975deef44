"""`BlockShuffleSampler`: a shuffle that keeps chunked data within reach of its cache."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from feedline.protocol import Indices
from feedline.randomness.generators import draw_seed
from feedline.reporting.sizes import format_bytes
from feedline.sources.columns.column import Blocks
from feedline.sources.containers import tree
from feedline.sources.source import FieldSource

# Workers are still reading one window when they begin the next, so two must fit, with room.
_WINDOW_SHARE_OF_CACHE = 0.4
_DEFAULT_WINDOW_BLOCKS = 64
_INDICES_PER_STEP = 65_536


class BlockShuffleSampler(Sampler[int]):
    """Shuffles whole blocks of samples, and then the samples within each window of blocks.

    Each index comes once in an epoch. A block is the rows that share HDF5 chunks, or else
    `block_size` adjacent samples. A window is `window` blocks: by default, as many as the
    dataset's cache holds at ease. The order follows `generator`, or torch's global one.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        block_size: int | None = None,
        window: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        for name, value in (("block_size", block_size), ("window", window)):
            if value is not None and operator.index(value) < 1:
                raise ValueError(f"{name} must be positive, not {value}")
        self.generator = generator
        self._length = len(dataset)
        order, blocks = _find_blocks(dataset)
        if block_size is not None:
            ends = np.append(np.arange(block_size, self._length, block_size), self._length)
        elif blocks is None:
            raise ValueError(
                "this dataset has no compressed HDF5 chunks to align with, so pass block_size, "
                "or use shuffle=True"
            )
        elif blocks.size > blocks.cache_size:
            raise ValueError(
                f"the rows that share chunks take {format_bytes(blocks.size)}, but the cache holds "
                f"{format_bytes(blocks.cache_size)}; raise the dataset's cache_limit"
            )
        else:
            ends = blocks.ends
        self._order, self._ends = order, ends
        if window is None and (blocks is None or block_size is not None):
            window = _DEFAULT_WINDOW_BLOCKS
        elif window is None and blocks is not None:
            window = max(int(blocks.cache_size * _WINDOW_SHARE_OF_CACHE / max(blocks.size, 1)), 1)
        assert window is not None
        #: The most blocks in a window, and the number of blocks.
        self.window, self.block_count = min(window, len(ends)), len(ends)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng(draw_seed(self.generator))
        sizes = np.diff(self._ends, prepend=0)
        # Windows of even size, so that the last is not a few blocks on their own.
        windows = -(-self.block_count // self.window)
        for blocks in np.array_split(random.permutation(self.block_count), windows):
            ends = sizes[blocks].cumsum()
            indices = np.arange(ends[-1]) + (self._ends[blocks] - ends).repeat(sizes[blocks])
            random.shuffle(indices)
            for start in range(0, len(indices), _INDICES_PER_STEP):
                part = indices[start : start + _INDICES_PER_STEP]
                yield from (part if self._order is None else self._order[part]).tolist()


def _find_blocks(dataset: Any) -> tuple[Indices | None, Blocks | None]:
    """The indices in stored order (None if that is 0, 1, 2...), and their blocks in that order."""
    orders, ends, found, start = [], [], [], 0
    for member, places, rows in tree(dataset, subclasses=True).select():
        blocks = member.blocks() if isinstance(member, FieldSource) else None
        if rows is None:
            return None, blocks
        order = rows.argsort(kind="stable")
        orders.append(order if places is None else places[order])
        if blocks is not None:
            found.append(blocks)
            ends.append(start + rows[order].searchsorted(blocks.ends))
        start += len(rows)
    if len(found) < len(orders):
        return np.concatenate(orders), None
    tightest = min(found, key=lambda blocks: blocks.cache_size / max(blocks.size, 1))
    all_ends = np.concatenate(ends)
    all_ends = np.unique(np.append(all_ends[all_ends > 0], start))
    return np.concatenate(orders), tightest._replace(ends=all_ends)
