"""Refuses a dataset whose samples follow the epoch, and notices when one is changed."""

import itertools
import math
import os
import types
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from feedline.batch.fingerprint import fingerprint
from feedline.protocol import BatchSource
from feedline.randomness.search import find_holders
from feedline.sources.containers import leaves

_SAMPLES_RECHECKED = 8
# Looking at so many attributes takes a tenth of the time of reading a stored sample.
_ATTRIBUTES_PER_SAMPLE = 16
_LONGEST_WATCHED_CONTAINER = 64


def _parts(dataset: Any) -> list[tuple[type, dict[str, Any]]]:
    """The type and attributes of the dataset and of what it holds, such as its transforms."""
    parts = {}
    for part in (*find_holders(dataset), *leaves(dataset)):
        kind = type(part)
        # Our own inner objects hold no settings, and keep counts that change as they read.
        is_ours = str(kind.__module__).startswith("feedline.") and not issubclass(kind, BatchSource)
        if not (is_ours or issubclass(kind, (type, types.ModuleType, DataLoader))):
            parts[id(part)] = kind, vars(part) if kind.__dictoffset__ else {}
    return list(parts.values())


def _labels_of(dataset: Any) -> dict[tuple[int, str], int]:
    """Fingerprints of the lists and vectors that have an entry for each sample, such as labels."""
    return {
        (number, name): fingerprint(value)
        for number, leaf in enumerate(leaves(dataset))
        for name, value in getattr(leaf, "__dict__", {}).items()
        if hasattr(leaf, "__len__") and _is_vector(value) and len(value) == len(leaf)
    }


def _is_vector(value: Any) -> bool:
    if type(value) is list:  # A list of None is the dataset's own cache, and arrays are its data.
        return bool(value) and isinstance(value[0], (int, float, str, tuple, np.generic))
    return type(value) in (np.ndarray, torch.Tensor) and value.ndim == 1


class ChangeWatch:
    """Watches the attributes of a dataset's parts, as in `dataset.transform = another`.

    Most changes are harmless, such as a file that was opened. So one only makes the cache compute
    a few stored samples again, and compare them. New labels may concern any single sample, so
    after those all are compared.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        #: How many of the next stored samples are to be compared.
        self.doubts: float = 0
        self._labels = _labels_of(dataset)
        #: The process that has last compared those, and how many samples it has read since.
        self._pid, self._read_since = 0, 0
        self._patience, self._countdown = 1, 0
        for kind, attributes in (parts := _parts(dataset)):
            if callable(attributes.get("set_epoch", getattr(kind, "set_epoch", None))):
                raise ValueError(
                    f"{kind.__name__} has set_epoch, and caching would freeze its samples as they "
                    "are in one epoch. Put what follows the epoch in a dataset around Cached. If "
                    "nothing does, assign None to that set_epoch."
                )
        self._watch(parts)

    def _watch(self, parts: list[tuple[type, dict[str, Any]]]) -> None:
        views: list[Any] = [attributes.values() for _, attributes in parts]
        views += [
            value if type(value) is list else value.values()
            for view in views
            for value in view
            if type(value) in (list, dict) and len(value) <= _LONGEST_WATCHED_CONTAINER
        ]
        self._watched = views
        self._seen = self._addresses()

    def _addresses(self) -> list[int]:
        return list(map(id, itertools.chain.from_iterable(self._watched)))

    def __getstate__(self) -> dict[str, Any]:
        doubts = max(self.doubts, _SAMPLES_RECHECKED * (self._addresses() != self._seen))
        return vars(self) | {"_watched": [], "_seen": [], "_pid": 0, "doubts": doubts}

    def _look_at_labels(self, samples: int) -> None:
        """Once in each worker, and once for each pass."""
        if self._pid != os.getpid() or self._read_since >= len(self._dataset):
            self._pid, self._read_since, now = os.getpid(), 0, _labels_of(self._dataset)
            if any(now.get(name) != then for name, then in self._labels.items()):
                self.doubts = math.inf
        self._read_since += samples

    def look(self, samples: int) -> None:
        """Call before reading so many samples."""
        if self._labels:
            self._look_at_labels(samples)
        self._countdown -= samples
        if self._countdown >= 0:
            return
        if not self._watched:  # This is a copy.
            self._watch(_parts(self._dataset))
        elif (now := self._addresses()) != self._seen:
            # A dataset that counts its reads changes all the time, so look less and less often.
            self._seen, self._patience = now, self._patience * 2
            self.doubts = max(self.doubts, _SAMPLES_RECHECKED)
        self._countdown = len(self._seen) * self._patience // _ATTRIBUTES_PER_SAMPLE
