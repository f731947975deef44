"""Finds the sequences that windows are cut from: their axes, rows and extents."""

import numpy as np

from feedline.protocol import Indices
from feedline.sources.columns.column import Column


def infer_axis(cut: list[Column], rank: int, lengths: Indices | None, chosen: bool) -> int:
    ranks = [len(column.shape) for column in cut]
    if max(ranks) < rank:
        return 0
    if lengths is not None:
        return 1 if len(lengths) == cut[0].length else 0
    if min(ranks) < rank and not chosen:
        raise ValueError(
            f"{cut[ranks.index(min(ranks))].name} has too few axes to be cut within each sample. "
            "Pass axis=0 for windows that run across samples, or fields= to leave it whole."
        )
    if rank > 1 and max(ranks) > rank:
        raise ValueError(
            f"the samples have more axes than the window's {rank}. Pass axis=1 to cut the first "
            f"ones (channels last), or axis=-{rank} to cut the last (channels first)."
        )
    first = cut[0]
    if set(ranks) == {1} and first.dtype.kind == "f" and first.length > first.shape[0]:
        raise ValueError(
            f"{first.name} has shape {(first.length, *first.shape)}. Pass axis=0 if that is time "
            "and features, or axis=1 if each row is a sequence."
        )
    return 0 if min(ranks) < rank else 1


def axis_of(column: Column, axis: int, rank: int) -> int:
    dimensions = 1 + len(column.shape)
    first = axis + dimensions if axis < 0 else axis
    if not 0 <= first <= dimensions - rank:
        raise ValueError(
            f"{column.name} has shape {(column.length, *column.shape)}, which lacks {rank} axes "
            f"from axis {axis} on. Choose the fields to cut with fields=."
        )
    return first


def stacked_shapes(column: Column, axis: int, rank: int) -> Indices:
    """The column's length and each row's shape. Rows may differ only where they are cut."""
    shapes = np.insert(column.row_shapes(), 0, column.length, axis=1)
    fixed = shapes if axis == 0 else np.delete(shapes, slice(axis, axis + rank), axis=1)
    if len(odd := np.flatnonzero((fixed != fixed[0]).any(axis=1))):
        raise ValueError(
            f"{column.name} has shape {shapes[0, 1:].tolist()} in sample 0 but "
            f"{shapes[odd[0], 1:].tolist()} in sample {odd[0]}, so its windows would differ too"
        )
    return shapes


def common_extents(shapes: dict[Column, Indices], axes: dict[Column, int], rank: int) -> Indices:
    found = np.broadcast_arrays(*(s[:, axes[c] : axes[c] + rank] for c, s in shapes.items()))
    first, *others = shapes
    for column, extents in zip(others, found[1:], strict=True):
        if len(odd := np.flatnonzero((extents != found[0]).any(axis=1))):
            raise ValueError(
                f"fields are cut alike, but in sample {odd[0]} {first.name} has "
                f"{found[0][odd[0]].tolist()} steps and {column.name} has "
                f"{extents[odd[0]].tolist()}. Pass other fields=, or another axis=."
            )
    return found[0]


def episodes_in_rows(
    count: int, extents: Indices, lengths: Indices | None, chosen: Indices | None
) -> tuple[Indices, Indices]:
    rows = np.arange(count) if chosen is None else chosen
    extents = np.broadcast_to(extents, (count, extents.shape[1]))[rows]
    if lengths is None:
        return rows, extents
    if len(lengths) != count:
        subset = "" if chosen is None else ", for the whole dataset that the Subset is of"
        raise ValueError(f"lengths has {len(lengths):,} entries but needs {count:,}{subset}")
    if len(odd := np.flatnonzero(lengths[rows] > extents[:, 0])):
        raise ValueError(
            f"lengths gives episode {rows[odd[0]]} {lengths[rows[odd[0]]]:,} steps, "
            f"but it has room for {extents[odd[0], 0]:,}"
        )
    extents[:, 0] = lengths[rows]
    return rows, extents


def episodes_across_rows(
    column: Column, extents: Indices, lengths: Indices | None
) -> tuple[Indices, Indices]:
    ends = column.file_ends()
    if lengths is not None:
        if lengths.sum() != column.length:
            raise ValueError(
                f"lengths must have an entry for each of the {column.length:,} samples or add up "
                f"to that, but its {len(lengths):,} entries add up to {lengths.sum():,}"
            )
        ends = np.union1d(ends, lengths.cumsum())
    extents = np.repeat(extents[:1], len(ends), axis=0)
    extents[:, 0] = np.diff(ends, prepend=0)
    return ends - extents[:, 0], extents
