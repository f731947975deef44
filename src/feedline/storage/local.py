"""Files in this machine's file system."""

import contextlib
import os
import stat
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from feedline.protocol import Indices
from feedline.storage.interface import Bytes, File, Ranges, Stat, Storage
from feedline.storage.open_files import MOST_OPEN_FILES, handle
from feedline.system import host, mapped
from feedline.system.files import READ_ONLY, read_into, read_parts

# Ranges shorter than this, if there are enough of them, are cheaper to copy from a mapping.
_MAPPED_RANGE_BYTES = 16 << 10
_FEWEST_MAPPED_RANGES = 8 if mapped.CAN_GUARD else 2048
# Reads that take longer than this did not come from the page cache.
_CACHED_RANGE_S, _CACHED_FILE_S, _CACHED_BYTE_S = 10e-6, 40e-6, 0.5e-9
# Prefetching makes reads fast, so it goes on for this many fast reads after each slow one.
_PREFETCHES_PER_SLOW_READ = 8
_USUAL_BATCH = 64
# Data that fits the page cache will all be read sooner or later, and large requests cost less.
_WIDE_REQUEST_BYTES = 512 << 10


class _Descriptor:
    """An open file, which closes when it is dropped."""

    fd = -1
    #: The mapped file and its address.
    mapping: tuple[Bytes, int] | None = None

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, READ_ONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)

    def check(self, file: File, whole: bool = True) -> None:
        status = os.fstat(self.fd)
        file.compare(status.st_size, status.st_mtime_ns, whole)

    def copy_mapped(self, file: File, offsets: Indices, out: Bytes) -> None:
        if self.mapping is None or not mapped.CAN_GUARD:
            self.check(file)
        if self.mapping is None:
            memory = mapped.map_for_random_reads(self.fd)
            self.mapping = memory, memory.ctypes.data
        if mapped.CAN_GUARD:
            self.check(file, mapped.guarded_copy(offsets + self.mapping[1], out))
        else:
            mapped.plain_copy(self.mapping[0], offsets, out)
            self.check(file)


class LocalStorage(Storage):
    """Reads through the page cache, and times its reads to learn whether they wait for the disk.

    Prefetched reads reach the disk together, not one after another, but cost a system call each.
    So they are prefetched only while reads are slow: when a batch is read, if not before.
    """

    def __init__(self) -> None:
        #: How many more reads count as slow, and how many of the next ones have been prefetched.
        self._slow_reads = self._prefetched = 0
        self._request_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the timings, or ranks could not tell by their pickles that datasets are equal.
        return LocalStorage, ()

    def list_folder(self, folder: str) -> tuple[list[str], list[str]]:
        names: tuple[list[str], list[str]] = [], []
        with os.scandir(folder) as entries:
            for entry in entries:
                names[entry.is_dir()].append(entry.name)
        return names

    def stat(self, path: str) -> Stat:
        status = os.stat(path)
        return Stat(status.st_size, status.st_mtime_ns, stat.S_ISDIR(status.st_mode))

    def check(self, file: File) -> None:
        handle(file, _Descriptor).check(file)

    def read_range(self, file: File, offset: int, out: Any) -> None:
        descriptor = handle(file, _Descriptor)
        descriptor.check(file, read_into(descriptor.fd, out, offset))

    def read_ranges(self, ranges: Ranges, out: Bytes | list[memoryview]) -> None:
        files, file_numbers, offsets = ranges
        if self._slow_reads and not self._prefetched:
            self.prefetch_ranges(ranges, np.array(list(map(len, out))))
        # Timed from here, or the cost of prefetching would keep it turned on.
        start, count = perf_counter(), len(offsets)
        size = sum(map(len, out)) if isinstance(out, list) else out.size
        many = count >= _FEWEST_MAPPED_RANGES and size < count * _MAPPED_RANGE_BYTES
        if isinstance(out, list) or not many:
            self._read_each(ranges, out)
        elif file_numbers is None:
            handle(files[0], _Descriptor).copy_mapped(files[0], offsets, out)
        elif count >= 32 * len(used := set(file_numbers.tolist())):
            for file_number in used:
                chosen = np.flatnonzero(file_numbers == file_number)
                part = np.empty((len(chosen), out.shape[1]), np.uint8)
                handle(files[file_number], _Descriptor).copy_mapped(
                    files[file_number], offsets[chosen], part
                )
                out[chosen] = part
        else:
            self._read_each(ranges, out)
        self._note_time(start, count, _CACHED_RANGE_S, size)

    def _read_each(self, ranges: Ranges, out: Any) -> None:
        files, file_numbers, offsets = ranges
        if file_numbers is None:
            descriptor = handle(files[0], _Descriptor)
            fds = [descriptor.fd] * len(offsets)
            descriptor.check(files[0], all(map(read_into, fds, out, offsets.tolist())))
            return
        # Keeping files open only pays if they are likely to be needed before they are closed.
        keep = len(files) <= MOST_OPEN_FILES
        for file_number, offset, buffer in zip(
            file_numbers.tolist(), offsets.tolist(), out, strict=True
        ):
            file = files[file_number]
            descriptor = handle(file, _Descriptor) if keep else _Descriptor(file.path)
            descriptor.check(file, read_into(descriptor.fd, buffer, offset))

    def read_files(self, paths: Sequence[str]) -> list[Bytes]:
        start, contents = self._start_files(paths), []
        for path in paths:
            fd = os.open(path, READ_ONLY)
            try:
                contents.append(np.empty(os.lseek(fd, 0, os.SEEK_END), np.uint8))
                if not read_into(fd, contents[-1], 0):
                    raise OSError(f"{path!r} was truncated while it was being read")
            finally:
                os.close(fd)
        self._note_time(start, len(paths), _CACHED_FILE_S, sum(map(len, contents)))
        return contents

    def read_files_into(self, paths: Sequence[str], out: Sequence[Sequence[Any]]) -> list[int]:
        start, sizes = self._start_files(paths), []
        for path, buffers in zip(paths, out, strict=True):
            fd = os.open(path, READ_ONLY)
            try:
                sizes.append(read_parts(fd, buffers, 0))
            finally:
                os.close(fd)
        self._note_time(start, len(paths), _CACHED_FILE_S, sum(sizes))
        return sizes

    def _start_files(self, paths: Sequence[str]) -> float:
        if self._slow_reads and not self._prefetched and len(paths) > 1:
            self.prefetch_files(paths)
        return perf_counter()

    def _note_time(self, start: float, reads: int, read_s: float, size: int) -> None:
        if perf_counter() - start > reads * read_s + size * _CACHED_BYTE_S:
            most = _PREFETCHES_PER_SLOW_READ * max(reads, _USUAL_BATCH)
            self._slow_reads = min(self._slow_reads + _PREFETCHES_PER_SLOW_READ * reads, most)
        elif self._slow_reads:
            self._slow_reads = max(self._slow_reads - reads, 0)
        if self._prefetched:
            self._prefetched = max(self._prefetched - reads, 0)

    @property
    def is_slow(self) -> bool:
        return self._slow_reads > 0

    def prefetch_ranges(self, ranges: Ranges, sizes: Indices | int) -> None:
        files, file_numbers, offsets = ranges
        self._prefetched += len(offsets)
        if not self._request_bytes:
            fits = sum(file.size for file in files) < host.free_memory() // 4
            self._request_bytes = _WIDE_REQUEST_BYTES if fits else 4096
        step = self._request_bytes
        firsts, ends = (offsets // step).tolist(), (-(-(offsets + sizes) // step)).tolist()
        numbers = [0] * len(offsets) if file_numbers is None else file_numbers.tolist()
        for file_number, first, end in sorted(set(zip(numbers, firsts, ends, strict=True))):
            with contextlib.suppress(OSError):  # Reading it will tell.
                descriptor = handle(files[file_number], _Descriptor)
                mapped.start_reading(descriptor.fd, first * step, (end - first) * step)

    def prefetch_files(self, paths: Sequence[str]) -> None:
        self._prefetched += len(paths)
        for path in paths:
            with contextlib.suppress(OSError):
                descriptor = _Descriptor(path)
                mapped.start_reading(descriptor.fd, 0, 0)
