"""Remembers, across workers and epochs, which files were once decoded to their end unharmed."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable

from feedline.sources.store import ByteStore

# Room for a few times ImageNet. A file that finds no slot is merely checked in full each time.
_SLOTS = 1 << 22
_PROBES = 4
_ENTRY_BYTES = 32

_current: weakref.WeakValueDictionary[None, ByteStore] = weakref.WeakValueDictionary()


class IntactFiles:
    """All of a process's datasets share one store, so a thousand of them hold one descriptor."""

    def __init__(self) -> None:
        store = _current.get(None)
        if store is None:
            store = _current[None] = ByteStore(_SLOTS, _SLOTS * _ENTRY_BYTES)
        self._store = store

    def look_up(self, status: os.stat_result) -> tuple[bool, Callable[[], object] | None]:
        """Whether this version of a file is known to be intact, and if not, what records it."""
        key = hash(
            (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        )
        fingerprint = key.to_bytes(8, "little", signed=True)
        for probe in range(_PROBES):
            slot = (key + probe) % _SLOTS
            known = self._store.get(slot)
            if known is None:
                return False, functools.partial(self._store.put, slot, fingerprint)
            if known.tobytes() == fingerprint:
                return True, None
        return False, None
