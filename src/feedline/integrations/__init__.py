"""Feedline inside other people's code: torch's own loaders, whole scripts, and frameworks.

Each adapter is a module with a `patch` function. It is imported only once its framework is, and
its patches leave alone every loader that the engine does not drive.
"""

from __future__ import annotations

import functools
from typing import Any

import wrapt
from torch.utils.data import DataLoader

#: For each module of a framework, the function that patches it.
_ADAPTERS: dict[str, str] = {}


def adapt(loader: DataLoader[Any]) -> None:
    """Make the frameworks that are imported, now or later, keep this loader on the engine."""
    watch_frameworks()


@functools.cache
def watch_frameworks() -> None:
    for module, patch in _ADAPTERS.items():
        wrapt.register_post_import_hook(f"{__name__}.{patch}", module)
