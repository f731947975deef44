import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, random_split

from feedline import ArrayDataset, BlockShuffleSampler, HDF5Dataset, Windows
from tests.sources.checks import count_inflations, read_batch
from tests.sources.test_hdf5 import write

ROWS = np.arange(1003, dtype="i4")[:, None].repeat(64, axis=1)


@pytest.fixture
def chunked(tmp_path):
    write(tmp_path / "1.h5", ROWS[:503], chunks=(10, 32), compression=1)
    write(tmp_path / "2.h5", ROWS[503:], chunks=(10, 16), compression=1)
    return HDF5Dataset(tmp_path / "*.h5", "x", cache_limit=ROWS.nbytes // 5)


VIEWS = {
    "itself": lambda dataset: dataset,
    "split": lambda dataset: random_split(dataset, [0.8, 0.2])[0],
    "joined splits": lambda dataset: ConcatDataset(random_split(dataset, [0.8, 0.2])[:1]),
    "split of joined": lambda dataset: random_split(ConcatDataset([dataset]), [0.8, 0.2])[0],
    "windows in rows": lambda dataset: Windows(dataset, 32, 32),
}


@pytest.mark.parametrize("view", VIEWS)
def test_an_epoch_larger_than_the_cache_decodes_each_chunk_once(chunked, view, monkeypatch):
    torch.manual_seed(0)
    dataset = VIEWS[view](chunked)
    sampler = BlockShuffleSampler(dataset)
    order = list(sampler)
    assert sorted(order) == list(range(len(dataset))) != order
    assert len(sampler) == len(dataset)
    decoded = count_inflations(monkeypatch)
    for index in order:
        dataset[index]
    assert 0 < decoded.value <= 51 * 2 + 50 * 4


@pytest.mark.parametrize("random", [False, True])
def test_windows_across_rows_are_all_drawn(chunked, random):
    windows = Windows(chunked, 7, 2, axis=0, random=random)
    sampler = BlockShuffleSampler(windows)
    assert sampler.block_count > 90
    assert sorted(sampler) == list(range(len(windows)))


def test_a_window_mixes_whole_blocks_from_everywhere(chunked):
    torch.manual_seed(0)
    sampler = BlockShuffleSampler(ArrayDataset(ROWS[:1000]), block_size=10, window=20)
    windows = np.array(list(sampler)).reshape(5, 200)
    for window in windows:
        blocks, counts = np.unique(window // 10, return_counts=True)
        assert counts.tolist() == [10] * 20
        assert np.ptp(blocks) > 50
        assert len(np.unique(window[:20] // 10)) > 8
    assert read_batch(chunked, windows[0])[:, 0].tolist() == windows[0].tolist()


def test_the_order_follows_the_generator_and_changes_each_epoch(chunked):
    first, second = (
        BlockShuffleSampler(chunked, generator=torch.Generator().manual_seed(3)) for _ in range(2)
    )
    assert list(first) == (order := list(second)) != list(first)
    assert order != list(BlockShuffleSampler(chunked))


def test_bad_arguments(chunked):
    with pytest.raises(ValueError, match="pass block_size"):
        BlockShuffleSampler(ArrayDataset(ROWS))
    with pytest.raises(ValueError, match="raise the dataset's cache_limit"):
        BlockShuffleSampler(HDF5Dataset(chunked.files, "x", cache_limit="1KB"))
    with pytest.raises(ValueError, match="window must be positive"):
        BlockShuffleSampler(chunked, window=0)
    assert list(BlockShuffleSampler([], block_size=4)) == []
