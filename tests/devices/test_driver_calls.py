"""The calls to CUDA that the simulated device replaces, against stand-ins for `torch.cuda`."""

import contextlib
import threading

import numpy as np
import pytest
import torch

from feedline.devices import cuda
from feedline.system.gpu_idle import GpuIdle


class Runtime:
    """Like CUDA's, keeps a refusal as the last error, until a kernel launch raises it."""

    def __init__(self):
        self.registered, self.last_error, self.threads = {}, 0, set()

    def register(self, address, size, flags):
        self.threads.add(threading.get_ident())
        if address in self.registered:
            self.last_error = 712
            return 712
        self.registered[address] = size
        return 0

    def launch(self, *arguments, **options):
        code, self.last_error = self.last_error, 0
        if code:
            raise RuntimeError(f"CUDA error {code}")


@pytest.fixture
def runtime(monkeypatch):
    runtime = Runtime()
    vars(runtime).update(
        cudaHostRegister=runtime.register, cudaHostUnregister=runtime.registered.pop
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CudaError", str)
    monkeypatch.setattr(torch, "ones", runtime.launch)
    monkeypatch.setattr(cuda, "_side_stream", lambda index: None)
    monkeypatch.setattr(cuda.Cuda, "_refused", False)
    return runtime


def test_pinning_waits_for_no_other_thread_and_a_refusal_leaves_no_error(runtime):
    device, memory = cuda.Cuda(torch.device("cuda:0")), np.zeros(4096, np.uint8)
    unpin = device.pin(memory)
    assert runtime.registered == {memory.ctypes.data: 4096}
    with pytest.warns(RuntimeWarning, match="cannot pin.*712"):
        assert device.pin(memory) is None
    unpin()
    assert (runtime.registered, runtime.last_error) == ({}, 0)
    assert runtime.threads == {threading.get_ident()}


def test_a_forked_child_times_nothing_on_the_device(monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name in ("Event", "current_stream", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, refuse)
    idle = GpuIdle(0)
    idle.asked()
    idle.answered()
    assert idle.seconds == 0
