import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline import NpyDataset
from tests.sources.checks import (
    NUMBER_DTYPES,
    assert_same,
    assert_source_gives,
    native,
    numbers,
    quick,
    read_batch,
)


def save(path, array, version=None):
    path.parent.mkdir(exist_ok=True)
    with open(path, "wb") as file:
        np.lib.format.write_array(file, np.asarray(array), version)
    return path


def save_folder(folder, arrays, names=None):
    for name, array in zip(names or range(len(arrays)), arrays, strict=True):
        save(folder / f"{name}.npy", array)
    return folder


formats = st.tuples(st.sampled_from("CF"), st.sampled_from([(1, 0), (2, 0), (3, 0)]), st.booleans())


@quick
@given(
    shape=st.lists(st.sampled_from([0, 1, 3, 20]), max_size=3),
    dtype=st.sampled_from(NUMBER_DTYPES),
    formats=st.lists(formats, min_size=1, max_size=4),
)
def test_files_in_any_format_read_as_numpy_does(tmp_path_factory, shape, dtype, formats):
    root = tmp_path_factory.mktemp("npy é")
    data = numbers((len(formats), *shape), dtype)
    for row, (order, version, swap) in enumerate(formats):
        stored = data.dtype.newbyteorder() if swap else data.dtype
        save(root / "x" / f"{row}.npy", np.array(data[row], stored, order=order), version)
    order, version, _ = formats[0]
    save(root / "all.npy", np.array(data, order=order), version)
    expected = [(np.asarray(row), row) for row in native(data)]
    assert_source_gives(NpyDataset((root / "x", root / "all.npy")), expected)


def test_natural_order_and_pairing_with_index_and_path(tmp_path):
    for name in (10, 2, 1):
        save(tmp_path / "x" / f"s{name}.npy", [name])
        save(tmp_path / "y" / f"s{name}.NPY", [-name])
    (tmp_path / "x" / "._s2.npy").write_bytes(b"macOS")
    fields = {"at": NpyDataset.INDEX, "x": tmp_path / "x", "y": str(tmp_path / "y")}
    assert_source_gives(
        NpyDataset(fields | {"path": NpyDataset.PATH}),
        [
            {"at": at, "x": np.array([n]), "y": np.array([-n]), "path": f"{tmp_path}/x/s{n}.npy"}
            for at, n in enumerate((1, 2, 10))
        ],
    )


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    save_folder(tmp_path / "x", [[7]])
    monkeypatch.chdir(tmp_path)
    dataset = NpyDataset("x")
    monkeypatch.chdir("/")
    assert dataset[0] == 7


def test_records_strings_and_a_header_from_python_2(tmp_path):
    records = np.array([(1, 2.5), (3, 4.5)], [("温度", ">i4"), ("b", "f8")])
    assert_source_gives(NpyDataset(save(tmp_path / "r.npy", records, (3, 0))), records, False)
    words = np.array(["a", "héllo"])
    assert_source_gives(NpyDataset(save(tmp_path / "w.npy", words)), list(words))
    assert NpyDataset(save_folder(tmp_path / "w", list(words)))[1] == "héllo"
    path = save(tmp_path / "old.npy", np.arange(6).reshape(3, 2))
    path.write_bytes(path.read_bytes().replace(b"(3, 2), }  ", b"(3L, 2L), }"))
    assert NpyDataset(path)[2].tolist() == [4, 5]


def test_uneven_shapes_need_a_transform_or_a_collate_function(tmp_path):
    arrays = [numbers((n, 2), seed=n) for n in (3, 3, 5)]
    dataset = NpyDataset({"x": save_folder(tmp_path / "x", arrays)})
    assert_source_gives(dataset, [{"x": array} for array in arrays], batches=False)
    with pytest.raises(ValueError, match=r"'x'.* \(3, 2\) in .*1\.npy' but \(5, 2\) in .*2\.npy'"):
        read_batch(dataset, [1, 2])
    assert_same(read_batch(dataset, [2, 2])["x"], np.stack([arrays[2]] * 2))
    assert_same(dataset.with_transform(lambda sample: sample["x"][:3])[2], arrays[2][:3])


def test_another_dtype_is_named(tmp_path):
    dataset = NpyDataset({"x": save_folder(tmp_path, [np.zeros(2, "f4"), np.zeros(2, "i4")])})
    for read in (lambda: dataset[1], lambda: read_batch(dataset, [0, 1])):
        with pytest.raises(ValueError, match=r"'x'.* float32 in .*0\.npy' but int32 in .*1\.npy'"):
            read()


def test_a_file_without_its_partner_is_named(tmp_path):
    x, y = save_folder(tmp_path / "x", [1, 2, 3]), save_folder(tmp_path / "y", [1, 3], [0, 2])
    with pytest.raises(ValueError, match=r"/y' has no partner for '1\.npy'"):
        NpyDataset((x, y))


@pytest.mark.parametrize("names", [[0, 1, 2], [1, 2, 3], ["v2_000", "v2_001", "v2_002"]])
def test_names_that_count_pair_with_rows(tmp_path, names):
    fields = save_folder(tmp_path / "x", [5, 6, 7], names), save(tmp_path / "y.npy", [5, 6, 7])
    assert all(x == y for x, y in NpyDataset(fields))


@pytest.mark.parametrize(
    "names", [["a", "b", "c"], [0, 1, 3], [2, 3, 4], [0, 1], ["a0", "b1", "c2"], [0, 1, "01"]]
)
def test_other_names_do_not(tmp_path, names):
    fields = save_folder(tmp_path / "x", [0] * len(names), names), save(tmp_path / "y.npy", [0] * 3)
    with pytest.raises(ValueError, match="only if their names count"):
        NpyDataset(fields)


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("an object array was unpickled",)


DAMAGE = {
    "is empty": lambda data: b"",
    "does not begin": lambda data: pickle.dumps(Bomb()),
    "npz archive": lambda data: b"PK\3\4" + data,
    "unknown .npy version": lambda data: data[:6] + b"\x09" + data[7:],
    "claims 128 bytes for itself": lambda data: data[:50],
    "claims 80 bytes of data.*holds 79": lambda data: data[:-1],
    "claims 8,000,000,000,000 bytes": lambda data: data.replace(
        b"(10,), }" + b" " * 11, b"(1000000000000,), }"
    ),
    "corrupt .npy header": lambda data: data.replace(b"(10,)", b"(-1,)"),
    "corrupt .npy header:": lambda data: data.replace(b"'descr'", b"'de{cr "),
    "holds Python objects": lambda data: data.replace(b"'<f8'", b"'|O' "),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_named_with_its_field_and_the_cause(tmp_path, message):
    dataset = NpyDataset({"x": save_folder(tmp_path, np.zeros((2, 10)))})
    path = tmp_path / "1.npy"
    path.write_bytes(DAMAGE[message](path.read_bytes()))
    reads = lambda: dataset[1], lambda: read_batch(dataset, [0, 1]), lambda: NpyDataset({"x": path})
    for read in reads:
        with pytest.raises(ValueError, match=rf"field 'x'.*1\.npy' .*{message}"):
            read()


def test_a_real_object_array_is_never_unpickled(tmp_path):
    with pytest.raises(ValueError, match="holds Python objects"):
        NpyDataset(save(tmp_path / "x.npy", np.array([Bomb()])))


def test_an_error_comes_when_its_own_sample_is_due(tmp_path):
    dataset = NpyDataset(save_folder(tmp_path, [[0], [1], [2]]))
    os.remove(tmp_path / "2.npy")
    samples = dataset.read_samples(np.arange(3))
    assert [next(samples), next(samples)] == [0, 1]
    with pytest.raises(FileNotFoundError, match=r"2\.npy"):
        next(samples)


def test_bad_fields(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"field 'x'.*no \.npy files"):
        NpyDataset({"x": tmp_path})
    with pytest.raises(FileNotFoundError, match=r"field 1.*no file or folder"):
        NpyDataset((tmp_path, tmp_path / "absent"))
    with pytest.raises(TypeError, match="is a list"):
        NpyDataset({"x": [tmp_path]})
    with pytest.raises(ValueError, match=r"a\.npy.* has 2 samples.*b\.npy.* has 1"):
        NpyDataset((save(tmp_path / "a.npy", [1, 2]), save(tmp_path / "b.npy", [1])))
    with pytest.raises(ValueError, match="single value"):
        NpyDataset(save(tmp_path / "c.npy", 1))
