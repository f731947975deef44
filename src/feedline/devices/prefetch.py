"""Copies batches to a GPU on a side stream, while the loop's own stream computes.

Three orderings keep a batch intact:

1. The host batch, and with it the lease on its segment, is held until its copy has finished.
2. The loop's stream waits for the copy before anything that the loop queues next.
3. The device's memory is allocated on the loop's stream, and the copy waits for what is queued
   there, which may still use that memory. So the loop may drop a batch with its kernels queued.
   `record_stream` would not do for that: a pluggable allocator may ignore it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Collection
from typing import Any

import torch

from feedline.batch import nested
from feedline.batch.collate import LARGE_BYTES, is_plain
from feedline.devices.cuda import Cuda
from feedline.devices.moves import Move
from feedline.system.cuda_rules import beside_captures, keep_in_forks
from feedline.transport.arena import Arena

# One hides the copy; the second is for batches that arrive out of order.
_COPIED_AHEAD = 2
# A loop that never synchronises can queue hundreds of steps, each of which keeps its batch.
_MOST_QUEUED_STEPS = 4


class _Ticket:
    def __init__(self, batch: Any) -> None:
        self.batch = batch
        #: By the `id` of the tensor in `batch`.
        self.copies: dict[int, torch.Tensor] = {}
        #: Keeps those ids their own, for a batch that makes its tensors as they are asked for.
        self.originals: list[torch.Tensor] = []
        #: The event that follows the copies, once all have been queued.
        self.copied: Any = None
        #: The stream on which the copies were allocated.
        self.stream: Any = None
        keep_in_forks(self)


class Prefetch(Move):
    def __init__(self, cuda: Cuda, kept: Collection[str | int], arena: Arena) -> None:
        super().__init__(cuda.device, kept)
        self._cuda, self._arena = cuda, arena
        # Weak, because an abandoned epoch just drops its tickets.
        self._waiting: deque[weakref.ref[_Ticket]] = deque()
        self._ahead: weakref.WeakSet[_Ticket] = weakref.WeakSet()
        #: Each unfinished copy's event, and the memory that it reads and writes.
        self._reading: deque[tuple[Any, list[torch.Tensor]]] = deque()
        self._steps: deque[Any] = deque()
        self._closed = False
        keep_in_forks(self)

    def start(self, batch: Any) -> Any:
        ticket = _Ticket(batch)
        self._waiting.append(weakref.ref(ticket))
        with beside_captures():
            self._copy_ahead()
        return ticket

    def finish(self, ticket: Any) -> Any:
        with beside_captures():
            return self._finish(ticket)

    def _finish(self, ticket: Any) -> Any:
        if type(ticket) is not _Ticket:
            ticket = _Ticket(ticket)
        self._ahead.discard(ticket)
        if ticket.copied is None:
            self._copy(ticket)
        copies, stream = ticket.copies, self._cuda.current_stream()
        if any(tensor.nbytes >= LARGE_BYTES for tensor in copies.values()):
            self._steps.append(self._cuda.record(stream))
            if len(self._steps) > _MOST_QUEUED_STEPS:
                self._steps.popleft().synchronize()
        stream.wait_event(ticket.copied)
        if stream != ticket.stream:  # The loop has changed its stream since.
            for tensor in copies.values():
                self._cuda.mark_used(tensor, stream)
        self._copy_ahead()

        def move(value: Any) -> Any:
            return copies[id(value)] if id(value) in copies else self._move(value)

        return nested.moved(ticket.batch, move, self._kept)

    def _copy_ahead(self) -> None:
        while self._waiting and len(self._ahead) < _COPIED_AHEAD and not self._closed:
            ticket = self._waiting.popleft()()
            if ticket is not None and ticket.copied is None:
                with contextlib.suppress(Exception):  # `finish` tries again, and raises in turn.
                    self._copy(ticket)
                    self._ahead.add(ticket)
        self._release()

    def _copy(self, ticket: _Ticket) -> None:
        cuda = self._cuda
        tensors = list(filter(is_plain, nested.tensors_to_move(ticket.batch, self._kept)))
        sources = list(map(self._pinned, tensors))
        copies, ticket.stream = list(map(cuda.empty_like, sources)), cuda.current_stream()
        cuda.side_stream.wait_event(cuda.record(ticket.stream))
        try:
            with cuda.on_side_stream():
                for source, copy in zip(sources, copies, strict=True):
                    cuda.start_copy(source, copy)
        finally:  # After Ctrl-C too, the first copies are under way.
            event = cuda.record(cuda.side_stream)
            self._reading.append((event, tensors + sources + copies))
        ticket.copies = dict(zip(map(id, tensors), copies, strict=True))
        ticket.originals, ticket.copied = tensors, event

    def _pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same values in pinned memory: where they are, if a worker wrote them."""
        if tensor.nbytes >= LARGE_BYTES and _is_dense(tensor):
            memory = self._arena.pinned(tensor.data_ptr(), tensor.nbytes, self._cuda.pin)
            if memory is not None:
                values = torch.from_numpy(memory).view(tensor.dtype)
                return values.as_strided(tensor.shape, tensor.stride())
        return self._cuda.pinned_copy(tensor)

    def _release(self) -> None:
        reading = self._reading
        if self._closed and reading:  # Nothing will look again.
            reading[-1][0].synchronize()
        while reading and reading[0][0].query():
            reading.popleft()

    def close(self) -> None:
        self._closed = True
        with beside_captures():
            self._release()


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one run of memory, in any order of the axes."""
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(axes).is_contiguous()
