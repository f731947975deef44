"""The default size of caches. However many there are, they promise out half the free memory."""

import weakref

from feedline.system import host
from feedline.system.ranks import local_ranks

_SMALLEST_LIMIT_BYTES = 16 << 20
_promised: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def next_share() -> int:
    """Two thirds of what this rank's caches have left of its budget."""
    return (host.free_memory() // 2 // local_ranks() - sum(_promised.values())) * 2 // 3


def default_limit() -> int:
    return max(next_share(), _SMALLEST_LIMIT_BYTES)


def promise(store: object, size: int) -> None:
    """Count a store against the budget for as long as it lives."""
    _promised[store] = size
