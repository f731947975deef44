"""Which device is meant, and the plain way of getting a batch there."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from feedline.batch import nested
from feedline.fetch.recipe import Recipe
from feedline.sources.containers import offers_scaled


def find_device(wanted: Any) -> torch.device:
    """Raises `ValueError` if there is no such device. Does not initialise CUDA."""
    try:
        device = torch.device(wanted)
        if device.type != "cuda":
            torch.empty(0, device=device)
    except Exception as error:  # Each backend that is missing raises a type of its own.
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"device={wanted!r} is not available: {cause}") from error
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        built = torch.backends.cuda.is_built()
        cause = f"torch sees {count} CUDA devices" if built else "torch was built without CUDA"
        raise ValueError(f"device={wanted!r} is not available: {cause}")
    return device


class Move:
    """A `Stage` that calls `to` as each batch is delivered."""

    def __init__(self, device: torch.device, kept: Collection[str | int]) -> None:
        self._device, self._kept = device, tuple(kept)

    def prepare(self, recipe: Recipe) -> Recipe:
        return dataclasses.replace(recipe, scales_late=offers_scaled(recipe.dataset))

    def start(self, batch: Any) -> Any:
        return batch

    def finish(self, ticket: Any) -> Any:
        return nested.moved(ticket, self._move, self._kept)

    def _move(self, value: Any) -> Any:
        return value.to(self._device)

    def close(self) -> None:
        pass
