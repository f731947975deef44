"""`ImageFolder` finds torchvision's classes and samples, and leaves out litter."""

import itertools
import os
import pickle
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
import torchvision
from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets.folder import pil_loader

import feedline
from tests.images.support import both, encoded, folder_of, write

DOT = encoded(Image.new("RGB", (4, 3), "red"))


def files(*names):
    return dict.fromkeys(names, DOT)


def test_make_dataset_takes_one_extension_as_a_string(tmp_path):
    arguments = write(tmp_path, files("a/1.jpg", "a/2.png")), {"a": 0}, ".jpg"
    expected = torchvision.datasets.ImageFolder.make_dataset(*arguments)
    assert feedline.ImageFolder.make_dataset(*arguments) == expected


def test_classes_and_order_are_torchvisions(tmp_path):
    names = ["b/10.jpg", "b/2.jpg", "b/Z.JPG", "b/x/1.png", "b/x-1/1.jpg", "b/x/y/0.tiff"]
    write(tmp_path, files(*names, "B/é 猫.JpEg", "a/notes.txt", "a/1.webp", "loose.jpg"))
    (tmp_path / "b" / "link").symlink_to(tmp_path / "a")
    for root in (tmp_path, str(tmp_path), f"{tmp_path}/"):
        ours, theirs = both(root)
        assert isinstance(ours, torchvision.datasets.ImageFolder)
        for name in ("classes", "class_to_idx", "samples", "imgs", "targets", "root"):
            assert getattr(ours, name) == getattr(theirs, name)
    assert ours.samples[1::2] + ours.samples[:1] == theirs.samples[1::2] + theirs.samples[:1]
    assert ours.samples + ours.samples == theirs.samples * 2
    assert [ours[n][1] for n in range(len(ours))] == theirs.targets
    assert ours[-1][1] == ours[np.int64(len(ours) - 1)][1] == ours[torch.tensor(-1)][1] == 2
    with pytest.raises(IndexError):
        ours[len(ours)]


def test_a_name_that_is_not_utf8_is_read(tmp_path):
    write(tmp_path, files(os.fsdecode(b"a/caf\xe9.jpg")))
    ours, theirs = both(tmp_path, cache=True)
    assert ours.samples == theirs.samples
    assert ours[0][0].tobytes() == theirs[0][0].tobytes()


def test_hidden_files_and_folders_are_left_out(tmp_path):
    litter = ["a/._1.jpg", "a/.ipynb_checkpoints/1.jpg", ".ipynb_checkpoints/1.jpg"]
    write(tmp_path / ".data", files("a/1.jpg", "__MACOSX/a/._1.jpg", *litter))
    dataset = feedline.ImageFolder(tmp_path / ".data")
    assert dataset.classes == ["a"]
    assert dataset.samples == [(str(tmp_path / ".data/a/1.jpg"), 0)]


def test_is_valid_file_replaces_the_extensions(tmp_path):
    write(tmp_path, files("a/1.jpg", "a/2.dat", "b/3.dat"))
    options = {"is_valid_file": lambda path: path.endswith(".dat")}
    expected = torchvision.datasets.ImageFolder(tmp_path, **options).samples
    assert feedline.ImageFolder(tmp_path, **options).samples == expected


def test_empty_classes_and_flat_folders_are_errors_that_say_what_to_do(tmp_path):
    write(tmp_path, files("a/1.jpg", "b/notes.txt"))
    with pytest.raises(FileNotFoundError, match=r"'b'.*allow_empty"):
        feedline.ImageFolder(tmp_path)
    assert feedline.ImageFolder(tmp_path, allow_empty=True).classes == ["a", "b"]
    with pytest.raises(FileNotFoundError, match="ImageDataset"):
        feedline.ImageFolder(tmp_path / "a")
    (tmp_path / "a/1.jpg").unlink()
    assert len(feedline.ImageFolder(tmp_path, allow_empty=True, cache=True)) == 0


def test_a_subclass_chooses_the_classes(tmp_path):
    class OnlyB(feedline.ImageFolder):
        def find_classes(self, directory):
            return ["b"], {"b": 7}

    assert OnlyB(folder_of(tmp_path)).targets == [7, 7, 7]


def test_replaced_samples_are_the_ones_read(tmp_path):
    ours, theirs = both(folder_of(tmp_path), v1.PILToTensor(), cache=True)
    assert len(list(ours)) == 6
    ours.samples = theirs.samples = [(path, f"#{n}") for path, n in theirs.samples[::-1] * 2]
    assert ours.read_batch(np.arange(2), feedline.BatchContext()) is None
    for mine, other in zip(ours, theirs, strict=True):
        assert torch.equal(mine[0], other[0])
        assert mine[1] == other[1]


def test_a_loader_and_a_target_transform_are_honoured(tmp_path):
    def grey(path):
        return pil_loader(path).convert("L")

    dataset = feedline.ImageFolder(folder_of(tmp_path), v1.ToTensor(), str, grey)
    assert (dataset[5][0].shape, dataset[5][1]) == ((1, 120, 160), "1")
    assert dataset.read_batch(np.arange(2), feedline.BatchContext()) is None
    assert feedline.ImageFolder(tmp_path, v1.ToTensor(), str)[5][1] == "1"
    with pytest.raises(ValueError, match="loader"):
        feedline.ImageFolder(tmp_path, loader=grey, cache=True)


def test_paths_are_not_objects_that_a_worker_would_touch(tmp_path):
    class Many(feedline.ImageFolder):
        @staticmethod
        def make_dataset(directory, **options):
            return [(f"{directory}/a/{n}.jpg", 0) for n in range(20_000)]

    write(tmp_path, files("a/0.jpg"))
    tracemalloc.start()
    dataset = Many(tmp_path)
    blocks = len(tracemalloc.take_snapshot().traces)
    tracemalloc.stop()
    assert len(dataset) == 20_000
    assert blocks < 5_000


def test_many_datasets_do_not_use_up_descriptors(tmp_path):
    folder_of(tmp_path)
    before = psutil.Process().num_fds()
    datasets = [feedline.ImageFolder(tmp_path) for _ in range(100)]
    assert psutil.Process().num_fds() - before < 5 < len(datasets)


def test_it_pickles(tmp_path):
    dataset = feedline.ImageFolder(folder_of(tmp_path), v1.ToTensor(), cache=True)
    assert torch.equal(pickle.loads(pickle.dumps(dataset))[3][0], dataset[3][0])


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["samples", "imgs", "targets"], 3))[::2]
)
def test_targets_and_imgs_follow_samples_in_whatever_order_they_are_assigned(tmp_path, order):
    ours, theirs = both(folder_of(tmp_path))
    for name in order:
        setattr(theirs, name, getattr(theirs, name)[::-2])
        setattr(
            ours, name, np.array(theirs.targets) if name == "targets" else getattr(theirs, name)
        )
    assert [label for _, label in ours] == list(ours.targets) == theirs.targets == [1, 1, 0]
    ours.samples = ours.samples[1:]
    assert (ours.imgs, ours.targets) == (theirs.imgs[1:], [1, 0])
    ours.samples.append(theirs.samples[0])
    assert (ours.targets, len(ours.imgs)) == ([1, 0, 1], 3)


@pytest.mark.parametrize("name", ["targets", "imgs"])
def test_an_assignment_that_reading_would_ignore_is_an_error(tmp_path, name):
    dataset = feedline.ImageFolder(folder_of(tmp_path), v1.ToTensor())
    view = dataset.with_transform(v1.ToTensor())
    setattr(dataset, name, getattr(dataset, name)[::-1])
    for read in (lambda: dataset[0], lambda: list(feedline.DataLoader(dataset, 2))):
        with pytest.raises(ValueError, match=f"the {name} that were assigned differ"):
            read()
    assert view[0][1] == view.targets[0] == 0


def test_a_subclass_may_read_targets_of_its_own(tmp_path):
    class Noisy(feedline.ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], self.targets[index]

    dataset = Noisy(folder_of(tmp_path))
    dataset.targets = list(np.eye(6))
    assert dataset[2][1].argmax() == 2
