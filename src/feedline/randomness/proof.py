"""Proves, where that is easy, that loading a sample cannot draw a random number.

Seeding the global generators takes longer than a tiny sample does. It is left out for code that
only indexes and converts plain data, with NumPy's, torch's and Python's own functions. Anything
that is not understood here counts as code that may draw, and so merely costs the seeding.
"""

from __future__ import annotations

import bisect
import builtins
import functools
import itertools
import json
import math
import os
import pathlib
import struct
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data

from feedline.randomness.search import SearchCache
from feedline.system import objects

_MOST_OBJECTS = 20_000
_SHORT_CONTAINER = 16
_PLAIN = objects.SCALARS | {range, slice, np.memmap, torch.Tensor, torch.dtype, torch.device}
_CONTAINERS = (list, tuple, dict, set, frozenset, np.ndarray)
_BUILT_IN = (str, bytes, list, tuple, dict)
_STOCK_CLASSES = (data.Subset, data.ConcatDataset, data.StackDataset, data.TensorDataset)
_STOCK_ATTRIBUTES = ("dataset", "datasets", "tensors", "indices")
_HARMLESS_BASES = (*data.Dataset.__mro__, *_STOCK_CLASSES, tuple)
# Through these, code reaches what it does not name.
_OPAQUE_NAMES = frozenset(
    ("getattr", "eval", "exec", "vars", "globals", "__dict__", "__import__", "random", "matlib")
)
# These call only the functions that they are given, which are examined like all else.
_PURE_MODULES = (bisect, functools, itertools, json, math, os.path, struct)
_TORCH_MODULES = (torch, torch.nn, torch.nn.functional, torch.nn.utils, torch.nn.utils.rnn)
_TORCH_CONVERSIONS = ("tensor", "as_tensor", "asarray", "from_numpy", "frombuffer", "is_tensor")
_COLLATIONS = (data.default_collate, data.default_convert, torch.nn.utils.rnn.pad_sequence)
_NOT_CALLED = ("__init__", "__new__", "__del__", "__getstate__", "__setstate__", "__repr__")


@functools.cache
def _operator_draws(name: str) -> bool | None:
    """Whether torch marks its operator of that name as random. None if it has none."""
    operator = (
        None if name.startswith("_") or "seed" in name else getattr(torch.ops.aten, name, None)
    )
    if not hasattr(operator, "overloads"):
        return None
    tags = (getattr(operator, overload).tags for overload in operator.overloads())  # type: ignore[union-attr]
    return any(torch.Tag.nondeterministic_seeded in one for one in tags)


def _is_harmless(value: Any) -> bool:
    """For a library's function or class."""
    name = getattr(value, "__name__", "")
    if any(vars(module).get(name) is value for module in (builtins, np, *_PURE_MODULES)):
        return name not in _OPAQUE_NAMES
    if any(vars(module).get(name) is value for module in _TORCH_MODULES):
        converts = name in _TORCH_CONVERSIONS or name.endswith("Tensor") or name == "Size"
        return converts or _operator_draws(name) is False
    return any(value is known for known in (*_HARMLESS_BASES, *_COLLATIONS))


def _is_plain(kind: type) -> bool:
    return kind in _PLAIN or issubclass(kind, (np.generic, np.dtype, pathlib.PurePath))


class _Proof:
    def __init__(self, search_cache: SearchCache) -> None:
        self._search_cache = search_cache
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set(_STOCK_ATTRIBUTES)
        #: What these hold matters only once some code names it.
        self._namespaces: list[Mapping[str, Any]] = []

    def holds(self, root: Any) -> bool:
        due = [root]
        while due:
            for value in due:  # It grows meanwhile.
                if id(value) not in self._seen and not _is_plain(type(value)):
                    self._seen[id(value)] = value
                    members = self._members(value)
                    if members is None or len(self._seen) > _MOST_OBJECTS:
                        return False
                    due += members
            named = [one[name] for one in self._namespaces for name in self._names if name in one]
            due = [v for v in named if id(v) not in self._seen and not _is_plain(type(v))]
        return not any(hasattr(torch.Tensor, n) and _operator_draws(n) for n in self._names)

    def _members(self, value: Any) -> list[Any] | None:
        """What using the object may lead to, or None if that is not known."""
        kind = type(value)
        if kind in _CONTAINERS:
            if kind is np.ndarray and not value.dtype.hasobject:
                return []
            if kind is not np.ndarray and len(value) <= _SHORT_CONTAINER:
                return [*value, *(value.values() if kind is dict else ())]
            kinds = self._search_cache.contents(value).kinds
            if all(_is_plain(inner) or inner in _CONTAINERS for inner in kinds):
                return []
            return list(value) if kind is list else None
        if kind is types.ModuleType:
            return self._module_members(value)
        if kind is types.FunctionType and not objects.is_library(value.__globals__["__name__"]):
            return self._function_members(value)
        if kind is types.BuiltinFunctionType and type(value.__self__) in _BUILT_IN:
            return [value.__self__]  # Such as a stored `names.index`.
        if kind in (types.MethodType, functools.partial):
            return [member for _, member in objects.members(value)]
        if isinstance(value, type) and not objects.is_library(value.__module__):
            return self._methods(value, ())
        if kind in _STOCK_CLASSES or not objects.is_library(kind.__module__):
            self._namespaces.append(dict(objects.named_members(value)))
            items = list(tuple.__iter__(value)) if issubclass(kind, tuple) else []
            methods = self._methods(kind, _NOT_CALLED)
            return None if methods is None else items + methods
        if kind in (property, staticmethod, classmethod):
            return list(objects.functions_of(value))
        is_slot = kind.__name__ in ("member_descriptor", "_tuplegetter")
        return [] if is_slot or (callable(value) and _is_harmless(value)) else None

    def _module_members(self, module: types.ModuleType) -> list[Any] | None:
        if module in _TORCH_MODULES or not objects.is_library(module.__name__):
            self._namespaces.append(vars(module))
            return []
        return [] if module in (np, np.linalg, *_PURE_MODULES) else None

    def _function_members(self, function: types.FunctionType) -> list[Any] | None:
        code, names = function.__code__, objects.names_in(function.__code__)
        imports = any(one.opname == "IMPORT_NAME" for one in objects.instructions(code))
        if imports or names & _OPAQUE_NAMES:
            return None
        self._names |= names
        named = [function.__globals__.get(name) for name in names]
        held = [member for _, member in objects.members(function)]
        return [*named, *held, *(function.__kwdefaults__ or {}).values()]

    def _methods(self, kind: type, left_out: tuple[str, ...]) -> list[Any] | None:
        special = []
        for base in kind.__mro__:
            if base in _HARMLESS_BASES:
                continue
            if objects.is_library(base.__module__):
                return None
            self._namespaces.append(vars(base))
            special += [
                function
                for name, member in vars(base).items()
                if name.startswith("__") and name not in left_out
                for function in objects.functions_of(member)
            ]
        return special


def cannot_draw(dataset: Any, search_cache: SearchCache) -> bool:
    return _Proof(search_cache).holds(dataset)
