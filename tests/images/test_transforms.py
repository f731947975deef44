"""Fused pipelines give what torchvision gives, and the rest runs unchanged."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

import feedline
from benchmarks.photographs import photograph
from feedline.decoders.pictures import resampling, views
from tests.images.support import (
    MEAN,
    STD,
    assert_batch_equals_samples,
    both,
    difference,
    folder_of,
    seeded,
    training,
    write,
)

FLOAT = v2.ToDtype(torch.float32, scale=True)
NORMALIZE = v2.Normalize(MEAN, STD)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return folder_of(tmp_path_factory.mktemp("pictures"))


def assert_same(ours, theirs, levels):
    """The same type, and values that differ by at most `levels` 255ths of their range."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, Image.Image):
        assert ours.mode == theirs.mode
        ours, theirs = v2.functional.pil_to_tensor(ours), v2.functional.pil_to_tensor(theirs)
    level = max((theirs.max() - theirs.min()).item() / 255, 1 / 255) * 1.3
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5 + levels * level)
    assert difference(ours, theirs) <= 1e-5 + levels * level / 4


FUSED = {
    "v1 evaluation": [v1.Resize(64), v1.CenterCrop(56), v1.ToTensor(), v1.Normalize(MEAN, STD)],
    "v2 evaluation": [v2.Resize(64), v2.CenterCrop(56), v2.ToImage(), FLOAT, NORMALIZE],
    "tensors first": [v2.ToImage(), v2.ToDtype(torch.uint8, True), v2.Resize((50, 70)), FLOAT],
    "floats first": [v1.ToTensor(), v1.Resize((50, 70)), v1.Normalize((0.5,), (0.5,))],
    "bytes": [v1.RandomVerticalFlip(1), v1.PILToTensor()],
    "unscaled": [v2.PILToTensor(), v2.ToDtype(torch.float32), v2.Normalize([127.0], [64.0])],
    "converted": [v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)],
    "pure": [v2.ToImage(), FLOAT, NORMALIZE, NORMALIZE, v2.ToPureTensor()],
    "statistics as arrays": [v1.ToTensor(), v1.Normalize(torch.tensor(MEAN), np.array(STD))],
    "dtype by type": [v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32}, scale=True)],
    "nested": [v1.Compose([v1.ToTensor()]), torch.nn.Sequential(v1.CenterCrop(9))],
    "longest side": [v2.Resize(None, max_size=70), v2.ToImage()],
    "capped": [v1.Resize(60, max_size=70), v1.ToTensor()],
    "bicubic": [v1.Resize(200, InterpolationMode.BICUBIC), v1.CenterCrop(90), v1.ToTensor()],
    "lanczos": [v2.Resize(70, Image.Resampling.LANCZOS.value), v2.PILToTensor()],
    "blurred on purpose": [v1.Resize(45), v1.Resize(120), v1.ToTensor()],
    "cut larger": [v1.RandomHorizontalFlip(1), v1.CenterCrop((131, 175)), v1.ToTensor()],
}


@pytest.mark.parametrize("name", FUSED)
def test_fused_pipelines_match_without_calling_torchvision(root, name, monkeypatch):
    ours, theirs = both(root, v1.Compose(FUSED[name]))
    expected = theirs[1][0]
    assert not ours.obstacles
    monkeypatch.setattr(torch.nn.Module, "__call__", None)
    monkeypatch.setattr(v1.functional, "to_tensor", None)
    # Filters that overshoot are clipped after each pass, and Pillow's come in the other order.
    levels = 8 if name in ("bicubic", "lanczos") else 2 * ("Resize" in repr(FUSED[name]))
    assert_same(ours[1][0], expected, levels)
    assert_batch_equals_samples(ours, [4, 0, 4])


class Inverted(v1.CenterCrop):
    def forward(self, image):
        return v1.functional.invert(image)


UNFUSED = {
    "function": [lambda image: image.rotate(10)],
    "subclass": [Inverted(10), v1.ToTensor()],
    "nearest": [v1.Resize(50, InterpolationMode.NEAREST), v1.ToTensor()],
    "aliased": [v2.ToImage(), v2.Resize(50, antialias=False), FLOAT],
    "grey": [v1.CenterCrop(50), v1.Grayscale(), v1.ToTensor(), v1.Normalize([0.5], [0.5])],
    "grey tensor": [v2.ToImage(), v2.Grayscale(), FLOAT],
    "half": [v2.ToImage(), v2.ToDtype(torch.float16, scale=True), NORMALIZE],
    "padded after normalising": [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.CenterCrop(200)],
    "filled floats": [v1.ToTensor(), v1.RandomCrop((122, 162), padding=1, fill=1)],
    "negative padding": [v1.RandomCrop((118, 158), padding=-1), v1.ToTensor()],
    "v1 on an Image": [v2.ToImage(), v1.CenterCrop(50), FLOAT],
    "jitter": [v1.CenterCrop(50), v1.ColorJitter(0.5, 0.5), v1.ToTensor(), v1.Normalize(MEAN, STD)],
    "augment": [v2.ToImage(), v2.RandAugment(), FLOAT, NORMALIZE, v2.RandomErasing(1)],
    "erased": [v1.ColorJitter(0.5), v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomErasing(1)],
    "dtype of a Pillow image": [FLOAT],
    "five": [v1.FiveCrop(50), v2.PILToTensor(), torch.stack, FLOAT],
}


@pytest.mark.parametrize("name", UNFUSED)
def test_other_transforms_run_unchanged(root, name):
    ours, theirs = both(root, v1.Compose(UNFUSED[name]))
    for seed in range(3):
        assert_same(seeded(ours, 1, seed)[0], seeded(theirs, 1, seed)[0], levels=0)


@pytest.mark.parametrize("name", ["grey", "grey tensor", "jitter", "half", "five"])
def test_batches_equal_samples_after_other_transforms(root, name):
    transforms = [v2.RandomResizedCrop(60), *UNFUSED[name]]
    assert_batch_equals_samples(feedline.ImageFolder(root, v1.Compose(transforms)), [0, 3, 3, 5])


def test_a_batch_of_fused_and_unfused_rows_equals_its_samples(root):
    def sometimes_floats(image):
        return FLOAT(image) if torch.rand(1) < 0.5 else image

    transform = v2.Compose([v2.ToImage(), sometimes_floats, FLOAT])
    assert_batch_equals_samples(feedline.ImageFolder(root, transform), [0, 1, 2, 3, 4, 5] * 2)


@pytest.mark.parametrize(
    "head", [[], [v2.PILToTensor()], [v2.ToImage()], [v2.ToImage(), FLOAT], [v1.ToTensor()]]
)
def test_a_users_transform_gets_torchvisions_type(root, head):
    def describe(image):
        return type(image), getattr(image, "dtype", None), getattr(image, "mode", None) == "RGB"

    ours, theirs = both(root, v2.Compose([v2.RandomResizedCrop(32), *head, describe]))
    assert ours[0] == theirs[0]


@pytest.mark.parametrize(
    "transforms",
    [
        [NORMALIZE],
        [v1.PILToTensor(), v1.Normalize(MEAN, STD)],
        [v1.ToTensor(), v1.ToTensor()],
        [v1.ToTensor(), v1.Normalize(MEAN, [0, 1, 1])],
        [v1.ToTensor(), v1.Normalize([0, 0], [1, 1])],
        [v1.Resize(50, max_size=40)],
        [v1.RandomCrop(500)],
    ],
    ids=repr,
)
def test_mistakes_raise_what_torchvision_raises(root, transforms):
    ours, theirs = both(root, v1.Compose(transforms))
    with pytest.raises((TypeError, ValueError, RuntimeError)) as expected:
        theirs[0]
    with pytest.raises(expected.type):
        ours[0]


def fixed_geometry(draw, size):
    """Stock transforms with no randomness left in them, and whether they resize."""
    transforms = []
    for _ in range(draw.randint(1, 5)):
        module = draw.choice([v1, v2])
        new_size = (draw.randint(45, 130), draw.randint(45, 130))
        left, top, right, bottom = margins = [draw.randrange(9) for _ in range(4)]
        padded = (size[0] + top + bottom, size[1] + left + right)
        mode = draw.choice(["constant", "edge", "reflect", "symmetric"])
        transform, size = draw.choice(
            [
                (module.RandomHorizontalFlip(1), size),
                (module.RandomVerticalFlip(1), size),
                (module.CenterCrop(new_size), new_size),
                (module.Resize(new_size), new_size),
                (module.RandomResizedCrop(new_size, scale=(9, 9), ratio=(0.9, 1.1)), new_size),
                (module.RandomCrop(padded, margins, fill=(9, 99, 199), padding_mode=mode), padded),
            ]
        )
        transforms.append(transform)
    return transforms


@pytest.mark.parametrize("resample", {resampling.resample, resampling.resample_in_pillow})
def test_any_order_of_crops_flips_resizes_and_padding_matches(tmp_path, monkeypatch, resample):
    monkeypatch.setattr(views, "resample", resample)
    ours, theirs = both(write(tmp_path, {"a/1.png": photograph((121, 90), seed=3)}))
    draw = random.Random(0)
    for _ in range(300):
        transforms = fixed_geometry(draw, (90, 121)) + draw.choice([[], [v1.PILToTensor()]])
        ours.transform = theirs.transform = v1.Compose(transforms)
        assert_same(ours[0][0], theirs[0][0], levels=2 * repr(transforms).count("Resize"))


@pytest.mark.parametrize("size", [(1, 1), (1, 700), (700, 1), (65, 3000), (63, 63)])
@pytest.mark.parametrize("cache", [False, True])
def test_extreme_shapes_are_resized(tmp_path, size, cache):
    write(tmp_path, {"a/1.jpg": Image.new("RGB", size, (200, 100, 50))})
    for output in (1, 3, 40):
        dataset = feedline.ImageFolder(tmp_path, v1.RandomResizedCrop(output), cache=cache)
        for seed in range(20):
            flat = Image.new("RGB", (output, output), (200, 100, 50))
            assert difference(seeded(dataset, 0, seed)[0], flat) < 2


@pytest.mark.parametrize("cache", [False, True])
def test_swapped_and_edited_transforms_take_effect(root, cache):
    dataset = feedline.ImageFolder(root, training(16), cache=cache)

    def check():
        fresh = feedline.ImageFolder(root, dataset.transform, cache=cache)
        assert torch.equal(seeded(dataset, 0, 1)[0], seeded(fresh, 0, 1)[0])
        return dataset.read_batch(np.arange(2), feedline.BatchContext())[0]

    assert check().shape == (2, 3, 16, 16)
    dataset.transform = training(24)
    assert check().shape == (2, 3, 24, 24)
    dataset.transform.transforms[0] = v2.Resize((40, 30))
    assert check().shape == (2, 3, 40, 30)
    dataset.transform.transforms[0].size = [90, 80]
    dataset.transform.transforms[-1].mean[1] = 100
    assert check().shape == (2, 3, 90, 80)
    assert check()[:, 1].max() < -100


def test_with_transform_leaves_the_original_alone(root):
    dataset = feedline.ImageFolder(root, training(16))
    assert dataset.with_transform(training(8))[0][0].shape == (3, 8, 8)
    assert dataset[0][0].shape == (3, 16, 16)


def test_unequal_sizes_in_a_batch_name_the_files(tmp_path):
    write(tmp_path, {"a/1.jpg": photograph((40, 30)), "a/2.jpg": photograph((30, 40))})
    dataset = feedline.ImageFolder(tmp_path, v1.ToTensor())
    with pytest.raises(RuntimeError, match=r"1\.jpg.*2\.jpg.*resize or crop"):
        dataset.read_batch(np.arange(2), feedline.BatchContext())


def test_a_random_batch_equals_its_samples(root):
    assert_batch_equals_samples(feedline.ImageFolder(root, training()), [5, 0, 0, 2])


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("odd_one", [None, (30, 24), (200, 100)])
def test_small_pictures_that_are_cut_together_equal_the_samples(tmp_path, odd_one, suffix, cache):
    folder_of(tmp_path, 9, (24, 20), suffix)
    if odd_one:
        write(tmp_path, {"b/odd.png": photograph(odd_one)})
    steps = [v1.RandomVerticalFlip(), v1.RandomCrop(18, (1, 2), fill=9), v2.RandomHorizontalFlip()]
    transform = v1.Compose([*steps, v1.CenterCrop((16, 20)), v1.ToTensor(), v1.Normalize(1, 2)])
    dataset = feedline.ImageFolder(tmp_path, transform, cache=cache)
    for _ in range(2):
        assert_batch_equals_samples(dataset, [*range(len(dataset)), 0])
