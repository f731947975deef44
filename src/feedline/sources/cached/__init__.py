"""`Cached`: computes each sample of a dataset once."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from feedline.protocol import Indices
from feedline.reporting.sizes import parse_bytes
from feedline.sources.cached.change_watch import ChangeWatch
from feedline.sources.cached.draw_watch import DrawWatch
from feedline.sources.cached.encoding import decode
from feedline.sources.cached.sharing import first_store_on_node
from feedline.sources.containers import as_source
from feedline.sources.source import Source, Transform
from feedline.storage import Bytes, budget
from feedline.storage.stores import ByteStore
from feedline.system.ranks import local_ranks, rank_in_job

__all__ = ["Cached"]

# Each entry begins with the rank that wrote it.
_WRITER_BYTES = 8
_SAME, _DIFFERENT = b"=", b"!"
# A rank computes this many of the others' samples itself before it trusts the rest.
_SAMPLES_COMPARED = 16


class Cached(Source):
    """Keeps each sample of `dataset` in shared memory, and applies `transform` to a copy.

    Samples take at most `limit` bytes. Those that do not fit go to a file in `spill_dir`, or
    else are computed again each time.
    """

    def __init__(
        self,
        dataset: Any,
        transform: Transform | None = None,
        *,
        limit: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        batch_transform: Transform | None = None,
    ) -> None:
        super().__init__(transform, batch_transform)
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError("Cached needs a map dataset with a length, not a stream")
        if getattr(dataset, "batch_transform", None) is not None:
            raise ValueError("Cached stores single samples, so give the batch_transform to Cached")
        self._dataset, self._length = dataset, len(dataset)
        spill_dir = None if spill_dir is None else os.path.abspath(spill_dir)
        self._watch, self._changes = DrawWatch(dataset), ChangeWatch(dataset)
        self._source = as_source(dataset)
        self._rank = rank_in_job()
        self._writer = (self._rank.number if self._rank else 0).to_bytes(_WRITER_BYTES, "little")
        size = budget.default_limit() if limit is None else parse_bytes(limit, "limit")
        if self._rank is None:
            self._store = ByteStore(self._length, size, spill_dir)
        else:
            # By default each rank that joins brings its part of the node's memory.
            reserve = 0 if limit is not None else size * (local_ranks() - 1)
            # After the samples' keys comes one for each rank's verdict on the others' samples.
            self._store = ByteStore(self._length + self._rank.world_size, size + reserve, spill_dir)
            self._store.withhold(reserve)
            settings = self._store.count, limit, spill_dir
            if (shared := first_store_on_node(dataset, settings, self._store)) is not None:
                self._store = shared
                shared.withhold(-size)
        self._trusts_others: bool | None = None
        self._compared: set[int] = set()
        budget.promise(self._store, size)

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def stored(self) -> int:
        """How many samples the cache holds."""
        return int(np.count_nonzero(self._store.holds(slice(self._length))))

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<Cached with {self.stored:,} of {self._length:,} samples>"

    @property
    def pure(self) -> bool:
        trusted = self._rank is None or self._verdict() is True
        return self.transform is None and trusted and self.stored == self._length

    def prefetch(self, indices: Indices) -> None:
        if self._source is not None and len(missing := indices[~self._store.holds(indices)]):
            self._source.prefetch(missing)

    def _raw_sample(self, index: int) -> Any:
        self._changes.look(1)
        return self._sample(index)

    def _raw_samples(self, indices: Indices) -> Iterator[Any]:
        self._changes.look(len(indices))
        return map(self._sample, indices.tolist())

    def _sample(self, index: int) -> Any:
        entry = self._store.get(index)
        if entry is not None and self._rank is not None and not self._is_ours(index, entry):
            return decode(self._watch.read(index))
        if entry is not None:
            if self._changes.doubts > 0:
                self._compare(index, entry)
            return decode(entry[_WRITER_BYTES:])
        # Decoded even now, so that `transform` never edits an array that the dataset still has.
        encoded = self._watch.read(index)
        self._store.put(index, self._writer, encoded)
        return decode(encoded)

    def _compare(self, index: int, entry: Bytes) -> None:
        if not np.array_equal(self._watch.read(index), entry[_WRITER_BYTES:]):
            raise ValueError(
                f"the dataset was changed after Cached had stored its sample {index}. Make a new "
                "Cached, or put the work that changes in a dataset around it."
            )
        self._changes.doubts -= 1

    def _is_ours(self, index: int, entry: Bytes) -> bool:
        assert self._rank is not None
        if entry[:_WRITER_BYTES].tobytes() == self._writer:
            return True
        if (verdict := self._verdict()) is not None:
            return verdict
        same = np.array_equal(self._watch.read(index), entry[_WRITER_BYTES:])
        self._compared.add(index)
        if not same or len(self._compared) >= _SAMPLES_COMPARED:
            self._trusts_others = same
            self._store.put(self._length + self._rank.number, _SAME if same else _DIFFERENT)
        return same

    def _verdict(self) -> bool | None:
        """Whether other ranks' samples are ours too. A dataset may look up its rank as it reads."""
        if self._trusts_others is None and self._rank is not None:
            verdict = self._store.get(self._length + self._rank.number)
            self._trusts_others = None if verdict is None else verdict.tobytes() == _SAME
        return self._trusts_others
