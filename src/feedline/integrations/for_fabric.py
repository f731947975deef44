"""The adapter for Lightning Fabric.

Fabric wraps a loader, or a copy with a `DistributedSampler`. The wrapper has no `state_dict`, and
it counts its own `iter()` calls from 0 to tell the sampler the epoch.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from feedline.integrations.drivers import driver_of, is_adapted
from feedline.integrations.patching import Call, Patch, require
from feedline.loader import DataLoader, share_engine


def patches(package: ModuleType) -> list[Patch]:
    fabric, wrappers = (
        importlib.import_module(f"{package.__name__}.{name}") for name in ("fabric", "wrappers")
    )
    require(wrappers._FabricDataLoader, "_dataloader", "_num_iter_calls")
    return [
        Patch(fabric, "_update_dataloader", _rebuild),
        Patch(wrappers._FabricDataLoader, "__iter__", _iterate),
        Patch(wrappers, "_set_sampler_epoch", _set_epoch),
    ]


def concerns_us(value: Any) -> bool:
    return is_adapted(getattr(value, "__dict__", {}).get("_dataloader", value))


def _rebuild(call: Call, dataloader: Any) -> Any:
    """The copy shares the engine, so that the user's loader still saves and loads the place."""
    rebuilt = call()
    if isinstance(rebuilt, DataLoader):
        share_engine(driver_of(dataloader), rebuilt)
    return rebuilt


def _iterate(call: Call, self: Any) -> Any:
    driver = driver_of(self._dataloader)
    if driver.knows_epoch:
        self._num_iter_calls = driver.sampler_epoch
    else:
        driver.set_epoch(self._num_iter_calls)
    yield from call()


def _set_epoch(call: Call, dataloader: Any) -> None:
    """Leave out the loader's own sampler: telling it would make a loop of peeks repeat a batch."""
    if not driver_of(dataloader).has_loader_sampler:
        call()
