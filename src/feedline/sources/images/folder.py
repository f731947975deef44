"""`ImageFolder`: a subfolder of pictures for each class."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torchvision import datasets
from torchvision.datasets.folder import default_loader

from feedline.decoders.pictures.decoding import MAX_PIXELS, PictureDecoder
from feedline.decoders.pictures.transforms import TARGET_TRANSFORM
from feedline.protocol import BatchContext, Indices
from feedline.sources.batch_transforms import refuse_if_lost
from feedline.sources.images.samples import Samples
from feedline.sources.images.source import PictureReader, PictureSource
from feedline.sources.layout import Layout
from feedline.sources.source import Transform
from feedline.storage import LocalStorage, listing


def _files_under(top: str, extensions: tuple[str, ...]) -> list[str]:
    """In torchvision's order: by the path of the folder, then by name."""
    storage, paths = LocalStorage(), []
    if (stat := listing.find(storage, top)) and stat.is_folder:
        for under, names in sorted(listing.walk(storage, top)):
            prefix = os.path.join(top, under, "")
            paths += [prefix + name for name in sorted(names) if name.lower().endswith(extensions)]
    return paths


def _follower(name: str) -> Any:
    """An attribute that torchvision derives from `samples` once, and that we keep in step."""

    def get(folder: "ImageFolder") -> Any:
        return folder._assigned[name][0] if name in folder._assigned else folder._following(name)

    def assign(folder: "ImageFolder", value: Any) -> None:
        ours, agrees = folder._following(name), False
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # It may be anything.
            items = value.tolist() if hasattr(value, "tolist") else value
            agrees = value is ours or list(items) == list(ours)
        folder._assigned = folder._assigned | {name: (value, agrees)}

    return property(get, assign)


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

    offers_scaled = True
    imgs, targets = _follower("imgs"), _follower("targets")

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
        self.samples = Samples(self.samples)
        self._set_transforms(transform, batch_transform)
        storage, decoder = LocalStorage(), PictureDecoder(max_pixels, exif_transpose)
        self._pictures = PictureReader(Layout(root), [False], storage, decoder, cache, len(self))

    @property
    def samples(self) -> Sequence[tuple[str, Any]]:
        """Each sample's path and target. `imgs` and `targets` follow a list that you assign."""
        return self._listed_samples

    @samples.setter
    def samples(self, samples: Sequence[tuple[str, Any]]) -> None:
        self._listed_samples = samples
        self._listed_targets: list[Any] = []
        #: What has been assigned to `imgs` and `targets` since, and whether it agrees.
        self._assigned: dict[str, tuple[Any, bool]] = {}

    def _following(self, name: str) -> Any:
        if name == "imgs":
            return self.samples
        if len(self._listed_targets) != len(self.samples):
            self._listed_targets = [sample[1] for sample in self.samples]
        return self._listed_targets

    def _refuse_ignored_assignments(self) -> None:
        # Scripts assign `samples` before the others or after them, so only a read can object.
        for name, (_, agrees) in self._assigned.items():
            if not agrees and type(self).__getitem__ is ImageFolder.__getitem__:
                raise ValueError(
                    f"the {name} that were assigned differ from `samples`, which are what is read. "
                    "Assign the (path, target) pairs to `samples`."
                )

    def find_classes(self, directory: str | os.PathLike[str]) -> tuple[list[str], dict[str, int]]:
        classes = sorted(listing.list_visible(LocalStorage(), os.fspath(directory))[1])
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
            paths = _files_under(top, suffixes)
            if is_valid_file is not None:
                paths = list(filter(is_valid_file, paths))
            target = class_to_idx[name]
            samples += [(path, target) for path in paths]
            if not paths:
                empty.append(name)
        if empty and not allow_empty:
            wanted = f" that ends in {', '.join(suffixes)}" if extensions else " that is valid"
            raise FileNotFoundError(
                f"the classes {listing.some_of(empty)} in {os.fspath(directory)!r} have no "
                f"file{wanted}; allow_empty=True accepts that"
            )
        return samples

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def obstacles(self) -> list[str]:
        if self.loader is not default_loader:
            return ["the ImageFolder has a loader of its own"]
        return super().obstacles + (self.target_transform is not None) * [TARGET_TRANSFORM]

    def _files_of(self, index: int) -> list[str]:
        return [self.samples[index][0]]

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        self._refuse_ignored_assignments()
        if self.batch_transform is not None:
            refuse_if_lost(self)
        if self.loader is not default_loader:
            return datasets.ImageFolder.__getitem__(self, index)  # type: ignore[no-any-return]
        path, target = self.samples[index]
        picture = self._pictures.sample(self.transform, [path])
        return picture, target if self.target_transform is None else self.target_transform(target)

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        self._refuse_ignored_assignments()
        if self.loader is not default_loader or self.target_transform is not None:
            return None
        samples = [self.samples[index] for index in indices.tolist()]
        if any(type(target) is not int for _, target in samples):
            return None
        pictures = self._pictures.batch(self.transform, [[path] for path, _ in samples], context)
        if pictures is None:
            return None
        targets = context.empty((len(samples),), np.int64)
        targets[:] = [target for _, target in samples]
        return [pictures, targets]
