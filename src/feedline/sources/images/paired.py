"""`ImageDataset`: one folder of pictures, or several whose files are paired by name."""

from collections.abc import Collection
from typing import Any

from torchvision.datasets.folder import IMG_EXTENSIONS

from feedline.decoders.pictures.decoding import MAX_PIXELS, PictureDecoder
from feedline.protocol import BatchContext, Indices
from feedline.sources.batch_transforms import refuse_if_lost
from feedline.sources.columns.paired import paired_paths, path_in
from feedline.sources.images.mask_fields import find_masks
from feedline.sources.images.source import PictureReader, PictureSource
from feedline.sources.layout import split_fields
from feedline.sources.source import Transform
from feedline.storage import LocalStorage

# GIF holds palette indices, so some data sets keep their masks in it.
_SUFFIXES = (*IMG_EXTENSIONS, ".gif")


class ImageDataset(PictureSource):
    """Pictures without labels, or with masks or other pictures of the same file stem.

    Args:
        fields: A folder, or a tuple or a dict of folders. A sample has the same shape.
        transform: Gets one whole sample, with pictures as Pillow images and masks as
            `tv_tensors.Mask`, so that torchvision's v2 transforms cut all fields alike.
        masks: The keys or positions of the fields that hold masks. By default, those whose key
            or folder has a word such as "mask" or "labels" in it, if their files agree.
        batch_transform, cache, max_pixels, exif_transpose: As in `ImageFolder`.
    """

    offers_scaled = True

    def __init__(
        self,
        fields: Any,
        transform: Transform | None = None,
        *,
        masks: Collection[Any] | None = None,
        batch_transform: Transform | None = None,
        cache: bool | int | str = False,
        max_pixels: int = MAX_PIXELS,
        exif_transpose: bool = False,
    ) -> None:
        super().__init__(transform, batch_transform)
        storage, decoder = LocalStorage(), PictureDecoder(max_pixels, exif_transpose)
        layout, leaves = split_fields(fields)
        folders = {name: path_in(name, leaf) for name, leaf in leaves.items()}
        self._columns = list(paired_paths(storage, folders, _SUFFIXES, recursive=True).values())
        # A nested field's key is the tuple of keys that lead to it.
        keys = [path[0] if len(path) == 1 else path or 0 for path in layout.paths]
        if masks is None and len(keys) > 1:
            is_mask = find_masks(keys, self._columns, storage, decoder)
        else:
            masks = [masks] if isinstance(masks, (str, int)) else masks or []
            if unknown := [key for key in masks if key not in keys]:
                raise ValueError(f"masks names {unknown}, but the fields are {keys}")
            is_mask = [key in masks for key in keys]
        self._pictures = PictureReader(layout, is_mask, storage, decoder, cache, len(self))

    def _files_of(self, index: int) -> list[str]:
        return [column.row(index) for column in self._columns]

    def path(self, index: int) -> Any:
        """The file of a sample, or its files in the shape of `fields`."""
        return self._pictures.layout.builder(False)(self._files_of(index))

    def __len__(self) -> int:
        return self._columns[0].length

    def __getitem__(self, index: int) -> Any:
        if self.batch_transform is not None:
            refuse_if_lost(self)
        return self._pictures.sample(self.transform, self._files_of(index))

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        paths = list(map(self._files_of, indices.tolist()))
        return self._pictures.batch(self.transform, paths, context)
