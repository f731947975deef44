"""Applies each framework's adapter, once the program has imported that framework."""

from __future__ import annotations

from feedline.integrations import for_accelerate, for_fabric, for_lightning
from feedline.integrations.patching import adapt_when_imported

#: The modules that are not yet watched, each with its adapter.
_unwatched = {
    "accelerate.data_loader": for_accelerate,
    "lightning.fabric": for_fabric,
    "lightning_fabric": for_fabric,
    "lightning.pytorch": for_lightning,
    "pytorch_lightning": for_lightning,
}


def watch_frameworks() -> None:
    """Adapt the frameworks that are imported, now or later. It imports none of them."""
    while _unwatched:
        module, adapter = _unwatched.popitem()
        adapt_when_imported(module, adapter.patches, adapter.concerns_us)
