"""Pictures, folders and comparisons that the tests of pictures share."""

import io

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

import feedline
from benchmarks.photographs import photograph

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write(root, files):
    """Saves each picture, or bytes, under its relative path."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            content.save(path, quality=90)
    return root


def folder_of(root, count=6, size=(160, 120), suffix="jpg"):
    return write(root, {f"{'ab'[n % 2]}/{n}.{suffix}": photograph(size, n) for n in range(count)})


def both(root, transform=None, **options):
    """Our dataset and torchvision's."""
    return (
        feedline.ImageFolder(root, transform, **options),
        torchvision.datasets.ImageFolder(root, transform),
    )


def coordinates(width, height):
    """A picture whose red is each pixel's column, and whose green is its row."""
    rows, columns = np.indices((height, width), np.uint8)
    return Image.fromarray(np.stack([columns, rows, rows ^ columns], axis=-1))


def difference(first, second):
    """The mean difference of two Pillow images or uint8 tensors, in 255ths."""
    first, second = (torch.tensor(np.asarray(x), dtype=torch.float32) for x in (first, second))
    assert first.shape == second.shape
    return (first - second).abs().mean().item()


def training(size=64):
    return v2.Compose(
        [
            v2.RandomResizedCrop(size),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )


def seeded(dataset, index, seed):
    torch.manual_seed(seed)
    return dataset[index]


def assert_batch_equals_samples(dataset, indices):
    """`read_batch` takes the batch, and gives what collating `__getitem__` gives."""
    torch.manual_seed(5)
    expected = torch.utils.data.default_collate([dataset[index] for index in indices])
    torch.manual_seed(5)
    batch = dataset.read_batch(np.array(indices), feedline.BatchContext())
    assert batch is not None
    batch = torch.utils.data.default_convert(batch)
    assert type(batch) is type(expected)
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)
