"""Train a ResNet-18 on a folder of pictures with a subfolder for each class.

    python examples/train_images.py path/to/pictures --epochs 10

Without a folder, it draws a small one of discs and squares and learns to tell them apart.
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
import torchvision
from PIL import Image, ImageDraw
from torch.utils.data import Subset
from torchvision.transforms import v2

import feedline

TO_FLOATS = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]


def draw_shapes(root, count=160):
    for number in range(count):
        shape = ("ellipse", "rectangle")[number % 2]
        picture = Image.new("RGB", (160, 120), tuple(random.choices(range(100), k=3)))
        left, top = random.randint(35, 55), random.randint(15, 35)
        colour = tuple(random.choices(range(150, 256), k=3))
        getattr(ImageDraw.Draw(picture), shape)((left, top, left + 70, top + 70), colour)
        (root / shape).mkdir(exist_ok=True)
        picture.save(root / shape / f"{number}.jpg")


def train(root, epochs, size, batch_size, cache):
    augment = v2.Compose(
        [v2.RandomResizedCrop(size, (0.5, 1)), v2.RandomHorizontalFlip(), *TO_FLOATS]
    )
    evaluate = v2.Compose([v2.Resize(size * 8 // 7), v2.CenterCrop(size), *TO_FLOATS])
    pictures = feedline.ImageFolder(root, augment, cache=cache)

    order = torch.randperm(len(pictures)).tolist()
    held_out = len(order) // 5
    training = Subset(pictures, order[held_out:])
    validation = Subset(pictures.with_transform(evaluate), order[:held_out])
    train_loader = feedline.DataLoader(
        training, batch_size, shuffle=True, drop_last=True, num_workers="auto"
    )
    validation_loader = feedline.DataLoader(validation, batch_size, num_workers="auto")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torchvision.models.resnet18(num_classes=len(pictures.classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for epoch in range(epochs):
        model.train()
        for images, labels in train_loader:
            loss = torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        model.eval()
        correct = 0
        with torch.inference_mode():
            for images, labels in validation_loader:
                correct += (model(images.to(device)).argmax(1).cpu() == labels).sum().item()
        print(f"epoch {epoch}: validation accuracy {correct / held_out:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--size", type=int, help="pixels a side: 224, or 32 for the drawn shapes")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--cache", action="store_true", help="decode each picture only once")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)
    size = arguments.size or (224 if arguments.root else 32)
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.root or Path(scratch)
        if arguments.root is None:
            draw_shapes(root)
        train(root, arguments.epochs, size, arguments.batch_size, arguments.cache)


if __name__ == "__main__":
    main()
