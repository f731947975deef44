"""Packed HDF5 fields give what netCDF4 gives, with NaN where it masks."""

import warnings

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline import BlockShuffleSampler, HDF5Dataset, Windows
from tests.sources.checks import quick, read_batch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Its wheels may be built against another NumPy.
    import netCDF4


def counts(dtype, seed=0):
    """Among them are the type's extremes, and so its default fill value."""
    info = np.iinfo(dtype) if np.dtype(dtype).kind != "f" else np.iinfo("i2")
    pool = [info.min, info.min + 1, info.max - 1, info.max, 0, 1, 5, 7, 50, 100]
    return np.random.default_rng(seed).choice(np.array(pool, dtype), (8, 6))


def write(path, stored, attributes, **options):
    attributes = dict(attributes)
    with netCDF4.Dataset(path, "w") as file:
        axes = [file.createDimension(f"axis{n}", size) for n, size in enumerate(stored.shape)]
        options |= {"endian": "big"} if stored.dtype.byteorder == ">" else {}
        fill = attributes.pop("_FillValue", None)
        variable = file.createVariable("x", stored.dtype, axes, fill_value=fill, **options)
        variable.set_auto_maskandscale(False)
        variable[:] = stored
        for name, value in attributes.items():
            variable.setncattr(name, value)
    return path


def oracle(path):
    with netCDF4.Dataset(path) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About the attributes that it leaves unused.
        values = file["x"][:]
    return values.filled(np.nan) if values.dtype.kind == "f" else values


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def factors(*values):
    return st.builds(
        lambda kind, value: kind(value),
        st.sampled_from([np.float32, np.float64]),
        st.sampled_from(values),
    )


packings = st.fixed_dictionaries(
    {"scale_factor": factors(0.01, -3.7)},
    optional={
        "add_offset": factors(0, 273.15),
        "_FillValue": st.just(7),
        "missing_value": st.sampled_from([5, [1, 100], 0.5, 1e30]),
        "_Unsigned": st.sampled_from(["true", "false"]),
        "valid_min": st.just(1),
        "valid_max": st.just(50),
        "valid_range": st.just([5, 100]),
    },
)
STORAGES = [{}, {"zlib": True, "chunksizes": (3, 4)}, {"chunksizes": (2, 6), "fletcher32": True}]


@quick
@given(
    dtype=st.sampled_from(["i1", "u1", "<i2", "<u2", "<i4", "<f4"]),
    files=st.lists(st.tuples(packings, st.sampled_from(STORAGES)), min_size=1, max_size=3),
)
def test_each_file_is_unpacked_as_netcdf4_does_it(tmp_path_factory, dtype, files):
    root = tmp_path_factory.mktemp("packed")
    paths = [
        write(root / f"{number}.nc", counts(dtype, number), attributes, **options)
        for number, (attributes, options) in enumerate(files)
    ]
    parts = list(map(oracle, paths))
    dataset, expected = HDF5Dataset(paths, "x"), np.concatenate(parts)
    order = np.random.default_rng(0).permutation(len(expected))
    assert_equal(read_batch(dataset, order), expected[order])
    assert_equal(np.array(list(dataset)), expected)
    windows = Windows(dataset, (3, 2), (5, 4), axis=0)
    patches = [part[y : y + 3, x : x + 2] for part in parts for y in (0, 5) for x in (0, 4)]
    assert_equal(read_batch(windows, range(len(windows))), np.array(patches))
    assert_equal(np.array(list(windows)), np.array(patches))
    stored = np.concatenate([counts(dtype, number) for number in range(len(files))])
    assert_equal(read_batch(HDF5Dataset(paths, "x", unpack=False), order), stored[order])


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        (">i2", {"scale_factor": 0.5, "_FillValue": 5}),
        ("i2", {"add_offset": np.float32(2.5)}),
        ("i2", {"scale_factor": np.float32(1), "add_offset": 0.0}),
        ("i1", {"_Unsigned": "true"}),
        ("i1", {"_Unsigned": "true", "scale_factor": 0.5, "valid_range": np.int8([1, -128])}),
        ("u1", {"scale_factor": 1.0}),
    ],
)
def test_special_cases_are_netcdf4s_too(tmp_path, dtype, attributes):
    path = write(tmp_path / "a.nc", counts(dtype), attributes)
    assert_equal(np.array(list(HDF5Dataset(path, "x"))), np.asarray(oracle(path)))


def test_a_file_that_is_not_packed_joins_those_that_are(tmp_path):
    paths = [
        write(tmp_path / "1.nc", counts("f4"), {"_FillValue": 7}),
        write(tmp_path / "2.nc", counts("i2"), {"scale_factor": 0.25}),
    ]
    expected = np.concatenate(list(map(oracle, paths)))
    assert_equal(read_batch(HDF5Dataset(paths, "x"), range(16)), expected)
    assert_equal(read_batch(HDF5Dataset(paths[0], "x"), range(8)), counts("f4"))


def write_with_h5py(path, stored, attributes, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=stored, **options).attrs.update(attributes)
    return path


@pytest.mark.parametrize("options", [{"compression": "lzf"}, {"external": [("raw", 0, 1000)]}])
def test_what_h5py_reads_is_unpacked_too(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    attributes = {"scale_factor": 0.1, "add_offset": 3.0, "_FillValue": np.int16(7)}
    dataset = HDF5Dataset(write_with_h5py("a.h5", counts("i2"), attributes, **options), "x")
    assert_equal(read_batch(dataset, range(8)), oracle(write("a.nc", counts("i2"), attributes)))
    if "compression" in options:
        assert sorted(BlockShuffleSampler(dataset)) == list(range(8))


def test_whole_factors_do_not_overflow(tmp_path):
    path = write_with_h5py(tmp_path / "a.h5", np.int16([30_000]), {"scale_factor": np.int16(10)})
    assert HDF5Dataset(path, "x")[0] == 300_000


@pytest.mark.parametrize("factor", ["half", [1.0, 2.0]])
def test_a_factor_that_is_not_a_number_is_named(tmp_path, factor):
    path = write_with_h5py(tmp_path / "a.h5", [1], {"scale_factor": factor})
    with pytest.raises(ValueError, match=r"'x' in .*a\.h5': its scale_factor is .*unpack=False"):
        HDF5Dataset(path, "x")
    assert HDF5Dataset(path, "x", unpack=False)[0] == 1
