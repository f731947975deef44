"""Each source through both loaders, against torch's loader on a plain list of its samples."""

import copy
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    random_split,
)

import feedline
from feedline import ArrayDataset, Cached, HDF5Dataset, NpyDataset, Windows
from feedline.sources.containers import as_source
from feedline.sources.source import Source
from tests.sources.checks import assert_same, numbers, read_batch
from tests.sources.test_hdf5 import write
from tests.sources.test_npy import save, save_folder

X, Y = numbers((50, 64, 80)), np.arange(50)
SAMPLES = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
LOADERS = pytest.mark.parametrize("loader", ["torch", "feedline"])


def hdf5(root, name, **options):
    return HDF5Dataset(write(write(root / name, X, **options), Y, "y"), {"x": "x", "y": "y"})


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    arrays = ArrayDataset({"x": torch.from_numpy(X.copy()), "y": Y})
    return {
        "arrays": arrays,
        "npy": NpyDataset({"x": save_folder(root / "x", X), "y": save(root / "y.npy", Y)}),
        "contiguous": hdf5(root, "a.h5"),
        "gzip": hdf5(root, "b.h5", compression="gzip"),
        "lzf": hdf5(root, "c.h5", compression="lzf", chunks=(1, 64, 80)),
        "windows": Windows(arrays, 64, fields=["x"]),
        "cached": Cached(SAMPLES),
    }


@pytest.fixture(params=["arrays", "npy", "contiguous", "gzip", "lzf", "windows", "cached"])
def source(request, sources):
    return sources[request.param]


def epoch(loader, dataset, batch_size=8, **options):
    torch.manual_seed(0)
    random.seed(0)
    kind = feedline.DataLoader if loader == "feedline" else torch.utils.data.DataLoader
    return list(kind(dataset, batch_size, shuffle=True, **options))


def jitter(sample):
    sample["x"] += random.random()
    return sample["x"].T, int(sample["y"])


def double(batch):
    return {"twice": batch["x"] * 2, "pair": [batch["y"], ["a"] * len(batch["y"])]}


class Mapped(Dataset):
    def __init__(self, dataset, function):
        self.dataset, self.function = dataset, function

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.function(self.dataset[index])


@LOADERS
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_equal_torchs(source, loader, workers):
    assert_same(epoch(loader, source, num_workers=workers), epoch("torch", SAMPLES))
    by_hand = Mapped(SAMPLES, lambda sample: jitter(sample | {"x": sample["x"].copy()}))
    assert_same(
        epoch(loader, source.with_transform(jitter), num_workers=workers),
        epoch("torch", by_hand, num_workers=workers),
    )


@LOADERS
def test_spawned_workers(sources, loader):
    everything = ConcatDataset(sources.values())
    assert_same(
        epoch(loader, everything, num_workers=1, multiprocessing_context="spawn"),
        epoch("torch", SAMPLES * len(sources)),
    )


@pytest.mark.parametrize("name", ["arrays", "npy", "contiguous", "gzip", "windows"])
def test_the_fast_path_survives_splitting_and_joining(sources, name, monkeypatch):
    def views(dataset):
        parts = random_split(dataset, [30, 20], torch.Generator().manual_seed(1))
        return ConcatDataset([parts[0], Subset(parts[1], range(5, 15))])

    expected = epoch("torch", views(SAMPLES))
    monkeypatch.setattr(type(sources[name]), "_raw_samples", None)
    assert_same(epoch("feedline", views(sources[name])), expected)


@LOADERS
def test_a_subclass_that_overrides_getitem_is_honoured(loader):
    class Negated(ArrayDataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    dataset = Subset(Negated(Y, batch_transform=lambda batch: batch * 10), range(50))
    assert_same(epoch(loader, dataset), epoch("torch", -10 * Y))


@LOADERS
@pytest.mark.parametrize("workers", [0, 1])
def test_batch_transform_gets_the_collated_tensors(source, loader, workers):
    view = Subset(source.with_transform(batch_transform=double), range(50))
    for batch, plain in zip(
        epoch(loader, view, num_workers=workers), epoch("torch", SAMPLES), strict=True
    ):
        assert_same(batch["twice"], plain["x"] * 2)
        assert_same(batch["pair"][0], plain["y"])
        assert list(batch["pair"][1]) == ["a"] * len(plain["y"])
    assert source.batch_transform is None


@LOADERS
def test_a_batch_transform_is_never_lost_in_silence(loader):
    dataset = ArrayDataset(Y, batch_transform=torch.neg)
    assert Mapped(dataset, int)[3] == 3
    with pytest.raises(RuntimeError, match="would skip its batch_transform"):
        epoch(loader, Mapped(dataset, int))
    joined = ConcatDataset([dataset, dataset])
    if loader == "feedline":
        assert_same(epoch(loader, joined), epoch("torch", -np.tile(Y, 2)))
        return
    with pytest.raises(RuntimeError, match=r"Use feedline\.DataLoader"):
        epoch(loader, joined)
    with pytest.raises(TypeError, match="a row for each sample"):
        epoch(loader, dataset.with_transform(batch_transform=torch.sum))


@pytest.mark.parametrize("options", [{}, {"threads": 2, "seed": 0}, {"on_error": "skip"}])
def test_a_batch_transform_is_applied_where_samples_are_read_one_by_one(options):
    class Plain(ArrayDataset):
        def __getitem__(self, index):
            return int(super().__getitem__(index))

    loader = feedline.DataLoader(Plain(Y, batch_transform=torch.neg), 50, **options)
    assert next(iter(loader)).tolist() == (-Y).tolist()


@LOADERS
def test_a_subclass_cannot_lose_a_batch_transform(loader):
    class Joined(ConcatDataset):
        pass

    class Batched(ArrayDataset):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    with pytest.raises(RuntimeError, match="would skip its batch_transform"):
        epoch(loader, Joined([ArrayDataset(Y, batch_transform=torch.neg)]))
    with pytest.raises(RuntimeError, match="would skip its batch_transform"):
        epoch(loader, Batched(Y, batch_transform=torch.neg))


@LOADERS
def test_a_collate_function_gets_uneven_samples(tmp_path, loader):
    arrays = [numbers(n + 1, seed=n) for n in range(20)]
    assert_same(
        epoch(loader, NpyDataset(save_folder(tmp_path, arrays)), collate_fn=np.concatenate),
        epoch("torch", arrays, collate_fn=np.concatenate),
    )


def test_uneven_files_are_named_under_the_default_collation(tmp_path):
    dataset = NpyDataset(save_folder(tmp_path, [np.zeros(2), np.zeros(3)]))
    with pytest.raises(Exception, match=r"has shape \(2,\) in .*0\.npy' but \(3,\) in .*1\.npy"):
        list(feedline.DataLoader(dataset, 2))


def test_threads_read_what_one_thread_does(source):
    assert_same(epoch("feedline", source, seed=1, threads=4), epoch("feedline", source, seed=1))


@pytest.mark.parametrize("transform", [None, np.negative])
def test_random_windows_follow_the_seed_alone(transform):
    windows = Windows(np.arange(10_000), 10, random=True, transform=transform)
    expected = epoch("feedline", windows, seed=1)
    assert len(torch.cat(expected)[:, 0].unique()) > 900
    assert_same(epoch("feedline", windows, seed=1, num_workers=2), expected)
    assert_same(epoch("feedline", windows, seed=1, threads=2), expected)
    assert_same(epoch("feedline", windows, num_workers=2), epoch("torch", windows, num_workers=2))


def test_shuffling_two_billion_windows_starts_at_once(tmp_path):
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "w+", shape=2_000_000_000)
    start = time.monotonic()
    with feedline.DataLoader(Windows(tokens, 8), 4, shuffle=True, seed=0) as loader:
        assert next(iter(loader)).shape == (4, 8)
    assert time.monotonic() - start < 20  # A permutation would take minutes, and 16 GB.


def test_cached_refuses_randomness_in_seeded_mode_too():
    for draw in (random.random, lambda: feedline.rng().random()):
        cached = Cached(Mapped(Y, lambda _, draw=draw: draw()))
        with pytest.raises(ValueError, match="freeze"):
            epoch("feedline", cached, seed=0)


@pytest.mark.parametrize("workers", [0, 2])
def test_seeded_batches_do_not_depend_on_what_is_cached(workers):
    def add_noise(y):
        return y + random.random()

    cached, expected = Cached(Y, add_noise), epoch("feedline", ArrayDataset(Y, add_noise), seed=0)
    for _ in range(2):
        assert_same(epoch("feedline", cached, seed=0, num_workers=workers), expected)


def test_auto_reads_a_pure_source_in_process(sources, monkeypatch):
    calls, read_batch = [], Source.read_batch
    monkeypatch.setattr(Source, "read_batch", lambda *a: calls.append(0) or read_batch(*a))
    assert len(epoch("feedline", sources["arrays"], num_workers="auto")) == len(calls)


def test_random_windows_are_the_same_read_whole_or_one_by_one():
    windows = torch.utils.data.Subset(Windows(np.arange(10_000), 10, random=True), range(5, 905))
    whole, one_by_one = (
        torch.cat(list(feedline.DataLoader(windows, 64, True, seed=3, collate_fn=collate_fn)))
        for collate_fn in (None, lambda samples: torch.tensor(np.stack(samples)))
    )
    assert torch.equal(whole, one_by_one)
    assert len(whole[:, 0].unique()) > 800


@pytest.mark.parametrize("names", [False, True])
def test_tiny_batches_that_are_read_together_are_those_read_alone(names):
    fields = {"x": np.arange(20_006.0).reshape(-1, 2), "rest": (np.arange(10_003) % 7,)}
    fields |= {"name": list(map(str, range(10_003)))} if names else {}
    together, alone = (
        feedline.DataLoader(feedline.ArrayDataset(fields), 4, True, seed=0, num_workers=workers)
        for workers in (0, 1)
    )
    batches = list(together)
    assert_same(batches, list(alone))
    assert {batch["x"].untyped_storage().nbytes() for batch in batches} == {64, 48}
    assert together.stats.samples == 10_003


class Streamed(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(self.dataset)


@LOADERS
@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (Streamed, {}),
        (lambda dataset: Mapped(dataset, int), {"num_workers": 1}),
        (lambda dataset: Cached(Subset(dataset, [0])), {}),
    ],
)
def test_no_wrapper_loses_a_batch_transform_that_was_assigned(loader, wrap, options):
    dataset = ArrayDataset(Y)
    dataset.batch_transform = torch.neg
    kind = feedline.DataLoader if loader == "feedline" else torch.utils.data.DataLoader
    with pytest.raises(RuntimeError, match="would skip its batch_transform"):
        list(kind(wrap(dataset), 8, **options))
    assert dataset[3] == 3


def test_torchs_spawned_workers_do_not_lose_a_batch_transform():
    joined = ConcatDataset([ArrayDataset(Y, batch_transform=torch.neg)])
    with pytest.raises(RuntimeError, match="would skip its batch_transform"):
        epoch("torch", joined, num_workers=1, multiprocessing_context="spawn")


def test_the_loop_may_look_at_a_sample_between_batches():
    dataset = ArrayDataset(Y, batch_transform=torch.neg)
    for kind in (feedline.DataLoader, torch.utils.data.DataLoader):
        assert [(batch[1], dataset[1]) for batch in kind(dataset, 25)] == [(-1, 1), (-26, 1)]


@pytest.mark.parametrize("name", ["arrays", "npy", "contiguous", "gzip", "lzf", "windows"])
def test_threads_may_read_whole_batches_at_once(sources, name):
    tensors = TensorDataset(torch.arange(100))
    source = as_source(StackDataset(ConcatDataset([copy.deepcopy(sources[name])] * 2), tensors))
    batches = np.random.default_rng(0).integers(0, 100, (200, 9))
    with ThreadPoolExecutor(4) as threads:
        read = threads.map(lambda indices: read_batch(source, indices), batches)
        for indices, (ours, [numbers_read]) in zip(batches, read, strict=True):
            assert np.array_equal(ours["x"], X[indices % 50])
            assert np.array_equal(numbers_read, indices)
