"""`ImageDataset`: one folder of pictures, or several whose files are paired by name."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torchvision.datasets.folder import IMG_EXTENSIONS

from feedline.protocol import BatchContext, Indices
from feedline.sources.batch_transforms import refuse_if_lost
from feedline.sources.images.decoding import MAX_PIXELS
from feedline.sources.images.pipeline import Shape
from feedline.sources.images.source import PictureSource
from feedline.sources.listing import list_files, pair_by_name
from feedline.sources.packed_list import PackedList
from feedline.sources.source import Transform

Folder = str | os.PathLike[str]

_MASK_WORDS = {"annotation", "label", "mask", "seg", "segmentation", "trimap"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# GIF holds palette indices, so some data sets keep their masks in it.
_SUFFIXES = (*IMG_EXTENSIONS, ".gif")


def _words(names: Sequence[object]) -> set[str]:
    return {word.lower().removesuffix("s") for name in names for word in _WORD.findall(str(name))}


def _is_colour(path: str) -> bool:
    try:
        with Image.open(path) as image:
            return image.mode in ("RGB", "RGBA", "CMYK") or image.format == "JPEG"
    except (OSError, Image.DecompressionBombError):
        return True  # Reading that sample will say what is wrong with it.


def _guess_masks(keys: Sequence[Any], folders: list[str], first_files: list[str]) -> list[bool]:
    """Masks are the fields whose key says so, or one of the last two parts of their own path."""
    parts = [Path(folder).parts for folder in folders]
    shared = set(parts[0]).intersection(*parts)
    masks = [
        len(keys) > 1 and bool(_words([key, *(set(own[-2:]) - shared)]) & _MASK_WORDS)
        for key, own in zip(keys, parts, strict=True)
    ]
    if len(keys) > 1 and (all(masks) or not (any(masks) or all(map(_is_colour, first_files)))):
        raise ValueError(
            f"cannot tell which of the fields {list(keys)} hold masks, whose values must not be "
            f"blended; name them, as in masks={list(keys[-1:])}, or pass masks=[] if none does"
        )
    return masks


class ImageDataset(PictureSource):
    """Pictures without labels, or with masks or other pictures of the same file stem.

    Args:
        fields: A folder, or a tuple or a dict of folders. A sample has the same shape.
        transform: Gets one whole sample, with pictures as Pillow images and masks as
            `tv_tensors.Mask`, so that torchvision's v2 transforms cut all fields alike.
        masks: The keys or positions of the fields that hold masks. By default, those whose key
            or folder has a word such as "mask" or "labels" in it.
        batch_transform, cache, max_pixels, exif_transpose: As in `ImageFolder`.
    """

    offers_scaled = True

    def __init__(
        self,
        fields: Folder | Sequence[Folder] | Mapping[Any, Folder],
        transform: Transform | None = None,
        *,
        masks: Collection[Any] | None = None,
        batch_transform: Transform | None = None,
        cache: bool | int | str = False,
        max_pixels: int = MAX_PIXELS,
        exif_transpose: bool = False,
    ) -> None:
        super().__init__(transform, batch_transform)
        if isinstance(fields, (str, os.PathLike)):
            shape, given = Shape(), [fields]
        elif isinstance(fields, Mapping):
            shape, given = Shape(list(fields), is_dict=True), list(fields.values())
        else:
            shape, given = Shape(range(len(fields))), list(fields)
        if not given:
            raise ValueError("fields must name at least one folder")
        self._folders = [os.path.abspath(os.path.expanduser(folder)) for folder in given]
        listings = {name: list_files(name, _SUFFIXES, recursive=True) for name in self._folders}
        for folder, names in listings.items():
            if not names:
                raise FileNotFoundError(f"no file in {folder!r} ends in {', '.join(_SUFFIXES)}")
        paired = pair_by_name(listings)
        self._names = [PackedList(paired[folder]) for folder in self._folders]
        self._prepare(shape, self._find_masks(shape, masks), cache, max_pixels, exif_transpose)

    def _find_masks(self, shape: Shape, masks: Collection[Any] | None) -> list[bool]:
        keys = list(shape.keys or [0])
        if masks is None:
            return _guess_masks(keys, self._folders, self._paths(0))
        masks = [masks] if isinstance(masks, (str, int)) else masks
        if unknown := [key for key in masks if key not in keys]:
            raise ValueError(f"masks names {unknown}, but the fields are {keys}")
        return [key in masks for key in keys]

    def _paths(self, index: int) -> list[str]:
        return [
            folder + os.sep + names[index]
            for folder, names in zip(self._folders, self._names, strict=True)
        ]

    def path(self, index: int) -> Any:
        """The file of a sample, or its files in the shape of `fields`."""
        return self._shape.join(self._paths(index))

    def __len__(self) -> int:
        return len(self._names[0])

    def __getitem__(self, index: int) -> Any:
        if self.batch_transform is not None:
            refuse_if_lost(self)
        return self._reader().sample(self._paths(index))

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        return self._reader().batch(list(map(self._paths, indices.tolist())), context)
