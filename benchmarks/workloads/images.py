"""Folders of photographs, against NVIDIA DALI's CPU pipeline and torchvision's two usual ones."""

import functools
import importlib.util
import time

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedline
from benchmarks.contenders import CORES, feedline_loaders, torch_loaders
from benchmarks.harness import Race, Target, generated, throughput
from benchmarks.photographs import image_folder, photograph

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

# What comes before the conversion to floats, from torchvision's v1 or v2 module.
RECIPES = {
    "training": lambda t: [t.RandomResizedCrop(224), t.RandomHorizontalFlip()],
    "evaluation": lambda t: [t.Resize(256), t.CenterCrop(224)],
    "randaugment": lambda t: [t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.RandAugment()],
    "tiny": lambda t: [t.RandomCrop(32, padding=4), t.RandomHorizontalFlip()],
}


def pillow_transform(recipe):
    return v1.Compose([*RECIPES[recipe](v1), v1.ToTensor(), v1.Normalize(MEAN, STD)])


def tensor_transform(recipe):
    tail = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return v2.Compose([*RECIPES[recipe](v2), *tail])


def _dali_graph(root, recipe):
    from nvidia.dali import fn, types

    files, labels = fn.readers.file(file_root=str(root), shuffle_after_epoch=True)
    resize = functools.partial(fn.resize, interp_type=types.INTERP_LINEAR, antialias=True)
    finish = {"mirror": fn.random.coin_flip()}
    if recipe == "evaluation":
        pictures = resize(fn.decoders.image(files), resize_shorter=256)
        finish = {"crop": (224, 224)}
    elif recipe == "tiny":
        padded = fn.crop(fn.decoders.image(files), crop=(40, 40), out_of_bounds_policy="pad")
        places = {f"crop_pos_{axis}": fn.random.uniform(range=(0, 1)) for axis in "xy"}
        pictures, finish = padded, {"crop": (32, 32), **places, **finish}
    else:
        crops = fn.decoders.image_random_crop(
            files, random_area=(0.08, 1), random_aspect_ratio=(3 / 4, 4 / 3)
        )
        pictures = resize(crops, size=(224, 224))
    if recipe == "randaugment":
        from nvidia.dali.auto_aug.rand_augment import rand_augment

        pictures = rand_augment(pictures, n=2, m=9, shape=(224, 224), fill_value=0)
    scaled = {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD]}
    return fn.crop_mirror_normalize(pictures, dtype=types.FLOAT, **scaled, **finish), labels


class Dali:
    """DALI on the CPU alone. Its batches become tensors without a copy.

    It stops at the end of an epoch, as the others do, so that it does no work while they are timed.
    """

    QUEUE_DEPTH = 2

    def __init__(self, root, recipe, count, batch_size):
        from nvidia.dali import pipeline_def

        self.batches = count // batch_size
        self.pipeline = pipeline_def(_dali_graph, enable_conditionals=recipe == "randaugment")(
            root,
            recipe,
            batch_size=batch_size,
            num_threads=CORES,
            device_id=None,
            prefetch_queue_depth=self.QUEUE_DEPTH,
        )
        self.started = False

    def __iter__(self):
        for _ in range(self.QUEUE_DEPTH if self.started else 1):  # The first call fills the queue.
            self.pipeline.schedule_run()
        self.started = True
        for number in range(self.batches):
            outputs = self.pipeline.outputs()
            if number + self.QUEUE_DEPTH < self.batches:
                self.pipeline.schedule_run()
            yield [torch.from_dlpack(output.as_tensor()) for output in outputs]


def averages(loader):
    """Evidence that random crops leave alone: the shape, the labels, and roughly the colours."""
    colours, labels = [], []
    for pictures, targets in loader:
        colours.append(pictures.mean((2, 3)))
        labels.append(targets.flatten().long())
    return [list(pictures.shape), torch.cat(labels).bincount(), torch.cat(colours).mean(0)]


def peers(root, recipe, count, batch_size):
    """torch's loader has a worker for each core; with none, it is slower on all of these."""
    decode = functools.partial(torchvision.io.decode_image, mode="RGB")
    datasets = {
        "pillow": torchvision.datasets.ImageFolder(root, pillow_transform(recipe)),
        "v2": torchvision.datasets.ImageFolder(root, tensor_transform(recipe), loader=decode),
    }
    found = {
        f"{name}, {loader_name}": build
        for name, dataset in datasets.items()
        for loader_name, build in torch_loaders(dataset, batch_size, workers=[CORES]).items()
    }
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        found["dali"] = functools.partial(Dali, root, recipe, count, batch_size)
    else:
        print("DALI is not installed, so it does not take part")
    return found


def race(size, count, batch_size, recipe="training", suffix="jpg", ratio=1, cached_ratio=None):
    root = image_folder(size, count, suffix)
    contenders = peers(root, recipe, count, batch_size)
    targets = []
    for cache in [False, True] if cached_ratio else [False]:
        # The check that comes before the timing is a cache's first epoch.
        dataset = feedline.ImageFolder(root, pillow_transform(recipe), cache=cache)
        for persistent in (False, True):
            label = "feedline" + " cached" * cache + " persistent" * persistent
            contenders |= feedline_loaders(
                dataset, batch_size, [CORES], label, persistent_workers=persistent
            )
            targets.append(Target(f"{label} {CORES}", cached_ratio if cache else ratio))
    tolerance = {"rtol": 0, "atol": 0.25}
    return Race(contenders, targets, throughput(count), averages, "pictures/s", tolerance=tolerance)


class Segmentation(torch.utils.data.Dataset):
    """The usual hand-written dataset of pictures and masks."""

    def __init__(self, root, count, transform):
        self.root, self.count, self.transform = root, count, transform

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        picture = torchvision.io.decode_image(self.root / f"images/{index}.jpg", mode="RGB")
        with Image.open(self.root / f"masks/{index}.png") as mask:
            return self.transform((picture, tv_tensors.Mask(np.array(mask))))


def masks(count=1024, batch_size=32):
    def generate(root):
        (root / "images").mkdir()
        (root / "masks").mkdir()
        for number in range(count):
            picture = photograph((500, 375), number)
            picture.save(root / f"images/{number}.jpg", quality=90)
            regions = picture.reduce(20).quantize(21).resize(picture.size)
            regions.save(root / f"masks/{number}.png")

    def evidence(loader):
        batches = list(loader)
        return [torch.cat(field).float().mean() for field in zip(*batches, strict=True)]

    root = generated(f"images-masks-{count}", generate)
    transform = v2.Compose([v2.ToImage(), tensor_transform("training")])
    dataset = feedline.ImageDataset((root / "images", root / "masks"), transform)
    contenders = torch_loaders(Segmentation(root, count, transform), batch_size, [CORES])
    contenders |= feedline_loaders(dataset, batch_size, [CORES])
    targets, tolerance = [Target(f"feedline {CORES}", 1)], {"rtol": 0, "atol": 0.25}
    return Race(contenders, targets, throughput(count), evidence, "pairs/s", tolerance=tolerance)


def unrecognised(size, count):
    """The same opaque transform, read by index, so that only the datasets differ."""
    root = image_folder(size, count)

    def corner(image):
        return image.getpixel((0, 0))

    return Race(
        {
            "torchvision": lambda: torchvision.datasets.ImageFolder(root, corner),
            "feedline": lambda: feedline.ImageFolder(root, corner),
        },
        [Target("feedline", 1)],
        throughput(count),
        list,
        "pictures/s",
        reuse=False,
    )


def listing(classes=200, files=1000):
    def generate(root):
        for label in range(classes):
            (root / f"n{label:08}").mkdir()
            for number in range(files):
                (root / f"n{label:08}" / f"n{label:08}_{number}.JPEG").touch()

    root = generated(f"images-listing-{classes}x{files}", generate)

    def measure(kind):
        start = time.perf_counter()
        return len(kind(root)) / (time.perf_counter() - start)

    return Race(
        {
            "torchvision": lambda: torchvision.datasets.ImageFolder,
            "feedline": lambda: feedline.ImageFolder,
        },
        [Target("feedline", 1)],
        measure,
        lambda kind: hash(tuple(kind(root).samples)) % 10**9,
        "files/s",
    )


WORKLOADS = {
    "medium": lambda: race((500, 375), 6144, 64, ratio=2, cached_ratio=4),
    "large": lambda: race((4000, 3000), 192, 8, ratio=2, cached_ratio=4),
    "evaluation": lambda: race((500, 375), 1024, 64, "evaluation"),
    "randaugment": lambda: race((500, 375), 1024, 64, "randaugment"),
    "png": lambda: race((500, 375), 512, 32, suffix="png"),
    "tiny": lambda: race((32, 32), 50_000 // 128 * 128, 128, "tiny", suffix="png", ratio=2),
    "masks": masks,
    "unrecognised": lambda: unrecognised((500, 375), 1024),
    "unrecognised_tiny": lambda: unrecognised((32, 32), 8192),
    "listing": listing,
}
