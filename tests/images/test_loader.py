"""The datasets of pictures under Feedline's loader, with torch's as the oracle."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import StackDataset, Subset, default_collate
from torchvision.transforms import v2

import feedline
from benchmarks.photographs import photograph
from tests.images.support import folder_of, training, write


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return folder_of(tmp_path_factory.mktemp("pictures"), count=22, size=(320, 240))


def jittered():
    transform = training(32)
    transform.transforms.insert(2, v2.ColorJitter(0.5))
    return transform


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def epochs(loader, count=2):
    torch.manual_seed(0)
    return [list(loader) for _ in range(count)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("transform", [training(32), jittered()], ids=["fused", "jittered"])
def test_matching_mode_gives_torchs_batches(root, workers, transform):
    dataset = Subset(feedline.ImageFolder(root, transform), range(1, 22))
    ours, theirs = (
        epochs(kind(dataset, 4, shuffle=True, num_workers=workers))
        for kind in (feedline.DataLoader, torch.utils.data.DataLoader)
    )
    assert_same(ours, theirs)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        {"num_workers": "auto"},
        {"num_workers": 1, "threads": 3},
        {"num_workers": 2, "collate_fn": lambda samples: default_collate(samples)},
    ],
    ids=["workers", "auto", "threads", "collate_fn"],
)
def test_a_seed_gives_the_same_batches_however_they_are_loaded(root, options, cache):
    def load(**options):
        dataset = feedline.ImageFolder(root, training(32), cache=cache)
        return epochs(feedline.DataLoader(dataset, 8, seed=3, **options))

    expected = load()
    assert not torch.equal(expected[0][0][0], expected[1][0][0])
    assert_same(load(**options), expected)


def test_spawned_workers_load_pictures_with_masks(tmp_path):
    for number in range(5):
        picture = photograph((64, 48), number)
        write(
            tmp_path, {f"images/{number}.jpg": picture, f"masks/{number}.png": picture.quantize()}
        )
    fields = {"image": tmp_path / "images", "mask": tmp_path / "masks"}
    dataset = feedline.ImageDataset(fields, training(16), cache=True)
    expected = epochs(feedline.DataLoader(dataset, 2, seed=1))
    assert expected[0][0]["mask"].shape == (2, 16, 16)
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    with feedline.DataLoader(dataset, 2, seed=1, **options) as loader:
        assert_same(epochs(loader), expected)


def test_a_transform_swapped_between_epochs_takes_effect(root):
    dataset = feedline.ImageFolder(root, training(16), cache=True)
    loader = feedline.DataLoader(dataset, 11, num_workers=2)
    for size in (16, 40, 24):
        dataset.transform.transforms[0] = v2.RandomResizedCrop(size)
        assert [pictures.shape for pictures, _ in loader] == [(11, 3, size, size)] * 2


def test_batch_transform_and_an_overridden_getitem_are_honoured(root):
    class WithPaths(feedline.ImageFolder):
        def __getitem__(self, index):
            return *super().__getitem__(index), self.samples[index][0]

    dataset = WithPaths(root, training(16), batch_transform=lambda batch: batch[2])
    paths = [path for batch in feedline.DataLoader(dataset, 8, num_workers=2) for path in batch]
    assert paths == [path for path, _ in dataset.samples]


@pytest.mark.parametrize("kind", ["ImageFolder", "ImageDataset"])
def test_a_batch_transform_is_never_lost_in_silence(root, kind):
    dataset = getattr(feedline, kind)(root).with_transform(training(8), batch_transform=type)
    assert next(iter(feedline.DataLoader(dataset, 4))) in (list, torch.Tensor)
    assert dataset.with_transform(training(8)).batch_transform is None
    with pytest.raises(RuntimeError, match=r"Use feedline\.DataLoader"):
        next(iter(torch.utils.data.DataLoader(dataset, 4)))
    with pytest.raises(RuntimeError, match="would skip its batch_transform"):
        next(iter(feedline.DataLoader(StackDataset(dataset, range(22)), 4)))


def test_a_truncated_file_is_named_or_skipped(tmp_path, caplog):
    dataset = feedline.ImageFolder(folder_of(tmp_path), training(16))
    os.truncate(tmp_path / "b/3.jpg", 2000)
    with pytest.raises(OSError, match=r"b/3\.jpg.*truncated"):
        list(feedline.DataLoader(dataset, 3, num_workers=2))
    batches = list(feedline.DataLoader(dataset, 3, num_workers=2, on_error="skip"))
    assert "b/3.jpg" in caplog.text
    assert [len(pictures) for pictures, _ in batches] == [3, 3]  # Another sample stands in.


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "seed": 0}])
def test_pictures_of_unequal_sizes_never_share_a_batch(tmp_path, options):
    sizes = [(40, 30)] * 4 + [(30, 40)] * 4
    write(tmp_path, {f"a/{n}.jpg": photograph(size) for n, size in enumerate(sizes)})
    dataset = feedline.ImageFolder(tmp_path, v2.ToImage())
    shapes = [pictures.shape for pictures, _ in feedline.DataLoader(dataset, 4, **options)]
    assert shapes == [(4, 3, 30, 40), (4, 3, 40, 30)]
    with pytest.raises(RuntimeError, match="size"):
        list(feedline.DataLoader(dataset, 8, **options))


def test_the_example_learns():
    script = Path(__file__).parents[2] / "examples/train_images.py"
    result = subprocess.run([sys.executable, script, "--cache"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert max(map(int, re.findall(r"accuracy (\d+)%", result.stdout))) >= 80


@pytest.mark.parametrize("options", [{}, {"seed": 0}], ids=["matching", "seeded"])
def test_cached_refuses_a_fused_flip_that_is_too_rare_to_see(root, options):
    transform = v2.Compose([v2.RandomHorizontalFlip(1e-9), v2.PILToTensor()])
    cached = feedline.Cached(feedline.ImageFolder(root, transform))
    with pytest.raises(ValueError, match="drew random numbers"):
        list(feedline.DataLoader(cached, 4, **options))
