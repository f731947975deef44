"""What an object refers to. Every walk over a user's objects takes its steps from here.

Nothing here runs the user's code: no property, `__getattr__` or `__iter__`.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

SCALARS: frozenset[type] = frozenset((str, bytes, int, float, bool, complex, type(None)))
CONTAINERS = (dict, list, tuple, deque)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")


def attributes(value: Any) -> Any:
    """The object's `__dict__`, or None."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[tuple[str, Any]]:
    return [
        (name, member)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def named_members(value: Any) -> Iterator[tuple[str, Any]]:
    """An instance's attributes, in its `__dict__` or in slots."""
    yield from list((attributes(value) or {}).items())
    for name, slot in _slots(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):  # It has not been set.
            yield name, slot.__get__(value)


def _function_members(function: types.FunctionType) -> Iterator[tuple[Any, Any]]:
    yield from enumerate(function.__defaults__ or ())
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # An empty cell.
            yield name, cell.cell_contents
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if type(value) is not types.FunctionType or value.__module__ == function.__module__:
            yield name, value


def members(value: Any) -> Iterable[tuple[Any, Any]]:
    """What the object holds under a name, a key or a position.

    For a function, that is its defaults, its closure and the globals that it names, but not
    imported functions. For a class, it is its loading methods and its generators.

    A generator's seed is a hash of the labels that lead to it, so they and their order must stay.
    """
    kind = type(value)
    if issubclass(kind, dict):
        return dict.items(value)
    if issubclass(kind, CONTAINERS):
        return enumerate(
            next(base for base in CONTAINERS if issubclass(kind, base)).__iter__(value)
        )
    if kind is functools.partial:
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    if kind is types.MethodType:
        return [("self", value.__self__), ("func", value.__func__)]
    if kind is types.BuiltinFunctionType:  # Such as a stored `generator.random`.
        return [("self", value.__self__)]
    if kind is types.FunctionType:
        return _function_members(value)
    if issubclass(kind, type):
        return [
            (f"{base.__name__}.{name}", member)
            for base in value.__mro__[:-1]
            for name, member in vars(base).items()
            if name in LOADING_METHODS or issubclass(type(member), GENERATORS)
        ]
    return [*named_members(value), ("class", kind)]


def functions_of(member: Any) -> list[types.FunctionType]:
    """The Python functions behind a class's member: a method, a property or a cached function."""
    kind = type(member)
    if kind is types.FunctionType:
        return [member, *functions_of(vars(member).get("__wrapped__"))]
    if issubclass(kind, property):
        return functions_of(member.fget) + functions_of(member.fset)
    if kind is staticmethod or kind is classmethod:
        return functions_of(member.__func__)
    inner = attributes(member) if hasattr(kind, "__get__") else None
    return functions_of(inner.get("__wrapped__") or inner.get("func")) if inner else []


def methods(kind: type, *first: str) -> list[types.FunctionType]:
    """The methods of these names, and those of the class that they name in turn."""
    names, found = list(first), []
    for name in names:  # It grows meanwhile.
        for base in kind.__mro__:
            for function in functions_of(vars(base).get(name)):
                found.append(function)
                names += sorted(names_in(function.__code__) - {*names, "__init__"})
    return found


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that a function names, in its comprehensions and lambdas too."""
    inner = [names_in(part) for part in code.co_consts if isinstance(part, types.CodeType)]
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(maxsize=4096)
def instructions(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.cache
def is_library(module_name: str | None) -> bool:
    """Whether a module is Python's, Feedline's or an installed package's, and not the user's."""
    package = str(module_name).partition(".")[0]
    if package in ("__main__", "__mp_main__"):
        return False
    file = (attributes(sys.modules.get(package)) or {}).get("__file__") or ""
    installed = "site-packages" in file or "dist-packages" in file
    return installed or package == "feedline" or package in sys.stdlib_module_names


def is_multiprocessing_object(value: Any) -> bool:
    kind = type(value)
    return str(kind.__module__).startswith(("multiprocessing.", "torch.multiprocessing.")) or (
        hasattr(kind, "_b_base_") and hasattr(value, "_wrapper")  # A RawValue.
    )
