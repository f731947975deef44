"""Keeps `batch_transform` from being lost where the loader does not know about it.

`dataset[i]` cannot apply it. That is fine for a user who looks at a sample, but not for a loader
that goes on to deliver it. `protocol.active_loader` tells the two apart: our fetchers set it while
they load, and so do torch's once a dataset has a `batch_transform`.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import default_collate

from feedline.protocol import BatchSource, active_loader
from feedline.system.torch_private import wrap_fetches


@functools.cache
def watch_torchs_loaders() -> None:
    """From now on torch's loaders set `active_loader` while they fetch. Nothing else changes."""
    if not wrap_fetches(functools.partial(active_loader.call, None)):
        warnings.warn(
            "With this version of torch, Feedline cannot tell when torch's DataLoader would skip a "
            "batch_transform, as it does behind a dataset of your own. Use feedline.DataLoader.",
            RuntimeWarning,
            stacklevel=2,
        )


def refuse_if_lost(source: BatchSource) -> None:
    """Raise if a loader is reading one sample of `source` and will not transform the batch."""
    if active_loader.is_loader and active_loader.batch_transform != source.batch_transform:
        raise RuntimeError(
            f"the loader reads this {type(source).__name__} one sample at a time, and so would "
            "skip its batch_transform. Use feedline.DataLoader, with nothing around the dataset "
            "but Subset and ConcatDataset, and no __getitems__ of your own. Or do that work in a "
            "collate_fn."
        )


def apply_to_samples(batch_transform: Callable[[Any], Any], lazy: Iterable[Any]) -> list[Any]:
    """Samples that torch's loader collates into the transformed batch of these."""
    samples = active_loader.call(batch_transform, list, lazy)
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
