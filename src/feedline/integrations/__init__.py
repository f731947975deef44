"""Feedline inside other people's code: torch's own loaders, whole scripts, and frameworks.

Each adapter is a module with a `patch` function. It is imported only once its framework is, and
its patches leave alone every loader that the engine does not drive.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from feedline.integrations.patching import when_imported

#: For each module of a framework, the adapter that patches it.
_ADAPTERS = {
    "accelerate.data_loader": "for_accelerate",
    "lightning.fabric": "for_fabric",
    "lightning_fabric": "for_fabric",
    "lightning.pytorch": "for_lightning",
    "pytorch_lightning": "for_lightning",
}


def adapt(loader: DataLoader[Any]) -> None:
    """Make the frameworks that are imported, now or later, keep this loader on the engine."""
    watch_frameworks()


@functools.cache
def watch_frameworks() -> None:
    for name, adapter in _ADAPTERS.items():
        when_imported(name, functools.partial(_patch, adapter))


def _patch(adapter: str, framework: ModuleType) -> None:
    importlib.import_module(f"{__name__}.{adapter}").patch(framework)
