"""Train one network twice on scikit-learn's digits: with torch's loader, then with Feedline's."""

import time

import torch
from sklearn.datasets import load_digits
from torch import nn

import feedline

EPOCHS = 15


class NoisyDigits(torch.utils.data.Dataset):
    def __init__(self):
        pixels, self.labels = load_digits(return_X_y=True)
        self.pixels = torch.tensor(pixels / 16, dtype=torch.float32)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.pixels[index] + 0.05 * torch.randn(64), self.labels[index]


def train(loader_class, dataset):
    torch.manual_seed(0)
    loader = loader_class(dataset, batch_size=16, shuffle=True, num_workers=2)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    start = time.perf_counter()
    for _ in range(EPOCHS):
        for pixels, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(pixels), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses, time.perf_counter() - start


def main():
    torch.set_num_threads(1)
    dataset = NoisyDigits()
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
