"""torchvision's datasets of arrays, without a download. Their speed depends on no pixel."""

import numpy as np
import torch
from torchvision import datasets

GREY = ["MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST", "USPS"]
COLOUR = ["CIFAR10", "CIFAR100", "SVHN", "STL10"]


def stock(name, transform, count=13, size=(10, 12), target_transform=None):
    """The dataset, with noise in the attributes where its constructor would put the files' data."""
    dataset = object.__new__(getattr(datasets, name))
    datasets.VisionDataset.__init__(dataset, "", None, transform, target_transform)
    generator = np.random.default_rng(count)
    pixels = generator.integers(0, 256, (count, *size, 3), np.uint8)
    labels = generator.integers(0, 10, count)
    if name == "USPS":
        dataset.data, dataset.targets = pixels[..., 0].copy(), labels.tolist()
    elif name in GREY:
        dataset.data, dataset.targets = torch.tensor(pixels[..., 0]), torch.tensor(labels)
    elif name.startswith("CIFAR"):  # Its files hold planes, of which it keeps a transposed view.
        planes = pixels.transpose(0, 3, 1, 2).copy()
        dataset.data, dataset.targets = planes.transpose(0, 2, 3, 1), labels.tolist()
    else:
        dataset.data = pixels.transpose(0, 3, 1, 2)
        dataset.labels = labels.astype(np.uint8 if name == "STL10" else np.int64)
    if name == "QMNIST":
        dataset.compat, dataset.targets = True, dataset.targets[:, None] + torch.arange(8)
    return dataset
