"""The shared memory that batches travel through: segments that are used again and again.

The trainer lends a segment to each task. When the reply arrives, small arrays are copied out and
large ones become views, which lease the segment until the last of them has died. A segment that
we can no longer watch (the process forks, or the user keeps many batches) is detached: its views
become ordinary copy-on-write memory that nothing writes again.

A device reads a segment through a second, pinned mapping. Batches that users hold are never in
that one, so their own non-blocking copies stay safe, and detaching a segment remaps nothing that
the driver knows.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.batch.collate import LARGE_BYTES
from feedline.reporting.sizes import format_bytes
from feedline.system import host, most_open_files
from feedline.system.cuda_rules import keep_in_forks
from feedline.system.segment import Address, create_segment, open_segment

_ALIGNMENT = 64
_MOST_DETACHED = 16_000  # Each is a mapping, of which Linux allows 65,530 by default.
_WORTH_KEEPING_BYTES = 1 << 20
_SMALL_ARRAYS_BYTES = 3 << 20  # Large arrays are prefaulted one by one.
_CHECKED_BYTES = 64 << 20
_NOTHING = np.empty(0, np.uint8)

#: Pins a mapping and returns what undoes that, or None if it cannot.
Pin = Callable[[NDArray[np.uint8]], Callable[[], None] | None]


class _Lease:
    """The base of every view of a segment, so that its death says that they are all gone."""

    def __init__(self, mapping: NDArray[np.uint8]) -> None:
        self.mapping = mapping
        self.__array_interface__ = mapping.__array_interface__


class Region:
    """A segment, mapped as far as it has been used."""

    def __init__(self, address: Address | None = None) -> None:
        self.segment = create_segment() if address is None else open_segment(address)
        self.mapping = _NOTHING
        self._leases: list[weakref.ref[_Lease]] = []
        self._pinned = _NOTHING
        self._leased_bytes = 0

    def map(self, size: int) -> NDArray[np.uint8]:
        if self.mapping.size < size:
            self.mapping = self.segment.map(max(size, self.segment.size))
        return self.mapping

    def lease(self, size: int) -> NDArray[np.uint8]:
        """At least the first `size` bytes. The segment is not reused while a view of them lives."""
        if not size:
            return _NOTHING
        lease = _Lease(self.map(size))
        self._leases.append(weakref.ref(lease))
        self._leased_bytes = size
        return np.asarray(lease)

    def pinned(self, size: int, pin: Pin) -> NDArray[np.uint8] | None:
        """At least the first `size` bytes at another address, pinned while a view of them lives."""
        if self._pinned.size < size:
            # Pinning is slow and fills the pages: take the spare room only once batches vary.
            size = self.mapping.size if self._pinned.size else max(size, self._leased_bytes)
            mapping = self.segment.map(size)
            if (unpin := pin(mapping)) is None:
                return None
            owner = _Lease(mapping)
            weakref.finalize(owner, _unpin, unpin, mapping).atexit = False
            keep_in_forks(owner)
            self._pinned = np.asarray(owner)
        return self._pinned

    @property
    def leased(self) -> bool:
        self._leases = [lease for lease in self._leases if lease() is not None]
        return bool(self._leases)

    def close(self) -> None:
        """Close the segment. What is still leased stays valid, and from now on private."""
        for reference in self._leases:
            if (lease := reference()) is not None and self.segment.close.alive:
                if self.segment.fd is not None:
                    host.privatise(lease.mapping, self.segment.fd)
                _detached.add(lease)
        self._leases, self.mapping, self._pinned = [], _NOTHING, _NOTHING
        self.segment.close()


def _unpin(unpin: Callable[[], None], still_mapped: object) -> None:
    unpin()


class Arena:
    """The trainer's segments. Each is free, lent to a task, or leased by delivered batches."""

    def __init__(self) -> None:
        self._free: list[Region] = []
        self._lent: set[Region] = set()
        self._leased: list[Region] = []
        #: Segments that workers should unmap. Whoever tells them clears the list.
        self._dropped: list[Address] = []
        self._most_leases = min(256, most_open_files() // 8)  # Each holds a descriptor.
        _arenas.add(self)

    @property
    def lent(self) -> int:
        return len(self._lent)

    def lend(self) -> Region:
        with _lock:
            self._reclaim()
            region = self._free.pop() if self._free else Region()
            self._lent.add(region)
            return region

    def may_lease(self) -> bool:
        """False when the user keeps so many batches that the next ones must be copied."""
        return len(_detached) < (_MOST_DETACHED if host.CAN_PRIVATISE else self._most_leases)

    def pinned(self, address: int, size: int, pin: Pin) -> NDArray[np.uint8] | None:
        """These bytes of a batch in pinned memory, if a segment has them. It leases nothing."""
        with _lock:
            for region in self._leased:
                offset = address - region.mapping.ctypes.data
                if 0 <= offset <= region.mapping.size - size:
                    pinned = region.pinned(offset + size, pin)
                    return None if pinned is None else pinned[offset : offset + size]
        return None

    def take_dropped(self) -> list[Address]:
        """The segments that have been given up since the last call, for workers to unmap."""
        dropped, self._dropped = self._dropped, []
        return dropped

    def take_back(self, region: Region, used: int, reusable: bool = True) -> None:
        """End a loan. `reusable` is false if a worker may still read or write the segment."""
        with _lock:
            self._lent.discard(region)
            oversized = region.mapping.size > max(_CHECKED_BYTES, 4 * used)
            if oversized or not reusable:
                self._drop(region)
            else:
                (self._leased if region.leased else self._free).append(region)
            if len(self._leased) > self._most_leases:
                self._reclaim()
            if len(self._leased) > self._most_leases:
                self._drop(self._leased.pop(0))

    def _reclaim(self) -> None:
        still = [region for region in self._leased if region.leased]
        self._free += [region for region in self._leased if region not in still]
        self._leased = still

    def _drop(self, region: Region) -> None:
        self._dropped.append(region.segment.address)
        region.close()

    def _detach_leased(self) -> None:
        self._reclaim()
        while self._leased:
            self._drop(self._leased.pop())

    def trim(self, everything: bool) -> None:
        """Drop idle segments; large ones only with `everything`, as new pages are slow to get."""
        with _lock:
            if everything:
                self._detach_leased()
            for region in self._free[:]:
                if everything or region.mapping.size < _WORTH_KEEPING_BYTES:
                    self._free.remove(region)
                    self._drop(region)

    def _disown(self) -> None:
        for region in (*self._free, *self._lent):
            region.close()
        self._free, self._lent, self._dropped = [], set(), []


_arenas: weakref.WeakSet[Arena] = weakref.WeakSet()
_detached: weakref.WeakSet[_Lease] = weakref.WeakSet()
#: Held across a fork, so that the child never sees a batch in memory that we go on to reuse.
_lock = threading.RLock()


def _before_fork() -> None:
    _lock.acquire()
    for arena in list(_arenas):
        arena._detach_leased()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    for arena in list(_arenas):
        arena._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_in_child
    )


class Writer:
    """A worker's allocator: hands out one segment's memory, from the start, for one task."""

    def __init__(self, region: Region, exact: bool) -> None:
        self._region = region
        # Several workers may grow the segment at once; the byte that this writes is padding.
        self._exact = exact
        self._views: list[tuple[int, NDArray[np.uint8]]] = []
        self._mapped = 0
        self._lock = threading.Lock()
        self.used = 0

    def reserve(self, size: int) -> tuple[int, NDArray[np.uint8]]:
        with self._lock:
            offset = self.used
            end = offset + size + _ALIGNMENT - size % _ALIGNMENT
            if end > self._mapped:
                self._extend(end)
            self.used = end
            return offset, self._views[-1][1][offset : offset + size]

    def _extend(self, end: int) -> None:
        region = self._region
        if end > region.mapping.size:
            more = end - region.segment.size
            if more >= _CHECKED_BYTES and more > (free := host.free_memory()):
                raise MemoryError(
                    f"a batch needs {format_bytes(end)}, but only {format_bytes(free)} of memory "
                    "is free. Use a smaller batch_size."
                )
            if more > 0:
                region.segment.grow(end, spare=0 if self._exact else end // 2)
            region.map(end)
            host.prefault(region.mapping[:_SMALL_ARRAYS_BYTES])
        view = region.lease(end)
        self._views.append((view.ctypes.data, view))
        self._mapped = view.size

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < LARGE_BYTES:
            return np.empty(shape, dtype)
        memory = self.reserve(size)[1]
        host.prefault(memory)
        return np.ndarray(shape, dtype, memory)

    def place(self, data: memoryview) -> int:
        """The offset of these bytes in the segment, after copying them there if need be."""
        large = data.nbytes >= LARGE_BYTES
        if large:
            address = np.frombuffer(data, np.uint8).ctypes.data
            for start, view in self._views:
                if start <= address < start + view.size:
                    return address - start
        offset, memory = self.reserve(data.nbytes)
        if large:
            host.prefault(memory)
        memory.data[:] = data
        return offset

    def finish(self) -> bool:
        """Whether the segment can be used again: not if user code has kept a piece of it."""
        self._views.clear()
        return not self._region.leased
