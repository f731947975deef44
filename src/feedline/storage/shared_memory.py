"""The shared memory in which all the caches of a process lie.

They take regions of one sparse file, so a thousand small caches hold one descriptor. A region is
never reused, since another process may still be reading it. The memory goes with the file, when
the last cache in it has gone. So a large cache, whose memory is worth having back, gets its own.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from feedline.storage.interface import Bytes
from feedline.system import files
from feedline.system.segment import Address, FileSegment, Segment, create_segment, open_segment

_SMALLEST_FILE_BYTES = 64 << 20
# From so many caches on, large ones share files too, or they would use up the descriptors.
_MANY_CACHES = 16
# A file begins with random bytes that tell it from a later one at the same address.
_IDENTITY_BYTES = 8
_CACHE_LINE_BYTES = 64


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class SharedFile:
    """A segment that a process shares with its forks and pickled copies, with `size` bytes mapped.

    A copy that cannot reach it, on another machine or later, unpickles as None.
    """

    def __init__(self, segment: Segment, size: int, identity: bytes | None = None) -> None:
        self.segment = segment
        self._identity = identity or os.urandom(_IDENTITY_BYTES)
        if identity is None:
            segment.write(memoryview(self._identity), 0)
        self.memory: Bytes = segment.map(size)
        self.used = _CACHE_LINE_BYTES

    def __reduce__(self) -> tuple[Any, ...]:
        opener = open_segment if self.segment.fd is None else FileSegment.open
        return _reopen, (opener, self.segment.address, len(self.memory), self._identity)

    def claim(self, number: int, wait: bool) -> AbstractContextManager[bool]:
        return files.claimed(self.segment.fd, self.segment.address[0], number, wait)


def _reopen(
    opener: Callable[[Address], Segment], address: Address, size: int, identity: bytes
) -> SharedFile | None:
    try:
        segment = opener(address)
        is_same = segment.size >= len(identity) and bytes(segment.map(len(identity))) == identity
    except OSError:
        return None
    return SharedFile(segment, size, identity) if is_same else None


def file_on_disk(folder: str) -> SharedFile:
    """A file that grows as it is written, from byte 8 on."""
    segment = FileSegment(*files.create_scratch_file(folder), is_creator=True)
    return SharedFile(segment, _IDENTITY_BYTES)


#: By process, the file that its next cache tries. A fork must not hand out its parent's regions.
_latest: weakref.WeakValueDictionary[int, SharedFile] = weakref.WeakValueDictionary()
_caches: weakref.WeakSet[object] = weakref.WeakSet()


def allocate(size: int, cache: object) -> tuple[SharedFile, int]:
    """The file and the offset of `size` bytes of zeros. Untouched memory costs nothing."""
    size = round_up(size, _CACHE_LINE_BYTES)
    _caches.add(cache)
    file = _latest.pop(os.getpid(), None)  # Taken out, so that no other thread has it meanwhile.
    if file is None or file.used + size > len(file.memory):
        room = max(size * (1 + len(_caches) // _MANY_CACHES), _SMALLEST_FILE_BYTES)
        capacity = _CACHE_LINE_BYTES + room
        file = SharedFile(create_segment(capacity=capacity), capacity)
    offset, file.used = file.used, file.used + size
    _latest[os.getpid()] = file
    return file, offset
