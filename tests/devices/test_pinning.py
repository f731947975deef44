"""`pin_memory=True`, with an accelerator's allocator played by `clone`."""

import threading
import types

import pytest
import torch

import feedline
from tests.devices.simulation import raw
from tests.devices.test_ordering import sample
from tests.engine.support import Items, assert_same, eventually


@pytest.fixture
def pinned(monkeypatch):
    """Each pinned tensor by address. Like torch's allocator, this keeps it while a copy runs."""
    blocks = {}

    def pin_memory(tensor, device=None):
        copy = tensor.clone()
        blocks[copy.data_ptr()] = copy
        return copy

    devices = types.SimpleNamespace(current_device=lambda: 0, set_device=lambda index: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "get_device_module", lambda: devices)
    return blocks


@pytest.mark.parametrize("workers", [0, 2])
def test_a_copy_may_outlive_its_batch(pinned, workers):
    threads = torch.get_num_threads()
    reading = []
    for batch in feedline.DataLoader(Items(320, sample), 8, num_workers=workers, pin_memory=True):
        assert all(tensor.data_ptr() in pinned for tensor in batch)
        reading.append(raw(batch[0]))
    expected = [batch[0] for batch in feedline.DataLoader(Items(320, sample), 8)]
    assert_same(reading, list(map(raw, expected)))
    assert torch.get_num_threads() == threads
    eventually(lambda: not any("feedline-pin" in t.name for t in threading.enumerate()))
