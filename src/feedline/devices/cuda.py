"""Every call that `device=` makes to CUDA. Tests without a GPU put a simulation in its place."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.system.cuda_rules import beside_captures

_REGISTER_PORTABLE = 1  # Pinned for every device, not for the current one alone.


@functools.cache
def _side_stream(index: int) -> torch.cuda.Stream:
    # torch deals its few streams out in turn, so a new one for each epoch would soon be the user's.
    return torch.cuda.Stream(index)


def _register(index: int, address: int, size: int) -> int:
    with torch.cuda.device(index):
        code = int(torch.cuda.cudart().cudaHostRegister(address, size, _REGISTER_PORTABLE))
    if code:
        # A refusal stays behind as the thread's last error. torch reads and clears that only
        # after it launches a kernel, which must not be one of the user's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=torch.device("cuda", index))
    return code


def _unregister(index: int, address: int) -> None:
    with beside_captures(), torch.cuda.device(index):  # Or this could open a context on device 0.
        torch.cuda.cudart().cudaHostUnregister(address)


class Cuda:
    #: Some drivers and containers refuse to register memory, and then do so every time.
    _refused = False

    def __init__(self, device: torch.device) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", self._index)
        self.side_stream = _side_stream(self._index)

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self._index)

    @contextlib.contextmanager
    def on_side_stream(self) -> Iterator[None]:
        # Leaving the stream alone would open a context on the device that was current before.
        with torch.cuda.device(self._index), torch.cuda.stream(self.side_stream):
            yield

    def record(self, stream: Any) -> Any:
        event = torch.cuda.Event(blocking=True)  # Waiting for it leaves the core to the workers.
        event.record(stream)
        return event

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor, device=self.device)

    def start_copy(self, pinned: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(pinned, non_blocking=True)

    def mark_used(self, tensor: torch.Tensor, stream: Any) -> None:
        tensor.record_stream(stream)

    def pinned_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        # `pin_memory()` would return a pinned tensor itself, which its owner may overwrite.
        return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)

    def pin(self, memory: NDArray[np.uint8]) -> Callable[[], None] | None:
        """Implements `arena.Pin`."""
        if Cuda._refused:
            return None
        address = memory.ctypes.data
        # On this thread: the caller holds the arena's lock, which a collection may need too.
        code = _register(self._index, address, memory.size)
        if not code:
            return functools.partial(_unregister, self._index, address)
        Cuda._refused = True
        warnings.warn(
            f"CUDA cannot pin the workers' shared memory: {torch.cuda.CudaError(code)}. "
            "Batches are copied once more on their way to the device.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
