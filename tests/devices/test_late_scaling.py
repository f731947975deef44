"""Pictures travel as bytes when nothing but the loop comes after their normalisation."""

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate
from torchvision.transforms import v2

import feedline
from tests.engine.support import assert_same
from tests.images.support import MEAN, STD, folder_of, training

FLOAT_BYTES = 16 * 3 * 128 * 128 * 4


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return folder_of(tmp_path_factory.mktemp("pictures"), 16)


def share_sent(dataset, **options):
    """Checks the batches against those without a device. Returns their share of float32's bytes."""
    options = {"batch_size": 8, "num_workers": 2, "seed": 0} | options
    expected = list(feedline.DataLoader(dataset, **options))
    loader = feedline.DataLoader(dataset, device="cpu", **options)
    assert_same(list(loader), expected)
    return round(loader.stats.cost.bytes / FLOAT_BYTES, 2)


def ending_in(*steps):
    return v2.Compose([v2.RandomResizedCrop(128), *steps])


TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


@pytest.mark.parametrize(
    "transform",
    [
        training(128),
        ending_in(*TO_FLOATS),
        ending_in(v2.RandAugment(), *TO_FLOATS, v2.Normalize(MEAN, STD)),
        ending_in(v2.ToImage()),
    ],
    ids=["normalised", "scaled", "after an unfused step", "bytes"],
)
def test_a_quarter_of_the_bytes_give_the_same_batches(root, transform):
    assert share_sent(feedline.ImageFolder(root, transform)) == 0.25


def test_in_matching_mode_and_in_process(root):
    dataset = feedline.ImageFolder(root, training(128))
    for workers in (0, 2):
        epochs = []
        for device in (None, "cpu"):
            torch.manual_seed(0)
            epochs.append(list(feedline.DataLoader(dataset, 4, num_workers=workers, device=device)))
        assert_same(*epochs)


def test_through_subsets_and_members_with_different_normalisations(root):
    first, second = (feedline.ImageFolder(root, t) for t in (training(128), ending_in(*TO_FLOATS)))
    assert share_sent(Subset(first, range(15, -1, -1))) == 0.25
    joined = ConcatDataset([Subset(first, range(8)), Subset(second, range(8))])
    assert share_sent(joined, batch_size=16) == 0.25
    assert share_sent(joined, shuffle=True) > 0.25


def test_pictures_with_masks(tmp_path):
    folder = folder_of(tmp_path, 32, suffix="png") / "a"
    transform = v2.Compose([v2.ToImage(), training(128)])
    dataset = feedline.ImageDataset({"one": folder, "other": folder}, transform, masks=[])
    assert share_sent(dataset) == 0.5
    batch = next(iter(feedline.DataLoader(dataset, 2, device="meta", keep_on_cpu=["other"])))
    assert [(t.device.type, t.dtype) for t in batch.values()] == [
        ("meta", torch.float32),
        ("cpu", torch.float32),
    ]


def mixup(batch):
    pictures, labels = batch
    assert pictures.dtype is torch.float32
    return [pictures.add_(pictures.flip(0)), labels]


class Overriding(feedline.ImageFolder):
    def read_batch(self, indices, context):
        pictures, labels = super().read_batch(indices, context)
        pictures *= 2
        return [pictures, labels]


class Wrapping(feedline.BatchSource):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def read_batch(self, indices, context):
        pictures, labels = self.inner.read_batch(indices, context)
        pictures *= 2
        return [pictures, labels]


def test_user_code_after_the_normalisation_gets_floats(root):
    plain = feedline.ImageFolder(root, training(128))
    assert share_sent(plain, collate_fn=lambda samples: mixup(default_collate(samples))) == 1
    assert share_sent(feedline.ImageFolder(root, training(128), batch_transform=mixup)) == 1
    assert share_sent(feedline.ImageFolder(root, v2.Compose([training(128), torch.abs]))) == 1
    assert share_sent(Overriding(root, training(128))) == 1
    assert share_sent(Wrapping(plain)) == 1


def test_a_transform_that_worker_init_fn_swaps_takes_effect(root):
    def swap(worker_id):
        torch.utils.data.get_worker_info().dataset.transform = ending_in(*TO_FLOATS)

    assert share_sent(feedline.ImageFolder(root, training(64)), worker_init_fn=swap) == 0.25
