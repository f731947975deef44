"""Lightning Fabric, whose wrapper counts epochs from 0 and hides the loader that it rebuilt."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from feedline.integrations.patching import around
from feedline.loader import DataLoader


def patch(package: ModuleType) -> None:
    fabric, wrappers = (
        importlib.import_module(f"{package.__name__}.{name}") for name in ("fabric", "wrappers")
    )
    around(fabric, "_update_dataloader", _rebuild)
    around(wrappers._FabricDataLoader, "__iter__", _iterate)


def _rebuild(stock: Callable[..., Any], given: Any, sampler: Any) -> Any:
    loader = stock(given, sampler)
    if isinstance(loader, DataLoader):
        loader._engine = given._engine  # So the user's loader still saves and loads the place.
    return loader


def _iterate(stock: Callable[..., Any], wrapper: Any) -> Any:
    loader = wrapper._dataloader
    if isinstance(loader, DataLoader):
        engine, options = loader._engine, loader._options
        if options.seeded or engine.has_loaded_state:
            wrapper._num_iter_calls = engine.epoch
    return stock(wrapper)
