"""Bounded stores of byte strings, shared by a process, its forks and its pickled copies.

One memory file holds a header, a table with a word for each key, and a log of entries. A writer
reserves room in the log under a lock that the kernel frees if it dies, writes the entry, and only
then sets the key's word. So readers take no lock and never see half an entry.

Create a store before the workers start. Its memory goes with the last process that has it. A deep
copy starts empty, and so does a copy that cannot reach the original (on another machine, or later).
"""

from __future__ import annotations

import errno
import mmap
import os
import shutil
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.sources.runs import Bytes
from feedline.system import files, host
from feedline.system.segment import Address, Segment

# The header's words: what tells this store from any other, and the ends of the two logs.
# The last is the part of the limit that is withheld.
_IDENTITY, _MEMORY_END, _SPILL_END, _WITHHELD = range(4)
_HEADER_WORDS = 8
_WORD_BYTES = 8
# An entry starts at a multiple of this, so that any dtype can view it. Its size precedes it.
_ALIGNMENT = 16
_MOST_OF_FREE_DISK = 0.9


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _flatten(parts: Sequence[Any]) -> list[memoryview]:
    views = [memoryview(part) for part in parts]
    return [view.cast("B") for view in views if view.nbytes]


def _write_entry(fd: int, start: int, parts: list[memoryview]) -> bool:
    # Unlike a store to the mapping, a write reports a full disk, and faults in no pages.
    size = sum(map(len, parts))
    offset = start - _WORD_BYTES
    try:
        for part in (memoryview(np.int64(size).tobytes()), *parts):
            files.write_all(fd, part, offset)
            offset += len(part)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG):
            raise
        return False
    return True


class _Log:
    """What both stores have. A key's word is where its entry starts in the log, or 0."""

    def __init__(self, count: int, limit: int) -> None:
        self.count = count
        self.limit = limit
        self._attach(Segment())
        self._header[_IDENTITY] = int.from_bytes(os.urandom(7), "little")

    def _attach(self, segment: Segment) -> None:
        self._segment = segment
        self._capacity = self.limit // _ALIGNMENT * _ALIGNMENT
        table_end = (_HEADER_WORDS + self.count) * _WORD_BYTES
        self._log_start = _round_up(table_end, mmap.PAGESIZE)
        size = self._log_start + self._capacity
        if not segment.size:
            os.ftruncate(segment.fd, size)
        mapping = segment.map(size)
        words = mapping[:table_end].view(np.int64)
        self._header = words[:_HEADER_WORDS].data
        self._table = words[_HEADER_WORDS:]
        #: The log in memory, read-only.
        self.memory = mapping[self._log_start :]
        self.memory.flags.writeable = False
        self._log_words = self.memory.view(np.int64).data

    def _lock(self) -> AbstractContextManager[None]:
        return files.exclusive(self._segment.fd, self._segment.address.path)

    def _orphaned(self) -> bool:
        """Outside Linux the lock needs the file's name, which goes with the original store."""
        return not files.ON_LINUX and not os.path.exists(self._segment.address.path)

    def _arguments(self) -> tuple[Any, ...]:
        return self.count, self.limit

    def _addresses(self) -> list[Address]:
        return [self._segment.address]

    def _join(self, segments: list[Segment]) -> None:
        self._attach(segments[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin, (type(self), self._arguments(), self._addresses(), self._header[_IDENTITY])

    def __deepcopy__(self, memo: object) -> _Log:
        return type(self)(*self._arguments())


def _rejoin(
    kind: type[_Log], arguments: tuple[Any, ...], addresses: list[Address], identity: int
) -> _Log:
    store = kind(*arguments)
    try:
        segments = [Segment(address) for address in addresses]
    except OSError:
        return store
    found = np.zeros(1, np.int64)
    if files.read_into(segments[0].fd, found.view(np.uint8), 0) and found[0] == identity:
        store._join(segments)
    return store


class ByteStore(_Log):
    """Keeps the first entry put under each key in `range(count)`, for as long as there is room.

    Entries take at most `limit` bytes of memory, and each key 8 bytes more. Untouched memory costs
    nothing. What does not fit goes to an unnamed file in `spill_dir`, if there is one. Nothing is
    evicted: under a shuffle, no policy would hit more often.
    """

    def __init__(
        self, count: int, limit: int, spill_dir: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__(count, limit)
        self.spill_dir = None if spill_dir is None else os.path.abspath(spill_dir)
        self._spill: Segment | None = None
        self._spill_capacity = 0
        if self.spill_dir is not None:
            os.makedirs(self.spill_dir, exist_ok=True)
            self._spill_capacity = int(shutil.disk_usage(self.spill_dir).free * _MOST_OF_FREE_DISK)
            self._spill = _scratch_segment(self.spill_dir, owner=self)

    def __contains__(self, key: int) -> bool:
        return bool(self._table[key])

    def __len__(self) -> int:
        return int(np.count_nonzero(self._table))

    @property
    def memory_bytes(self) -> int:
        return self._header[_MEMORY_END]

    @property
    def spilled_bytes(self) -> int:
        return self._header[_SPILL_END]

    def get(self, key: int) -> Bytes | None:
        """The entry, read-only and valid for ever: a view if it is in memory, else a copy."""
        start = self._table.item(key)
        if start > 0:
            return self.memory[start : start + self._log_words[start // _WORD_BYTES - 1]]
        return self._read_spilled(-start) if start else None

    def locate(self, keys: NDArray[np.int64] | slice) -> NDArray[np.int64]:
        """Where each entry starts in `memory`; 0 if it is absent, and negative if it is spilled."""
        return self._table[keys]

    def has_room(self, size: int) -> bool:
        """Whether an entry of this size would still fit."""
        room = max(self._memory_room(), self._spill_capacity - self.spilled_bytes)
        return _ALIGNMENT + _round_up(size, _ALIGNMENT) <= room

    def put(self, key: int, *parts: Any) -> bool:
        """Store C-contiguous buffers, joined. Returns whether the key has an entry now."""
        if key in self:
            return True
        views = _flatten(parts)
        size = sum(map(len, views))
        if not self.has_room(size) or self._orphaned():
            return False
        needed = _ALIGNMENT + _round_up(size, _ALIGNMENT)
        with self._lock():
            in_memory = needed <= self._memory_room()
            if not self.has_room(size):
                return False
            end = _MEMORY_END if in_memory else _SPILL_END
            start = self._header[end] + _ALIGNMENT
            self._header[end] += needed
        if in_memory or self._spill is None:
            written = _write_entry(self._segment.fd, self._log_start + start, views)
        else:
            written = _write_entry(self._spill.fd, start, views)
        if written:
            self._table[key] = start if in_memory else -start
        return written

    def withhold(self, size: int) -> None:
        """Leave `size` more bytes of the limit unused. A negative size gives some back."""
        with self._lock():
            self._header[_WITHHELD] = max(self._header[_WITHHELD] + size, 0)

    def _memory_room(self) -> int:
        return self._capacity - self._header[_WITHHELD] - self.memory_bytes

    def _read_spilled(self, start: int) -> Bytes:
        assert self._spill is not None
        size = np.zeros(1, np.int64)
        whole = files.read_into(self._spill.fd, size.view(np.uint8), start - _WORD_BYTES)
        entry = np.empty(size[0], np.uint8)
        if not (whole and files.read_into(self._spill.fd, entry, start)):
            raise OSError(f"the cache's file in {self.spill_dir} was truncated")
        entry.flags.writeable = False
        return entry

    def _arguments(self) -> tuple[Any, ...]:
        return self.count, self.limit, self.spill_dir

    def _addresses(self) -> list[Address]:
        return [segment.address for segment in (self._segment, self._spill) if segment]

    def _join(self, segments: list[Segment]) -> None:
        super()._join(segments)
        if self._spill is not None:
            self._spill = segments[1]


def _scratch_segment(folder: str, owner: object) -> Segment:
    fd, path = files.create_scratch_file(folder)
    creator_pid = os.getpid()

    def release() -> None:
        os.close(fd)
        if os.getpid() == creator_pid:
            host.remove_memory_file(path)

    weakref.finalize(owner, release)
    return Segment(Address(path, os.fstat(fd).st_ino))


class ByteRing(_Log):
    """Like `ByteStore`, but a new entry overwrites the oldest ones when there is no room.

    Entries are known by tickets, their places in a log that is wrapped around `memory`. Copy from
    `memory[offsets(ticket):]`, and trust the copy only if the ticket is still `valid` afterwards.
    """

    def tickets(self, keys: Any) -> Any:
        return self._table[keys]

    def valid(self, tickets: Any) -> Any:
        return tickets >= max(self._header[_MEMORY_END] - self._capacity, 1)

    def offsets(self, tickets: Any) -> Any:
        return tickets % self._capacity

    def fits(self, size: int) -> bool:
        return _ALIGNMENT + _round_up(size, _ALIGNMENT) <= self._capacity

    def claim(self, key: int, wait: bool) -> AbstractContextManager[bool]:
        """Tell the others that we are making this entry. Gives False if one of them is."""
        return files.claimed(self._segment.fd, self._segment.address.path, key, wait)

    def put(self, key: int, data: Any) -> None:
        """Store a C-contiguous buffer, unless it is larger than the ring."""
        self.put_rows(np.array([key]), np.frombuffer(data, np.uint8)[None])

    def put_rows(self, keys: NDArray[np.int64], rows: Bytes) -> None:
        """Store each row under its key, all at once, unless they are larger than the ring."""
        if self._orphaned():
            return
        # The write is under the lock too: a writer that was lapped would spoil newer entries.
        with self._lock():
            absent = np.flatnonzero(~self.valid(self._table[keys]))
            new_keys, firsts = np.unique(keys[absent], return_index=True)
            if len(new_keys) < len(keys):
                keys, rows = new_keys, rows[absent[firsts]]
            if not len(keys) or not self.fits(rows.size):
                return
            needed = _ALIGNMENT + _round_up(rows.size, _ALIGNMENT)
            end = self._header[_MEMORY_END]
            if end % self._capacity + needed > self._capacity:
                end = _round_up(end, self._capacity)
            self._header[_MEMORY_END] = end + needed  # This voids what we are about to overwrite.
            first = end + _ALIGNMENT
            start = self._log_start + self.offsets(first)
            if _write_entry(self._segment.fd, start, _flatten([rows])):
                self._table[keys] = first + np.arange(len(keys)) * rows.shape[1]
