"""Finds what a dataset, a transform or a sampler holds: generators, and state that it shares."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import random
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

# A longer container is a table of records, unless its first item leads to a find.
_SHORT_CONTAINER = 256
_MOST_OBJECTS = 50_000
_DEEPEST = 40
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PLAIN: frozenset[type] = frozenset((str, bytes, int, float, bool, type(None)))
_OPAQUE: tuple[type, ...] = (*_PLAIN, np.ndarray, np.generic, torch.Tensor, types.ModuleType)
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")

Members = Iterable[tuple[Any, Any]]


def _slots(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _function_members(function: types.FunctionType) -> Iterator[tuple[Any, Any]]:
    yield from enumerate(function.__defaults__ or ())
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # An empty cell.
            yield name, cell.cell_contents
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        # Follow the objects that it names and its module's helpers, but not imported functions.
        if type(value) is not types.FunctionType or value.__module__ == function.__module__:
            yield name, value


def _attributes(value: Any) -> dict[str, Any] | None:
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:  # `getattr` would ask the object's `__getattr__`.
        return None


def _members(value: Any) -> Members:
    """What the object refers to, each under a label."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict.items(value)
    if issubclass(kind, (list, tuple, deque)):
        return enumerate(value)
    if kind is functools.partial:
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    if kind is types.MethodType:
        return [("self", value.__self__), ("func", value.__func__)]
    if kind is types.BuiltinFunctionType:  # Such as a stored `generator.random`.
        return [("self", value.__self__)]
    if kind is types.FunctionType:
        return _function_members(value)
    if issubclass(kind, type):
        # Class attributes, such as the generator that all of MONAI's transforms start with.
        return [
            (f"{base.__name__}.{name}", member)
            for base in value.__mro__[:-1]
            for name, member in vars(base).items()
            if name in _LOADING_METHODS or issubclass(type(member), _GENERATORS)
        ]
    slots = [(name, getattr(value, name, None)) for name in _slots(kind)]
    return [*(_attributes(value) or {}).items(), *slots, ("class", kind)]


class Blanks:
    """The places where the objects of a search could put a generator on first use."""

    def __init__(self) -> None:
        self._namespaces: list[dict[str, Any]] = []
        self._sizes: list[int] = []
        self._holders: list[dict[str, Any]] = []
        self._names: list[str] = []

    def note(self, value: Any) -> None:
        if type(value) is types.FunctionType:
            namespace, names = value.__globals__, value.__code__.co_names
        elif type(attributes := _attributes(value)) is dict:
            namespace, names = attributes, tuple(attributes)
            self._namespaces.append(namespace)
            self._sizes.append(len(namespace))
        else:
            return
        unset = [name for name in names if namespace.get(name, True) is None]
        self._holders += [namespace] * len(unset)
        self._names += unset

    def filled(self) -> bool:
        """Whether an attribute has been added, or is no longer None. Far cheaper than a search."""
        values = map(dict.get, self._holders, self._names)
        return list(map(len, self._namespaces)) != self._sizes or any(
            map(operator.is_not, values, itertools.repeat(None))
        )


class _Search:
    """What is wanted and can be reached from the roots, each under a hash of the way there.

    Unlike its place in a list, that way stays the same when other finds come and go.
    """

    def __init__(self, roots: object, wanted: Callable[[Any], bool], blanks: Blanks | None) -> None:
        self._wanted, self._blanks = wanted, blanks
        self._seen: dict[int, object] = {}
        self.found: dict[int, Any] = {}
        self._visit(roots, None, 0, 0)

    def _visit(self, value: Any, label: Any, way: int, depth: int) -> None:
        kind, seen, found = type(value), self._seen, self.found
        if kind in _PLAIN or id(value) in seen or depth > _DEEPEST or len(seen) > _MOST_OBJECTS:
            return
        is_wanted = self._wanted(value)
        if issubclass(kind, _OPAQUE) and not is_wanted:
            return
        seen[id(value)] = value
        way = zlib.crc32(ascii(label if isinstance(label, (str, int)) else None).encode(), way)
        if is_wanted:
            found[next(free for free in itertools.count(way) if free not in found)] = value
            return
        if self._blanks is not None:
            self._blanks.note(value)
        is_long = issubclass(kind, (dict, list, tuple, deque)) and len(value) > _SHORT_CONTAINER
        before = len(found)
        for name, member in itertools.islice(_members(value), _MOST_OBJECTS):
            self._visit(member, name, way, depth + 1)
            if is_long and len(found) == before:
                break


def _is_own_generator(value: Any) -> bool:
    return issubclass(type(value), _GENERATORS) and not (
        value is torch.default_generator
        or value is np.random.mtrand._rand
        or value is random.random.__self__  # type: ignore[attr-defined]
    )


def locate_generators(*roots: object, blanks: Blanks | None = None) -> dict[int, Any]:
    return _Search(roots, _is_own_generator, blanks).found


def _is_shared(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return bool(value.layout is torch.strided and value.is_shared())
    if issubclass(kind, np.memmap):
        return value.mode in ("r+", "w+")
    return is_multiprocessing_object(value)


def is_multiprocessing_object(value: Any) -> bool:
    kind = type(value)
    return str(kind.__module__).startswith(("multiprocessing.", "torch.multiprocessing.")) or (
        hasattr(kind, "_b_base_") and hasattr(value, "_wrapper")  # A RawValue.
    )


def shares_state(*roots: object) -> bool:
    """Whether the training loop can change what a worker's copy of these objects reads."""
    return bool(_Search(roots, _is_shared, None).found)


def find_holders(*roots: object) -> list[Any]:
    """The objects that can be reached from the roots."""
    found: list[Any] = []
    _Search(roots, lambda value: bool(found.append(value)), None)  # type: ignore[func-returns-value]
    return found
