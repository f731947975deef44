"""Refuses a dataset whose samples follow the epoch, and notices when one is changed."""

import itertools
import types
from typing import Any

from torch.utils.data import DataLoader

from feedline.protocol import BatchSource
from feedline.randomness.search import find_holders
from feedline.sources.containers import leaves

_SAMPLES_RECHECKED = 8
# Looking at so many attributes takes a tenth of the time of reading a stored sample.
_ATTRIBUTES_PER_SAMPLE = 16
_LONGEST_WATCHED_LIST = 64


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
        for kind, attributes in (parts := _parts(dataset)):
            if callable(attributes.get("set_epoch", getattr(kind, "set_epoch", None))):
                raise ValueError(
                    f"{kind.__name__} has set_epoch, and caching would freeze its samples as they "
                    "are in one epoch. Put what follows the epoch in a dataset around Cached. If "
                    "nothing does, assign None to that set_epoch."
                )
        self._watch(parts)

    def _watch(self, parts: list[tuple[type, dict[str, Any]]]) -> None:
        views = [attributes.values() for _, attributes in parts]
        lists = [value for view in views for value in view if type(value) is list]
        self._watched = [*views, *(one for one in lists if len(one) <= _LONGEST_WATCHED_LIST)]
        self._seen = self._addresses()

    def _addresses(self) -> list[int]:
        return list(map(id, itertools.chain.from_iterable(self._watched)))

    def __getstate__(self) -> dict[str, Any]:
        doubts = self.doubts if self._addresses() == self._seen else _SAMPLES_RECHECKED
        return vars(self) | {"_watched": [], "_seen": [], "doubts": doubts}

    def look(self, samples: int) -> None:
        """Call before reading so many samples."""
        self._countdown -= samples
        if self._countdown >= 0:
            return
        if not self._watched:  # This is a copy.
            self._watch(_parts(self._dataset))
        elif (now := self._addresses()) != self._seen:
            # A dataset that counts its reads changes all the time, so look less and less often.
            self._seen, self.doubts, self._patience = now, _SAMPLES_RECHECKED, self._patience * 2
        self._countdown = len(self._seen) * self._patience // _ATTRIBUTES_PER_SAMPLE
