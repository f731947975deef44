"""What both datasets of pictures share: from paths to one sample, or to the rows of a batch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from feedline.protocol import BatchContext, Scaled
from feedline.reporting.sizes import parse_bytes
from feedline.sources import cache_budget
from feedline.sources.images.cache import PictureCache, sizing_of
from feedline.sources.images.conversion import Pending
from feedline.sources.images.decoding import Decoder
from feedline.sources.images.pipeline import Fields, Pipeline, Shape
from feedline.sources.images.views import MaskView, View
from feedline.sources.source import Transformable

Column = NDArray[Any] | Scaled


class PictureSource(Transformable):
    # No `__getitems__`: it would bypass wrappers that forward attributes to torchvision's datasets.

    def _prepare(
        self,
        shape: Shape,
        masks: Sequence[bool],
        cache: bool | int | str,
        max_pixels: int,
        exif_transpose: bool,
    ) -> None:
        """Call this once the files are listed. `masks` says of each field whether it is one."""
        self._shape = shape
        self._masks = masks
        self._decoder = Decoder(max_pixels, exif_transpose)
        self._cache_limit = 0
        if cache is True:
            self._cache_limit = cache_budget.default_limit()
        elif cache:
            self._cache_limit = parse_bytes(cache, "cache")
        self.clear_cache()

    def clear_cache(self) -> None:
        """Start with an empty cache. Workers that are already running keep the old one."""
        count = len(self) * len(self._masks)
        self._cache = PictureCache(count, self._cache_limit) if self._cache_limit else None

    def _reader(self) -> Reader:
        pipeline = Pipeline(self.transform, self._shape, any(self._masks))
        return Reader(pipeline, self._shape, self._masks, self._decoder, self._cache)


class Reader:
    """Reads samples under the transform as it is now."""

    def __init__(
        self,
        pipeline: Pipeline,
        shape: Shape,
        masks: Sequence[bool],
        decoder: Decoder,
        cache: PictureCache | None,
    ) -> None:
        self._pipeline = pipeline
        self._shape = shape
        self._masks = masks
        self._decoder = decoder
        self._cache = cache
        self._sizing = sizing_of(pipeline.steps) if cache else None
        self._resolution = repr(self._sizing)

    def _open(self, path: str, is_mask: bool) -> View | MaskView:
        decoder, cache = self._decoder, self._cache
        if cache is None:
            return MaskView(decoder.mask(path)) if is_mask else View(decoder.picture(path))
        if is_mask:
            return MaskView(cache.mask(f"mask {path}", lambda: decoder.mask(path)))
        name = f"{self._resolution} {path}"
        return View(cache.picture(name, self._sizing, lambda: decoder.picture(path)))

    def _read(self, paths: Sequence[str]) -> Any:
        views = list(map(self._open, map(os.fspath, paths), self._masks))
        try:
            fields = self._pipeline.cut(views)
        except ValueError as error:
            raise ValueError(f"{_quoted(paths)}: {error}") from error
        return self._pipeline.run_stages(fields)

    def sample(self, paths: Sequence[str]) -> Any:
        return self._pipeline.finish(self._read(paths))

    def batch(self, paths: Sequence[Sequence[str]], context: BatchContext) -> Any:
        """The collated samples, or None if the last transform is not a conversion of ours."""
        if not paths or not self._pipeline.ends_in_conversion:
            return None
        columns: list[Column] = []
        misfits: dict[int, Any] = {}
        for row in context.rows(len(paths)):
            sample = self._read(paths[row])
            layout = list(map(_layout, sample)) if type(sample) is Fields else None
            if row == 0 and layout:
                expected = layout
                columns = [_column(value, len(paths), context) for value in sample]
            if columns and layout == expected:
                for column, value in zip(columns, sample, strict=True):
                    _write(value, column, row)
            else:
                misfits[row] = self._pipeline.finish(sample)
        if misfits:
            return self._collate(columns, misfits, paths)
        batch = self._shape.join(columns)
        return list(batch) if type(batch) is tuple else batch

    def _collate(
        self,
        columns: list[Column],
        misfits: dict[int, Any],
        paths: Sequence[Sequence[str]],
    ) -> Any:
        """For samples that a user's transform left in another form, or of unequal sizes."""
        samples = [
            misfits[row]
            if row in misfits
            else self._shape.join([_finished_row(column, row) for column in columns])
            for row in range(len(paths))
        ]
        try:
            return default_collate(samples)
        except RuntimeError as error:
            if not columns:
                raise
            raise RuntimeError(
                f"{_quoted(paths[0])} and {_quoted(paths[min(misfits)])} do not fit in one "
                f"batch; resize or crop them, or pass a collate_fn ({error})"
            ) from None


def _quoted(paths: Sequence[str]) -> str:
    return " with ".join(repr(os.fspath(path)) for path in paths)


def _layout(value: Any) -> tuple[tuple[int, ...], Any, bool]:
    """The shape and dtype of a finished field, and whether it is a picture."""
    if type(value) is Pending:
        return value.planes.shape, value.conversion.dtype, True
    array = _array(value)
    return array.shape, array.dtype, False


def _array(mask: torch.Tensor) -> NDArray[Any]:
    return mask.as_subclass(torch.Tensor).numpy()


def _column(first: Any, count: int, context: BatchContext) -> Column:
    shape, dtype, is_picture = _layout(first)
    if context.accepts_scaled and is_picture and first.conversion.scale is not None:
        scale, shift = (context.empty((count, 3, 1, 1), dtype) for _ in range(2))
        return Scaled(context.empty((count, *shape), np.uint8), scale, shift)
    return context.empty((count, *shape), dtype)


def _write(value: Any, column: Column, row: int) -> None:
    if isinstance(column, Scaled):
        shift = value.conversion.shift
        column.values[row], column.scale[row] = value.planes, value.conversion.scale
        column.shift[row] = 0 if shift is None else shift
    elif type(value) is Pending:
        value.conversion.write(value.planes, column[row])
    else:
        np.copyto(column[row], _array(value))


def _finished_row(column: Column, row: int) -> torch.Tensor:
    if isinstance(column, Scaled):
        return torch.from_numpy(column.values[row] * column.scale[row] + column.shift[row])
    return torch.from_numpy(column[row])
