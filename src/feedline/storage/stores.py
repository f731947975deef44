"""Bounded stores of byte strings, shared by a process, its forks and its pickled copies.

A store is a header, a table with a word for each key, and a log of entries. A writer reserves room
in the log under a lock that the kernel frees if it dies, writes the entry, and only then sets the
key's word. So readers take no lock and never see half an entry.

Create a store before the workers start. A deep copy starts empty, and so does a copy that cannot
reach the original (on another machine, or later).
"""

import errno
import os
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from feedline.protocol import Indices
from feedline.storage.interface import Bytes
from feedline.storage.shared_memory import SharedFile, allocate, file_on_disk, round_up
from feedline.system import files
from feedline.system.segment import Segment

# The header's words: the ends of the two logs, the withheld bytes, and the keys handed out.
_MEMORY_END, _SPILL_END, _WITHHELD, _KEYS_TAKEN = range(_HEADER_WORDS := 4)
_WORD_BYTES = 8
# An entry starts at a multiple of this, so that any dtype can view it. Its size precedes it.
_ALIGNMENT = 16
_MOST_OF_FREE_DISK = 0.9
_SET_PROBES = 4


def _room_for(size: int) -> int:
    return _ALIGNMENT + round_up(size, _ALIGNMENT)


def _write_entry(segment: Segment, start: int, parts: Sequence[memoryview]) -> bool:
    # Unlike a store to the mapping, a write reports a full disk, and faults in no pages.
    size = sum(map(len, parts))
    offset = start - _WORD_BYTES
    try:
        for part in (memoryview(np.int64(size).tobytes()), *parts):
            segment.write(part, offset)
            offset += len(part)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG):
            raise
        return False
    return True


class Store:
    """A table of `count` words and a log of `limit` bytes, in shared memory. Words start as 0."""

    def __init__(self, count: int, limit: int = 0, spill_dir: str | None = None) -> None:
        self.count, self.limit, self._spill_dir = count, limit, spill_dir
        self._attach()

    def _attach(self, shared: Sequence[Any] = (None,)) -> None:
        """Take up the files and the offset that a pickle holds. If one is lost, take new ones."""
        self._capacity = self.limit // _ALIGNMENT * _ALIGNMENT
        table_bytes = round_up((_HEADER_WORDS + self.count) * _WORD_BYTES, _ALIGNMENT)
        if None in shared:
            spill = [] if self._spill_dir is None else [file_on_disk(self._spill_dir)]
            shared = [*allocate(table_bytes + self._capacity, self), *spill]
        self._shared = shared
        self._file: SharedFile = shared[0]
        self._start, self._log_start = shared[1], shared[1] + table_bytes
        self._file.segment.commit(self._start, table_bytes)
        words = self._file.memory[self._start : self._log_start].view(np.int64)
        self._header, self._table = words[:_HEADER_WORDS].data, words[_HEADER_WORDS:]
        #: The log in memory, read-only.
        self.memory: Bytes = self._file.memory[self._log_start :][: self._capacity]
        self.memory.flags.writeable = False
        self._log_words = self.memory.view(np.int64).data

    def __getstate__(self) -> tuple[Any, ...]:
        return self.count, self.limit, self._spill_dir, self._shared

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.count, self.limit, self._spill_dir, shared = state
        self._attach(shared)

    def __deepcopy__(self, memo: object) -> "Store":
        return type(self)(self.count, self.limit, self._spill_dir)


class ByteStore(Store):
    """Keeps the first entry put under each key in `range(count)`, for as long as there is room.

    What does not fit in memory goes to an unnamed file in `spill_dir`, if there is one. Nothing is
    evicted: under a shuffle, no policy would hit more often. A key's word is where its entry
    starts, and is negative if that is in the spill file.
    """

    def _attach(self, shared: Sequence[Any] = (None,)) -> None:
        self._spill_capacity = 0
        if self._spill_dir is not None:
            os.makedirs(self._spill_dir, exist_ok=True)
            self._spill_capacity = int(shutil.disk_usage(self._spill_dir).free * _MOST_OF_FREE_DISK)
        super()._attach(shared)

    def holds(self, keys: Indices | slice) -> Any:
        return self._table[keys] != 0

    def get(self, key: int) -> Bytes | None:
        """The entry, read-only and valid for ever: a view if it is in memory, else a copy."""
        start: int = self._table.item(key)
        if start > 0:
            return self.memory[start : start + self._log_words[start // _WORD_BYTES - 1]]
        return self._read_spilled(-start) if start else None

    def put(self, key: int, *parts: Any) -> bool:
        """Store C-contiguous buffers, joined. Returns whether the key has an entry now."""
        if self._table[key]:
            return True
        views = [memoryview(part).cast("B") for part in parts if memoryview(part).nbytes]
        needed = _room_for(sum(map(len, views)))
        if self._log_with_room(needed) is None or not self._file.segment.can_lock:
            return False
        with self._file.segment.lock():
            if (end := self._log_with_room(needed)) is None:
                return False
            start = self._header[end] + _ALIGNMENT
            self._header[end] += needed
        if end == _MEMORY_END:
            written = _write_entry(self._file.segment, self._log_start + start, views)
        else:
            written = _write_entry(self._shared[2].segment, start, views)
        if written:
            self._table[key] = start if end == _MEMORY_END else -start
        return written

    def withhold(self, size: int) -> None:
        """Leave `size` more bytes of the limit unused. A negative size gives some back."""
        with self._file.segment.lock():
            self._header[_WITHHELD] = max(self._header[_WITHHELD] + size, 0)

    def _log_with_room(self, needed: int) -> int | None:
        if self._header[_MEMORY_END] + needed <= self._capacity - self._header[_WITHHELD]:
            return _MEMORY_END
        return _SPILL_END if self._header[_SPILL_END] + needed <= self._spill_capacity else None

    def _read_spilled(self, start: int) -> Bytes:
        fd, size = self._shared[2].segment.fd, np.zeros(1, np.int64)
        whole = files.read_into(fd, size.view(np.uint8), start - _WORD_BYTES)
        entry = np.empty(size[0], np.uint8)
        if not (whole and files.read_into(fd, entry, start)):
            raise OSError(f"the cache's file in {self._spill_dir} was truncated")
        entry.flags.writeable = False
        return entry


class ByteRing(Store):
    """Like `ByteStore`, but a new entry overwrites the oldest ones when there is no room.

    Entries are known by tickets, their places in a log that is wrapped around `memory`. Copy from
    `memory[offsets(ticket):]`, and trust the copy only if the ticket is still `valid` afterwards.
    """

    def take_keys(self, count: int) -> int | None:
        """The first of so many keys that no other user of the ring has, if there are enough."""
        with self._file.segment.lock():
            first: int = self._header[_KEYS_TAKEN]
            if first + count > self.count:
                return None
            self._header[_KEYS_TAKEN] += count
        return first

    def tickets(self, keys: Any) -> Any:
        return self._table[keys]

    def valid(self, tickets: Any) -> Any:
        return tickets >= max(self._header[_MEMORY_END] - self._capacity, 1)

    def offsets(self, tickets: Any) -> Any:
        return tickets % self._capacity

    def fits(self, size: int) -> bool:
        return _room_for(size) <= self._capacity

    def claim(self, key: int, wait: bool) -> AbstractContextManager[bool]:
        """Tell the others that we are making this entry. Gives False if one of them is."""
        return self._file.claim(self._start + key, wait)

    def put(self, keys: Indices, rows: Bytes) -> None:
        """Store each row under its key, all at once, unless they are larger than the ring."""
        if not self._file.segment.can_lock:
            return
        # The write is under the lock too: a writer that was lapped would spoil newer entries.
        with self._file.segment.lock():
            absent = np.flatnonzero(~self.valid(self._table[keys]))
            new_keys, firsts = np.unique(keys[absent], return_index=True)
            if len(new_keys) < len(keys):
                keys, rows = new_keys, rows[absent[firsts]]
            if not len(keys) or not self.fits(rows.size):
                return
            needed, end = _room_for(rows.size), self._header[_MEMORY_END]
            if end % self._capacity + needed > self._capacity:
                end = round_up(end, self._capacity)
            self._header[_MEMORY_END] = end + needed  # This voids what we are about to overwrite.
            first = end + _ALIGNMENT
            start = self._log_start + self.offsets(first)
            if _write_entry(self._file.segment, start, [rows.reshape(-1).data]):
                self._table[keys] = first + np.arange(len(keys)) * rows.shape[1]


class HashSet(Store):
    """A set of positive 63-bit hashes. It forgets one whose slots are taken, or are raced for."""

    def _slot(self, key: int) -> int:
        for probe in range(_SET_PROBES):
            if self._table.item(slot := (key + probe) % self.count) in (0, key):
                break
        return slot

    def __contains__(self, key: int) -> bool:
        return bool(self._table.item(self._slot(key)) == key)

    def add(self, key: int) -> None:
        self._table[self._slot(key)] = key
