"""Hugging Face's `Dataset`, for columns of numbers, lists of numbers and text."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from feedline.batch.collate import LARGE_BYTES, to_tensors
from feedline.protocol import BatchContext, Indices
from feedline.sources.columns.arrow import ArrowColumn, ArrowRows, Ragged
from feedline.sources.reader import Reader
from feedline.system.imitations import Imitation, Obstacle, has_usual_defaults, is_unpatched

#: How many of the first samples are compared with the library's.
COMPARED_ROWS = 4
# Other features are decoded, or are made of further ones.
_PLAIN_FEATURES = ("Value", "ClassLabel")
_LIST_FEATURES = ("List", "LargeList", "Sequence")

# By the table's id. Indexing one takes a moment for each chunk, so it must outlast the epoch.
_indexed: dict[int, ArrowRows] = {}


def _rows_of(table: Any) -> ArrowRows:
    if id(table) not in _indexed:
        _indexed[id(table)] = ArrowRows(table.table)
        weakref.finalize(table, _indexed.pop, id(table), None)
    return _indexed[id(table)]


def _is_plain(feature: Any) -> bool:
    if type(feature).__name__ in _LIST_FEATURES:
        feature = feature.feature
    elif type(feature) is list and len(feature) == 1:  # As releases before 4.0 write a list.
        feature = feature[0]
    return type(feature).__name__ in _PLAIN_FEATURES


class _Field(NamedTuple):
    """A column in the dataset's samples. Without `as_tensor`, they hold Python's objects."""

    column: ArrowColumn
    as_tensor: bool

    @property
    def dtype(self) -> Any:
        """That of its numbers once they are collated."""
        floats = np.float32 if self.as_tensor else np.float64
        return {"b": np.bool_, "f": floats}.get(self.column.dtype.kind, np.int64)


def _strings(text: Ragged, through_numpy: bool) -> list[str]:
    strings = [str(row.data, "utf-8") for row in text.rows()]
    return [string.rstrip("\0") for string in strings] if through_numpy else strings


class HuggingFaceTable(Reader):
    """Reads the table's buffers directly. It follows a format that is set in mid-epoch."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._settings = self._present_settings(dataset)
        self._fields: dict[str, _Field] = self._find_fields()
        self._imitation = Imitation("Hugging Face's tables", 1)

    @staticmethod
    def _present_settings(dataset: Any) -> Any:
        """All that the samples depend on. The library has no quick public way to it."""
        shown = dataset._format_columns
        return (
            (id(dataset.data), id(dataset._indices), dataset._format_type),
            (shown and list(shown), dataset._output_all_columns, bool(dataset._format_kwargs)),
        )

    def _find_fields(self) -> dict[str, _Field]:
        dataset = self.dataset
        if not is_unpatched(dataset, "__getitem__", "__getitems__"):
            raise Obstacle("the Hugging Face dataset's __getitem__ has been replaced")
        style = dataset.format
        if style["type"] == "custom":
            raise Obstacle("the Hugging Face dataset has a transform, which runs for each batch")
        if style["type"] not in (None, "torch") or style["format_kwargs"]:
            raise Obstacle("the Hugging Face dataset's format is neither Python's nor plain torch")
        names = [name for name in dataset.column_names if name in style["columns"]]
        if not (names and len(dataset)):
            raise Obstacle("the Hugging Face dataset is empty")
        self._tables = dataset.data, dataset._indices  # So that no other table gets their ids.
        self._rows = _rows_of(dataset.data)
        #: After `shuffle`, `select` or `filter`, a table of one column has each sample's row.
        self._order = None if dataset._indices is None else _rows_of(dataset._indices)
        features = dataset.features
        fields = {name: _Field(self._column(name, features), bool(style["type"])) for name in names}
        for name in dataset.column_names if style["output_all_columns"] else ():
            fields.setdefault(name, _Field(self._column(name, features), as_tensor=False))
        if self._order is not None:
            self._order_column = self._order.column(dataset._indices.column_names[0])
        return fields

    def _column(self, name: str, features: Any) -> ArrowColumn:
        try:
            if not _is_plain(features[name]):
                raise TypeError("it holds neither numbers, lists of numbers nor text")
            column = self._rows.column(name)
            if column.dtype in (np.uint64, np.float16):
                raise TypeError(f"it holds {column.dtype}")
        except TypeError as error:
            raise Obstacle(f"the column {name!r} is read by Hugging Face, as {error}") from None
        return column

    @property
    def pure(self) -> bool:
        return True

    @property
    def is_current(self) -> bool:
        """Whether the dataset is still as we found it, or again one that we can read."""
        if (settings := self._present_settings(self.dataset)) != self._settings:
            self._settings, self._fields = settings, {}
            try:
                self._fields = self._find_fields()
            except Obstacle:
                return False
        return bool(self._fields) and has_usual_defaults()

    def take(self, indices: Indices) -> dict[str, Any]:
        """Each field of these samples, as an array, a `Ragged` or a list of strings."""
        if self._order is not None:
            indices = self._order_column.take(self._order.locate(indices)).astype(np.int64)
        places, columns = self._rows.locate(indices), {}
        for name, (column, as_tensor) in self._fields.items():
            values = column.take(places)
            columns[name] = _strings(values, as_tensor) if column.is_text else values
        return columns

    def read_batch(self, indices: Indices, context: BatchContext) -> Any:
        first = indices[:COMPARED_ROWS]
        agrees = self.is_current and self._imitation.holds(
            ("batch", str(self._settings)),
            lambda: default_collate(self.dataset.__getitems__(first.tolist())),
            lambda: to_tensors(self._batch(first, BatchContext())),
        )
        return self._batch(indices, context) if agrees else None

    @np.errstate(over="ignore")
    def _batch(self, indices: Indices, context: BatchContext) -> Any:
        batch = self.take(indices)
        for name, field in self._fields.items():
            values = batch[name]
            if type(values) is np.ndarray:
                batch[name] = values.astype(field.dtype, copy=False)
            elif type(values) is Ragged:
                lengths = values.lengths
                if (lengths != lengths[0]).any():
                    return None
                shape = len(indices), int(lengths[0])
                is_large = field.as_tensor and 8 * shape[0] * shape[1] >= LARGE_BYTES
                rows = values.stack((context.empty if is_large else np.empty)(shape, field.dtype))
                # Of Python's lists, torch's collation makes a list with a column for each place.
                batch[name] = rows if field.as_tensor else list(rows.T.copy())
        return batch

    def read_samples(self, indices: Indices) -> Iterator[Any]:
        first = indices[:COMPARED_ROWS]
        agrees = self.is_current and self._imitation.holds(
            ("samples", str(self._settings)),
            lambda: self.dataset.__getitems__(first.tolist()),
            lambda: self._samples(first),
        )
        yield from self._samples(indices) if agrees else self.dataset.__getitems__(indices.tolist())

    @np.errstate(over="ignore")
    def _samples(self, indices: Indices) -> list[dict[str, Any]]:
        columns = self.take(indices)
        for name, field in self._fields.items():
            values = columns[name]
            if type(values) is Ragged and field.as_tensor:
                columns[name] = [torch.from_numpy(row.astype(field.dtype)) for row in values.rows()]
            elif type(values) is Ragged:
                columns[name] = [row.tolist() for row in values.rows()]
            elif type(values) is np.ndarray and field.as_tensor:
                columns[name] = torch.from_numpy(values.astype(field.dtype)).unbind()
            elif type(values) is np.ndarray:
                columns[name] = values.tolist()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
