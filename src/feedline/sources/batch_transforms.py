"""Keeps `batch_transform` from being lost where the loader does not know about it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset, default_collate

from feedline.fetch.map_fetcher import MapFetcher
from feedline.fetch.stream_fetcher import StreamFetcher
from feedline.fetch.threaded_fetcher import ThreadedFetcher
from feedline.protocol import BatchSource

# Frames are known by their code, since looking at a frame's variables keeps them alive.
_FETCHERS_CODE = frozenset(
    method.__code__
    for kind in (MapFetcher, StreamFetcher, ThreadedFetcher)
    for method in vars(kind).values()
    if isinstance(method, FunctionType)
)


def apply_to_samples(batch_transform: Callable[[Any], Any], lazy: Iterable[Any]) -> list[Any]:
    """Samples that torch's loader collates into the transformed batch of these."""
    samples = list(lazy)  # Read here, where `refuse_if_lost` sees that they will be transformed.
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


def refuse_if_lost(source: BatchSource) -> None:
    """Raise if a loader is reading one sample of `source` and will not transform the batch.

    Only the call stack tells that from a user who looks at a sample.
    """
    remedy = "use feedline.DataLoader"
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        code = frame.f_code
        if code is apply_to_samples.__code__:
            applied = frame.f_locals["batch_transform"]
            break
        if code in _FETCHERS_CODE:
            applied = frame.f_locals["self"].batch_transform
            break
        if code.co_name == "fetch" and _is_in_torchs_loader(frame):
            applied = None
            break
        if code.co_name in ("__getitem__", "__getitems__", "__iter__"):
            caller = frame.f_locals.get("self")
            if caller is source and code.co_name == "__getitems__":
                remedy = "its own __getitems__ hides it"
            elif caller is not source and type(caller) not in (Subset, ConcatDataset):
                remedy = f"the {type(caller).__name__} around it hides it"
        frame = frame.f_back
    else:
        return
    if applied != source.batch_transform:
        raise RuntimeError(
            f"the loader reads this {type(source).__name__} one sample at a time, and so would "
            f"skip its batch_transform: {remedy}. Or do that work in a collate_fn."
        )


def _is_in_torchs_loader(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch.utils.data.")
