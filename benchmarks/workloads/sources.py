"""Arrays, .npy files, HDF5, windows and the cache, against hand-written datasets under torch."""

import itertools
import os
import time

import h5py
import numpy as np
from torch.utils.data import Subset

import feedline
from benchmarks.contenders import CORES, feedline_loaders, torch_loaders
from benchmarks.harness import Race, Target, epoch_contents, generated, throughput
from benchmarks.workloads import sources_by_hand as by_hand

OURS = "feedline auto"


def pictures(count, seed=0):
    """Smooth 64x64 pictures with a little noise, which gzip shrinks to about two thirds."""
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 240, (count, 8, 8, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    return coarse + random.integers(0, 8, coarse.shape, np.uint8)


def write_hdf5(path, x, y=None, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, **options)
        file["y"] = np.arange(len(x)) % 1000 if y is None else y


def hdf5_file(name, make, **options):
    folder = generated(f"hdf5-{name}", lambda root: write_hdf5(root / "a.h5", make(), **options))
    return folder / "a.h5"


def for_a_while(loader, seconds=0.6):
    """Samples a second over whole epochs, as many as fit the time but at least one."""
    start, samples = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        for _batch in loader:
            pass
        samples += len(loader.dataset)
    return samples / (time.perf_counter() - start)


def race(theirs, ours, batch_size, ratio, measure=for_a_while, evidence=epoch_contents, **options):
    contenders = torch_loaders(theirs, batch_size) | feedline_loaders(ours, batch_size)
    return Race(contenders, [Target(OURS, ratio)], measure, evidence, **options)


def hdf5_race(paths, batch_size, ratio, **options):
    ours = feedline.HDF5Dataset(paths, ("x", "y"), **options)
    return race(by_hand.HDF5Rows(paths), ours, batch_size, ratio)


def contiguous_file():
    return hdf5_file("contiguous", lambda: pictures(20_000))


def hdf5_contiguous():
    return hdf5_race([contiguous_file()], 64, 15)


def gzip_rows_file():
    return hdf5_file("rows", lambda: pictures(10_000), chunks=(1, 64, 64, 3), compression="gzip")


def hdf5_gzip_rows():
    return hdf5_race([gzip_rows_file()], 64, 2.5)


def hdf5_gzip_uncached():
    """Far more rows than the cache holds, so that each epoch decodes each row."""
    return hdf5_race([gzip_rows_file()] * 5, 64, 2.5, cache_limit="10MB")


def hdf5_gzip_auto_chunks():
    """Torch would take many minutes for an epoch, so it reads a random 32 rows in batches of 16."""
    path = hdf5_file("auto", lambda: pictures(10_000), compression="gzip")
    theirs, ours = by_hand.HDF5Rows([path]), feedline.HDF5Dataset(path, ("x", "y"))
    some = np.random.default_rng(0).choice(len(ours), 32, replace=False).tolist()

    def evidence(loader):
        if loader.dataset is ours:
            epoch_contents(loader)  # The first epoch.
            loader = feedline.DataLoader(Subset(ours, some), 16)
        return epoch_contents(loader)

    contenders = torch_loaders(Subset(theirs, some), 16) | feedline_loaders(ours, 64)
    return Race(contenders, [Target(OURS, 100)], for_a_while, evidence)


def hdf5_block_shuffle():
    """The same file with a cache of two fifths of its size: the sampler against a full shuffle."""
    path = hdf5_file("auto", lambda: pictures(10_000), compression="gzip")
    dataset = feedline.HDF5Dataset(path, ("x", "y"), cache_limit="50MB")
    sampler = feedline.BlockShuffleSampler(dataset)
    contenders = feedline_loaders(dataset, 64, ["auto"], sampler=sampler, shuffle=False)
    contenders |= feedline_loaders(dataset, 64, [CORES], label="full shuffle")

    def measure(loader):
        if loader.sampler is sampler:
            return throughput(len(dataset))(loader)
        return throughput(4 * 64)(itertools.islice(loader, 4))

    return Race(contenders, [Target(OURS, 10)], measure, lambda loader: len(loader))


def hdf5_tiny_rows():
    path = hdf5_file("tiny", lambda: np.random.default_rng(0).random((50_000, 4), np.float32))
    return hdf5_race([path], 256, 2)


def hdf5_huge_rows():
    path = hdf5_file("huge", lambda: pictures(683 * 64).reshape(64, -1)[:, : 8 << 20])
    return hdf5_race([path], 4, 2)


def hdf5_many_files():
    def generate(root):
        for number in range(1000):
            write_hdf5(root / f"{number}.h5", pictures(20, number))

    return hdf5_race(sorted(generated("hdf5-many", generate).iterdir()), 64, 2)


def npy_folders(name, count, make_x):
    def generate(root):
        random = np.random.default_rng(0)
        for field in "xy":
            (root / field).mkdir()
        for number in range(count):
            np.save(root / "x" / f"{number}.npy", make_x(random))
            np.save(root / "y" / f"{number}.npy", random.random(3, np.float32))

    return generated(f"npy-{name}", generate)


def npy_dataset(root, transform=None):
    return feedline.NpyDataset((root / "x", root / "y"), transform)


def even_pairs():
    return npy_folders("pairs", 8192, lambda random: random.random((128, 128), np.float32))


def npy_pairs():
    return race(by_hand.NpyPairs(even_pairs()), npy_dataset(even_pairs()), 128, 6)


def slice_pad_permute(sample):
    x, y = sample
    padded = np.zeros((128, 128), np.float32)
    padded[: len(x)] = x[:128]
    return padded.T, y


def npy_uneven():
    root = npy_folders("uneven", 8192, lambda r: r.random((r.integers(64, 192), 128), np.float32))
    theirs, ours = by_hand.NpyPairs(root, slice_pad_permute), npy_dataset(root, slice_pad_permute)
    return race(theirs, ours, 128, 2.5)


def npy_many_files():
    """Two folders of 200,000 files each: the time to open them and read 50,000 samples."""
    root = npy_folders("many", 200_000, lambda random: random.random(64, np.float32))

    def opening(loaders, make, name):
        return lambda: lambda: loaders(make(root), 128)[name]()

    def measure(open_loader):
        start = time.perf_counter()
        loader = open_loader()
        for _batch in itertools.islice(loader, 50_000 // 128):
            pass
        return time.perf_counter() - start

    contenders = {
        f"torch {CORES}": opening(torch_loaders, by_hand.NpyPairs, f"torch {CORES}"),
        OURS: opening(feedline_loaders, npy_dataset, OURS),
    }
    targets = [Target(OURS, 1)]
    return Race(contenders, targets, measure, lambda make: len(make()), "s", higher_is_better=False)


def cold(race, paths):
    """The same race, with the files dropped from the page cache before each epoch. Linux only."""

    def measure(loader):
        for path in paths:
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return throughput(len(loader.dataset))(loader)

    os.sync()
    race.measure, race.targets = measure, [Target(OURS, 1)]
    return race


def cold_hdf5():
    path = contiguous_file()
    race = cold(hdf5_race([path], 64, 1), [path])

    # The system keeps pages that a process has mapped, so each round needs a new dataset.
    def anew(name):
        return lambda: feedline_loaders(feedline.HDF5Dataset(path, ("x", "y")), 64)[name]()

    race.contenders |= {name: anew(name) for name in race.contenders if name.startswith("feedline")}
    race.reuse = False
    return race


def cold_npy():
    return cold(npy_pairs(), list(even_pairs().glob("*/*.npy")))


def arrays():
    random = np.random.default_rng(0)
    x, y = random.random(100_000, np.float32), random.integers(0, 10, 100_000)
    return race(by_hand.Columns(x, y), feedline.ArrayDataset((x, y)), 32, 15)


def episodes_file():
    def generate(root):
        random = np.random.default_rng(0)
        states, actions = (random.random((200, 1000, size), np.float32) for size in (64, 8))
        write_hdf5(root / "a.h5", states, actions)

    return generated("hdf5-episodes", generate) / "a.h5"


def windows_episodes():
    """A random 20,000 of all the windows."""
    theirs = by_hand.HDF5Windows(episodes_file(), 1000, 32)
    ours = feedline.Windows(feedline.HDF5Dataset(episodes_file(), ("x", "y")), 32)
    some = np.random.default_rng(0).choice(len(ours), 20_000, replace=False).tolist()
    return race(Subset(theirs, some), Subset(ours, some), 64, 10)


def windows_episodes_drawn():
    """100 windows of each episode, at offsets drawn as they are read."""
    theirs = by_hand.HDF5Windows(episodes_file(), 1000, 32, count=100)
    source = feedline.HDF5Dataset(episodes_file(), ("x", "y"))
    ours = feedline.Windows(source, 32, random=True, count=100)
    return race(theirs, ours, 64, 10, evidence=lambda loader: [c.shape for c in next(iter(loader))])


def windows_tokens():
    def generate(root):
        np.random.default_rng(0).integers(0, 50_000, 100_000_000, np.uint16).tofile(root / "tokens")

    tokens = np.memmap(generated("tokens", generate) / "tokens", np.uint16, "r")
    ours = feedline.Windows(tokens, 1024, stride=1001)
    return race(by_hand.TokenWindows(tokens, 1024, 1001), ours, 64, 5)


def cached():
    ours = feedline.Cached(by_hand.Slow())
    contenders = torch_loaders(by_hand.Slow(), 64, [CORES]) | feedline_loaders(ours, 64)
    return Race(contenders, [Target(OURS, 50)], for_a_while, epoch_contents)


WORKLOADS = {
    workload.__name__: workload
    for workload in (
        *(arrays, cached, cold_hdf5, cold_npy),
        *(hdf5_block_shuffle, hdf5_contiguous, hdf5_gzip_auto_chunks, hdf5_gzip_rows),
        *(hdf5_gzip_uncached, hdf5_huge_rows, hdf5_many_files, hdf5_tiny_rows),
        *(npy_many_files, npy_pairs, npy_uneven),
        *(windows_episodes, windows_episodes_drawn, windows_tokens),
    )
}
