"""Train one network twice on torchvision's `MNIST`: with torch's loader, then with Feedline's.

To need no download, the dataset's files are written from the digits that scikit-learn ships.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torchvision import datasets, transforms

import feedline

EPOCHS = 15


def write_as_mnist(root):
    """An IDX file has the number of axes, their sizes, and then the bytes."""
    digits = load_digits()
    (folder := Path(root, "MNIST", "raw")).mkdir(parents=True)
    for name, values in ("images-idx3", 15 * digits.images), ("labels-idx1", digits.target):
        header = np.array([0x800 + values.ndim, *values.shape], ">i4").tobytes()
        for split in "train", "t10k":
            (folder / f"{split}-{name}-ubyte").write_bytes(header + values.astype("u1").tobytes())


def train(loader_class, dataset):
    torch.manual_seed(0)
    loader = loader_class(dataset, batch_size=64, shuffle=True)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 4 * 4, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = []
    start = time.perf_counter()
    for _ in range(EPOCHS):
        for pictures, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(pictures), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses, time.perf_counter() - start


def main():
    torch.set_num_threads(1)
    augment = transforms.Compose(
        [
            transforms.RandomCrop(8, padding=1),
            transforms.ToTensor(),
            transforms.Normalize([0.29], [0.35]),
        ]
    )
    with tempfile.TemporaryDirectory() as root:
        write_as_mnist(root)
        dataset = datasets.MNIST(root, transform=augment)
    theirs, their_time = train(torch.utils.data.DataLoader, dataset)
    ours, our_time = train(feedline.DataLoader, dataset)
    print(f"{'step':>6}{'torch':>14}{'feedline':>14}")
    for step in range(0, len(ours), len(ours) // 5):
        print(f"{step:>6}{theirs[step]:>14.9f}{ours[step]:>14.9f}")
    print(f"{'time':>6}{their_time:>12.2f} s{our_time:>12.2f} s")
    if ours != theirs:
        raise SystemExit("The losses differ.")
    print(f"All {len(ours)} losses are identical.")


if __name__ == "__main__":
    main()
