"""Folders of pictures, with torchvision's transforms.

    file -> Picture -> View -> Conversion -> other transforms -> Conversion -> the batch's row
            (header)   (crops, resizes and flips, chosen before anything is decoded)

`pipeline` turns a transform into those steps, and `source` runs them for both datasets.
"""

from feedline.sources.extras import importing_extra

with importing_extra("images"):
    from feedline.sources.images.folder import ImageFolder
    from feedline.sources.images.paired import ImageDataset

__all__ = ["ImageDataset", "ImageFolder"]
