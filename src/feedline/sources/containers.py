"""Whole-batch reads for torch's own datasets, and the choice of how a dataset is read."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, StackDataset, Subset, TensorDataset

from feedline.batch.collate import LARGE_BYTES, NUMPY_DTYPES, concatenate, is_plain, map_columns
from feedline.protocol import BatchContext, BatchSource, Indices

_address_of = torch.Tensor.data_ptr


class _View(BatchSource):
    """A source that stands for one of torch's datasets."""

    def __init__(self, dataset: Any, inner: Sequence[BatchSource] = ()) -> None:
        self._dataset, self._inner = dataset, inner
        self._pure = all(source.pure for source in inner)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]

    @property
    def pure(self) -> bool:
        return self._pure

    @property
    def runs_user_code(self) -> bool:
        return any(source.runs_user_code for source in self._inner)


class _Tensors(_View):
    def __init__(self, dataset: TensorDataset) -> None:
        super().__init__(dataset)
        self._addresses: list[int] | None = None

    def _look(self) -> None:
        self._tensors = self._dataset.tensors
        self._addresses = list(map(_address_of, self._tensors))
        self._columns: list[tuple[Any, int]] = []
        for tensor in self._tensors:
            if is_plain(tensor) and tensor.dtype in NUMPY_DTYPES and tensor.is_contiguous():
                # `.numpy()` would forbid resizing the user's tensor for ever.
                row_bytes = max(1, tensor.nbytes // len(tensor))
                self._columns.append((np.from_dlpack(tensor), row_bytes))
            else:
                self._columns.append((tensor, 0))

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        tensors = self._dataset.tensors
        # `share_memory_()` and `.data =` move a tensor, and free the memory behind our arrays.
        if list(map(_address_of, tensors)) != self._addresses or tensors is not self._tensors:
            self._look()
        count, batch = len(indices), []
        for column, row_bytes in self._columns:
            if not row_bytes:
                batch.append(column.index_select(0, torch.tensor(indices, device=column.device)))
            elif row_bytes * count < LARGE_BYTES:
                batch.append(column.take(indices, 0))
            else:
                out = context.empty((count, *column.shape[1:]), column.dtype)
                batch.append(column.take(indices, 0, out, "clip"))  # "raise" would buffer.
        return batch


class _Subset(_View):
    def __init__(self, dataset: Subset[Any], source: BatchSource, indices: Indices) -> None:
        super().__init__(dataset, [source])
        self._source, self._indices = source, indices
        self.batch_transform = source.batch_transform

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        return self._source.read_batch(self._indices.take(indices), context)

    def read_samples(self, indices: Indices) -> Iterator[Any]:
        return self._source.read_samples(self._indices.take(indices))


class _Concat(_View):
    def __init__(self, dataset: ConcatDataset[Any], inner: Sequence[BatchSource]) -> None:
        super().__init__(dataset, inner)
        self._starts = np.array([0, *dataset.cumulative_sizes])
        self.batch_transform = inner[0].batch_transform

    def _split(self, indices: Indices) -> tuple[Indices, Indices, dict[int, Indices]]:
        """Each index's source, the order that groups them by source, and each group's indices."""
        owners = self._starts.searchsorted(indices, "right") - 1
        order = owners.argsort(kind="stable")
        local = (indices - self._starts.take(owners)).take(order)
        groups, start = {}, 0
        for owner, count in enumerate(np.bincount(owners).tolist()):
            if count:
                groups[owner] = local[start : start + count]
                start += count
        return owners, order, groups

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        _, order, groups = self._split(indices)
        if len(groups) == 1:
            ((owner, local),) = groups.items()
            return self._inner[owner].read_batch(local, context)
        if not self._pure:  # Reading by source would draw in another order.
            return None
        pieces = [self._inner[n].read_batch(local, BatchContext()) for n, local in groups.items()]
        back = order.argsort()

        def interleave(columns: Sequence[Any]) -> Any:
            joined = concatenate(columns)
            if isinstance(joined, np.ndarray):
                return joined.take(back, 0, context.empty(joined.shape, joined.dtype), "clip")
            if isinstance(joined, torch.Tensor):
                return joined[back]
            return type(joined)(joined[row] for row in back)

        with contextlib.suppress(ValueError):
            return map_columns(pieces, interleave)
        return None

    def read_samples(self, indices: Indices) -> Iterator[Any]:
        owners, _, groups = self._split(indices)
        readers = {owner: self._inner[owner].read_samples(group) for owner, group in groups.items()}
        return (next(readers[owner]) for owner in owners.tolist())


class _Stack(_View):
    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        columns = [source.read_batch(indices, context) for source in self._inner]
        if any(column is None for column in columns):
            return None
        names = self._dataset.datasets
        return dict(zip(names, columns, strict=True)) if isinstance(names, dict) else columns


def checked_indices(keys: Any, length: int) -> Indices | None:
    """The keys as indices in `range(length)`, or None if they are anything else."""
    if isinstance(keys, list) and keys and not isinstance(keys[0], (int, np.integer)):
        return None
    try:
        if isinstance(keys, range):
            keys = np.arange(keys.start, keys.stop, keys.step)
        indices = np.asarray(keys)
    except (ValueError, TypeError):
        return None
    if indices.dtype.kind not in "iu" or not indices.size:
        return None
    if indices.min() < 0 or indices.max() >= length:
        return None
    return indices.astype(np.int64, copy=False)


# Converting `random_split`'s list takes longer than an epoch; comparing it with a copy does not.
_converted: weakref.WeakKeyDictionary[Any, tuple[list[Any], Indices]] = weakref.WeakKeyDictionary()


def _subset_indices(subset: Subset[Any], length: int) -> Indices | None:
    keys = subset.indices
    if type(keys) is not list:
        is_array = type(keys) in (range, tuple, np.ndarray, torch.Tensor)
        return checked_indices(keys, length) if is_array else None
    if subset in _converted and _converted[subset][0] == keys:
        return checked_indices(_converted[subset][1], length)
    indices = checked_indices(keys, length)
    if indices is not None:
        _converted[subset] = (keys.copy(), indices)
    return indices


def _depth(kind: type, *names: str) -> int:
    """How far up the class's bases the first of these methods is defined."""
    bases = kind.__mro__
    return next((n for n, base in enumerate(bases) if any(map(vars(base).get, names))), len(bases))


def _members(container: Any) -> list[Any]:
    datasets = container.datasets
    return list(datasets.values() if isinstance(datasets, dict) else datasets)


def as_source(dataset: Any) -> BatchSource | None:
    """The dataset's shortcuts, if it has some that no override stands in front of."""
    kind = type(dataset)
    if isinstance(dataset, BatchSource):
        shortcuts = _depth(kind, "read_batch", "read_samples")
        return dataset if shortcuts <= _depth(kind, "__getitem__", "__getitems__") else None
    if kind is TensorDataset:
        usable = type(dataset.tensors) is tuple and all(
            type(tensor) is torch.Tensor
            and tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_quantized)
            and len(tensor) == len(dataset)
            for tensor in dataset.tensors
        )
        return _Tensors(dataset) if usable else None
    if kind is Subset:
        source = as_source(dataset.dataset)
        indices = None if source is None else _subset_indices(dataset, len(source))
        if source is None or indices is None or indices.ndim != 1:
            return None
        return _Subset(dataset, source, indices)
    if kind is ConcatDataset or kind is StackDataset:
        members = _members(dataset)
        inner = [source for source in map(as_source, members) if source is not None]
        if len(inner) < len(members):
            return None
        if kind is ConcatDataset:
            unchanged = ConcatDataset.cumsum(inner) == dataset.cumulative_sizes
            return _Concat(dataset, inner) if unchanged else None
        if all(source.pure and source.batch_transform is None for source in inner):
            return _Stack(dataset, inner)
    return None


def batch_transform_of(dataset: Any) -> Any:
    """The `batch_transform` of the sources that this dataset is, or selects from."""
    if isinstance(dataset, BatchSource):
        return dataset.batch_transform
    if type(dataset) is Subset:
        return batch_transform_of(dataset.dataset)
    if type(dataset) is not ConcatDataset:
        return None
    first, *others = map(batch_transform_of, dataset.datasets)
    if any(other != first for other in others):
        raise ValueError(
            "the members of a ConcatDataset need the same batch_transform, since a batch mixes them"
        )
    return first


def needs_getitems(dataset: Any, seeded: bool) -> bool:
    """Whether `__getitems__` may do anything but call `__getitem__` for each key in turn."""
    kind = type(dataset)
    if kind is Subset:
        return needs_getitems(dataset.dataset, seeded)
    if kind is StackDataset:
        # It reads member by member, which only seeding for each sample can hide.
        return not seeded or any(
            needs_getitems(member, seeded) or batch_transform_of(member)
            for member in _members(dataset)
        )
    if isinstance(dataset, BatchSource):
        return _depth(kind, "__getitems__") < _depth(kind, "read_batch", "read_samples")
    return bool(getattr(dataset, "__getitems__", None))


def leaves(dataset: Any) -> list[Any]:
    """The datasets inside torch's containers, each once; or the dataset itself."""
    kind = type(dataset)
    if kind is Subset:
        return leaves(dataset.dataset)
    if kind in (ConcatDataset, ChainDataset, StackDataset):
        members = _members(dataset) if isinstance(dataset.datasets, Collection) else []
        return list({id(leaf): leaf for member in members for leaf in leaves(member)}.values())
    return [dataset]


def epoch_listeners(dataset: Any) -> list[Any]:
    return [leaf for leaf in leaves(dataset) if callable(getattr(type(leaf), "set_epoch", None))]


def without_subsets(dataset: Any, keys: list[Any]) -> tuple[Any, list[Any]]:
    """The dataset inside any `Subset`s, and these keys as its own."""
    while type(dataset) is Subset:
        inner, dataset = dataset.indices, dataset.dataset
        keys = [inner[key] for key in keys]
    return dataset, keys


def offers_scaled(dataset: Any) -> bool:
    """Whether every source in the dataset may leave its scaling to the loader's device."""
    if type(dataset) is Subset:
        return offers_scaled(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(offers_scaled, dataset.datasets))
    reader = next((base for base in type(dataset).__mro__ if "read_batch" in vars(base)), object)
    return bool(vars(reader).get("offers_scaled"))
