"""Other libraries' own datasets, read a batch at a time with the results that they would give.

No library is imported here unless the user has a dataset of it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import TensorDataset

from feedline.protocol import BatchSource, Indices
from feedline.sources.stock.tensors import Tensors
from feedline.system.imitations import Obstacle

#: From a `Subset`'s indices to its dataset's, or to None if they are unusual.
RowsOf = Callable[[Indices], Indices | None]

_VISION, _HUGGING_FACE = "torchvision.datasets.", "datasets.arrow_dataset"


def _is_imitated(kind: type) -> bool:
    return kind.__module__.startswith(_VISION) or kind.__module__ == _HUGGING_FACE


def is_imitated(dataset: Any) -> bool:
    return _is_imitated(type(dataset))


def source_of(dataset: Any, imitate: bool) -> BatchSource:
    """Raises `Obstacle` if there is none. Without `imitate`, only torch's own class counts."""
    kind = type(dataset)
    if kind is TensorDataset:
        return Tensors(dataset)
    if not _is_imitated(kind):
        for base in kind.__mro__:
            if base is TensorDataset or (_is_imitated(base) and base.__name__ != "VisionDataset"):
                raise Obstacle(f"{kind.__name__} is a subclass, and only {base.__name__} is known")
        raise Obstacle(f"{kind.__name__} gives one sample at a time")
    if not imitate:
        raise Obstacle(f"with threads=, {kind.__name__} is read by its own code")
    try:
        if kind.__module__ == _HUGGING_FACE:
            from feedline.sources.stock.tables import HuggingFaceTable

            return HuggingFaceTable(dataset)
        from feedline.sources.stock.vision import vision_source

        return vision_source(dataset)
    except (AttributeError, ImportError) as error:  # A later release may have renamed something.
        raise Obstacle(f"this version of {kind.__name__} is not known ({error})") from None


def collated_reader(
    source: BatchSource, layers: list[RowsOf], collate_fn: Any
) -> Callable[[Indices], Any] | None:
    """A function that reads and collates a batch or returns None, if the pair is a known one."""
    if type(getattr(source, "dataset", None)).__module__ != _HUGGING_FACE:
        return None
    from feedline.sources.stock.collators import CollatedTable
    from feedline.sources.stock.tables import HuggingFaceTable

    if not isinstance(source, HuggingFaceTable):
        return None
    table = CollatedTable(source, collate_fn)

    def read(indices: Indices) -> Any:
        for rows_of in layers:
            if (rows := rows_of(indices)) is None:
                return None
            indices = rows
        return table.read(indices)

    return read if table.is_known else None
