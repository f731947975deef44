"""Users' files: opened lazily, a bounded number at a time, and checked after every read.

A dataset learns where its data lies when it is made, so it may trust a read only if the file's
size and modification time are still the same afterwards.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from feedline.protocol import Indices
from feedline.sources.runs import Bytes, copy_runs
from feedline.system import host, mapped
from feedline.system.files import READ_ONLY, read_into

MOST_OPEN_FILES = 128

# Runs shorter than this, if there are enough of them, are cheaper to copy from a mapping.
_MAPPED_RUN_BYTES = 16 << 10
_FEWEST_MAPPED_RUNS = 8 if mapped.CAN_GUARD else 2048

# Reads that take longer than this did not come from the page cache.
_CACHED_READ_S = 10e-6
_CACHED_BYTE_S = 0.5e-9
_ADVISED_BATCHES = 8
# Data that fits the page cache will all be read sooner or later, and large requests cost less.
_WIDE_REQUEST_BYTES = 512 << 10

_open_files: dict[int, weakref.ref[LazyFile]] = {}


class LazyFile:
    """A file that `opener` opens in each process that reads it. Dropping a handle closes it."""

    def __init__(self, path: str, opener: Callable[[str], Any]) -> None:
        self.path = path
        self._opener = opener
        self._handle: Any = None
        status = os.stat(path)
        self.size, self._modified = status.st_size, status.st_mtime_ns

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handle": None}

    def open(self) -> Any:
        handle = self._handle
        if handle is None:
            _make_room()
            self.check(os.stat(self.path))
            handle = self._handle = self._opener(self.path)
            key, forget = id(self), _open_files.pop
            _open_files[key] = weakref.ref(self, lambda _: forget(key, None))
        return handle

    def close(self) -> None:
        self._handle = None  # A thread that is reading keeps it open until it has finished.
        _open_files.pop(id(self), None)

    def check(self, status: os.stat_result, whole: bool = True) -> None:
        """Raise unless the file is as it was and the last read was `whole`."""
        if status.st_size < self.size:
            raise OSError(
                f"{self.path!r} was truncated from {self.size:,} to {status.st_size:,} bytes "
                "after the dataset was made"
            )
        if status.st_mtime_ns != self._modified or status.st_size != self.size:
            raise OSError(f"{self.path!r} has changed since the dataset was made; make it again")
        if not whole:
            raise OSError(f"{self.path!r} is truncated, or its disk failed to read it")


def _make_room() -> None:
    while len(_open_files) >= MOST_OPEN_FILES:
        with contextlib.suppress(RuntimeError, KeyError, StopIteration):  # Another thread's doing.
            oldest = _open_files.pop(next(iter(_open_files)))()
            if oldest is not None:
                oldest.close()


class _Descriptor:
    fd = -1
    #: The mapped file and its address.
    mapping: tuple[Bytes, int] | None = None

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, READ_ONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)


class ColdWatch:
    """Tells from the time that reads take whether the next ones should be announced first.

    Announced reads reach the disk together, not one after another, but cost a call each.
    """

    def __init__(self) -> None:
        self.cold_batches = 0

    def note(self, start: float, reads: int, size: int) -> None:
        if perf_counter() - start > reads * _CACHED_READ_S + size * _CACHED_BYTE_S:
            self.cold_batches = _ADVISED_BATCHES
        elif self.cold_batches:
            self.cold_batches -= 1


def raw_file(path: str) -> LazyFile:
    return LazyFile(path, _Descriptor)


class FileSet:
    """Reads bytes from `raw_file`s. `owners` say which file each offset is in; None, the first."""

    def __init__(self, files: Sequence[LazyFile]) -> None:
        self.files = files
        self._watch = ColdWatch()
        self._request_bytes = 0

    def read_runs(self, owners: Indices | None, offsets: Indices, out: Bytes) -> None:
        """Fill each row of `out`."""
        start = perf_counter()
        count, run_bytes = out.shape
        if self._watch.cold_batches:
            self._announce(owners, offsets, run_bytes)
        many = run_bytes < _MAPPED_RUN_BYTES and count >= _FEWEST_MAPPED_RUNS
        if many and owners is None:
            self._copy_mapped(self.files[0], offsets, out)
        elif many and owners is not None and count >= 32 * len(used := set(owners.tolist())):
            for owner in used:
                chosen = np.flatnonzero(owners == owner)
                part = np.empty((len(chosen), run_bytes), np.uint8)
                self._copy_mapped(self.files[owner], offsets[chosen], part)
                out[chosen] = part
        else:
            self._read(owners, offsets, out)
        self._watch.note(start, count, out.size)

    def read_each(self, owners: Indices | None, offsets: Indices, sizes: Indices) -> list[Any]:
        """A buffer for each offset and size."""
        start = perf_counter()
        if self._watch.cold_batches:
            self._announce(owners, offsets, sizes)
        ends = sizes.cumsum().tolist()
        memory = np.empty(ends[-1], np.uint8).data
        buffers = [memory[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]
        self._read(owners, offsets, buffers)
        self._watch.note(start, len(buffers), len(memory))
        return buffers

    def read_one(self, owner: int, offset: int, buffer: Any) -> None:
        file = self.files[owner]
        # Keeping files open only pays if they are likely to be needed before they are closed.
        descriptor = file.open() if len(self.files) <= MOST_OPEN_FILES else _Descriptor(file.path)
        whole = read_into(descriptor.fd, buffer, offset)
        file.check(os.fstat(descriptor.fd), whole)

    def check(self, owner: int) -> None:
        file = self.files[owner]
        file.check(os.fstat(file.open().fd) if len(self.files) == 1 else os.stat(file.path))

    def _copy_mapped(self, file: LazyFile, offsets: Indices, out: Bytes) -> None:
        descriptor = file.open()
        if descriptor.mapping is None or not mapped.CAN_GUARD:
            file.check(os.fstat(descriptor.fd))
        if descriptor.mapping is None:
            memory = mapped.map_for_random_reads(descriptor.fd)
            descriptor.mapping = memory, memory.ctypes.data
        memory, address = descriptor.mapping
        whole = True
        if mapped.CAN_GUARD:
            whole = mapped.guarded_copy(offsets + address, out)
        else:
            copy_runs(memory, offsets, out)
        file.check(os.fstat(descriptor.fd), whole)

    def _read(self, owners: Indices | None, offsets: Indices, buffers: Iterable[Any]) -> None:
        if owners is None:
            descriptor = self.files[0].open()
            fds = [descriptor.fd] * len(offsets)
            whole = all(map(read_into, fds, buffers, offsets.tolist()))
            self.files[0].check(os.fstat(descriptor.fd), whole)
            return
        for owner, offset, buffer in zip(owners.tolist(), offsets.tolist(), buffers, strict=True):
            self.read_one(owner, offset, buffer)

    def _announce(self, owners: Indices | None, offsets: Indices, sizes: Indices | int) -> None:
        if not self._request_bytes:
            fits = sum(file.size for file in self.files) < host.free_memory() // 4
            self._request_bytes = _WIDE_REQUEST_BYTES if fits else 4096
        step = self._request_bytes
        firsts, lasts = offsets // step, (offsets + sizes - 1) // step
        numbers = [0] * len(offsets) if owners is None else owners.tolist()
        for owner, first, last in sorted(
            set(zip(numbers, firsts.tolist(), lasts.tolist(), strict=True))
        ):
            descriptor = self.files[owner].open()
            mapped.start_reading(descriptor.fd, first * step, (last + 1 - first) * step)
