"""Rebuilds a batch of any structure around other tensors. The batch itself is never changed."""

from __future__ import annotations

import copy
import operator
from collections import UserDict, deque
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from types import FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

from feedline.batch.collate import is_named_tuple
from feedline.protocol import Scaled

_PLAIN_VALUES = frozenset({str, bytes, int, float, bool, type(None), np.ndarray})
_NOT_DATA = (type, ModuleType, FunctionType, Enum)


def _attributes(value: Any) -> dict[str, Any]:
    found = {n: item for n, item in getattr(value, "__dict__", {}).items() if type(n) is str}
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            slots = [n for n, member in vars(base).items() if type(member) is MemberDescriptorType]
            found |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found


class _Walk:
    def __init__(self, move: Callable[[Any], Any], kept: Collection[str | int], late: bool) -> None:
        self._move, self._kept, self._late = move, kept, late
        self.found: set[str | int] = set()
        self._open: set[int] = set()

    def visit(self, value: Any, stays: bool = False) -> Any:
        if type(value) in _PLAIN_VALUES:
            return value
        if isinstance(value, torch.Tensor):
            return value if stays else self._move(value)
        if type(value) is Scaled:
            values, scale, shift = (self.visit(part, stays) for part in value)
            return torch.mul(values, scale).add_(shift) if self._late else value
        if id(value) in self._open or isinstance(value, _NOT_DATA):
            return value
        self._open.add(id(value))
        try:
            return self._visit_container(value, stays)
        finally:
            self._open.remove(id(value))

    def _visit_container(self, value: Any, stays: bool) -> Any:
        # Tokenizers' batches have `to`, but their tensors can be copied ahead like any dict's.
        if callable(getattr(type(value), "to", None)) and not isinstance(value, UserDict):
            return value if stays else self._by_own_method(value)
        result = value
        if isinstance(value, (dict, UserDict, MappingProxyType)):
            result = self._visit_mapping(value, stays)
        elif isinstance(value, (list, tuple, deque)):
            result = self._visit_sequence(value, stays)
        if type(value) in (dict, list, tuple) or isinstance(value, UserDict):
            return result
        # A container's subclass may have attributes too, or mirror its items in them.
        for name, item in self._changes(_attributes(value), stays).items():
            result = copy.copy(value) if result is value else result
            object.__setattr__(result, name, item)  # Frozen dataclasses refuse `setattr`.
        return result

    def _visit_mapping(self, value: Any, stays: bool) -> Any:
        if not (changes := self._changes(value, stays)):
            return value
        if isinstance(value, MappingProxyType):
            return MappingProxyType({**value, **changes})
        clone = copy.copy(value)
        for name, item in changes.items():
            clone[name] = item
        return clone

    def _is_kept(self, *names: Any) -> bool:
        outermost = len(self._open) == 1
        matches = [n for n in self._kept if n in names and (outermost or type(n) is str)]
        self.found.update(matches)
        return bool(matches)

    def _changes(self, fields: Mapping[Any, Any], stays: bool) -> dict[Any, Any]:
        return {
            name: new
            for name, item in fields.items()
            if (new := self.visit(item, self._is_kept(name) or stays)) is not item
        }

    def _visit_sequence(self, value: Any, stays: bool) -> Any:
        named = is_named_tuple(value)
        if self._kept and (named or len(self._open) == 1):
            names = value._fields if named else [None] * len(value)
            items = [
                self.visit(item, self._is_kept(name, place, place - len(value)) or stays)
                for place, (name, item) in enumerate(zip(names, value, strict=True))
            ]
        elif _PLAIN_VALUES.issuperset(map(type, value)):
            return value
        else:
            items = [self.visit(item, stays) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        if type(value) is list:
            return items
        if isinstance(value, tuple):
            return type(value)(*items) if named else type(value)(items)
        clone = copy.copy(value)
        for place, item in enumerate(items):
            clone[place] = item
        return clone

    def _by_own_method(self, value: Any) -> Any:
        """It knows best: a `PackedSequence`, for one, must leave its batch sizes behind."""
        if not self._late:
            return value
        clone = copy.copy(value)  # PyG's graphs move in place.
        moved = self._move(clone)
        moved = clone if moved is None else moved
        for name in self._kept:
            if isinstance(value, Mapping):
                if type(name) is str and name in value and self._is_kept(name):
                    moved[name] = value[name]
            elif type(name) is str and hasattr(value, name) and self._is_kept(name):
                setattr(moved, name, getattr(value, name))
        return moved


def tensors_to_move(batch: Any, kept: Collection[str | int]) -> list[torch.Tensor]:
    """Each once, and without those inside objects that have a `to` of their own."""
    found: dict[int, torch.Tensor] = {}
    _Walk(lambda tensor: found.setdefault(id(tensor), tensor), kept, late=False).visit(batch)
    return list(found.values())


def moved(batch: Any, move: Callable[[Any], Any], kept: Collection[str | int]) -> Any:
    """The finished batch. `move` gets each tensor, and each object with a `to` of its own."""
    walk = _Walk(move, kept, late=True)
    result = walk.visit(batch)
    if missing := [name for name in kept if name not in walk.found]:
        has = ""
        if isinstance(batch, Mapping):
            has = f" with the keys {list(batch)}"
        elif isinstance(batch, (list, tuple)):
            has = f" of {len(batch)} fields"
        raise ValueError(
            f"keep_on_cpu names {missing}, but the batch is a {type(batch).__name__}{has}, "
            "and has no such field"
        )
    return result
