"""How a dataset offers the loader more than one sample at a time.

A map dataset that derives from `BatchSource` may override `read_batch`, `read_samples` or both.
They are shortcuts: each must give what `__getitem__` gives. The loader uses them, through
`Subset`, `ConcatDataset` and `StackDataset` too, unless a subclass overrides `__getitem__` or
`__getitems__` below the class that defines them. For a batch it does this:

    batch = source.read_batch(indices, context)     if collate_fn is the default
    if batch is None:
        batch = collate_fn([sample for sample in source.read_samples(indices)])
    batch = source.batch_transform(batch)           if there is one

Indices are checked and lie in `range(len(source))`; they come in any order, with repeats.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from torch.utils.data import Dataset

Indices = NDArray[np.int64]


class _ActiveLoader(threading.local):
    """The loader for which this thread is reading samples, if any.

    A source's `__getitem__` looks here to refuse a loader that would skip its `batch_transform`.
    """

    #: Whether a loader is reading, and not a user who looks at a sample.
    is_loader = False
    #: What that loader applies to the batch.
    batch_transform: Callable[[Any], Any] | None = None

    def call(self, batch_transform: Any, read: Callable[..., Any], *arguments: Any) -> Any:
        """Call `read` on behalf of a loader that will apply this `batch_transform`."""
        before = self.is_loader, self.batch_transform
        try:
            self.is_loader, self.batch_transform = True, batch_transform
            return read(*arguments)
        finally:
            self.is_loader, self.batch_transform = before


active_loader = _ActiveLoader()


class Scaled(NamedTuple):
    """Stands for the column `values * scale + shift`, which is computed on the loader's device.

    All three have a row per index, and `scale` and `shift` have the dtype of the result.
    """

    values: Any
    scale: Any
    shift: Any


class BatchContext:
    """The memory and the random streams of the batch that `read_batch` is reading.

    This base class uses plain memory and seeds nothing, so a source can call its own
    `read_batch` with it.
    """

    #: Whether `read_batch` may return `Scaled` columns: the loader has a device, the source has
    #: `offers_scaled`, and no user code sees the batch before the loop does.
    accepts_scaled = False

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An uninitialised C-ordered array that reaches the training loop without a copy.

        `shape[0]` must be the number of indices. Several workers may each read some rows of one
        batch, so ask for the same fields in the same order whatever the indices, and for no
        scratch space.
        """
        return np.empty(shape, dtype)

    def rows(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but makes each row the current sample in turn.

        Seeded mode seeds the generators for the row, and errors, crashes and timings are
        attributed to it. Draw random numbers and run user code only inside this loop, once
        for each call of `read_batch`, and in the order in which `__getitem__` does.
        """
        return iter(range(count))

    def seeds(self) -> NDArray[np.uint64] | None:
        """In seeded mode, each row's seed, for a source that draws without any generator."""
        return None


class BatchSource(Dataset[Any]):
    """A map dataset with shortcuts for reading many samples."""

    #: Gets each whole collated batch, as tensors, where it was collated.
    batch_transform: Callable[[Any], Any] | None = None
    #: Asks for `context.accepts_scaled`. It counts only in the class that defines `read_batch`,
    #: since an override or a wrapper may go on to use the columns.
    offers_scaled = False

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def pure(self) -> bool:
        """Whether reading runs no user code, draws nothing, and depends on the index alone.

        A pure source is never seeded, and may be read further ahead, twice or in several threads.
        """
        return False

    @property
    def runs_user_code(self) -> bool:
        """If not, `num_workers="auto"` reads it in the training process while that is fastest."""
        return not self.pure

    @property
    def obstacles(self) -> list[str]:
        """What keeps `read_batch` from doing all the work, in words for `loader.stats`."""
        lacks_it = type(self).read_batch is BatchSource.read_batch
        return [f"{type(self).__name__} gives one sample at a time"] * lacks_it

    def prefetch(self, indices: Indices) -> None:
        """A hint: this process reads these indices next, in this order. It must not block."""

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        """What `default_collate` makes of these samples, with NumPy arrays in place of tensors.

        Return one column, or dicts, lists and named tuples of columns, with a row per index in
        each. A column is a writable array that nothing else refers to, best from
        `context.empty`, a tensor, or a list or tuple of strings. To decline (for samples of
        unequal shape, say), return None before calling `context.rows`.
        """
        return None

    def read_samples(self, indices: Indices) -> Iterator[Any]:
        """The samples, lazily: each is the current sample while it is being produced.

        A generator may read the raw data of all before it yields the first.
        """
        return (self[index] for index in indices.tolist())
