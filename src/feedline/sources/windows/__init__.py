"""`Windows`: fixed-size slices of sequences, episodes and volumes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from feedline.protocol import BatchContext, Indices
from feedline.randomness.generators import mix
from feedline.randomness.sample_rng import draw_integer
from feedline.reporting.display import logger
from feedline.sources.arrays import ArrayDataset
from feedline.sources.columns.column import Blocks, Column
from feedline.sources.columns.runs import Shape
from feedline.sources.containers import tree
from feedline.sources.source import FieldSource, Source, Transform
from feedline.sources.windows import sequences
from feedline.sources.windows.grid import WindowGrid

__all__ = ["Windows"]


class Windows(FieldSource):
    """Each sample is a slice of `length` steps, or a patch if `length` is a tuple.

    `source` is an `ArrayDataset`, `NpyDataset` or `HDF5Dataset`, a `Subset` of one, or what
    `ArrayDataset` takes. Windows begin every `stride` steps. With `random=True` each sequence
    gives `count` windows, at offsets drawn anew for each read. `lengths` are the episodes' true
    lengths. `fields` chooses the fields to cut, and `axis` the first axis, counting the source's
    samples as axis 0.
    """

    def __init__(
        self,
        source: Any,
        length: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        *,
        random: bool = False,
        count: int | None = None,
        lengths: ArrayLike | None = None,
        fields: Iterable[Any] | None = None,
        axis: int | None = None,
        transform: Transform | None = None,
        batch_transform: Transform | None = None,
    ) -> None:
        super().__init__(transform, batch_transform)
        source, chosen_rows = _unwrap(source)
        size = _positive("length", length)
        steps = _positive("stride", stride)
        steps = steps * len(size) if len(steps) == 1 else steps
        if len(steps) != len(size):
            raise ValueError(f"stride {stride} must have as many numbers as length {length}")
        if count is not None and not random:
            raise ValueError("count is the number of random windows, so it needs random=True")
        cut = _choose(source, fields)
        true_lengths = None if lengths is None else _integers(lengths)
        is_guess = axis is None and chosen_rows is None and lengths is None
        if axis is None:
            end_to_end = true_lengths is not None and true_lengths.sum() == len(source)
            hint = true_lengths if chosen_rows is None or end_to_end else None
            axis = sequences.infer_axis(cut, len(size), hint, fields is not None)
        axes = {column: sequences.axis_of(column, axis, len(size)) for column in cut}
        across_rows = 0 in axes.values()
        if across_rows and (any(axes.values()) or chosen_rows is not None):
            raise ValueError(
                "windows that run across the source's samples must do so in every field, and "
                "cannot come from a Subset; take a Subset of the windows instead"
            )
        shapes = {
            column: sequences.stacked_shapes(column, axes[column], len(size)) for column in cut
        }
        extents = sequences.common_extents(shapes, axes, len(size))
        if across_rows:
            rows, extents = sequences.episodes_across_rows(cut[0], extents, true_lengths)
        else:
            rows, extents = sequences.episodes_in_rows(
                len(source), extents, true_lengths, chosen_rows
            )
        self._grid = WindowGrid(rows, extents, size, steps, across_rows)
        if not self._grid.count and is_guess and axis:
            raise ValueError(
                f"no window of length {length} fits: along axis {axis} of {cut[0].name}, the "
                f"longest sequence has {extents.max(axis=0, initial=0).tolist()} steps. Pass "
                "axis=0 for windows that run across samples, or axis=1 to accept having none."
            )
        if (unfit := int((extents < size).any(axis=1).sum())) > len(extents) / 2:
            message = "Feedline: %d of %d sequences are too short for a window of %s, and go unused"
            logger.warning(message, unfit, len(extents), length)
        self._random = random
        if random:
            self._grid.ration(None if count is None else _positive("count", count)[0])
        self._source: FieldSource = source
        total = self._grid.count
        self._set_columns(
            source._layout,
            [
                _CutColumn(c, total, axes[c], size) if c in axes else _WholeColumn(c, total)
                for c in source._columns
            ],
            source._storage,
        )

    @property
    def pure(self) -> bool:
        return not (self.runs_user_code or self._random)

    @property
    def runs_user_code(self) -> bool:
        return self.transform is not None

    def blocks(self) -> Blocks | None:
        blocks = self._source.blocks()
        return None if blocks is None else blocks._replace(ends=self._grid.block_ends(blocks.ends))

    def _prefetch(self, indices: Indices) -> None:
        if not self._random:  # Else the offsets are not drawn yet.
            super()._prefetch(self._grid.places(indices))

    def _raw_batch(self, indices: Indices, context: BatchContext) -> Any:
        if not self._batchable:
            return None
        draws = None
        if self._random:
            if (seeds := context.seeds()) is None:
                draws = torch.empty(len(indices), dtype=torch.int64, device="cpu").random_().numpy()
            else:
                draws = (mix(seeds) >> 1).view(np.int64)  # As `draw_integer` does for one.
        return super()._raw_batch(self._grid.places(indices, draws), context)

    def _raw_sample(self, index: Any) -> Any:
        draw = draw_integer() if self._random else None
        return self._read_sample(self._grid.place(index, draw))

    def _raw_samples(self, indices: Indices) -> Iterator[Any]:
        if self._random:  # Each draw belongs to the sample that is current at that moment.
            return map(self._raw_sample, indices.tolist())
        return super()._raw_samples(self._grid.places(indices))


class _CutColumn(Column):
    """A field's windows. Its indices are the grid's places, and its boxes are the source's."""

    def __init__(self, column: Column, total: int, axis: int, length: Shape) -> None:
        size = [1, *column.shape]
        size[axis : axis + len(length)] = length
        super().__init__(column.name, total, tuple(size[1:] if axis else size), column.dtype)
        self._column, self._size = column, tuple(size)
        self._axes = slice(axis, axis + len(length))

    def _boxes_of(self, indices: Indices) -> tuple[Indices, Shape]:
        corners = indices[:, : len(self._size)]
        if len(self._size) > 1:
            corners = np.zeros((len(indices), len(self._size)), np.int64)
            corners[:, 0], corners[:, self._axes] = indices[:, 0], indices[:, 1:]
        return corners, self._size

    def read_boxes(self, corners: Indices, size: Shape, out: NDArray[Any]) -> None:
        self._column.read_boxes(corners, size, out)

    def prefetch_boxes(self, corners: Indices, size: Shape) -> None:
        self._column.prefetch_boxes(corners, size)

    def row(self, index: Any) -> Any:
        corner = [index[0]] + [0] * (len(self._size) - 1)
        corner[self._axes] = index[1:]
        return self._column.box(corner, self._size).reshape(self.shape)


class _WholeColumn(Column):
    """A field that is not cut: for each of the grid's places, the row where the window begins."""

    def __init__(self, column: Column, total: int) -> None:
        super().__init__(column.name, total, column.shape, column.dtype)
        self._column, self.is_text = column, column.is_text

    @property
    def batchable(self) -> bool:
        return self._column.batchable

    def prefetch(self, indices: Indices) -> None:
        self._column.prefetch(indices[:, 0])

    def batch(self, indices: Indices, context: BatchContext) -> Any:
        return self._column.batch(indices[:, 0].copy(), context)

    def rows(self, indices: Indices) -> list[Any]:
        return self._column.rows(indices[:, 0].copy())

    def row(self, index: Any) -> Any:
        return self._column.row(index[0])


def _unwrap(source: Any) -> tuple[FieldSource, Indices | None]:
    """The dataset that has the data, and the rows that `Subset`s choose from it."""
    [(inner, places, rows), *_] = tree(source).select()
    source = inner if places is None else source  # Only a ConcatDataset moves samples about.
    if not isinstance(source, torch.utils.data.Dataset):
        source = ArrayDataset(source)
    kind = type(source)
    if not isinstance(source, FieldSource) or isinstance(source, Windows):
        raise TypeError(
            f"Windows reads slices of an ArrayDataset, NpyDataset or HDF5Dataset, not of a "
            f"{kind.__name__}. To join several, put a Windows of each in a ConcatDataset."
        )
    if kind.__getitem__ is not Source.__getitem__ or source.transform or source.batch_transform:
        raise ValueError(
            "Windows reads only the slice, so it cannot run the source's transforms or its own "
            "__getitem__. Give the transforms to Windows."
        )
    return source, rows


def _positive(name: str, given: Any) -> Shape:
    numbers = tuple(map(operator.index, given if isinstance(given, Sequence) else [given]))
    if not numbers or min(numbers) < 1:
        raise ValueError(f"{name} must be positive, not {given}")
    return numbers


def _integers(lengths: ArrayLike) -> Indices:
    array = np.asarray(lengths)
    if array.ndim != 1 or array.dtype.kind not in "iu" or (array < 0).any():
        raise ValueError(
            "lengths must be a list of whole numbers, none of them negative. Read stored ones "
            'first, as in h5py.File(path)["lengths"][:].'
        )
    return array.astype(np.int64)


def _choose(source: FieldSource, fields: Iterable[Any] | None) -> list[Column]:
    columns = [
        (path[:1], column)
        for path, column in zip(source._layout.paths, source._columns, strict=True)
        if column.has_data
    ]
    if fields is None:
        return [column for _, column in columns]
    keys = [fields] if isinstance(fields, (str, int)) else list(fields)
    known = list(dict.fromkeys(key for path, _ in columns for key in path))
    if not keys or any(key not in known for key in keys):
        raise KeyError(f"fields must name some of the source's, which are {known}, not {keys}")
    return [column for path, column in columns if path[0] in keys]
