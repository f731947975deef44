"""Crops and flips follow torchvision's distributions, and show Pillow's pixels."""

import copy

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image
from scipy import stats
from torchvision import transforms as v1
from torchvision.transforms import v2

import feedline
from benchmarks.photographs import photograph, photographs
from feedline.decoders.pictures import geometry
from feedline.decoders.pictures.conversion import PILLOW
from feedline.decoders.pictures.draws import QuickDraws
from feedline.decoders.pictures.transforms import recognise
from tests.images.support import both, coordinates, difference, seeded, training, write

DRAWS = 2000


def assert_same_distribution(ours, theirs):
    """Rows are draws. Each column is compared, and so is each pair, through its difference."""
    ours, theirs = np.array(ours, float), np.array(theirs, float)
    for first in range(ours.shape[1]):
        assert stats.ks_2samp(ours[:, first], theirs[:, first], method="asymp").pvalue > 1e-4
        for second in range(first):
            gaps = (draws[:, first] - draws[:, second] for draws in (ours, theirs))
            assert stats.ks_2samp(*gaps, method="asymp").pvalue > 1e-4


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((500, 375), {}),
        ((375, 500), {"scale": (0.5, 0.9), "ratio": (0.3, 1.2)}),
        ((900, 100), {}),  # Often falls back on the centre.
        ((6, 7), {}),
    ],
)
def test_resized_crops_are_distributed_as_torchvisions(size, options):
    transform = v1.RandomResizedCrop(8, **options)
    step = recognise(transform, PILLOW)
    draws = QuickDraws(np.random.default_rng(0).random)
    ours = [step.choose(*size, draws) for _ in range(2 * DRAWS)]
    torch.manual_seed(0)
    image = Image.new("RGB", size)
    theirs = [transform.get_params(image, transform.scale, transform.ratio) for _ in ours]
    assert_same_distribution(ours, np.array(theirs)[:, [1, 0, 3, 2]])


@pytest.mark.parametrize(
    "transforms",
    [
        [v1.RandomResizedCrop(8), v1.RandomHorizontalFlip(), v1.RandomVerticalFlip(0.2)],
        [v2.RandomHorizontalFlip(0.7), v2.RandomCrop((9, 10))],
        [v1.RandomCrop(12, padding=(1, 3), fill=20)],
        [v2.RandomCrop((15, 16), padding=(1, 0, 0, 2), pad_if_needed=True, fill=20)],
    ],
    ids=["resized", "cropped", "padded", "too small"],
)
def test_samples_are_distributed_as_torchvisions(tmp_path, transforms):
    def landmarks(image):
        pixels = np.asarray(image)
        return [*pixels[0, 0, :2], *pixels[-1, -1, :2], *pixels[3, 3, :2]]

    write(tmp_path, {"a/1.png": coordinates(12, 11)})
    torch.manual_seed(0)
    draws = [
        [landmarks(dataset[0][0]) for _ in range(DRAWS)]
        for dataset in both(tmp_path, v1.Compose(transforms))
    ]
    assert_same_distribution(*draws)


def test_crops_follow_the_seed(tmp_path):
    dataset = feedline.ImageFolder(write(tmp_path, {"a/1.jpg": photograph((500, 375))}), training())
    assert torch.equal(seeded(dataset, 0, 1)[0], seeded(dataset, 0, 1)[0])
    assert not torch.equal(seeded(dataset, 0, 1)[0], seeded(dataset, 0, 2)[0])
    assert not torch.equal(dataset[0][0], dataset[0][0])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    files = {f"a/{name}.jpg": image for name, image in photographs().items()}
    return write(tmp_path_factory.mktemp("photos"), files)


# The small outputs take these photographs through every reduced scale of the decoder.
@pytest.mark.parametrize("size", [224, 100, 56, 32, 16])
@pytest.mark.parametrize("cache", [False, True])
def test_pixels_stay_within_two_levels_of_pillows(photos, monkeypatch, size, cache):
    crops = []
    choose = geometry.RandomResizedCrop.choose
    monkeypatch.setattr(
        geometry.RandomResizedCrop, "choose", lambda *a: crops.append(choose(*a)) or crops[-1]
    )
    ours, theirs = both(photos, cache=cache)
    ours.transform = v1.RandomResizedCrop(size)
    for index, (whole, _) in enumerate(theirs):
        for seed in range(30):
            picture = seeded(ours, index, seed)[0]
            left, top, width, height = crops[-1]
            expected = v1.functional.resized_crop(whole, top, left, height, width, (size, size))
            assert difference(picture, expected) < 2


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("progressive", [False, True])
def test_stopping_below_the_crop_changes_no_pixel(tmp_path, monkeypatch, subsampling, progressive):
    (tmp_path / "a").mkdir()
    options = {"subsampling": subsampling, "progressive": progressive, "quality": 95}
    photograph((333, 411), seed=2).save(tmp_path / "a/1.jpg", **options)
    known = feedline.ImageFolder(tmp_path, v1.CenterCrop(9))
    known[0]
    decoded, decode = [], simplejpeg.decode_jpeg
    with monkeypatch.context() as patch:
        patch.setattr(
            simplejpeg, "decode_jpeg", lambda *a, **k: decoded.append(decode(*a, **k)) or decoded[0]
        )
        known[0]
    assert len(decoded[0]) < 250
    for seed in range(60):
        mode = [v1.InterpolationMode.BILINEAR, v1.InterpolationMode.LANCZOS][seed % 2]
        resized = v1.RandomResizedCrop([8, 30, 60, 300][seed // 2 % 4], interpolation=mode)
        known.transform = v1.RandomCrop(50) if seed % 3 == 0 else resized
        fresh = copy.deepcopy(known)  # A deep copy has checked no file yet.
        assert seeded(known, 0, seed)[0].tobytes() == seeded(fresh, 0, seed)[0].tobytes()
