"""The cache is shared, bounded, and never shows in a sample."""

import shutil

import pytest
import torch
from torchvision.transforms import v2

import feedline
from tests.images.support import both, difference, folder_of, seeded, training


def count_cached(dataset, root):
    """How many samples can be read once the files are gone."""
    shutil.rmtree(root)
    found = 0
    for index in range(len(dataset)):
        try:
            dataset[index]
        except FileNotFoundError:
            continue
        found += 1
    return found


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_what_workers_decode_is_there_for_all(tmp_path, method):
    dataset = feedline.ImageFolder(folder_of(tmp_path), training(), cache=True)
    loader = torch.utils.data.DataLoader(dataset, 2, num_workers=1, multiprocessing_context=method)
    assert len(list(loader)) == 3
    assert count_cached(dataset, tmp_path) == 6


def test_augmentation_stays_random_and_does_not_depend_on_what_is_cached(tmp_path):
    folder_of(tmp_path, size=(500, 375))
    roomy, full = (feedline.ImageFolder(tmp_path, training(32), cache=n) for n in (True, "1B"))
    first = seeded(roomy, 0, 1)[0]
    assert torch.equal(seeded(roomy, 0, 1)[0], first)
    assert torch.equal(seeded(full, 0, 1)[0], first)
    assert not torch.equal(seeded(roomy, 0, 2)[0], first)


@pytest.mark.parametrize(
    ("transform", "pixels"),
    [
        (v2.CenterCrop(20), 400 * 300),
        (v2.Compose([v2.RandomHorizontalFlip(), v2.Resize(60), v2.RandomCrop(50)]), 80 * 60),
        (v2.RandomResizedCrop(48, scale=(0.25, 1), ratio=(1, 1)), 139 * 104),
    ],
    ids=["whole", "resized", "smallest crop"],
)
def test_a_size_holds_as_many_pictures_as_their_resolution_allows(tmp_path, transform, pixels):
    folder_of(tmp_path, size=(400, 300))
    dataset = feedline.ImageFolder(tmp_path, transform, cache=f"{int(pixels * 3 * 4.5)}B")
    assert len(list(dataset)) == 6
    assert count_cached(dataset, tmp_path) == 4


def test_two_transforms_share_a_cache_at_their_own_resolutions(tmp_path):
    small, theirs = both(folder_of(tmp_path), v2.Resize(12), cache=True)
    large = small.with_transform(v2.Resize(100))
    theirs.transform = large.transform
    for _ in range(2):
        assert small[0][0].size == (16, 12)
        assert difference(large[0][0], theirs[0][0]) < 0.5
    assert count_cached(large, tmp_path) == 1


def test_editing_a_sample_leaves_the_cache_alone(tmp_path):
    dataset = feedline.ImageFolder(folder_of(tmp_path), v2.PILToTensor(), cache=True)
    expected = dataset[0][0].clone()
    dataset[0][0].zero_()
    dataset.with_transform(None)[0][0].paste(0, (0, 0, 50, 50))
    assert torch.equal(dataset[0][0], expected)


def test_clear_cache_forgets_for_all_views(tmp_path):
    dataset = feedline.ImageFolder(folder_of(tmp_path), cache=True)
    view = dataset.with_transform(None)
    dataset[0]
    dataset.clear_cache()
    assert count_cached(view, tmp_path) == 0


def test_a_bad_size_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cache must be"):
        feedline.ImageFolder(folder_of(tmp_path), cache="plenty")
