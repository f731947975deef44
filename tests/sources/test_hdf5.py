import gc
import multiprocessing
import pickle
import zlib

import h5py
import hdf5plugin
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset

from feedline import DataLoader, HDF5Dataset
from feedline.sources.columns import chunked
from feedline.storage import budget
from feedline.storage.open_files import MOST_OPEN_FILES
from feedline.system.files import ON_LINUX
from tests.sources.checks import (
    NUMBER_DTYPES,
    assert_source_gives,
    count_inflations,
    native,
    numbers,
    quick,
    read_batch,
)

OUR_FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"shuffle": True},
    {"fletcher32": True},
]
OTHER_FILTERS = [{"compression": "lzf", "shuffle": True}, dict(hdf5plugin.Zstd())]


def write(path, data, name="x", **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=data, **options)
    return path


@st.composite
def storages(draw, rank):
    if draw(st.integers(0, 4)) == 0:
        return {}
    chunks = tuple(draw(st.sampled_from([1, 2, 5, 16])) for _ in range(rank))
    filters = draw(st.sampled_from(OUR_FILTERS + OTHER_FILTERS))
    return {"chunks": chunks, "maxshape": (None,) * rank, **filters}


@quick
@given(
    data=st.data(),
    shape=st.lists(st.sampled_from([1, 2, 5, 7]), max_size=3),
    lengths=st.lists(st.sampled_from([0, 1, 6, 33]), min_size=1, max_size=3).filter(sum),
    dtype=st.sampled_from(NUMBER_DTYPES),
    cache_limit=st.sampled_from([None, "1B", "300B", "5KB"]),
    alike=st.booleans(),
)
def test_any_storage_reads_as_h5py_does(
    tmp_path_factory, data, shape, lengths, dtype, cache_limit, alike
):
    root = tmp_path_factory.mktemp("hdf5 é")
    rows, storage = [], None
    for number, length in enumerate(lengths):
        if storage is None or not alike:
            storage = data.draw(storages(1 + len(shape)))
        path = write(root / f"{number + 9}.h5", numbers((length, *shape), dtype, number), **storage)
        with h5py.File(path) as file:
            rows += list(native(file["x"][:]))
    assert_source_gives(HDF5Dataset(root / "*.h5", "x", cache_limit=cache_limit), rows)


@pytest.mark.parametrize("filters", [None, *OUR_FILTERS])
@pytest.mark.parametrize("chunks", [(1, 6, 5), (8, 6, 5), (7, 4, 2)])
@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_common_storage_needs_no_h5py(tmp_path, monkeypatch, filters, chunks, version):
    data = numbers((30, 6, 5), "i2")
    with h5py.File(tmp_path / "a.h5", "w", libver=version) as file:
        options = {} if filters is None else {"chunks": chunks, **filters}
        file.create_dataset("x", data=data, **options)
    dataset = HDF5Dataset(tmp_path / "a.h5", "x")
    if filters != {"shuffle": True}:  # Its partial chunks cannot be told from unfiltered ones.
        monkeypatch.delattr(h5py, "File")
    assert_source_gives(dataset, list(data))


@pytest.mark.parametrize("version", ["earliest", "latest"])
@pytest.mark.parametrize("chunks", [(4, 3, 2), (12, 2, 4)])
@pytest.mark.parametrize(
    "maxshape",
    [(None, 9, 8), (12, None, 4), (20, None, 8), (12, 6, None), (12, None, None), (20, 9, 8)],
)
def test_each_kind_of_chunk_index_gives_the_rows_as_written(tmp_path, version, chunks, maxshape):
    data = numbers((12, 6, 4), "i4")
    with h5py.File(tmp_path / "a.h5", "w", libver=version) as file:
        file.create_dataset("x", data=data, chunks=chunks, maxshape=maxshape, compression="gzip")
    assert_source_gives(HDF5Dataset(tmp_path / "a.h5", "x"), list(data))


def unwritten_chunks(file, root):
    file.create_dataset("x", (20, 3), "f4", chunks=(4, 3), compression="gzip", fillvalue=7)[5] = 1


def virtual(file, root):
    layout = h5py.VirtualLayout((12, 3), "f4")
    write(root / "part.h5", numbers((5, 3)), **hdf5plugin.LZ4())
    layout[2:7] = h5py.VirtualSource("part.h5", "x", (5, 3))
    file.create_virtual_dataset("x", layout, fillvalue=-1)


def external_link(file, root):
    write(root / "other.h5", numbers((9, 3)), "deep/er")
    file["x"] = h5py.ExternalLink("other.h5", "deep/er")


def external_storage(file, root):
    file.create_dataset("x", data=numbers((9, 3)), external=[(root / "raw", 0, 1000)])


def soft_link(file, root):
    file["a/b"] = numbers((9, 3))
    file["x"] = h5py.SoftLink("/a/b")


def twelve_bits(file, root):
    kind = h5py.h5t.STD_I16LE.copy()
    kind.set_precision(12)
    kind.set_offset(2)
    h5py.h5d.create(file.id, b"x", kind, h5py.h5s.create_simple((9,)))
    file["x"][:] = np.arange(-4, 5)


def skipped_filter(file, root):
    dataset = file.create_dataset("x", (4, 2), "i4", chunks=(2, 2), compression=4, shuffle=True)
    data = numbers((2, 2), "i4").tobytes()
    dataset.id.write_direct_chunk((0, 0), data, filter_mask=0b11)
    dataset.id.write_direct_chunk((2, 0), zlib.compress(data), filter_mask=0b01)


def array_dtype(file, root):
    file.create_dataset("x", (9,), np.dtype(("f4", (2, 3))), chunks=(4,))[:] = numbers((9, 2, 3))


def made_with(data, **options):
    return lambda file, root: file.create_dataset("x", data=data, **options)


UNKNOWN_FILTER = {"compression": 31999, "allow_unknown_filter": True}
RAGGED = np.array([np.arange(n, dtype="i4") for n in (3, 0, 5)], h5py.vlen_dtype("i4"))
RECORDS = np.array([(1, [2, 3]), (4, [5, 6])], [("a", ">i2"), ("b", "f8", 2)])
UNUSUAL = {
    function.__name__: function
    for function in (
        *(unwritten_chunks, virtual, external_link, external_storage, soft_link),
        *(twelve_bits, skipped_filter, array_dtype),
    )
} | {
    "never written": lambda file, root: file.create_dataset("x", (5, 2), "i2", fillvalue=3),
    "filter that all chunks skipped": made_with(numbers((20, 3)), chunks=(4, 3), **UNKNOWN_FILTER),
    "scale-offset": made_with(numbers((20, 3)) / 7, scaleoffset=2),
    "blosc": made_with(numbers((200, 30)), **hdf5plugin.Blosc()),
    "enum": made_with(np.array([0, 1, 1], h5py.enum_dtype({"no": 0, "yes": 1}, "i1"))),
    "strings": made_with(["a", "héllo", ""], dtype=h5py.string_dtype()),
    "fixed strings": made_with(np.array([b"a", b"hello"]), compression="gzip"),
    "variable length": made_with(RAGGED),
    "compound": made_with(RECORDS),
    "compressed compound": made_with(RECORDS, compression="gzip"),
}


@pytest.mark.parametrize("user_block", [0, 512])
@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_storage_equals_h5py(tmp_path, kind, user_block):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=user_block) as file:
        UNUSUAL[kind](file, tmp_path)
    with h5py.File(tmp_path / "a.h5") as file:
        rows = [file["x"][row] for row in range(len(file["x"]))]
    batches = "compound" not in kind and kind != "variable length"
    assert_source_gives(HDF5Dataset(tmp_path / "a.h5", "x"), rows, batches)


def test_nested_names_index_and_path_in_a_list_of_files(tmp_path):
    paths = [tmp_path / "b[1].h5", tmp_path / "a.h5"]
    for number, path in enumerate(paths):
        write(path, [number, number], "obs/state")
        write(path, np.array([b"x" * (2 - number), b""]), "name")
    fields = {"s": "/obs/state", "n": "name", "at": HDF5Dataset.INDEX, "in": HDF5Dataset.PATH}
    names = np.array([b"xx", b"", b"x", b""])
    assert_source_gives(
        HDF5Dataset(paths, fields),
        [
            {"s": np.int64(n // 2), "n": names[n], "at": n, "in": str(paths[n // 2])}
            for n in range(4)
        ],
    )


@pytest.mark.parametrize("options", [{}, {"compression": "lzf", "chunks": (1, 2)}])
def test_many_files_keep_few_open(tmp_path, options):
    count = MOST_OPEN_FILES * 2 + 20
    for number in range(count):
        write(tmp_path / f"{number}.h5", [[number, 1]], **options)
    gc.collect()
    process = psutil.Process()
    before = process.num_fds()
    dataset = HDF5Dataset(tmp_path / "*.h5", "x")
    assert not [file for file in process.open_files() if file.path.endswith(".h5")]
    assert read_batch(dataset, range(count))[:, 0].tolist() == list(range(count))
    assert process.num_fds() <= before + MOST_OPEN_FILES + 2  # The cache has one or two.
    del dataset
    assert process.num_fds() == before


def test_a_pickle_holds_neither_data_nor_handles(tmp_path):
    dataset = HDF5Dataset(write(tmp_path / "a.h5", numbers((500, 500)), compression="lzf"), "x")
    dataset[0]
    assert len(pickle.dumps(dataset)) < 3000


def test_a_file_that_this_process_is_still_writing_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [1, 2]
        with pytest.raises(OSError, match="close it first"):
            HDF5Dataset(tmp_path / "a.h5", "x")
        assert file["x"][1] == 2


@pytest.mark.skipif(not ON_LINUX, reason="elsewhere two workers may decode one chunk at once")
@pytest.mark.parametrize("large_slab_bytes", [1, 1 << 30])
def test_workers_decode_each_chunk_once_between_them(tmp_path, monkeypatch, large_slab_bytes):
    monkeypatch.setattr(chunked, "_LARGE_SLAB_BYTES", large_slab_bytes)
    data = numbers((400, 40, 40))
    dataset = HDF5Dataset(write(tmp_path / "a.h5", data, chunks=(20, 8, 8), compression=1), "x")
    context = multiprocessing.get_context("fork")
    decoded = count_inflations(monkeypatch)

    def read_all():
        for indices in np.random.default_rng(0).permutation(400).reshape(-1, 50):
            assert np.array_equal(read_batch(dataset, indices), data[indices])

    workers = [context.Process(target=read_all) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0
    read_all()
    assert decoded.value == 20 * 5 * 5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"compression": "gzip"}, "corrupt chunk at row 4.*gzip"),
        ({"fletcher32": True}, "corrupt chunk at row 4.*fletcher32"),
        ({"compression": "lzf", "fletcher32": True}, ""),
    ],
)
def test_a_corrupt_chunk_is_named(tmp_path, options, cause):
    path = write(tmp_path / "a.h5", numbers((8, 100)), chunks=(4, 100), **options)
    with h5py.File(path) as file:
        chunk = file["x"].id.get_chunk_info(1)
    content = bytearray(path.read_bytes())
    content[chunk.byte_offset + chunk.size // 2] ^= 0x10
    path.write_bytes(content)
    dataset = HDF5Dataset(path, "x")
    dataset[0]
    for _ in range(2):  # Nothing of it may have reached the cache.
        with pytest.raises(OSError, match=rf"dataset 'x'.*a\.h5.*{cause}"):
            dataset[5]


@pytest.mark.parametrize("size", [3, 5])
def test_a_chunk_of_the_wrong_size_is_corrupt(tmp_path, size):
    path = write(tmp_path / "a.h5", np.zeros((1, 4), "u1"), compression="gzip")
    with h5py.File(path, "a") as file:
        file["x"].id.write_direct_chunk((0, 0), zlib.compress(bytes(size)))
    with pytest.raises(OSError, match="corrupt chunk"):
        HDF5Dataset(path, "x")[0]


def test_bad_input_names_the_file_the_field_and_the_cause(tmp_path):
    a = write(write(tmp_path / "a.h5", np.zeros((3, 2)), "g/x"), np.zeros(4), "y")
    b = write(tmp_path / "b.h5", np.zeros((3, 5)), "g/x")
    c = write(write(tmp_path / "c.h5", np.zeros((3, 2), "f4"), "g/x"), 1.0, "one")
    with h5py.File(c, "a") as file:
        file["gone"] = h5py.ExternalLink("absent.h5", "x")
        odd = file.create_dataset("odd", (4,), "u1", chunks=(2,), **UNKNOWN_FILTER)
        odd.id.write_direct_chunk((0,), b"ab", filter_mask=1)
        odd.id.write_direct_chunk((2,), b"cd")
    (tmp_path / "text.h5").write_text("not HDF5")
    (tmp_path / "cut.h5").write_bytes(a.read_bytes()[:-10])
    for files, fields, error, message in [
        (a, "z", KeyError, r"a\.h5' has no dataset 'z'\. It has 'g/x', 'y'"),
        (a, "g", KeyError, r"'g' in .*a\.h5' is a Group, not a dataset\. It has 'g/x'"),
        (a, ["g/x", "y"], ValueError, r"a\.h5': 'g/x' has 3 rows, but 'y' has 4"),
        ([a, b], "g/x", ValueError, r"'g/x' has rows of shape \(2,\) in .*a\.h5' but \(5,\) in"),
        ([a, c], "g/x", ValueError, r"'g/x' has dtype float64 in .* but float32 in .*c\.h5"),
        (c, "one", ValueError, "'one' in .* is a single value"),
        (c, "gone", OSError, r"'gone' in .*broken link to 'x' in 'absent\.h5'"),
        (c, "odd", OSError, "'odd' in .* needs HDF5 filter 31999"),
        (tmp_path / "text.h5", "x", OSError, r"cannot open .*text\.h5"),
        (tmp_path / "cut.h5", "y", OSError, r"cut\.h5.*truncated"),
        (tmp_path / "*.hdf", "x", FileNotFoundError, r"matches .*\*\.hdf"),
        (tmp_path, "x", IsADirectoryError, "pass a glob"),
        ([], "x", ValueError, "empty"),
        (a, {"x": 3}, TypeError, "field 'x' must be the name"),
    ]:
        with pytest.raises(error, match=message):
            HDF5Dataset(files, fields)


@pytest.mark.parametrize("cache_limit", [None, "500B"])
def test_a_dataset_for_each_compressed_episode_keeps_few_descriptors(tmp_path, cache_limit):
    episodes = numbers((400, 30, 7))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, episode in enumerate(episodes):
            file.create_dataset(str(number), data=episode, chunks=(10, 7), compression=1)
    gc.collect()
    before = psutil.Process().num_fds()
    parts = [HDF5Dataset(tmp_path / "a.h5", str(n), cache_limit=cache_limit) for n in range(400)]
    assert psutil.Process().num_fds() <= before + 2
    for batch in DataLoader(ConcatDataset(parts), 12_000, num_workers=1):
        assert np.array_equal(batch, episodes.reshape(-1, 7))


def test_datasets_beyond_the_memory_budget_take_turns_in_one_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "next_share", lambda: 0)
    monkeypatch.setattr(budget, "_SMALLEST_LIMIT_BYTES", 50_000)
    data = numbers((3, 100, 100))
    paths = [write(tmp_path / f"{n}.h5", data[n], chunks=(10, 50), compression=1) for n in range(3)]
    datasets, decoded = [HDF5Dataset(path, "x") for path in paths], count_inflations(monkeypatch)
    for number, total in [(0, 20), (0, 20), (1, 40), (2, 60), (0, 80)]:
        assert np.array_equal(read_batch(datasets[number], range(100)), data[number])
        assert decoded.value == total
