"""Entering an epoch after so many batches, where a framework has counted them and has no state."""

from __future__ import annotations

import itertools
import logging
from collections import deque
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from feedline.integrations.install import config_of, engine_of
from feedline.system import torch_private

logger = logging.getLogger("feedline")


def skip_batches(loader: DataLoader[Any], count: int) -> None:
    """Applies to the next `iter()`. The other samples keep their positions, and so their draws."""
    if isinstance(loader.dataset, IterableDataset):
        _load_and_drop(loader, count)
        return
    engine_of(loader).skip(config_of(loader), count)


def _load_and_drop(loader: DataLoader[Any], count: int) -> None:
    def get_iterator() -> torch_private.BaseIterator:
        del vars(loader)["_get_iterator"]
        logger.warning("reading %d batches of the stream again, to find this rank's place", count)
        iterator = loader._get_iterator()
        deque(itertools.islice(iterator, count), maxlen=0)
        return iterator

    torch_private.forget_persistent_iterator(loader)
    vars(loader)["_get_iterator"] = get_iterator
