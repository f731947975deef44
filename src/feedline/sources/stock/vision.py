"""torchvision's datasets of pictures: those that hold arrays, and folders of files."""

import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import default_collate
from torchvision.datasets import folder

from feedline.batch.collate import Collator, to_tensors
from feedline.decoders.pictures.conversion import Form, Pending, PictureColumn, exact_conversion
from feedline.decoders.pictures.draws import first_words, take_words
from feedline.decoders.pictures.exact_views import ExactView
from feedline.decoders.pictures.picture import Decoded, InPillow, Picture
from feedline.decoders.pictures.transforms import TARGET_TRANSFORM, Run, runs_unchanged
from feedline.protocol import BatchContext, BatchSource, Indices
from feedline.randomness.generators import torch_seeds
from feedline.sources.reader import Reader
from feedline.sources.stock.exact_pipeline import (
    ExactPipeline,
    case_of,
    collates_to_tensor,
    cut_stack,
    is_stackable,
)
from feedline.system.imitations import Imitation, Obstacle, has_usual_defaults, is_unpatched

#: How many of the first samples are compared with torchvision's: of arrays, and of files.
_COMPARED_ROWS, _COMPARED_FILES = 8, 2


class _Pictures(Reader):
    """Reads the dataset's attributes anew for each batch, and leaves it any that are unusual."""

    #: For fewer at a time, reading the transforms costs more than it saves.
    _FEWEST_SAMPLES = 1

    def __init__(self, dataset: Any, channels: int, comparisons: int) -> None:
        super().__init__(dataset)
        self._form = Form(Image.Image, None, channels)
        self._transforms = Imitation("torchvision's transforms", comparisons)
        self._samples = Imitation("torchvision's datasets", comparisons)
        self._require_usual()
        parts = self._pipeline(into_batch=True).forecast()
        runs = [part for part in parts if type(part) is Run]
        self._obstacles = [runs_unchanged(part) for part in parts if type(part) is not Run]
        if not runs:
            raise Obstacle(self._obstacles[0] if parts else "the dataset has no transform")
        if dataset.target_transform is not None:
            self._obstacles.append(TARGET_TRANSFORM)
        self._is_random = any(run.is_random for run in runs)

    @property
    def obstacles(self) -> list[str]:
        return self._obstacles

    @property
    def runs_user_code(self) -> bool:
        return bool(self._obstacles)

    @property
    def pure(self) -> bool:
        return not (self._obstacles or self._is_random)

    def _require_usual(self) -> None:
        """Raises `Obstacle` unless `_picture` and `_label` can be used."""
        name = type(self.dataset).__name__
        if not is_unpatched(self.dataset, "__getitem__"):
            raise Obstacle(f"{name}.__getitem__ has been replaced")
        if not has_usual_defaults():
            raise Obstacle("torch's default dtype or device has been changed")

    def _picture(self, index: int) -> Picture:
        raise NotImplementedError

    def _label(self, index: int) -> Any:
        raise NotImplementedError

    def _labels(self, indices: Indices) -> NDArray[Any] | None:
        """Their column, if they are plain integers."""
        labels = list(map(self._label, indices.tolist()))
        return np.array(labels, np.int64) if set(map(type, labels)) == {int} else None

    def _pipeline(self, into_batch: bool) -> ExactPipeline:
        return ExactPipeline(self.dataset.transform, self._form, into_batch, self._transforms)

    def _is_usable(self, indices: Indices) -> bool:
        """Whether the dataset is still usual, and its samples before any transform are ours."""
        if len(indices) < self._FEWEST_SAMPLES:
            return False
        index = int(indices[0])

        def theirs() -> Any:
            bare = copy.copy(self.dataset)
            bare.transform = bare.target_transform = None
            return bare[index]

        def ours() -> Any:
            return ExactView(self._picture(index)).to_pillow(), self._label(index)

        try:
            self._require_usual()
        except Obstacle:
            return False
        return self._samples.holds(None, theirs, ours)

    def read_samples(self, indices: Indices) -> Iterator[Any]:
        if not self._is_usable(indices):
            yield from super().read_samples(indices)
            return
        pipeline, relabel = self._pipeline(into_batch=False), self.dataset.target_transform
        for index in indices.tolist():
            label = self._label(index)
            picture = pipeline.apply(self._picture(index))
            yield picture, label if relabel is None else relabel(label)

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        if self.dataset.target_transform is not None or not self._is_usable(indices):
            return None
        pipeline = self._pipeline(into_batch=True)
        parts = pipeline.forecast()
        ends_in_tensor = parts and type(parts[-1]) is Run and collates_to_tensor(parts[-1].form)
        if not ends_in_tensor or (labels := self._labels(indices)) is None:
            return None
        if self.pure and (len(parts) > 1 or parts[0].is_random):
            return None  # It has been edited, and a container must now mind the order of draws.
        stack = self._read_stack(parts[0], indices, context) if len(parts) == 1 else None
        return [self._read_rows(pipeline, indices, context) if stack is None else stack, labels]

    def _read_stack(self, run: Run, indices: Indices, context: BatchContext) -> Any:
        """The pictures' column with no step for each sample, or None."""
        return None

    def _read_rows(self, pipeline: ExactPipeline, indices: Indices, context: BatchContext) -> Any:
        keys, column = indices.tolist(), None
        misfits = {}
        for row in context.rows(len(keys)):
            picture = pipeline.apply(self._picture(keys[row]))
            if type(picture) is not Pending:
                misfits[row] = picture
                continue
            if column is None:
                shape = (len(keys), *picture.planes.shape)
                column = PictureColumn(context.empty(shape, picture.conversion.dtype))
            if column.fits(picture):
                column.write(row, picture)
            else:
                misfits[row] = picture.to_tensor()
        if column is not None:
            array = column.finished()
            if not misfits:
                return array
            misfits = dict(enumerate(torch.from_numpy(array))) | misfits
        collator = Collator(tensors=False)
        collator.keys = keys
        return collator.collate([misfits[row] for row in range(len(keys))])


class _Arrays(NamedTuple):
    """How a dataset keeps its pictures in `data`, and its labels."""

    labels: str
    #: The axis of `data` that has the three colours. None for grey.
    colour_axis: int | None
    #: Whether `__getitem__` makes an `int` of a label.
    casts_labels: bool = True
    data_type: type = np.ndarray


#: By the class that defines `__getitem__`, which several datasets share.
_ARRAYS = {
    "MNIST": _Arrays("targets", None, data_type=torch.Tensor),
    "QMNIST": _Arrays("targets", None, data_type=torch.Tensor),
    "USPS": _Arrays("targets", None),
    "CIFAR10": _Arrays("targets", 3, casts_labels=False),
    "SVHN": _Arrays("labels", 1),
    "STL10": _Arrays("labels", 1),
}


def _as_array(values: Any) -> Any:
    # `.numpy()` would forbid resizing the user's tensor for ever.
    is_tensor = type(values) is torch.Tensor and values.is_cpu and not values.is_floating_point()
    return np.from_dlpack(values) if is_tensor else values


class _ArrayPictures(_Pictures):
    """MNIST and its relatives, CIFAR, SVHN and STL-10."""

    _FEWEST_SAMPLES = 3

    def __init__(self, dataset: Any, arrays: _Arrays) -> None:
        self._arrays = arrays
        self._stacks = Imitation("torchvision's transforms", 1)
        super().__init__(dataset, 1 if arrays.colour_axis is None else 3, comparisons=4)

    def _require_usual(self) -> None:
        super()._require_usual()
        dataset, (labels, axis, _, data_type) = self.dataset, self._arrays
        data = _as_array(dataset.data) if type(dataset.data) is data_type else None
        if (
            type(data) is not np.ndarray
            or (data.dtype, data.ndim) != (np.uint8, 3 if axis is None else 4)
            or (axis is not None and data.shape[axis] != 3)
            or not data.size
        ):
            raise Obstacle(f"the data of {type(dataset).__name__} is no longer its array of bytes")
        #: As (pictures, channels, height, width).
        self._planes = data[:, None] if axis is None else np.moveaxis(data, axis, 1)
        self._all_labels = getattr(dataset, labels)
        if self._all_labels is None or not getattr(dataset, "compat", True):
            raise Obstacle(f"the labels of {type(dataset).__name__} are not class numbers")
        if hasattr(dataset, "compat"):  # QMNIST has further facts after the class.
            self._all_labels = self._all_labels[:, 0]

    def _picture(self, index: int) -> Picture:
        return Decoded(self._planes[index].transpose(1, 2, 0))

    def _label(self, index: int) -> Any:
        label = self._all_labels[index]
        return int(label) if self._arrays.casts_labels else label

    def _labels(self, indices: Indices) -> NDArray[Any] | None:
        labels = _as_array(self._all_labels)
        if type(labels) is not np.ndarray:
            return super()._labels(indices)
        if labels.ndim != 1 or labels.dtype not in (np.uint8, np.int32, np.int64):
            return None
        return labels[indices].astype(np.int64 if self._arrays.casts_labels else labels.dtype)

    def _read_stack(self, run: Run, indices: Indices, context: BatchContext) -> Any:
        if not is_stackable(run):
            return None
        sample_seeds = context.seeds() if run.is_random else None
        seeds = None if sample_seeds is None else torch_seeds(sample_seeds)
        first = indices[:_COMPARED_ROWS]

        def theirs() -> Any:
            pictures = []
            for row, index in enumerate(first.tolist()):
                if seeds is not None:
                    torch.default_generator.manual_seed(seeds[row])
                pictures.append(self.dataset[index][0])
            return default_collate(pictures)

        def ours() -> Any:
            return to_tensors(self._stack(run, first, seeds, BatchContext()))

        if seeds is not None:  # Then it does not matter where the generator is left.
            theirs = functools.partial(_leaving_the_generator, theirs)
        agrees = self._stacks.holds((case_of(run), self._planes.shape), theirs, ours)
        return self._stack(run, indices, seeds, context) if agrees else None

    def _stack(
        self, run: Run, indices: Indices, seeds: list[int] | None, context: BatchContext
    ) -> NDArray[Any]:
        if seeds is None:
            get_words = functools.partial(take_words, len(indices))
        else:
            get_words = functools.partial(first_words, seeds[: len(indices)])
        planes = cut_stack(run, self._planes[indices], get_words)
        conversion = exact_conversion(run.form)
        out = context.empty(planes.shape, conversion.dtype)
        conversion.write_stack(planes, out)
        return out


def _leaving_the_generator(function: Any) -> Any:
    with torch.random.fork_rng(devices=[]):
        return function()


# A decoder remembers which files are intact, so it must outlast the epoch.
_decoders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class _FilePictures(_Pictures):
    """`ImageFolder` and the datasets made of it."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, 3, _COMPARED_FILES)
        self._decoding = Imitation("Pillow's decoders", _COMPARED_FILES)
        with contextlib.suppress(ModuleNotFoundError):
            from feedline.decoders.pictures.decoding import MAX_PIXELS, PictureDecoder

            _decoders.setdefault(dataset, PictureDecoder(MAX_PIXELS, exif_transpose=False))
        self._decoder = _decoders.get(dataset)

    @property
    def obstacles(self) -> list[str]:
        lacks = self._decoder is None
        return self._obstacles + lacks * ['faster decoders need Feedline\'s "images" extra']

    def _require_usual(self) -> None:
        super()._require_usual()
        is_stock = self.dataset.loader in (folder.default_loader, folder.pil_loader) and all(
            getattr(loader, "__globals__", None) is vars(folder)
            for loader in (folder.default_loader, folder.pil_loader)
        )
        if not is_stock or torchvision.get_image_backend() != "PIL":
            raise Obstacle(f"the {type(self.dataset).__name__} has a loader of its own")

    def _label(self, index: int) -> Any:
        _, label = self.dataset.samples[index]
        return label

    def _picture(self, index: int) -> Picture:
        path, _ = self.dataset.samples[index]
        picture = None
        # The content decides. The name only saves reading other formats twice.
        if self._decoder and str(path).lower().endswith((".jpg", ".jpeg", ".png")):
            with open(path, "rb", buffering=0) as file:
                data = file.readall()
            picture = self._decoder.as_pillow_would(data, os.fspath(path))
        load = functools.partial(self.dataset.loader, path)
        if picture and self._decoding.holds(data[:2], load, ExactView(picture).to_pillow):
            return picture  # type: ignore[no-any-return]
        return InPillow(load())


def vision_source(dataset: Any) -> BatchSource:
    """For a dataset whose class is torchvision's own. Raises `Obstacle` if it is not known."""
    owner = next(kind for kind in type(dataset).__mro__ if "__getitem__" in vars(kind)).__name__
    if owner == "DatasetFolder":
        return _FilePictures(dataset)
    if owner not in _ARRAYS:
        raise Obstacle(f"{type(dataset).__name__} gives one sample at a time")
    return _ArrayPictures(dataset, _ARRAYS[owner])
