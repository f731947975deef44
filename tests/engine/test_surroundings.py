"""The loader in daemon processes, under `inference_mode`, and beside stand-ins for CUDA."""

import multiprocessing
import os
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline
from tests.engine.support import Items, all_draws, flat, picture


def auto_epoch():
    return flat(
        feedline.DataLoader(
            Items(40, lambda index: index + np.random.rand()), 4, True, num_workers="auto", seed=0
        )
    )


def test_auto_in_a_daemon_process_gives_the_same_batches():
    with multiprocessing.Pool(1) as pool:
        assert pool.apply(auto_epoch) == auto_epoch()


def test_auto_keeps_data_on_a_device_in_the_training_process():
    class OnDevice(Items):
        def __getitem__(self, index):
            return self.rows[index], os.getpid()

    dataset = OnDevice(8)
    dataset.rows = torch.empty(8, device="meta")
    loader = feedline.DataLoader(data.Subset(dataset, range(8)), 2, num_workers="auto")
    assert set(flat(pids for _, pids in loader)) == {os.getpid()}


def test_auto_has_workers_beside_other_tensors_on_a_device():
    dataset = Items(8, lambda index: os.getpid())
    dataset.class_weights = torch.empty(3, device="meta")
    assert os.getpid() not in flat(feedline.DataLoader(dataset, 2, num_workers="auto"))


@pytest.mark.parametrize(
    ("sample", "options"), [(picture, {"num_workers": 2}), (all_draws, {"seed": 0})]
)
def test_one_step_under_inference_mode_leaves_later_batches_plain(sample, options):
    batches = iter(feedline.DataLoader(Items(400, sample), 4, **options))
    for _ in range(5):
        time.sleep(0.02)
        with torch.inference_mode():
            next(batches)
        assert not next(batches)[0].is_inference()


@pytest.fixture
def cuda(monkeypatch):
    """Enough of it for the stats. An event that a forked child frees ends that child."""
    pid = os.getpid()

    class Event:
        def __init__(self, enable_timing):
            self.record, self.query = lambda stream: None, lambda: False

        def __del__(self):
            if os.getpid() != pid:
                os._exit(134)

    stand_ins = {
        "is_initialized": lambda: os.getpid() == pid,
        "current_device": lambda: 0,
        "current_stream": lambda device: None,
        "is_current_stream_capturing": lambda: False,
        "memory_reserved": lambda device: 1,
        "Event": Event,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)


def test_an_allocator_without_statistics_ends_no_run(cuda, monkeypatch):
    def refuse(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    monkeypatch.setattr(torch.cuda, "memory_reserved", refuse)
    assert flat(feedline.DataLoader(range(8), 4)) == list(range(8))


def test_a_forked_child_frees_none_of_its_parents_events(cuda):
    loader = feedline.DataLoader(range(40), 4)
    list(loader)
    child = multiprocessing.Process(target=list, args=(loader,))
    child.start()
    child.join()
    assert loader.stats.gpu_idle_s is not None and child.exitcode == 0


def test_a_default_device_applies_to_collation_as_in_torch():
    with torch.device("meta"):
        batches = feedline.DataLoader(Items(8, lambda index: (index, np.ones(2))), 4, seed=0)
        assert all(column.is_meta for batch in batches for column in batch)
