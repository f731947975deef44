"""Refuses a dataset whose samples follow the epoch, and notices when one is changed."""

import itertools
import types
import weakref
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader

from feedline.randomness.search import find_holders
from feedline.sources.containers import leaves

_SAMPLES_RECHECKED = 8
# Looking at so many attributes takes a tenth of the time of reading a stored sample.
_ATTRIBUTES_PER_SAMPLE = 16
_LONGEST_WATCHED_LIST = 64
_NOT_PARTS = (type, types.ModuleType, DataLoader)

# Kept outside the dataset, which is pickled, and searched for generators.
_watched: "weakref.WeakKeyDictionary[ChangeWatch, list[Iterable[Any]]]" = (
    weakref.WeakKeyDictionary()
)


def _parts(dataset: Any) -> list[Any]:
    """The dataset and the objects that it holds, such as inner datasets and transforms."""
    found = {id(part): part for part in [*find_holders(dataset), *leaves(dataset)]}
    return [part for part in found.values() if not issubclass(type(part), _NOT_PARTS)]


def _attributes(part: Any) -> dict[str, Any]:
    return vars(part) if type(part).__dictoffset__ else {}


class ChangeWatch:
    """Watches the attributes of a dataset's parts, as in `dataset.transform = another`.

    Most changes are harmless, such as a file that was opened. So one only makes the cache compute
    a few stored samples again, and compare them.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        #: How many of the next stored samples are to be compared.
        self.doubts = 0
        self._patience, self._countdown = 1, 0
        for part in (parts := _parts(dataset)):
            if callable(_attributes(part).get("set_epoch", getattr(type(part), "set_epoch", None))):
                raise ValueError(
                    f"{type(part).__name__} has set_epoch, and caching would freeze its samples as "
                    "they are in one epoch. Cache the fixed work alone, and put what follows the "
                    "epoch in a dataset around Cached."
                )
        self._watch(parts)

    def _watch(self, parts: list[Any]) -> None:
        views = [_attributes(part).values() for part in parts]
        lists = [v for view in views for v in view if type(v) is list]
        _watched[self] = [*views, *(v for v in lists if len(v) <= _LONGEST_WATCHED_LIST)]
        self._seen = self._addresses()

    def _addresses(self) -> list[int]:
        return list(map(id, itertools.chain.from_iterable(_watched[self])))

    def __getstate__(self) -> dict[str, Any]:
        changed = self in _watched and self._addresses() != self._seen
        return vars(self) | {"_seen": [], "doubts": _SAMPLES_RECHECKED if changed else self.doubts}

    def look(self, samples: int) -> None:
        """Call before reading so many samples."""
        self._countdown -= samples
        if self._countdown >= 0:
            return
        if self not in _watched:
            self._watch(_parts(self._dataset))
        elif (now := self._addresses()) != self._seen:
            # A dataset that counts its reads changes all the time, so look less and less often.
            self._seen, self.doubts, self._patience = now, _SAMPLES_RECHECKED, self._patience * 2
        self._countdown = len(self._seen) * self._patience // _ATTRIBUTES_PER_SAMPLE
