"""What datasets hold, and how it reaches the workers."""

import collections
import multiprocessing
import os
import pickle
import threading
import time

import h5py
import numpy as np
import psutil
import pytest
import torch

import feedline
from tests.engine.support import Items, flat, run_script, start_methods

started_anew = pytest.mark.parametrize("method", ["spawn", "forkserver"])


class OpenFiles:
    def __init__(self, folder):
        numbers = np.arange(200 * 4096).reshape(200, -1)
        numbers.tofile(folder / "raw é")
        np.savez(folder / "all.npz", **{f"row{n}": row for n, row in enumerate(numbers)})
        np.save(folder / "all.npy", numbers)
        (folder / "lines").write_text("".join(f"{n:08}\n" for n in range(200)))
        with h5py.File(folder / "all.h5", "w") as file:
            file["group/rows"] = numbers
        self.raw = open(folder / "raw é", "rb")  # noqa: SIM115
        self.text = open(folder / "lines")  # noqa: SIM115
        self.archive = np.load(folder / "all.npz")
        self.file = h5py.File(folder / "all.h5")
        self.rows = self.file["group/rows"]
        self.mapped = np.load(folder / "all.npy", mmap_mode="r")[::-1, 1:]

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.raw.seek(index * 4096 * 8)
        self.text.seek(index * 9)
        time.sleep(0.0005)
        assert isinstance(self.mapped, np.memmap) and not self.mapped.flags.writeable
        return np.array(
            [
                np.frombuffer(self.raw.read(8), np.int64)[0],
                int(self.text.readline()) * 4096,
                self.archive[f"row{index}"][0],
                self.file["group"]["rows"][index, 0],
                self.rows[index, 0],
                self.mapped[199 - index, 0] - 1,
            ]
        )

    def close(self):
        for file in (self.raw, self.text, self.archive, self.file):
            file.close()


@start_methods
def test_open_files_read_as_in_one_process(tmp_path, method):
    dataset = OpenFiles(tmp_path)
    with feedline.DataLoader(dataset, 5, num_workers=2, multiprocessing_context=method) as loader:
        for loader.seed in (None, 0):
            assert torch.cat(list(loader)).tolist() == [[4096 * n] * 6 for n in range(200)]
    assert dataset.raw.tell() == 0
    dataset.close()


@started_anew
def test_workers_see_each_epochs_dataset(method, monkeypatch):
    Local = collections.namedtuple("Local", "pid value plain shared variable")
    counter = multiprocessing.get_context(method).Value("i", 0)

    class Changing:
        array, plain, shared = np.zeros(1000), torch.zeros(1000), torch.zeros(1).share_memory_()

        def __init__(self):
            self.array, self.plain, self.shared = self.array, self.plain, self.shared

        def __len__(self):
            return 1

        def __getitem__(self, index):
            counter.value += 1
            self.array += 1
            self.shared += 1
            return Local(os.getpid(), self.array[0], self.plain[0], 0, os.environ["EPOCH"])

    dataset, pids = Changing(), set()
    with feedline.DataLoader(dataset, num_workers=1, multiprocessing_context=method) as loader:
        for epoch in range(3):
            monkeypatch.setenv("EPOCH", str(epoch))
            dataset.array[0] = dataset.plain[0] = 10 * epoch
            (batch,) = loader
            assert type(batch) is Local
            assert (batch.value, batch.plain) == (10 * epoch + 1, 10 * epoch)
            assert batch.variable == (str(epoch),)
            pids.add(int(batch.pid))
        assert len(pids) == 3
        assert (counter.value, dataset.shared, dataset.array[0]) == (3, 3, 20)
        dataset.lock = multiprocessing.get_context(method).Lock()  # It can only be inherited.
        assert next(iter(loader)).value == 21


def test_large_arrays_are_held_once():
    def private_bytes(index):
        assert sum(array.sum() for array in arrays) == 16 * 2**20
        return psutil.Process().memory_info().rss - psutil.Process().memory_info().shared

    def measure():
        options = {"num_workers": 1, "multiprocessing_context": "forkserver"}
        with feedline.DataLoader(Items(1, private_bytes), None, **options) as loader:
            return next(iter(loader))

    arrays = [np.array([16.0 * 2**20])]
    baseline = measure()
    arrays = [np.ones(4 << 20), np.ones(8 << 20)[::2], torch.ones(4 << 20), *np.ones((1024, 4096))]
    assert measure() - baseline < 8 << 20


def test_what_cannot_be_pickled_is_named():
    dataset = Items(2)
    dataset.sources = {"train": [1, Items(1, threading.Lock())]}
    loader = feedline.DataLoader(dataset, num_workers=1, multiprocessing_context="spawn")
    path = r"dataset\.sources\['train'\]\[1\]\.function"
    with pytest.raises(pickle.PicklingError, match=rf"{path} \(a _thread.lock\).*worker_init_fn"):
        iter(loader)


def test_classes_of_a_script_and_of_its_guarded_part(tmp_path):
    source = """
        import collections, threading
        import feedline

        LOCK = threading.Lock()
        Top = collections.namedtuple("Top", "value")

        class Importable:
            def __len__(self):
                return 2

            def __getitem__(self, index):
                with LOCK:
                    return Top(self.transform(index))

        if __name__ == "__main__":
            class Guarded:
                def __call__(self, index):
                    return index + offset

            dataset = Importable()
            dataset.transform = Guarded()
            loader = feedline.DataLoader(dataset, 2, num_workers=1, multiprocessing_context="spawn")
            for offset in (10, 20):
                (batch,) = loader
                print(type(batch) is Top, *batch.value.tolist())
    """
    assert run_script(tmp_path, source) == "True 10 11\nTrue 20 21\n"


def test_tasks_and_replies_larger_than_any_socket_buffer():
    keys = [f"{number:0200}" for number in range(30_000)]
    for seed in (None, 0):
        loader = feedline.DataLoader(Items(0, str), 5000, sampler=keys, num_workers=2, seed=seed)
        assert [key for batch in loader for key in batch] == keys


def test_a_deep_prefetch():
    assert flat(feedline.DataLoader(range(3000), num_workers=2, prefetch_factor=1000)) == list(
        range(3000)
    )
