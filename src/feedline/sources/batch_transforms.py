"""Keeps `batch_transform` from being lost where the loader does not know about it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch.utils.data import default_collate

_TORCH_DATA = "torch.utils.data."


def apply_to_samples(batch_transform: Callable[[Any], Any], samples: list[Any]) -> list[Any]:
    """Samples that torch's loader collates into the transformed batch of these."""
    return _split(batch_transform(default_collate(samples)), len(samples))


def _split(batch: Any, count: int) -> list[Any]:
    if isinstance(batch, torch.Tensor) and batch.shape[:1] == (count,):
        return list(batch)
    if isinstance(batch, Mapping):
        rows = _split(list(batch.values()), count)
        return [dict(zip(batch, row, strict=True)) for row in rows]
    if isinstance(batch, (list, tuple)) and batch:
        if len(batch) == count and isinstance(batch[0], (str, bytes)):
            return list(batch)
        rows = list(zip(*(_split(column, count) for column in batch), strict=True))
        return [type(batch)(*row) for row in rows] if hasattr(batch, "_fields") else rows
    raise TypeError(
        "with torch's DataLoader, batch_transform must return tensors with a row for each sample. "
        "With feedline.DataLoader it may return anything."
    )


def refuse_if_lost(source: object) -> None:
    """Raise if a loader is reading one sample of `source` and will not transform the batch.

    Only the call stack tells that from a user who looks at a sample.
    """
    wrapper = None
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith("feedline.fetch."):
            if wrapper is None:
                return
            break
        if module.startswith(_TORCH_DATA) and function == "fetch":
            break
        if function in ("__getitem__", "__getitems__", "__iter__"):
            caller = frame.f_locals.get("self")
            if caller is source and function == "__getitems__":
                return
            if caller is not source and not module.startswith(_TORCH_DATA):
                wrapper = type(caller).__name__
        frame = frame.f_back
    else:
        return
    remedy = f"the {wrapper} around it hides it" if wrapper else "use feedline.DataLoader"
    raise RuntimeError(
        f"the loader reads this {type(source).__name__} one sample at a time, and so would skip "
        f"its batch_transform: {remedy}. Or do that work in a collate_fn."
    )
