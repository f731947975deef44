"""The default size of caches. However many there are, they promise out half the free memory."""

from __future__ import annotations

import weakref

from feedline.system import host
from feedline.system.ranks import local_ranks

_SMALLEST_LIMIT_BYTES = 16 << 20
_promised: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def default_limit() -> int:
    """Two thirds of what this rank's other caches have left of its budget."""
    left = host.free_memory() // 2 // local_ranks() - sum(_promised.values())
    return max(left * 2 // 3, _SMALLEST_LIMIT_BYTES)


def promise(store: object, size: int) -> None:
    """Count a store against the budget for as long as it lives."""
    _promised[store] = size
