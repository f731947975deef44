"""torchvision's own `ImageFolder` gives torch's batches, whatever its files are like."""

import sys

import pytest
import torch
import torchvision
from hypothesis import given, settings
from PIL import Image, ImageFile
from torchvision import transforms as v1

import feedline
from benchmarks.photographs import photograph
from feedline.decoders.pictures import jpeg
from feedline.system import imitations
from tests.engine.support import assert_same, run_epochs
from tests.images.support import encoded, folder_of, training, write
from tests.images.test_untidy_files import DAMAGED, PHOTO, UNTIDY, rotated
from tests.stock.recipes import transforms
from tests.stock.support import assert_matches_torch, assert_seeded_as_without_shortcuts, hidden

ImageFolder = torchvision.datasets.ImageFolder
EVALUATION = v1.Compose([v1.Resize(48), v1.CenterCrop(32), v1.ToTensor()])
CLEAN = {f"a/{number}.{suffix}": PHOTO for number in range(2) for suffix in ("jpg", "png")}


@pytest.fixture(scope="module")
def small_files(tmp_path_factory):
    kinds = [("RGB", "jpg"), ("L", "jpg"), ("RGB", "png"), ("L", "png"), ("P", "bmp")] * 2
    files = {
        f"{'ab'[n % 2]}/{n}.{suffix}": photograph((12, 10), n).convert(mode)
        for n, (mode, suffix) in enumerate(kinds)
    }
    return write(tmp_path_factory.mktemp("small"), files)


@settings(max_examples=100)
@given(transforms())
def test_any_transforms_give_torchs_batches(small_files, transform):
    assert_matches_torch(ImageFolder(small_files, transform))


@pytest.mark.parametrize("transform", [training(), EVALUATION], ids=["training", "evaluation"])
@pytest.mark.parametrize("workers", [0, 2])
def test_photographs_take_the_fast_path_in_both_modes(tmp_path, workers, transform):
    dataset = ImageFolder(folder_of(tmp_path, 12, (333, 251)), transform)
    assert assert_matches_torch(dataset, num_workers=workers) == ("fast", ())
    assert_seeded_as_without_shortcuts(dataset, hidden(dataset), num_workers=workers)


def batches_and_errors(kind, dataset, epochs):
    torch.manual_seed(0)
    loader, results = kind(dataset, 1), []
    for _ in range(epochs):
        batches = iter(loader)
        for _ in range(len(dataset)):
            try:
                results.append(next(batches))
            except (OSError, ValueError, SyntaxError) as error:
                results.append(type(error))
    return results


def assert_as_under_torch(dataset, epochs=3):
    """Later epochs decode only down to the crop."""
    ours = batches_and_errors(feedline.DataLoader, dataset, epochs)
    assert_same(ours, batches_and_errors(torch.utils.data.DataLoader, dataset, epochs))


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("loads_truncated", [False, True])
def test_untidy_and_damaged_files_give_torchs_batches_and_errors(
    tmp_path, monkeypatch, loads_truncated
):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", loads_truncated)
    # The clean files come first and use up the comparisons, which would hide a difference.
    files = CLEAN | {f"b/{name}": make() for name, make in UNTIDY.items()}
    files |= {f"c/{name}.jpg": make() for name, make in DAMAGED.items()}
    files |= {"d/turned.jpg": rotated(6), "d/deep.png": encoded(PHOTO.convert("I;16"), "PNG")}
    assert_as_under_torch(ImageFolder(write(tmp_path, files), training(24)))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
def test_a_decoding_that_stops_at_any_row_is_exact(tmp_path, options):
    files = CLEAN | {"b/1.jpg": encoded(photograph((301, 83), 1), quality=100, **options)}
    dataset = ImageFolder(write(tmp_path, files), v1.Compose([v1.RandomCrop(2), v1.ToTensor()]))
    dataset.samples += dataset.samples[-1:] * 150
    assert_as_under_torch(dataset, epochs=1)


def test_a_later_transform_sees_the_pictures_info(tmp_path):
    write(tmp_path, {f"a/{n}.jpg": encoded(PHOTO, dpi=(90, 90)) for n in range(6)})
    for first in v1.RandomResizedCrop(8), v1.Pad(1), v1.Pad(1, padding_mode="edge"):
        transform = v1.Compose([first, lambda picture: str(picture.info)])
        assert assert_matches_torch(ImageFolder(tmp_path, transform)).name == "partly fast"


def test_pillows_limit_on_pixels_is_honoured(tmp_path, monkeypatch):
    files = CLEAN | {"b/large.jpg": PHOTO.resize((2 * PHOTO.width, 2 * PHOTO.height))}
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", PHOTO.width * PHOTO.height)
    with pytest.raises(Image.DecompressionBombError):
        list(feedline.DataLoader(ImageFolder(write(tmp_path, files), EVALUATION), 5))


def test_pictures_of_unequal_size_are_named(tmp_path):
    files = CLEAN | {"b/small.jpg": PHOTO.resize((9, 9))}
    with pytest.raises(RuntimeError, match=r"sample 4 \(entry 4\) has shape \[3, 9, 9\]"):
        list(feedline.DataLoader(ImageFolder(write(tmp_path, files), v1.ToTensor()), 5))


def test_a_loader_of_the_users_is_honoured(tmp_path):
    def grey(path):
        with Image.open(path) as picture:
            return picture.convert("L")

    path = assert_matches_torch(ImageFolder(folder_of(tmp_path), EVALUATION, loader=grey))
    assert str(path) == "plain path: the ImageFolder has a loader of its own"


def test_a_decoder_that_differs_from_pillows_is_given_up(tmp_path, monkeypatch):
    decode = jpeg.simplejpeg.decode_jpeg
    monkeypatch.setattr(jpeg.simplejpeg, "decode_jpeg", lambda *a, **k: decode(*a, **k) ^ 1)
    path = assert_matches_torch(ImageFolder(folder_of(tmp_path), EVALUATION))
    assert "Pillow's decoders differed" in str(path)
    imitations.failed.clear()


def test_without_our_decoders_the_rest_is_still_fast(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "feedline.decoders.pictures.decoding", None)
    assert '"images" extra' in str(
        assert_matches_torch(ImageFolder(folder_of(tmp_path), training()))
    )


def test_a_damaged_file_can_be_skipped(tmp_path):
    dataset = ImageFolder(write(tmp_path, CLEAN | {"b/1.jpg": DAMAGED["truncated"]()}), training())
    ours, plain = (
        run_epochs(feedline.DataLoader(one, 3, seed=0, on_error="skip"))
        for one in (dataset, hidden(dataset))
    )
    assert_same(ours, plain)
