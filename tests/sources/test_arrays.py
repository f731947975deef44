import collections
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from feedline import ArrayDataset, PackedList
from feedline.system import mapped
from tests.sources.checks import (
    NUMBER_DTYPES,
    assert_same,
    assert_source_gives,
    native,
    numbers,
    quick,
    read_batch,
)

Pair = collections.namedtuple("Pair", "x y")
VIEWS = {
    "plain": lambda array: array,
    "reversed": lambda array: array[::-1],
    "every other": lambda array: array[..., ::2],
    "transposed": lambda array: array.T,
}


@quick
@given(
    shape=st.lists(st.sampled_from([1, 2, 7, 30]), min_size=1, max_size=3),
    dtype=st.sampled_from(NUMBER_DTYPES),
    view=st.sampled_from(list(VIEWS)),
    on_disk=st.booleans(),
)
def test_any_array_reads_as_numpy_does(tmp_path_factory, shape, dtype, view, on_disk):
    array = stored = numbers(shape, dtype)
    if on_disk:
        path = tmp_path_factory.mktemp("array") / "x.npy"
        np.save(path, array)
        stored = np.load(path, mmap_mode="r")
    assert_source_gives(ArrayDataset(VIEWS[view](stored)), list(native(VIEWS[view](array))))


def test_a_sample_has_the_shape_of_the_fields():
    x, y, names = numbers((9, 2)), np.arange(9), [f"é{n}" for n in range(9)]
    assert_source_gives(ArrayDataset((x, y)), list(zip(x, y, strict=True)))
    assert_source_gives(ArrayDataset(Pair(x, y)), list(map(Pair, x, y)))
    assert_source_gives(ArrayDataset((x, np.array(names))), [*zip(x, np.array(names), strict=True)])
    assert_source_gives(
        ArrayDataset({"in": (x, names), "at": ArrayDataset.INDEX, "name": PackedList(names)}),
        [{"in": (x[n], names[n]), "at": n, "name": names[n]} for n in range(9)],
    )


def test_rows_of_no_bytes_and_lists_of_numbers():
    empty = np.zeros((4, 0), np.float32)
    expected = list(zip(empty, np.arange(4), strict=True))
    assert_source_gives(ArrayDataset((empty, [0, 1, 2, 3])), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.bfloat16])
def test_tensors(dtype):
    tensor = torch.arange(60).reshape(6, 10).remainder(7).to(dtype).T
    rows = list(tensor if dtype is torch.bfloat16 else tensor.numpy())
    assert_source_gives(ArrayDataset(tensor), rows)


def test_a_tensor_that_moves_to_shared_memory_is_followed():
    tensor = torch.zeros(1_000_000)
    dataset = ArrayDataset(tensor)
    tensor.share_memory_().fill_(3)
    assert read_batch(dataset, [5]).tolist() == [3]
    assert dataset[7] == 3


def test_editing_a_sample_or_a_batch_leaves_the_source_alone():
    fields = (np.zeros((3, 2)), torch.zeros(3, 2), [np.zeros(2), np.zeros(3), np.zeros(1)])
    for value in (*ArrayDataset(fields)[1], *read_batch(ArrayDataset(fields[:2]), [0, 1, 2])):
        value += 1
    assert not any(row.any() for field in fields for row in field)


def test_a_memory_map_is_pickled_by_name_unless_it_has_edits_or_no_file(tmp_path):
    array = numbers((1000, 100))
    np.save(tmp_path / "x.npy", array)
    by_name = ArrayDataset(np.load(tmp_path / "x.npy", mmap_mode="r")[10:])
    assert len(pickle.dumps(by_name)) < 2000
    edited = np.load(tmp_path / "x.npy", mmap_mode="c")
    edited[0] = -1
    assert (pickle.loads(pickle.dumps(ArrayDataset(edited)))[0] == -1).all()
    (tmp_path / "x.npy").unlink()
    assert_same(pickle.loads(pickle.dumps(by_name))[0], array[10])


@pytest.mark.parametrize("bytes_per_call", [150, 1000])
def test_a_copy_too_large_for_one_system_call_is_split(tmp_path, monkeypatch, bytes_per_call):
    monkeypatch.setattr(mapped, "_MOST_BYTES_PER_CALL", bytes_per_call)
    np.save(tmp_path / "x.npy", array := numbers((20, 100)))
    assert_source_gives(ArrayDataset(np.load(tmp_path / "x.npy", mmap_mode="r")), list(array))


def test_records_and_objects_are_left_to_the_collate_function():
    records = np.array([(1, 2.5), (3, 4.5)], [("a", "i4"), ("b", "f8")])
    assert_source_gives(ArrayDataset(records), list(records), batches=False)
    assert read_batch(ArrayDataset(records), [0]) is None
    ArrayDataset(records)[0]["a"] = 9
    assert records[0]["a"] == 1
    notes = [{"n": 1}, {"n": 2}]
    dataset = ArrayDataset({"note": notes})
    assert default_collate(dataset.__getitems__([1, 0]))["note"]["n"].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"x": np.zeros(3), "y": np.zeros(4)}, ValueError, "'x' has 3 samples.*'y' has 4"),
        ([np.zeros(3), np.zeros(3)], TypeError, "either fields or samples"),
        ({"x": np.array(1)}, ValueError, "'x' is a single value"),
        ({"x": "data.npy"}, TypeError, "'x' is a str"),
        (np.ma.zeros(3), TypeError, "masked"),
        ({}, ValueError, "no data"),
    ],
)
def test_bad_fields(fields, error, message):
    with pytest.raises(error, match=message):
        ArrayDataset(fields)


def test_bad_calls():
    with pytest.raises(TypeError, match="one tuple or dict"):
        ArrayDataset(np.zeros(3), np.zeros(3))
    with pytest.raises(IndexError, match="index 3 is out of range"):
        ArrayDataset(np.zeros(3))[3]


def test_a_list_of_64_bit_hashes_is_not_rounded():
    hashes = [2**63 + 1, -1]
    assert [sample["hash"] for sample in ArrayDataset({"hash": hashes})] == hashes
