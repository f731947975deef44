"""A GPU that does nothing until it must, and then punishes whatever was not ordered."""

import contextlib
import ctypes
import weakref
from collections import defaultdict, deque

import numpy as np
import torch

_GARBAGE = 0xEE


class Stream:
    def __init__(self):
        self._queue = deque()
        self.queued = self.done = 0

    def launch(self, work):
        self._queue.append(work)
        self.queued += 1

    def run(self, until=None):
        while self.done < min(self.queued, self.queued if until is None else until):
            self._queue.popleft()()
            self.done += 1

    def wait_event(self, event):
        self.launch(event.synchronize)


class Event:
    def __init__(self, stream):
        self._stream, self._place = stream, stream.queued

    def query(self):
        return self._stream.done >= self._place

    def synchronize(self):
        self._stream.run(self._place)


def raw(tensor):
    """The tensor's bytes by address alone, as a device sees them: this keeps nothing alive."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * tensor.nbytes).from_address(tensor.data_ptr()))


class SimulatedCuda:
    """Stands in for `feedline.devices.cuda.Cuda`."""

    device = torch.device("cpu")

    def __init__(self):
        self.side_stream, self.loop_stream = Stream(), Stream()
        self._current = self.loop_stream
        #: Whether copies run as they are queued.
        self.prompt = False
        self.can_pin = True
        self.registered = {}
        self.registrations = self.staged_bytes = self.copied_bytes = 0
        self.allocated = self.peak_allocated = 0
        self.capacity = float("inf")
        self._staged = weakref.WeakValueDictionary()
        self._unused = defaultdict(list)

    def current_stream(self):
        return self._current

    @contextlib.contextmanager
    def on_side_stream(self):
        before, self._current = self._current, self.side_stream
        try:
            yield
        finally:
            self._current = before

    def record(self, stream):
        return Event(stream)

    def pin(self, memory):
        if not self.can_pin:
            return None
        address = memory.ctypes.data
        assert address not in self.registered
        self.registered[address] = memory.size
        self.registrations += 1
        return lambda: self.registered.pop(address)

    def is_registered(self, address, size):
        return any(a <= address and address + size <= a + n for a, n in self.registered.items())

    def pinned_copy(self, tensor):
        copy = tensor.clone()
        self._staged[id(copy)] = copy
        self.staged_bytes += copy.nbytes
        return copy

    def empty_like(self, tensor):
        """Like a pluggable allocator, gives freed memory at once to the stream that had it."""
        if self.allocated + tensor.nbytes > self.capacity:
            raise torch.OutOfMemoryError("the simulated device is full")
        unused = self._unused[self._current, tensor.nbytes]
        block = unused.pop() if unused else np.full(tensor.nbytes, _GARBAGE, np.uint8)
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        owner = block.view()
        weakref.finalize(owner, self._free, block, unused)
        return torch.from_numpy(owner).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def _free(self, block, unused):
        self.allocated -= block.size
        unused.append(block)

    def start_copy(self, pinned, out):
        assert self._current is self.side_stream
        source, target, staged = raw(pinned), raw(out), self._staged.get(id(pinned))

        def copy():
            assert staged is not None or self.is_registered(source.ctypes.data, source.size)
            target[:] = source

        self.side_stream.launch(copy)
        if self.prompt:
            self.side_stream.run()
        self.copied_bytes += target.size

    def read_later(self, tensor, results):
        """Queue a kernel on the loop's stream that appends the tensor's values to `results`."""
        memory, dtype, layout = raw(tensor), tensor.dtype, (tensor.shape, tensor.stride())

        def kernel():
            results.append(torch.from_numpy(memory.copy()).view(dtype).as_strided(*layout))

        self.loop_stream.launch(kernel)
