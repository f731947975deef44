"""`ImageFolder`: a subfolder of pictures for each class."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torchvision import datasets
from torchvision.datasets.folder import default_loader

from feedline.protocol import BatchContext, Indices
from feedline.sources.batch_transforms import refuse_if_lost
from feedline.sources.images.decoding import MAX_PIXELS
from feedline.sources.images.pipeline import Shape
from feedline.sources.images.samples import Samples
from feedline.sources.images.source import PictureSource
from feedline.sources.listing import some_of
from feedline.sources.source import Transform


def _is_litter(folder: str) -> bool:
    # macOS puts the "._" companions of a zip archive's files in the second.
    return folder.startswith(".") or folder == "__MACOSX"


def _raise(error: OSError) -> None:
    raise error


def _files_under(top: str, extensions: tuple[str, ...]) -> list[str]:
    """In torchvision's order: by the path of the folder, then by name."""
    folders = []
    for folder, subfolders, names in os.walk(top, onerror=_raise, followlinks=True):
        subfolders[:] = [name for name in subfolders if not _is_litter(name)]
        folders.append((folder, names))
    paths = []
    for folder, names in sorted(folders):
        prefix = os.path.join(folder, "")
        paths += [
            prefix + name
            for name in sorted(names)
            if name.lower().endswith(extensions) and name[0] != "."
        ]
    return paths


class ImageFolder(PictureSource, datasets.ImageFolder):  # type: ignore[misc]
    """torchvision's `ImageFolder`, which runs the stock transforms that it knows as one step.

    Args:
        root, transform, target_transform, is_valid_file, allow_empty: As in torchvision.
        loader: As in torchvision. With one of your own, nothing is fused or checked.
        batch_transform: Gets each collated `[pictures, targets]`. It needs Feedline's loader.
        cache: Keep decoded pictures in shared memory: True for a share of the free memory,
            or a size such as "8GB".
        max_pixels: A larger picture is an error, and is not decoded.
        exif_transpose: Turn pictures upright, as their EXIF orientation says.
    """

    samples: Sequence[tuple[str, Any]]
    offers_scaled = True

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        batch_transform: Transform | None = None,
        cache: bool | int | str = False,
        max_pixels: int = MAX_PIXELS,
        exif_transpose: bool = False,
    ) -> None:
        if loader is not default_loader and (cache or exif_transpose or max_pixels != MAX_PIXELS):
            raise ValueError(
                "cache, max_pixels and exif_transpose belong to the built-in decoder, "
                "so they cannot be combined with loader"
            )
        datasets.ImageFolder.__init__(
            self, root, transform, target_transform, loader, is_valid_file, allow_empty
        )
        self.samples = self.imgs = Samples(self.samples)
        self._set_transforms(transform, batch_transform)
        self._prepare(Shape(), [False], cache, max_pixels, exif_transpose)

    def find_classes(self, directory: str | os.PathLike[str]) -> tuple[list[str], dict[str, int]]:
        with os.scandir(directory) as entries:
            classes = sorted(e.name for e in entries if e.is_dir() and not _is_litter(e.name))
        if not classes:
            raise FileNotFoundError(
                f"{os.fspath(directory)!r} has no class folders; "
                "feedline.ImageDataset reads a folder of pictures without labels"
            )
        return classes, {name: number for number, name in enumerate(classes)}

    @staticmethod
    def make_dataset(
        directory: str | os.PathLike[str],
        class_to_idx: dict[str, int],
        extensions: str | tuple[str, ...] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> list[tuple[str, int]]:
        suffixes = (extensions,) if isinstance(extensions, str) else tuple(extensions or [""])
        samples = []
        empty = []
        for name in sorted(class_to_idx):
            top = os.path.join(os.path.expanduser(directory), name)
            paths = _files_under(top, suffixes) if os.path.isdir(top) else []
            if is_valid_file is not None:
                paths = list(filter(is_valid_file, paths))
            target = class_to_idx[name]
            samples += [(path, target) for path in paths]
            if not paths:
                empty.append(name)
        if empty and not allow_empty:
            wanted = f" that ends in {', '.join(suffixes)}" if extensions else " that is valid"
            raise FileNotFoundError(
                f"the classes {some_of(empty)} in {os.fspath(directory)!r} have no file{wanted}; "
                "allow_empty=True accepts that"
            )
        return samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if self.batch_transform is not None:
            refuse_if_lost(self)
        if self.loader is not default_loader:
            return datasets.ImageFolder.__getitem__(self, index)  # type: ignore[no-any-return]
        path, target = self.samples[index]
        picture = self._reader().sample([path])
        return picture, target if self.target_transform is None else self.target_transform(target)

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        if self.loader is not default_loader or self.target_transform is not None:
            return None
        samples = [self.samples[index] for index in indices.tolist()]
        if any(type(target) is not int for _, target in samples):
            return None
        pictures = self._reader().batch([[path] for path, _ in samples], context)
        if pictures is None:
            return None
        targets = context.empty((len(samples),), np.int64)
        targets[:] = [target for _, target in samples]
        return [pictures, targets]
