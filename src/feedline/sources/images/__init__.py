"""Folders of pictures, with torchvision's transforms.

`pipeline` splits a transform into the steps that the decoder fuses and those that run unchanged,
and `source` runs them for both datasets.
"""

from feedline.sources.extras import importing_extra

with importing_extra("images"):
    from feedline.sources.images.folder import ImageFolder
    from feedline.sources.images.paired import ImageDataset

__all__ = ["ImageDataset", "ImageFolder"]
