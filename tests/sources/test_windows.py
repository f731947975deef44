import collections
import itertools
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset, default_collate

from feedline import ArrayDataset, BlockShuffleSampler, DataLoader, HDF5Dataset, NpyDataset, Windows
from tests.sources.checks import (
    assert_same,
    assert_source_gives,
    count_inflations,
    native,
    numbers,
    quick,
    read_batch,
)
from tests.sources.test_hdf5 import storages, write
from tests.sources.test_npy import save, save_folder


def slices(array, axis, length, stride):
    """The oracle: every window of one array, from its `axis` on."""
    starts = [
        range(0, array.shape[axis + n] - length[n] + 1, stride[n]) for n in range(len(length))
    ]
    return [
        array[(slice(None),) * axis + tuple(map(slice, corner, np.add(corner, length)))]
        for corner in itertools.product(*starts)
    ]


def stored_as(kind, array, root, data):
    if kind == "hdf5":
        path = write(root / "a.h5", array, **data.draw(storages(array.ndim)))
        return HDF5Dataset(path, "x", cache_limit=data.draw(st.sampled_from([None, "1B", "2KB"])))
    if kind == "folder":
        return NpyDataset(save_folder(root, [np.asarray(row, order="F") for row in array]))
    path = save(root / "a.npy", np.asarray(array, order=data.draw(st.sampled_from("CF"))))
    if kind == "npy":
        return NpyDataset(path)
    return np.load(path, mmap_mode="r" if kind == "memmap" else None)


@pytest.mark.parametrize("kind", ["array", "memmap", "npy", "folder", "hdf5", "hdf5"])
@quick
@given(
    data=st.data(),
    shape=st.lists(st.sampled_from([2, 3, 6]), min_size=1, max_size=4),
    dtype=st.sampled_from(["u1", ">i2", "<f8"]),
)
def test_windows_equal_numpy_slices(tmp_path_factory, kind, data, shape, dtype):
    axis = data.draw(st.integers(0, len(shape) - 1))
    cut = shape[axis:][: data.draw(st.integers(1, 3))]
    length = tuple(data.draw(st.integers(1, extent)) for extent in cut)
    stride = tuple(data.draw(st.integers(1, 3)) for _ in cut)
    array = numbers(shape, dtype)
    source = stored_as(kind, array, tmp_path_factory.mktemp("windows"), data)
    if axis == 0:
        expected = slices(native(array), 0, length, stride)
    else:
        expected = [w for row in native(array) for w in slices(row, axis - 1, length, stride)]
    assert_source_gives(Windows(source, length, stride, axis=axis), expected)


def test_tokens():
    tokens = np.arange(10)
    assert_source_gives(Windows(tokens, 4, 3), [tokens[0:4], tokens[3:7], tokens[6:10]])


def test_padded_episodes_end_at_their_true_lengths():
    steps, labels, lengths = numbers((4, 6, 2)), np.arange(4) * 10, [6, 2, 0, 4]
    source = ArrayDataset({"steps": steps, "label": labels, "episode": ArrayDataset.INDEX})
    expected = [
        {"steps": window, "label": labels[n], "episode": n}
        for n in range(4)
        for window in slices(steps[n, : lengths[n]], 0, [3], [1])
    ]
    assert_source_gives(Windows(source, 3, lengths=lengths, fields=["steps"]), expected)
    chosen = Windows(Subset(Subset(source, [3, 1, 0]), [0, 1]), 3, lengths=lengths, fields="steps")
    assert_source_gives(chosen, expected[4:])


def test_episodes_laid_end_to_end():
    states, rewards = numbers((12, 2)), np.arange(12)
    expected = [(states[n : n + 3], rewards[n : n + 3]) for n in (0, 1, 2, 7, 8, 9)]
    assert_source_gives(Windows((states, rewards), 3, lengths=[5, 2, 0, 5]), expected)


def test_a_window_never_crosses_into_the_next_file(tmp_path):
    write(tmp_path / "1.h5", np.arange(4))
    write(tmp_path / "2.h5", np.arange(10, 13), compression="gzip")
    windows = Windows(HDF5Dataset(tmp_path / "*.h5", ("x", HDF5Dataset.PATH)), 3)
    assert [(x[0], path[-4:]) for x, path in windows] == [(0, "1.h5"), (1, "1.h5"), (10, "2.h5")]


def test_episodes_of_their_own_lengths(tmp_path):
    episodes = [numbers((n, 2), seed=n) for n in (5, 1, 3)]
    expected = [(window,) for episode in episodes for window in slices(episode, 0, [2], [2])]
    assert_source_gives(Windows((episodes,), 2, 2), expected)
    assert_source_gives(Windows(NpyDataset((save_folder(tmp_path, episodes),)), 2, 2), expected)


def test_patches_of_an_image_with_channels_and_its_mask():
    mask = numbers((2, 5, 6, 7))
    source = ArrayDataset((np.stack([mask, -mask], axis=1), mask))
    for image, patch in Windows(source, (2, 3, 4), random=True, count=20, axis=-3):
        assert patch.shape == (2, 3, 4)
        assert np.array_equal(image, [patch, -patch])


def test_only_the_chunks_of_a_patch_are_decoded(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", numbers((2, 32, 32, 32)), chunks=(1, 8, 8, 8), compression=1)
    windows = Windows(HDF5Dataset(path, "x", cache_limit="100KB"), (8, 8, 9))
    decoded = count_inflations(monkeypatch)
    windows[0]
    assert decoded.value == 2


def test_random_offsets_are_uniform_within_each_episode():
    windows = Windows(np.arange(30).reshape(3, 10), 4, random=True, lengths=[10, 3, 5])
    assert len(windows) == 3
    torch.manual_seed(0)
    for index, starts in ((1, range(7)), (2, range(20, 22))):
        batch = read_batch(windows, [index] * 7000)
        assert (np.diff(batch) == 1).all()
        counts = collections.Counter(batch[:, 0].tolist())
        assert sorted(counts) == list(starts)
        assert max(counts.values()) < 1.2 * min(counts.values())


def test_a_random_batch_draws_as_its_samples_do():
    windows = Windows(np.arange(10_000), 4, random=True)
    torch.manual_seed(1)
    expected = default_collate([windows[index] for index in range(100)])
    after = torch.get_rng_state()
    torch.manual_seed(1)
    assert_same(read_batch(windows, range(100)), expected)
    assert torch.equal(torch.get_rng_state(), after)


def test_billions_of_windows_take_no_memory(tmp_path):
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "w+", shape=3_000_000_000)
    tokens[-1] = 7
    tracemalloc.start()
    windows = Windows(tokens, 1024)
    assert len(windows) == 3_000_000_000 - 1023
    assert windows[-1][-1] == 7
    assert tracemalloc.get_traced_memory()[1] < 100_000
    tracemalloc.stop()


EPISODES = np.zeros((3, 8))


@pytest.mark.parametrize(
    ("source", "length", "options", "message"),
    [
        (EPISODES, 9, {}, r"no window of length 9 fits.*\[8\]"),
        (np.zeros((50, 8)), 4, {}, "axis=0 if that is time and features"),
        (Subset(ArrayDataset(np.zeros((9, 2))), [0]), 2, {"lengths": [4, 5]}, "of the windows"),
        (EPISODES, 0, {}, "length must be positive"),
        (EPISODES, 2, {"stride": (1, 2)}, "as many numbers"),
        (EPISODES, 2, {"count": 3}, "needs random=True"),
        (EPISODES, 2, {"stride": 2, "random": True, "count": 0}, "count must be positive"),
        (EPISODES, 2, {"lengths": [8, 9, 8]}, "episode 1 9 steps"),
        (EPISODES, 2, {"lengths": [8, 8]}, "2 entries add up to 16"),
        (EPISODES, 2, {"lengths": [8.0, 1, 1]}, "whole numbers"),
        (EPISODES, 2, {"axis": 2}, "lacks 1 axes"),
        ((EPISODES, np.zeros(3)), 2, {}, "field 1 has too few axes"),
        ((EPISODES, np.zeros((3, 9))), 2, {}, r"cut alike.*\[8\].*\[9\]"),
        ({"x": EPISODES}, 2, {"fields": ["y"]}, r"which are \['x'\]"),
        (([np.zeros((4, 2)), np.zeros((4, 3))],), 2, {}, r"\[4, 3\] in sample 1"),
        (np.zeros((2, 3, 8, 8)), (2, 2), {}, "channels first"),
        (Subset(ArrayDataset(np.zeros(9)), [0, 2, 4]), 2, {}, "Subset of the windows"),
        (ArrayDataset(EPISODES, abs), 2, {}, "Give the transforms to Windows"),
        (ConcatDataset([ArrayDataset(EPISODES)]), 2, {}, "not of a ConcatDataset"),
    ],
)
def test_bad_arguments(source, length, options, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        Windows(source, length, **options)


def test_windows_of_strings_and_records_through_h5py(tmp_path):
    words = np.array([[b"a", b"bb", b"c"]], h5py.string_dtype())
    windows = Windows(HDF5Dataset(write(tmp_path / "a.h5", words), "x"), 2)
    assert [window.tolist() for window in windows] == [[b"a", b"bb"], [b"bb", b"c"]]


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_group_for_each_episode_leaves_the_short_ones_out(tmp_path, caplog, options, shape):
    episodes = [numbers((length, *shape), seed=length) for length in (9, 3, 0, 6, 1)]
    for number, episode in enumerate(episodes):
        write(tmp_path / "a.h5", episode, f"demo_{number}/x", **options)
    groups = [HDF5Dataset(tmp_path / "a.h5", f"demo_{number}/x") for number in range(5)]
    windows = ConcatDataset([Windows(group, 4, axis=0) for group in groups])
    assert caplog.text.count("too short") == 3
    expected = [window for episode in episodes for window in slices(episode, 0, [4], [1])]
    assert_same(list(DataLoader(windows, 100)), [default_collate(expected)])
    drawn = ConcatDataset([Windows(group, 4, axis=0, random=True, count=5) for group in groups])
    assert len(next(iter(DataLoader(drawn, 100, seed=0)))) == 10
    assert sorted(BlockShuffleSampler(windows, block_size=2)) == list(range(len(expected)))


def test_a_split_of_only_short_episodes_is_empty():
    episodes = ArrayDataset(([numbers((n, 2)) for n in (5, 1)],))
    assert [len(Windows(Subset(episodes, [n]), 2)) for n in (0, -1)] == [4, 0]
    assert len(Windows(EPISODES, 4, lengths=[3, 2, 1])) == 0
    with pytest.raises(IndexError, match="beyond its dataset's 2 samples"):
        Windows(Subset(episodes, [2]), 2)
