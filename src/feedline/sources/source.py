"""What our datasets have in common: transforms, views, and samples in the shape of `fields`."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from feedline.protocol import BatchContext, BatchSource, Indices
from feedline.sources import batch_transforms
from feedline.sources.columns.column import Blocks, Column
from feedline.sources.layout import Layout, Marker
from feedline.storage import Storage

Transform = Callable[[Any], Any]
_Self = TypeVar("_Self", bound="Transformable")

# Samples are read ahead by this much at most, so that they are still in the processor's cache.
_READ_AHEAD_BYTES = 1 << 20


class Transformable(BatchSource):
    """A source with a `transform` for each sample, and a `batch_transform`."""

    def __init__(self, transform: Transform | None, batch_transform: Transform | None) -> None:
        self._set_transforms(transform, batch_transform)

    def _set_transforms(
        self, transform: Transform | None, batch_transform: Transform | None
    ) -> None:
        for name, given in (("transform", transform), ("batch_transform", batch_transform)):
            if given is not None and not callable(given):
                raise TypeError(
                    f"{name} must be a function, not a {type(given).__name__}. "
                    "Several transforms go in a Compose, and several fields in one tuple or dict."
                )
        self.transform = transform
        self.batch_transform = batch_transform

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "batch_transform" and value is not None:
            batch_transforms.watch_torchs_loaders()
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.batch_transform = self.batch_transform  # This may be another process.

    def with_transform(
        self: _Self, transform: Transform | None = None, *, batch_transform: Transform | None = None
    ) -> _Self:
        """A view of the same data and caches, with these two transforms in place of ours."""
        view = copy.copy(self)
        view._set_transforms(transform, batch_transform)
        return view


class Source(Transformable):
    """A dataset whose samples are `transform` of its raw ones.

    Subclasses implement `_raw_sample`, and the other two raw reads if they have faster ones.
    """

    @property
    def obstacles(self) -> list[str]:
        name = type(self).__name__
        if type(self)._raw_batch is Source._raw_batch:
            return [f"{name} gives one sample at a time"]
        return [] if self.transform is None else [f"the transform of {name} runs for each sample"]

    def _raw_sample(self, index: Any) -> Any:
        raise NotImplementedError

    def _raw_samples(self, indices: Indices) -> Iterator[Any]:
        return map(self._raw_sample, indices.tolist())

    def _raw_batch(self, indices: Indices, context: BatchContext) -> Any:
        return None

    def _checked(self, index: Any) -> int:
        number, length = operator.index(index), len(self)
        if not -length <= number < length:
            raise IndexError(f"index {number} is out of range for {length:,} samples")
        return number % length

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        return self._raw_batch(indices, context) if self.transform is None else None

    def read_samples(self, indices: Indices) -> Iterator[Any]:
        samples, transform = self._raw_samples(indices), self.transform
        return samples if transform is None else (transform(sample) for sample in samples)

    def __getitem__(self, index: int) -> Any:
        if self.batch_transform is not None:
            batch_transforms.refuse_if_lost(self)
        sample = self._raw_sample(self._checked(index))
        return sample if self.transform is None else self.transform(sample)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """For torch's loader."""
        if type(self).__getitem__ is Source.__getitem__:
            samples = self.read_samples(np.fromiter(map(self._checked, indices), np.int64))
        else:
            samples = map(self.__getitem__, indices)
        if self.batch_transform is None:
            return list(samples)
        return batch_transforms.apply_to_samples(self.batch_transform, samples)


class FieldSource(Source):
    """A dataset with a column for each leaf of `fields`.

    A subclass needs only a constructor, which does this:

    1. `split_fields(fields)` gives the layout of a sample, and its leaves by name.
    2. It makes a `Storage`, and for each leaf a `Column`; for `Marker.INDEX`, an `IndexColumn`.
    3. If some are `ChunkedColumn`s, `give_cache` gives them the shared cache.
    4. `_set_columns` takes the layout, the columns and the storage.
    """

    #: In `fields`, stands for the sample's index.
    INDEX = Marker.INDEX

    def _set_columns(
        self, layout: Layout, columns: Sequence[Column], storage: Storage | None = None
    ) -> None:
        """`storage` is where the columns read, unless they are in memory."""
        first = next(column for column in columns if column.has_data)
        for column in columns:
            if column.length != first.length:
                raise ValueError(
                    f"fields have unequal lengths: {first.name} has {first.length:,} samples, "
                    f"but {column.name} has {column.length:,}"
                )
        self._layout, self._columns, self._length = layout, columns, first.length
        self._storage = storage
        self._batchable = all(column.batchable for column in columns)
        # Decoding a block for each few rows would cost more than the processor's cache saves.
        ahead_bytes = _READ_AHEAD_BYTES * (1 if self.blocks() is None else 64)
        self._rows_ahead = max(ahead_bytes // (1 + sum(c.row_bytes for c in columns)), 1)
        has_text = any(column.is_text for column in columns)
        self._build_sample, self._build_batch = (
            layout.builder(False),
            layout.builder(True, has_text),
        )

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} samples>"

    @property
    def pure(self) -> bool:
        return self.transform is None

    def blocks(self) -> Blocks | None:
        """The samples that are decoded together, in the field where that costs most."""
        found = [(c, blocks) for c in self._columns if (blocks := c.blocks()) is not None]
        if not found:
            return None
        column, blocks = max(found, key=lambda pair: pair[1].size)
        share = sum(other.row_bytes for other, _ in found) / max(column.row_bytes, 1)
        return blocks._replace(size=int(blocks.size * share))

    @property
    def _wants_prefetch(self) -> bool:
        return self._storage is not None and self._storage.is_slow

    def prefetch(self, indices: Indices) -> None:
        if self._wants_prefetch and len(indices):
            self._prefetch(indices)

    def _prefetch(self, indices: Indices) -> None:
        for column in self._columns:
            column.prefetch(indices)

    def _raw_batch(self, indices: Indices, context: BatchContext) -> Any:
        if not self._batchable:
            return None
        batch = []
        try:
            for column in self._columns:
                batch.append(column.batch(indices, context))
        except OSError as error:
            raise _blame(column, error) from error
        return self._build_batch(batch)

    def _raw_samples(self, indices: Indices) -> Iterator[Any]:
        for start in range(0, len(indices), self._rows_ahead):
            part = indices[start : start + self._rows_ahead]
            try:
                samples = self._read_samples(part)
            except (OSError, ValueError):
                if len(part) == 1:
                    raise
                # One by one, so that the error comes when its own sample is due.
                samples = map(self._read_sample, part.tolist())
            yield from samples

    def _read_sample(self, index: Any) -> Any:
        values = []
        try:
            for column in self._columns:
                values.append(column.row(index))
        except OSError as error:
            raise _blame(column, error) from error
        return self._build_sample(values)

    _raw_sample = _read_sample

    def _read_samples(self, indices: Indices) -> Iterator[Any]:
        values = []
        try:
            for column in self._columns:
                values.append(column.rows(indices))
        except OSError as error:
            raise _blame(column, error) from error
        return map(self._build_sample, zip(*values, strict=True))


def _blame(column: Column, error: OSError) -> OSError:
    return type(error)(f"cannot read {column.name}: {error}")
