"""The default size of caches. However many there are, they promise out half the free memory."""

from __future__ import annotations

import os
import weakref

from feedline.system import host
from feedline.system.ranks import local_ranks

_SMALLEST_LIMIT_BYTES = 16 << 20
_USUAL_RANKS_PER_NODE = 8
_promised: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def ranks_on_this_node() -> int:
    """Datasets are often made before the ranks have met, when only the job's size may be known."""
    ranks, world_size = local_ranks(), os.environ.get("WORLD_SIZE", "")
    if ranks > 1 or "LOCAL_WORLD_SIZE" in os.environ or not world_size.isdigit():
        return ranks
    return min(max(int(world_size), 1), _USUAL_RANKS_PER_NODE)


def default_limit() -> int:
    """Two thirds of what this rank's other caches have left of its budget."""
    left = host.free_memory() // 2 // ranks_on_this_node() - sum(_promised.values())
    return max(left * 2 // 3, _SMALLEST_LIMIT_BYTES)


def promise(store: object, size: int) -> None:
    """Count a store against the budget for as long as it lives."""
    _promised[store] = size
