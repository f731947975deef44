"""How far `ImageFolder`'s pixels are from Pillow's, and whether a pretrained model notices.

Run `python -m benchmarks.image_fidelity`. It needs timm, and downloads ResNet-18 (47 MB).
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import timm
import torch
import torchvision
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional

import feedline
from benchmarks.photographs import photograph, photographs
from benchmarks.workloads.images import MEAN, STD
from feedline.decoders.pictures.geometry import RandomResizedCrop

SIZE = 224
CROPS_PER_SET = 140
MOST_DIFFERENCE = 2
LEAST_AGREEMENT = 0.9

SETS = {
    "photographs, about 500 wide": lambda: photographs().values(),
    "the same, enlarged 4 times": lambda: [
        image.resize((4 * image.width, 4 * image.height), Image.Resampling.LANCZOS)
        for image in photographs().values()
    ],
    "mosaics, 4000 x 3000": lambda: [photograph((4000, 3000), seed) for seed in range(2)],
}


def pairs(root, cache):
    """Our random crops, and Pillow's pixels for the same crops, as two batches."""
    crops = []
    choose = RandomResizedCrop.choose

    def recording(*arguments):
        crops.append(choose(*arguments))
        return crops[-1]

    transform = transforms.Compose([transforms.RandomResizedCrop(SIZE), transforms.PILToTensor()])
    dataset = feedline.ImageFolder(root, transform, cache=cache)
    ours, theirs = [], []
    with mock.patch.object(RandomResizedCrop, "choose", recording):
        for index, (whole, _) in enumerate(torchvision.datasets.ImageFolder(root)):
            for _ in range(CROPS_PER_SET // len(dataset)):
                ours.append(dataset[index][0])
                left, top, width, height = crops[-1]
                cut = functional.resized_crop(whole, top, left, height, width, (SIZE, SIZE))
                theirs.append(functional.pil_to_tensor(cut))
    return torch.stack(ours).float(), torch.stack(theirs).float()


@torch.inference_mode()
def main():
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    print(
        "| Pictures | Cache | Mean difference | Worst crop | Same top class | In Pillow's top 5 |"
    )
    passed = True
    for name, make in SETS.items():
        with tempfile.TemporaryDirectory() as root:
            (Path(root) / "all").mkdir()
            for number, image in enumerate(make()):
                image.save(Path(root) / "all" / f"{number}.jpg", quality=90)
            for cache in (False, True):
                batches = pairs(root, cache)
                gaps = (batches[0] - batches[1]).abs().mean((1, 2, 3))
                ours, theirs = (model(functional.normalize(b / 255, MEAN, STD)) for b in batches)
                hits = theirs.topk(5).indices == ours.argmax(1, keepdim=True)
                same, near = hits[:, 0].float().mean(), hits.any(1).float().mean()
                print(
                    f"| {name} | {'yes' if cache else 'no'} | {gaps.mean():.2f} | {gaps.max():.2f} "
                    f"| {same:.1%} | {near:.1%} |"
                )
                passed &= bool(gaps.max() < MOST_DIFFERENCE and same >= LEAST_AGREEMENT)
    sys.exit(0 if passed else "the pixels or the predictions differ too much")


if __name__ == "__main__":
    main()
