"""The default size of caches. However many there are, they promise out half the free memory."""

from __future__ import annotations

import os
import weakref

from feedline.system import host

_SMALLEST_LIMIT_BYTES = 16 << 20
_promised: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def ranks_on_this_node() -> int:
    """As torchrun or Slurm tell it; else the size of the job, up to a node's usual eight."""
    for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdigit():
            return max(int(os.environ[name]), 1)
    world_size = os.environ.get("WORLD_SIZE", "")
    return min(max(int(world_size), 1), 8) if world_size.isdigit() else 1


def default_limit() -> int:
    """Two thirds of what this rank's other caches have left of its budget."""
    left = host.free_memory() // 2 // ranks_on_this_node() - sum(_promised.values())
    return max(left * 2 // 3, _SMALLEST_LIMIT_BYTES)


def promise(store: object, size: int) -> None:
    """Count a store against the budget for as long as it lives."""
    _promised[store] = size
