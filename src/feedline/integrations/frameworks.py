"""Applies each framework's adapter, once the program has imported that framework."""

from __future__ import annotations

import functools

from feedline.integrations import for_accelerate, for_fabric, for_lightning
from feedline.integrations.patching import adapt_when_imported

_ADAPTERS = {
    "accelerate.data_loader": for_accelerate,
    "lightning.fabric": for_fabric,
    "lightning_fabric": for_fabric,
    "lightning.pytorch": for_lightning,
    "pytorch_lightning": for_lightning,
}


@functools.cache
def watch_frameworks() -> None:
    """Adapt the frameworks that are imported, now or later. It imports none of them."""
    for module, adapter in _ADAPTERS.items():
        adapt_when_imported(module, adapter.patches, adapter.concerns_us)
