"""What both datasets of pictures share: from paths to one sample, or to the rows of a batch."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from feedline.decoders.pictures.conversion import Pending, PictureColumn
from feedline.decoders.pictures.decoding import PictureDecoder
from feedline.decoders.pictures.picture import Picture
from feedline.decoders.pictures.transforms import runs_unchanged
from feedline.decoders.pictures.views import MaskView, View
from feedline.protocol import BatchContext, Indices, Scaled
from feedline.reporting.sizes import parse_bytes
from feedline.sources.images.cache import PictureCache
from feedline.sources.images.pipeline import Fields, Pipeline
from feedline.sources.layout import Layout
from feedline.sources.source import Transform, Transformable
from feedline.storage import Storage, budget

Output = NDArray[Any] | PictureColumn | Scaled
T = TypeVar("T")

# Up to this width and height, a step's Python costs more than its pixels.
_LARGEST_STACKED = 64


class PictureSource(Transformable):
    """A dataset whose samples are files of pictures and masks."""

    # No `__getitems__`: it would bypass wrappers that forward attributes to torchvision's datasets.
    _pictures: "PictureReader"

    def _files_of(self, index: int) -> list[str]:
        raise NotImplementedError

    def clear_cache(self) -> None:
        """Start with an empty cache. Workers that are already running keep the old one."""
        self._pictures.clear_cache(len(self))

    @property
    def obstacles(self) -> list[str]:
        return list(map(runs_unchanged, self._pictures.pipeline(self.transform).unfused))

    @property
    def _wants_prefetch(self) -> bool:
        return self._pictures.cache is None and self._pictures.storage.is_slow

    def prefetch(self, indices: Indices) -> None:
        if self._wants_prefetch:
            paths = [path for index in indices.tolist() for path in self._files_of(index)]
            self._pictures.storage.prefetch_files(paths)


class PictureReader:
    """Reads, decodes and transforms samples, given a file for each leaf of the layout."""

    def __init__(
        self,
        layout: Layout,
        is_mask: Sequence[bool],
        storage: Storage,
        decoder: PictureDecoder,
        cache: bool | int | str,
        length: int,
    ) -> None:
        self.layout, self._is_mask, self.storage, self._decoder = layout, is_mask, storage, decoder
        #: Whether every batch so far had small pictures of one size.
        self._stacks = True
        self._limit = 0
        if cache:
            self._limit = budget.default_limit() if cache is True else parse_bytes(cache, "cache")
        self.clear_cache(length)

    def clear_cache(self, length: int) -> None:
        self.cache = PictureCache(length * len(self._is_mask), self._limit) if self._limit else None

    def pipeline(self, transform: Transform | None) -> Pipeline:
        return Pipeline(transform, self.layout, any(self._is_mask))

    def _decode(self, path: str, is_mask: bool) -> Any:
        data = self.storage.read_files((path,))[0].tobytes()
        return self._decoder.mask(data, path) if is_mask else self._decoder.picture(data, path)

    def _picture(self, pipeline: Pipeline, path: str) -> Picture:
        decode: Callable[[], Picture] = functools.partial(self._decode, path, False)
        if self.cache is None:
            return decode()
        sizing, resolution = pipeline.sizing
        return self.cache.picture(f"{resolution} {path}", sizing, decode)

    def _view(self, pipeline: Pipeline, path: str, is_mask: bool) -> View | MaskView:
        if not is_mask:
            return View(self._picture(pipeline, path))
        decode = functools.partial(self._decode, path, True)
        return MaskView(decode() if self.cache is None else self.cache.mask(f"mask {path}", decode))

    def _read(self, pipeline: Pipeline, paths: Sequence[str]) -> Any:
        files = zip(map(os.fspath, paths), self._is_mask, strict=True)
        views = [self._view(pipeline, path, is_mask) for path, is_mask in files]
        return pipeline.run_stages(_naming(paths, pipeline.cut, views))

    def _small_pictures(self, pipeline: Pipeline, names: list[str]) -> NDArray[np.uint8] | None:
        """All the pictures' planes, if they are small, upright and of one size.

        Each stage takes every file before the next begins, which keeps its code in the cache.
        """
        width, height = self._picture(pipeline, names[0]).size
        if max(width, height) > _LARGEST_STACKED:
            return None
        if self.cache is None:
            files = [file.tobytes() for file in self.storage.read_files(names)]
            pictures: Iterable[Picture] = map(self._decoder.picture, files, names)
        else:
            pictures = (self._picture(pipeline, name) for name in names)
        planes = np.empty((len(names), 3, height, width), np.uint8)
        for out, picture in zip(planes.transpose(0, 2, 3, 1), pictures, strict=True):
            if picture.size != (width, height) or picture.orientation != 1:
                return None
            out[...] = picture.decode(1, height).pixels[..., :3]
        return planes

    def _stacked_batch(
        self, pipeline: Pipeline, paths: Sequence[Sequence[str]], context: BatchContext
    ) -> Any:
        """The column of small pictures that are cut together, or None."""
        try:
            planes = self._small_pictures(pipeline, [os.fspath(path) for [path] in paths])
        except OSError:  # Read one by one, the error finds its sample.
            return None
        if planes is None:
            self._stacks = False
            return None
        draws = [pipeline.draw_for_sample() for _ in context.rows(len(paths))]
        stack = _naming(paths[0], pipeline.cut_stack, planes, draws)
        output = _output(Pending(stack.planes[0], stack.conversion), len(paths), context)
        if not isinstance(output, PictureColumn):
            _write(stack, output, slice(None))
            return output
        stack.conversion.write_stack(stack.planes, array := output.finished())
        return array

    def sample(self, transform: Transform | None, paths: Sequence[str]) -> Any:
        pipeline = self.pipeline(transform)
        return pipeline.finish(self._read(pipeline, paths))

    def batch(
        self, transform: Transform | None, paths: Sequence[Sequence[str]], context: BatchContext
    ) -> Any:
        """The collated samples, or None if the last transform is not a conversion of ours."""
        pipeline = self.pipeline(transform)
        if not paths or not pipeline.ends_in_conversion:
            return None
        may_stack = self._stacks and pipeline.cuts_stacks
        if may_stack and (column := self._stacked_batch(pipeline, paths, context)) is not None:
            return self.layout.builder(True)([column])
        outputs: list[Output] = []
        misfits: dict[int, Any] = {}
        for row in context.rows(len(paths)):
            sample = self._read(pipeline, paths[row])
            kinds = list(map(_kind, sample)) if type(sample) is Fields else None
            if row == 0 and kinds:
                expected = kinds
                outputs = [_output(value, len(paths), context) for value in sample]
            if outputs and kinds == expected:
                for output, value in zip(outputs, sample, strict=True):
                    _write(value, output, row)
            else:
                misfits[row] = pipeline.finish(sample)
        columns = [out.finished() if isinstance(out, PictureColumn) else out for out in outputs]
        if misfits:
            return self._collate(columns, misfits, paths)
        return self.layout.builder(True)(columns)

    def _collate(
        self, outputs: list[Any], misfits: dict[int, Any], paths: Sequence[Sequence[str]]
    ) -> Any:
        """For samples that a user's transform left in another form, or of unequal kinds."""
        join = self.layout.builder(False)
        samples = [
            misfits[row] if row in misfits else join([_finished_row(out, row) for out in outputs])
            for row in range(len(paths))
        ]
        if not outputs:
            return default_collate(samples)
        fields: list[Any] = list(map(self.layout.split, samples))
        try:
            if not all(one and all(map(torch.is_tensor, one)) for one in fields):
                return default_collate(samples)
            # In a worker `default_collate` would cast a 16-bit mask down to an 8-bit first one.
            return self.layout.builder(True)(list(map(torch.stack, zip(*fields, strict=True))))
        except RuntimeError as error:
            raise RuntimeError(
                f"{_quoted(paths[0])} and {_quoted(paths[min(misfits)])} do not fit in one "
                f"batch; resize or crop them, or pass a collate_fn ({error})"
            ) from None


def _quoted(paths: Sequence[str]) -> str:
    return " with ".join(repr(os.fspath(path)) for path in paths)


def _naming(paths: Sequence[str], cut: Callable[..., T], *arguments: Any) -> T:
    try:
        return cut(*arguments)
    except ValueError as error:
        raise ValueError(f"{_quoted(paths)}: {error}") from error


def _kind(value: Any) -> tuple[tuple[int, ...], Any, bool]:
    """The shape and dtype of a finished field, and whether it is a picture."""
    if type(value) is Pending:
        return value.planes.shape, value.conversion.dtype, True
    array = _array(value)
    return array.shape, array.dtype, False


def _array(mask: torch.Tensor) -> NDArray[Any]:
    return mask.as_subclass(torch.Tensor).numpy()


def _output(first: Any, count: int, context: BatchContext) -> Output:
    shape, dtype, is_picture = _kind(first)
    if context.accepts_scaled and is_picture and dtype != np.uint8:
        scale, shift = (context.empty((count, shape[0], 1, 1), dtype) for _ in range(2))
        return Scaled(context.empty((count, *shape), np.uint8), scale, shift)
    array = context.empty((count, *shape), dtype)
    return PictureColumn(array) if is_picture else array


def _write(value: Any, output: Output, row: Any) -> None:
    if isinstance(output, Scaled):
        output.values[row] = value.planes
        output.scale[row], output.shift[row] = value.conversion.scale, value.conversion.shift
    elif isinstance(output, PictureColumn):
        output.write(row, value)
    else:
        np.copyto(output[row], _array(value))


def _finished_row(output: NDArray[Any] | Scaled, row: int) -> torch.Tensor:
    if isinstance(output, Scaled):
        return torch.from_numpy(output.values[row] * output.scale[row] + output.shift[row])
    return torch.from_numpy(output[row])
