"""transformers' two usual collators, done on whole columns of a Hugging Face table."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.protocol import Indices
from feedline.sources.columns.arrow import Ragged
from feedline.sources.stock.tables import COMPARED_ROWS, HuggingFaceTable
from feedline.system.imitations import Imitation, has_usual_defaults, is_unpatched

Columns = dict[str, Any]


class _UnusualError(Exception):
    """This batch is for the collator itself to make, or to refuse."""


def _require(condition: object) -> None:
    if not condition:
        raise _UnusualError


def _dtype_for(values: NDArray[Any]) -> Any:
    """As `torch.tensor` chooses it for Python's numbers."""
    return {"b": np.bool_, "f": np.float32}.get(values.dtype.kind, np.int64)


def _stacked(column: Any) -> torch.Tensor:
    _require(type(column) is not list)
    if type(column) is np.ndarray:
        return torch.from_numpy(column.astype(_dtype_for(column)))
    lengths = column.lengths
    _require(lengths[0] and (lengths == lengths[0]).all())
    out = np.empty((len(lengths), lengths[0]), _dtype_for(column.values))
    return torch.from_numpy(column.stack(out))


def _collate_by_default(collator: Any, columns: Columns) -> Any:
    _require(getattr(collator, "return_tensors", "pt") == "pt" and "label_ids" not in columns)
    batch = {}
    if (labels := columns.pop("label", None)) is not None:
        _require(type(labels) is np.ndarray)
        batch["labels"] = _stacked(labels.astype(np.int64) if labels.dtype == bool else labels)
    return batch | {name: _stacked(one) for name, one in columns.items() if type(one) is not list}


def _width(collator: Any, longest: int) -> int:
    strategy, width = getattr(collator.padding, "value", collator.padding), collator.max_length
    if strategy == "longest" or (strategy is True and width is None):
        width = longest
    else:
        _require(strategy == "max_length" and type(width) is int)
    if (multiple := collator.pad_to_multiple_of) is not None:
        _require(type(multiple) is int and multiple > 0)
        width = -(-width // multiple) * multiple
    _require(longest <= width)
    return int(width)


def _collate_with_padding(collator: Any, columns: Columns) -> Any:
    tokenizer = collator.tokenizer
    main, side = tokenizer.model_input_names[0], tokenizer.padding_side
    fills = {
        "token_type_ids": tokenizer.pad_token_type_id,
        "special_tokens_mask": 1,
        main: tokenizer.pad_token_id,
    }
    if has_mask := "attention_mask" in tokenizer.model_input_names:
        fills["attention_mask"] = 0
    _require(collator.return_tensors == "pt" and side in ("left", "right"))
    _require(all(type(fill) is int and fill >= 0 for fill in fills.values()))
    _require(type(columns.get(main)) is Ragged and (lengths := columns[main].lengths).all())
    places = np.arange(_width(collator, lengths.max()))
    is_token = (places if side == "right" else places[::-1]) < lengths[:, None]
    batch = {}
    for name, column in columns.items():
        if name not in fills:
            batch[name] = _stacked(column)
            continue
        _require(type(column) is Ragged and column.values.dtype.kind in "iu")
        _require(np.array_equal(column.lengths, lengths))
        padded = np.full(is_token.shape, fills[name], np.int64)
        padded[is_token] = np.concatenate(column.rows(), dtype=np.int64)
        batch[name] = torch.from_numpy(padded)
    if has_mask and "attention_mask" not in batch:
        batch["attention_mask"] = torch.from_numpy(is_token.astype(np.int64))
    for name in ("label", "label_ids"):
        if name in batch:
            batch["labels"] = batch.pop(name)
    return sys.modules["transformers.tokenization_utils_base"].BatchEncoding(batch)


def _pads_as_stock(tokenizer: Any) -> bool:
    base = sys.modules["transformers.tokenization_utils_base"].PreTrainedTokenizerBase
    return isinstance(tokenizer, base) and all(
        getattr(getattr(tokenizer, name), "__func__", None) is vars(base)[name]
        for name in ("pad", "_pad", "_get_padding_truncation_strategies")
    )


def _imitation_of(collator: Any) -> Callable[[Any, Columns], Any] | None:
    if (module := sys.modules.get("transformers.data.data_collator")) is None:
        return None
    if collator is module.default_data_collator:
        return _collate_by_default if collator.__globals__ is vars(module) else None
    if type(collator) is module.DefaultDataCollator:
        return _collate_by_default if is_unpatched(collator, "__call__") else None
    if type(collator) is module.DataCollatorWithPadding and is_unpatched(collator, "__call__"):
        return _collate_with_padding if _pads_as_stock(collator.tokenizer) else None
    return None


class CollatedTable:
    """A table with its collator."""

    def __init__(self, table: HuggingFaceTable, collator: Any) -> None:
        self._table, self._collator = table, collator
        self._imitation = Imitation("transformers' collators", 2)

    @property
    def is_known(self) -> bool:
        try:
            return _imitation_of(self._collator) is not None
        except (AttributeError, KeyError):  # A later release may have renamed something.
            return False

    def read(self, indices: Indices) -> Any:
        """What the collator makes of these samples, or None if it must be asked."""
        if not (has_usual_defaults() and self.is_known and self._table.is_current):
            return None
        first = indices[:COMPARED_ROWS]
        agrees = self._imitation.holds(
            None,
            lambda: self._collator(self._table.dataset.__getitems__(first.tolist())),
            lambda: self._collate(first),
        )
        return self._collate(indices) if agrees else None

    @np.errstate(over="ignore")
    def _collate(self, indices: Indices) -> Any:
        collate = _imitation_of(self._collator)
        assert collate is not None
        try:
            return collate(self._collator, self._table.take(indices))
        except (_UnusualError, AttributeError):
            return None
