"""Finds the random generators that a dataset, a transform or a sampler owns."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

# A longer container is a table of records, unless its first item leads to a generator.
_SHORT_CONTAINER = 256
_MOST_OBJECTS = 50_000
_DEEPEST = 40
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_OPAQUE = (
    str,
    bytes,
    int,
    float,
    type(None),
    np.ndarray,
    np.generic,
    torch.Tensor,
    types.ModuleType,
)
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")

Members = Iterable[tuple[Any, Any]]


@functools.lru_cache(maxsize=1024)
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
    try:
        attributes = object.__getattribute__(value, "__dict__")  # Not through `__getattr__`.
    except AttributeError:
        attributes = {}
    slots = [(name, getattr(value, name, None)) for name in _slots(kind)]  # type: ignore[arg-type]
    return [*attributes.items(), *slots, ("class", kind)]


def locate_generators(*roots: object) -> dict[int, Any]:
    """The generators that can be reached from the roots, each under a hash of the way there.

    Unlike its place in a list, that way stays the same when other generators come and go.
    """
    found: dict[int, Any] = {}
    shared = (torch.default_generator, np.random.mtrand._rand, random.random.__self__)  # type: ignore[attr-defined]
    seen: dict[int, object] = dict.fromkeys(map(id, shared))

    def visit(value: Any, label: Any, way: int, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, _OPAQUE) or id(value) in seen:
            return
        if depth > _DEEPEST or len(seen) > _MOST_OBJECTS:
            return
        seen[id(value)] = value
        way = zlib.crc32(ascii(label if isinstance(label, (str, int)) else None).encode(), way)
        if issubclass(kind, _GENERATORS):
            found[next(free for free in itertools.count(way) if free not in found)] = value
            return
        is_long = issubclass(kind, (dict, list, tuple, deque)) and len(value) > _SHORT_CONTAINER
        before = len(found)
        for name, member in itertools.islice(_members(value), _MOST_OBJECTS):
            visit(member, name, way, depth + 1)
            if is_long and len(found) == before:
                break

    visit(roots, None, 0, 0)
    return found
