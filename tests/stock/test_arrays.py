"""torchvision's datasets of arrays give torch's batches, and leave the generators as it does."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset, StackDataset, Subset, default_collate, random_split
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedline
from benchmarks.stock_datasets import COLOUR, GREY, stock
from feedline.system import imitations
from tests.engine.support import assert_same, both_modes, run_script, start_methods
from tests.stock.recipes import maybe_mirrored, noisy, transforms
from tests.stock.support import (
    assert_matches_torch,
    assert_seeded_as_without_shortcuts,
    hidden,
    outcome,
)

SOME = st.sampled_from(["MNIST", "CIFAR10", "SVHN"])


def augment(*last):
    steps = [v1.RandomCrop(9, padding=2), v1.RandomHorizontalFlip()]
    return v1.Compose([*steps, v1.ToTensor(), v1.Normalize([0.5], [0.3]), *last])


def mixed_up(samples):
    pictures, labels = default_collate(samples)
    return pictures.lerp(pictures.flip(0), torch.rand(())), noisy(samples[0][0]), labels


@pytest.mark.parametrize("name", GREY + COLOUR)
@pytest.mark.parametrize("workers", [0, 2])
def test_each_dataset_takes_the_fast_path(name, workers):
    assert assert_matches_torch(stock(name, augment(), 41), num_workers=workers) == ("fast", ())


@settings(max_examples=300)
@given(SOME, transforms(), st.sampled_from([default_collate, default_collate, list]))
def test_any_transforms_give_torchs_batches(name, transform, collate_fn):
    assert_matches_torch(stock(name, transform), collate_fn=collate_fn)


@settings(max_examples=100)
@given(SOME, transforms())
def test_a_seed_gives_the_draws_that_it_gives_without_the_shortcut(name, transform):
    dataset = stock(name, transform)
    assert_seeded_as_without_shortcuts(dataset, hidden(dataset))


@pytest.mark.parametrize("collate_fn", [None, mixed_up])
@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_seeded_batches_depend_on_no_worker(workers, collate_fn):
    dataset = stock("CIFAR10", augment(), 200)
    options = {"num_workers": workers, "collate_fn": collate_fn}
    assert_seeded_as_without_shortcuts(dataset, hidden(dataset), 64, **options)


@start_methods
def test_workers_of_every_kind(method):
    dataset = stock("CIFAR10", augment())
    options = {"num_workers": 1, "multiprocessing_context": method}
    assert assert_seeded_as_without_shortcuts(dataset, hidden(dataset), **options).is_fast


@pytest.mark.parametrize("transform", [augment(), v1.ToTensor()], ids=["random", "fixed"])
@pytest.mark.parametrize("workers", [0, 2])
def test_containers(transform, workers):
    first, second = stock("CIFAR10", transform, 30), stock("SVHN", transform, 20)
    part, _ = random_split(first, [0.8, 0.2])
    for dataset in Subset(part, [3, 1, 4, 1, 5, 9]), ConcatDataset([part, second]):
        assert assert_matches_torch(dataset, num_workers=workers).name != "plain"


def test_a_transform_that_is_unknown_runs_once_for_each_sample_and_is_named():
    seen = []

    def note(picture):
        seen.append(picture)
        return picture

    dataset = stock("CIFAR10", v1.Compose([note, maybe_mirrored, augment()]))
    loader = feedline.DataLoader(dataset, 4)
    list(loader)
    assert len(seen) == len(dataset)
    for text in repr(loader), repr(loader.stats):
        assert "partly fast" in text and "the transform maybe_mirrored runs unchanged" in text


@pytest.mark.parametrize(
    ("change", "obstacle"),
    [
        (hidden, "Hidden is a subclass, and only CIFAR10 is known"),
        (lambda d: vars(d).update(data=list(d.data)), "no longer its array of bytes"),
        (lambda d: vars(d).update(transform=np.array), "the transform array runs unchanged"),
        (lambda d: vars(d).update(target_transform=float), "target_transform"),
    ],
)
def test_what_stands_in_the_way_is_named(change, obstacle):
    dataset = stock("CIFAR10", augment())
    assert obstacle in str(assert_matches_torch(change(dataset) or dataset))


@pytest.mark.parametrize("name", ["CIFAR10", "MNIST"])
@pytest.mark.parametrize(
    "relabel",
    [
        np.int32,
        np.float64,
        lambda labels: np.int16(labels),
        lambda labels: list(np.int32(labels)),
        lambda labels: torch.tensor(labels, dtype=torch.uint8),
        lambda labels: torch.tensor(labels) / 2,
        lambda labels: [label > 4 for label in labels],
        lambda labels: np.eye(10, dtype=np.int64)[labels],
    ],
)
def test_labels_that_were_replaced(name, relabel):
    dataset = stock(name, augment())
    dataset.targets = relabel([index % 10 for index in range(len(dataset))])
    assert_matches_torch(dataset)


def test_edits_in_mid_epoch_take_effect_as_under_torch():
    def run(kind):
        torch.manual_seed(0)
        dataset, batches = stock("CIFAR10", v1.Compose([v1.ToTensor()]), 200), []
        for step, batch in enumerate(kind(dataset, 2)):
            batches.append(batch)
            if step == 30:
                dataset.transform.transforms.insert(0, v1.RandomHorizontalFlip())
            elif step == 50:
                dataset.data = 255 - dataset.data
            elif step == 70:
                dataset.transform = np.array
        return batches

    assert_same(run(feedline.DataLoader), run(torch.utils.data.DataLoader))


def test_hooks_and_patches_are_honoured(monkeypatch):
    transform = augment()
    transform.transforms[1].register_forward_hook(lambda *given: given[-1].rotate(90))
    assert "RandomHorizontalFlip" in str(assert_matches_torch(stock("CIFAR10", transform)))
    dataset = stock("CIFAR10", augment())
    read = type(dataset).__getitem__
    monkeypatch.setattr(type(dataset), "__getitem__", lambda self, n: (*read(self, n), n))
    assert "has been replaced" in str(assert_matches_torch(dataset))


def test_other_defaults_of_torch_and_torchvision():
    dataset = stock("CIFAR10", v2.Compose([v2.RandomHorizontalFlip(), v2.ToImage()]))
    with tv_tensors.set_return_type("TVTensor"):
        assert_matches_torch(dataset)
    torch.set_default_dtype(torch.float64)
    try:
        assert assert_matches_torch(stock("CIFAR10", augment())).name == "plain"
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("last", [[], [noisy]], ids=["stacked", "one by one"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("difference", ["values", "draws"])
def test_a_library_that_has_changed_is_followed(monkeypatch, difference, workers, last):
    normalize = v1.functional.normalize

    def changed(*arguments):
        draw = torch.rand(()) if difference == "draws" else None
        return normalize(*arguments) + (1e-6 if draw is None else 0)

    monkeypatch.setattr(v1.functional, "normalize", changed)
    path = assert_matches_torch(stock("CIFAR10", augment(*last)), num_workers=workers)
    assert "torchvision's transforms differed from the installed library" in str(path)
    assert imitations.failed == {"torchvision's transforms"}
    imitations.failed.clear()


@both_modes
def test_a_crop_that_is_too_large_is_torchvisions_error(seed):
    dataset = stock("MNIST", v1.Compose([v1.RandomCrop(40), v1.ToTensor()]))
    with pytest.raises(ValueError, match="Required crop size"):
        list(feedline.DataLoader(dataset, 4, seed=seed))


def test_a_resumed_run_equals_an_unbroken_one():
    dataset = stock("CIFAR10", augment(), 40)
    first, second = (feedline.DataLoader(dataset, 4, True, seed=1) for _ in range(2))
    batches = iter(first)
    for _ in range(3):
        next(batches)
    second.load_state_dict(first.state_dict())
    assert_same(outcome(second, 1)[0], [list(batches)])


def test_no_library_is_imported_that_the_user_has_not(tmp_path):
    source = """
        import sys, feedline, torch
        loader = feedline.DataLoader(torch.utils.data.TensorDataset(torch.ones(4)), collate_fn=list)
        list(loader), repr(loader)
        print({"torchvision", "datasets", "transformers", "pyarrow"} & set(sys.modules))
    """
    assert run_script(tmp_path, source) == "set()\n"


def test_install_gives_torchs_loader_the_fast_path(monkeypatch):
    dataset, made, make = stock("CIFAR10", augment(), 100), [], Image.fromarray
    expected = outcome(torch.utils.data.DataLoader(dataset, 5, True))
    monkeypatch.setattr(Image, "fromarray", lambda pixels: made.append(1) or make(pixels))
    with feedline.install():
        assert_same(outcome(torch.utils.data.DataLoader(dataset, 5, True)), expected)
    assert 0 < len(made) < 30  # Those that were compared.


def reverse(subset):
    subset.indices.reverse()


def augment_members(dataset):
    for member in getattr(dataset.datasets, "values", lambda: dataset.datasets)():
        member.transform = v1.Compose([v1.RandomHorizontalFlip(), v1.ToTensor()])


@pytest.mark.parametrize(
    ("contain", "edit"),
    [
        (lambda a, b: Subset(a, list(range(40))), reverse),
        (lambda a, b: Subset(a, range(40)), lambda d: vars(d).update(indices=range(-1, -41, -1))),
        (lambda a, b: Subset(a, torch.arange(40)), lambda d: d.indices.add_(1)),
        (lambda a, b: Subset(a, range(40)), lambda d: vars(d).update(dataset=[(0, 0)] * 40)),
        (lambda a, b: ConcatDataset([a, b]), lambda d: d.datasets.reverse()),
        (lambda a, b: ConcatDataset([a, b]), augment_members),
        (lambda a, b: StackDataset(a=a, b=b), augment_members),
    ],
)
def test_containers_that_are_edited_in_mid_epoch(contain, edit):
    def run(kind):
        torch.manual_seed(0)
        first, second = (stock(name, v1.ToTensor(), 50) for name in ("CIFAR10", "SVHN"))
        second.data = 255 - second.data
        dataset, batches = contain(first, second), []
        for step, batch in enumerate(kind(dataset, 12, True)):
            batches.append(batch)
            if step == 1:
                edit(dataset)
        return batches

    assert_same(run(feedline.DataLoader), run(torch.utils.data.DataLoader))


def test_augmentation_that_begins_in_a_later_epoch_is_seeded():
    def run(dataset):
        batches = []
        for _, epoch in feedline.DataLoader(dataset, 4, seed=0).epochs(3):
            before = torch.get_rng_state()
            batches.append(list(epoch))
            assert torch.equal(before, torch.get_rng_state())
            dataset.transform = v1.Compose([maybe_mirrored, augment()])
        return batches

    dataset, plain = (stock("CIFAR10", v1.ToTensor()) for _ in range(2))
    assert_same(run(dataset), run(hidden(plain)))


def test_pictures_that_were_turned_upright():
    dataset = stock("EMNIST", v1.Compose([v1.RandomResizedCrop(8), v1.ToTensor()]))
    dataset.data = dataset.data.transpose(1, 2)
    assert assert_matches_torch(dataset).is_fast
