"""The adapter for torch's containers: `Subset`, `ConcatDataset`, `StackDataset`, `ChainDataset`.

`tree` turns a dataset into nodes, and nothing else looks inside a container. Only the exact types
count, since a subclass may do anything. A node whose members all read whole batches does so too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, StackDataset, Subset, TensorDataset

from feedline.batch.collate import concatenate, map_columns
from feedline.protocol import BatchContext, BatchSource, Indices
from feedline.sources import stock
from feedline.sources.indices import KINDS_OF_INDICES, checked_indices, converted, look_up
from feedline.sources.reader import Reader
from feedline.sources.stock import RowsOf
from feedline.system.imitations import Obstacle


class Selection(NamedTuple):
    """Sample `places[n]` of a container is sample `rows[n]` of a dataset in it."""

    dataset: Any
    #: None stands for 0, 1, 2 and so on.
    places: Indices | None
    rows: Indices | None


class Node(Reader):
    """A dataset in the tree. This base class is a leaf: anything but a container."""

    def __init__(self, dataset: Any, members: Sequence[Node] = ()) -> None:
        super().__init__(dataset)
        self.members = members
        #: The members' sources, once `source` has found them.
        self._inner: list[BatchSource] = []
        self._pure = True

    @property
    def pure(self) -> bool:
        return self._pure

    @property
    def runs_user_code(self) -> bool:
        return any(source.runs_user_code for source in self._inner)

    @property
    def _wants_prefetch(self) -> bool:
        """Our sources say whether their storage is slow, which saves sorting indices for them."""
        return any(
            getattr(source, "_wants_prefetch", type(source).prefetch is not BatchSource.prefetch)
            for source in self._inner
        )

    @property
    def obstacles(self) -> list[str]:
        return [text for source in self._inner for text in source.obstacles]

    def source(self, imitate: bool) -> BatchSource:
        """What reads the dataset in batches. Raises `Obstacle` if it has no usable shortcuts.

        With `imitate`, the datasets of torchvision and Hugging Face have some too.
        """
        if not isinstance(self.dataset, BatchSource):
            return stock.source_of(self.dataset, imitate)
        if _overrides(kind := type(self.dataset), "__getitem__", "__getitems__"):
            raise Obstacle(f"{kind.__name__} overrides how samples are read")
        return self.dataset

    def _find_inner(self, imitate: bool) -> None:
        self._inner = [node.source(imitate) for node in self.members]
        self._pure = all(source.pure for source in self._inner)

    def suppliers(self) -> list[Any]:
        """The datasets whose samples this one passes on as they are; or itself."""
        if not isinstance(self, (_Subset, _Concat)):
            return [self.dataset]
        return [dataset for node in self.members for dataset in node.suppliers()]

    def select(self, rows: Indices | None = None) -> list[Selection]:
        """Where these samples, or all of them, lie in each of the `suppliers`."""
        return [Selection(self.dataset, None, rows)]

    def needs_getitems(self, seeded: bool) -> bool:
        if isinstance(self.dataset, BatchSource):
            return _overrides(type(self.dataset), "__getitems__")
        return bool(getattr(self.dataset, "__getitems__", None))


class _Subset(Node):
    """Some samples of one member."""

    def source(self, imitate: bool) -> BatchSource:
        if type(keys := self.dataset.indices) not in KINDS_OF_INDICES:
            raise Obstacle(f"the Subset's indices are a {type(keys).__name__}")
        self._find_inner(imitate)
        [self._source] = self._inner
        self.batch_transform = self._source.batch_transform
        # Looking up a list's items costs little beside an imitation, but more than an array's rows.
        is_converted = type(keys) is list and not any(map(stock.is_imitated, leaves(self.dataset)))
        rows = checked_indices(converted(self.dataset), len(self._source)) if is_converted else None
        self._converted = (keys, rows) if rows is not None and rows.ndim == 1 else None
        return self

    def rows_of(self, indices: Indices) -> Indices | None:
        """These samples' places in the member. None if only the `Subset` itself can tell."""
        keys = self.dataset.indices
        if self.dataset.dataset is not self.members[0].dataset:
            return None
        if self._converted is not None and keys is self._converted[0]:
            return self._converted[1].take(indices)
        rows = checked_indices(look_up(keys, indices), len(self._source))
        return rows if rows is not None and rows.ndim == 1 else None

    def select(self, rows: Indices | None = None) -> list[Selection]:
        [member], keys = self.members, np.asarray(self.dataset.indices, np.int64)
        keys = np.where(keys < 0, keys + len(member), keys)
        if len(keys) and checked_indices(keys, len(member)) is None:
            raise IndexError(f"a Subset has indices beyond its dataset's {len(member):,} samples")
        return member.select(keys if rows is None else keys[rows])

    def needs_getitems(self, seeded: bool) -> bool:
        return self.members[0].needs_getitems(seeded)

    def prefetch(self, indices: Indices) -> None:
        if self._wants_prefetch and (rows := self.rows_of(indices)) is not None:
            self._source.prefetch(rows)

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        rows = self.rows_of(indices)
        return None if rows is None else self._source.read_batch(rows, context)

    def read_samples(self, indices: Indices) -> Iterator[Any]:
        rows = self.rows_of(indices)
        return super().read_samples(indices) if rows is None else self._source.read_samples(rows)


class _Concat(Node):
    """The samples of one member after another."""

    @property
    def obstacles(self) -> list[str]:
        mixes = len(self._inner) > 1 and not self._pure
        return super().obstacles + mixes * [
            "a ConcatDataset's members draw or run your code, so mixed batches go sample by sample"
        ]

    def source(self, imitate: bool) -> BatchSource:
        self._find_inner(imitate)
        if ConcatDataset.cumsum(self._inner) != (sizes := self.dataset.cumulative_sizes):
            raise Obstacle("a ConcatDataset's member has changed its length")
        self._starts, self.batch_transform = np.array([0, *sizes]), self._inner[0].batch_transform
        return self

    def select(self, rows: Indices | None = None) -> list[Selection]:
        self._starts = np.array([0, *self.dataset.cumulative_sizes])
        _, order, groups = self._split(np.arange(len(self)) if rows is None else rows)
        found = []
        for number, member in enumerate(self.members):
            local = groups.get(number, order[:0])
            ours, order = order[: len(local)], order[len(local) :]
            for dataset, places, inner_rows in member.select(local):
                found.append(
                    Selection(dataset, ours if places is None else ours[places], inner_rows)
                )
        return found

    def _split(self, indices: Indices) -> tuple[Indices, Indices, dict[int, Indices]]:
        """Each index's member, the order that groups them by member, and each group's indices."""
        owners = self._starts.searchsorted(indices, "right") - 1
        order = owners.argsort(kind="stable")
        local = (indices - self._starts.take(owners)).take(order)
        groups, start = {}, 0
        for owner, count in enumerate(np.bincount(owners).tolist()):
            if count:
                groups[owner] = local[start : start + count]
                start += count
        return owners, order, groups

    def _still_has(self, owners: Iterable[int]) -> bool:
        return all(self.dataset.datasets[n] is self.members[n].dataset for n in owners)

    def prefetch(self, indices: Indices) -> None:
        if self._wants_prefetch:
            for owner, local in self._split(indices)[2].items():
                self._inner[owner].prefetch(local)

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        _, order, groups = self._split(indices)
        if not self._still_has(groups):
            return None
        if len(groups) == 1:
            ((owner, local),) = groups.items()
            return self._inner[owner].read_batch(local, context)
        if not self._pure:  # Reading by member would draw in another order.
            return None
        pieces = []
        for owner, local in groups.items():
            pieces.append(self._inner[owner].read_batch(local, BatchContext()))
            if pieces[-1] is None:
                return None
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
        is_scattered = 2 * len(groups) > len(indices)  # Then a member's reader saves nothing.
        if is_scattered or not self._still_has(groups):
            return super().read_samples(indices)
        readers = {owner: self._inner[owner].read_samples(group) for owner, group in groups.items()}
        return (next(readers[owner]) for owner in owners.tolist())


class _Stack(Node):
    """Samples that have a field from each member."""

    def source(self, imitate: bool) -> BatchSource:
        self._find_inner(imitate)
        if not self._pure or any(inner.batch_transform is not None for inner in self._inner):
            raise Obstacle("a StackDataset's members draw or run your code")
        return self

    def needs_getitems(self, seeded: bool) -> bool:
        # It reads member by member, which only seeding for each sample can hide.
        return not seeded or any(
            node.needs_getitems(seeded) or batch_transform_of(node.dataset) for node in self.members
        )

    def prefetch(self, indices: Indices) -> None:
        for source in self._inner:
            source.prefetch(indices)

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        columns = [source.read_batch(indices, context) for source in self._inner]
        if any(column is None for column in columns):
            return None
        names = self.dataset.datasets
        return dict(zip(names, columns, strict=True)) if isinstance(names, dict) else columns

    def read_samples(self, indices: Indices) -> Iterator[Any]:
        yield from self.dataset.__getitems__(indices.tolist())


_NODES = {Subset: _Subset, ConcatDataset: _Concat, StackDataset: _Stack, ChainDataset: Node}


def tree(dataset: Any, *, subclasses: bool = False) -> Node:
    """The dataset's node. `subclasses` count too where a wrong idea of them costs only time."""
    kind = type(dataset)
    if subclasses:
        kind = next((base for base in kind.__mro__ if base in _NODES), kind)
    if kind not in _NODES:
        return Node(dataset)
    members = [dataset.dataset] if kind is Subset else dataset.datasets
    if not isinstance(members, Collection):  # A chain's iterator, which looking would use up.
        members = []
    members = members.values() if isinstance(members, dict) else members
    return _NODES[kind](dataset, [tree(member, subclasses=subclasses) for member in members])


def _overrides(kind: type, *names: str) -> bool:
    """Whether one of these methods is defined below the class that has the source's shortcuts."""
    for base in kind.__mro__:
        if any(map(vars(base).get, ("read_batch", "read_samples"))):
            break
        if any(map(vars(base).get, names)):
            return True
    return False


def as_source(dataset: Any) -> BatchSource | None:
    """What reads the dataset in batches, if it has shortcuts of ours that no override hides."""
    with contextlib.suppress(Obstacle):
        return tree(dataset).source(imitate=False)
    return None


def inside_subsets(source: BatchSource) -> tuple[BatchSource, list[RowsOf]]:
    """The source inside any `Subset`s, and their `rows_of` from the outermost on."""
    layers: list[RowsOf] = []
    while isinstance(source, _Subset):
        layers.append(source.rows_of)
        source = source._source
    return source, layers


def batch_transform_of(dataset: Any) -> Any:
    """The `batch_transform` of the sources that this dataset is, or selects from."""
    suppliers = tree(dataset).suppliers()
    first, *others = (d.batch_transform if isinstance(d, BatchSource) else None for d in suppliers)
    if any(other != first for other in others):
        raise ValueError(
            "the members of a ConcatDataset need the same batch_transform, since a batch mixes them"
        )
    return first


def offers_scaled(dataset: Any) -> bool:
    """Whether every source in the dataset may leave its scaling to the loader's device."""
    for kind in set(map(type, tree(dataset).suppliers())):
        reader = next((base for base in kind.__mro__ if "read_batch" in vars(base)), object)
        if not vars(reader).get("offers_scaled"):
            return False
    return True


def needs_getitems(dataset: Any, seeded: bool) -> bool:
    """Whether `__getitems__` may do anything but call `__getitem__` for each key in turn."""
    return tree(dataset).needs_getitems(seeded)


def leaves(dataset: Any) -> list[Any]:
    """The datasets inside torch's containers, each once; or the dataset itself."""

    def under(node: Node) -> list[Any]:
        if type(node.dataset) not in _NODES:
            return [node.dataset]
        return [leaf for member in node.members for leaf in under(member)]

    return list({id(leaf): leaf for leaf in under(tree(dataset))}.values())


def has_rows_on_a_device(dataset: Any) -> bool:
    """Whether some attribute is a tensor outside main memory, with a row for each sample."""
    return any(
        not tensor.is_cpu and tensor.shape[:1] == (len(leaf),)
        for leaf in leaves(dataset)
        for value in getattr(leaf, "__dict__", {}).values()
        for tensor in (value if type(leaf) is TensorDataset and type(value) is tuple else [value])
        if isinstance(tensor, torch.Tensor) and hasattr(leaf, "__len__")
    )


def without_subsets(dataset: Any, keys: list[Any]) -> tuple[Any, list[Any]]:
    """The dataset inside any `Subset`s, and these keys as its own. It is called for each batch."""
    while type(dataset) is Subset:
        inner, dataset = dataset.indices, dataset.dataset
        keys = [inner[key] for key in keys]
    return dataset, keys
