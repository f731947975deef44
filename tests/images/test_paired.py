"""`ImageDataset` pairs files by stem, keeps masks' values, and cuts all fields alike."""

import collections

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedline
from benchmarks.photographs import photograph
from tests.images.support import (
    MEAN,
    STD,
    assert_batch_equals_samples,
    coordinates,
    difference,
    seeded,
    write,
)

Pair = collections.namedtuple("Pair", "left right")
DTYPES = v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True)


def indices(number, shape=(90, 120)):
    return np.random.default_rng(number).choice(np.uint8([0, 1, 20, 255]), shape)


def palette_mask(values):
    mask = Image.fromarray(values)
    mask.putpalette(np.random.default_rng(0).bytes(768))
    return mask


@pytest.fixture
def folders(tmp_path):
    for number in (2, 10, 17):
        write(tmp_path / "images", {f"{number}.jpg": photograph((120, 90), number)})
        write(tmp_path / "masks", {f"{number}.PNG": palette_mask(indices(number))})
    write(tmp_path, {"images/._2.jpg": b"litter"})
    return tmp_path / "images", tmp_path / "masks"


def test_a_sample_has_the_shape_of_the_fields(folders):
    images, masks = folders
    alone = feedline.ImageDataset(images)
    assert [alone.path(n) for n in range(3)] == [f"{images}/{n}.jpg" for n in (2, 10, 17)]
    with Image.open(images / "10.jpg") as expected:
        picture, mask = feedline.ImageDataset(folders)[1]
        assert alone[1].tobytes() == picture.tobytes() == expected.tobytes()
    assert type(mask) is tv_tensors.Mask
    assert np.array_equal(mask, indices(10))
    named = feedline.ImageDataset({"y": masks, "x": str(images)})
    assert list(named[-1]) == ["y", "x"]
    assert np.array_equal(named[-1]["y"], indices(17))
    assert len(list(named)) == 3


def test_missing_files_are_named(folders, tmp_path):
    (folders[1] / "10.PNG").unlink()
    with pytest.raises(ValueError, match=r"no partner for '10\.jpg'"):
        feedline.ImageDataset(folders)
    (tmp_path / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="empty"):
        feedline.ImageDataset(tmp_path / "empty")


def test_masks_are_known_by_name_or_declared(folders, tmp_path):
    images, other = folders[0], folders[1].rename(tmp_path / "gt")
    with pytest.raises(ValueError, match=r"masks=\[1\]"):
        feedline.ImageDataset((images, other))
    with pytest.raises(ValueError, match=r"masks names \['gt'\]"):
        feedline.ImageDataset((images, other), masks=["gt"])
    assert type(feedline.ImageDataset((images, other), masks=[1])[0][1]) is tv_tensors.Mask
    assert type(feedline.ImageDataset((images, other), masks=[])[0][1]) is Image.Image
    assert type(feedline.ImageDataset({"x": images, "labels": other})[0]["x"]) is Image.Image
    voc = other.rename(tmp_path / "SegmentationClass")
    assert type(feedline.ImageDataset((images, voc))[0][1]) is tv_tensors.Mask


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (indices(0), torch.uint8),
        (indices(0) > 1, torch.uint8),
        (indices(0) * np.uint16(257), torch.int32),
        (indices(0, (90, 120, 3)), torch.uint8),
    ],
    ids=["grey", "one bit", "sixteen bits", "colours"],
)
def test_masks_keep_their_values(tmp_path, values, dtype, cache):
    write(tmp_path, {"1.png": Image.fromarray(values)})
    dataset = feedline.ImageDataset(tmp_path, masks=[0], cache=cache)
    for _ in range(3):
        mask = dataset[0]
        assert mask.dtype == dtype
        assert np.array_equal(mask, values if values.ndim == 2 else values.transpose(2, 0, 1))
        mask.zero_()


FILL = {tv_tensors.Mask: 255, "others": 7}
FIXED = {
    "resized": [v2.RandomHorizontalFlip(1), v2.Resize(47), v2.CenterCrop((55, 41)), v2.ToImage()],
    "enlarged": [v2.Resize((333, 177)), v2.RandomVerticalFlip(1), v2.PILToTensor()],
    "padded": [v2.ToImage(), v2.RandomCrop((94, 124), 2, fill=FILL), DTYPES],
    "unfused middle": [v2.Resize(47), v2.RandomRotation((9, 9)), v2.ToImage(), DTYPES],
    "pure": [v2.ToImage(), DTYPES, v2.Normalize(MEAN, STD), v2.ToPureTensor(), v2.CenterCrop(9)],
}


@pytest.mark.parametrize("name", FIXED)
@pytest.mark.parametrize("cache", [False, True])
def test_transforms_give_what_v2_gives(folders, name, cache):
    transform = v2.Compose(FIXED[name])
    dataset = feedline.ImageDataset(folders, transform, cache=cache)
    with Image.open(folders[0] / "2.jpg") as picture:
        expected = transform((picture.convert("RGB"), tv_tensors.Mask(indices(2))))
    for _ in range(2):
        picture, mask = dataset[0]
        assert (type(picture), type(mask)) == tuple(map(type, expected))
        torch.testing.assert_close(mask, expected[1], rtol=0, atol=0)
        atol = 2 / 255 if picture.is_floating_point() else 2
        torch.testing.assert_close(picture, expected[0], rtol=0, atol=atol)


def test_random_transforms_cut_all_fields_alike(tmp_path):
    grid = coordinates(200, 150)
    write(tmp_path, {f"{folder}/1.png": grid for folder in ("left", "right", "masks")})
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(100),
            v2.RandomHorizontalFlip(),
            v2.RandomCrop(64),
            v2.RandomVerticalFlip(),
            v2.ToImage(),
        ]
    )
    fields = [tmp_path / folder for folder in ("left", "right", "masks")]
    dataset = feedline.ImageDataset(fields, transform, masks=[2])
    corners = set()
    for seed in range(20):
        left, right, mask = seeded(dataset, 0, seed)
        assert torch.equal(left, right)
        assert difference(left[:2], mask[:2]) < 1.5
        corners.add(tuple(mask[:, 0, 0].tolist()))
    assert len(corners) == 20


def test_a_random_crop_of_unequal_fields_names_the_files(folders):
    write(folders[1], {"2.PNG": palette_mask(indices(0, (45, 60)))})
    with pytest.raises(ValueError, match=r"2\.jpg.*2\.PNG.*120 x 90 and 60 x 45"):
        feedline.ImageDataset(folders, v2.RandomCrop(9))[0]


@pytest.mark.parametrize("middle", [[], [v2.ColorJitter(0.5)]], ids=["fused", "jittered"])
def test_batches_equal_samples(folders, middle):
    transform = v2.Compose([v2.RandomResizedCrop(32), *middle, v2.ToImage(), DTYPES])
    for fields in (folders[0], folders, dict(zip("xy", folders, strict=True))):
        assert_batch_equals_samples(feedline.ImageDataset(fields, transform), [2, 0, 2])


def test_fields_nest_as_those_of_the_other_datasets(folders):
    images, masks = folders
    transform = v2.Compose([v2.RandomResizedCrop(32), v2.ToImage(), DTYPES])
    fields = {"in": Pair(images, images), "out": (masks,)}
    dataset = feedline.ImageDataset(fields, transform, masks=[("out", 0)])
    assert dataset.path(0)["in"].right == f"{images}/2.jpg"
    assert type(dataset[0]["out"][0]) is tv_tensors.Mask
    assert_batch_equals_samples(dataset, [2, 0])
