"""Finds the generators that a dataset, a transform or a sampler can draw from.

The search has two parts. The first follows attributes, containers and closures by name, so that
each generator that it finds has a path, from which its seed is made. It leaves aside what would
make it slow. The second takes all that was left: long containers in bulk, and the rest of the
user's code. Of an installed library, it looks at the globals. Neither part gives up.
"""

from __future__ import annotations

import functools
import gc
import itertools
import random
import sys
import types
import weakref
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import SeedSequence
from torch.utils.data import Dataset

from feedline.system import objects
from feedline.system.objects import CONTAINERS, SCALARS

# Where the first part leaves off. These decide which generators have a salt, so they must stay.
_SHORT_CONTAINER = 256
_MOST_OBJECTS = 50_000
_DEEPEST = 40
# What a container of more objects than this holds is remembered from one epoch to the next.
_REMEMBERED_OBJECTS = 20_000
_GENERATORS = (*objects.GENERATORS, np.random.BitGenerator)
_ARRAYS = (np.ndarray, np.generic, torch.Tensor)
_CODE = (type, types.FunctionType, types.ModuleType, types.MethodType, types.BuiltinFunctionType)
_DEAD_ENDS = (types.FrameType, types.CodeType, types.TracebackType)
#: What code that makes a generator names.
MAKERS = frozenset(("default_rng", "RandomState", "Random", "Generator"))
# These draw from the global generators or from those that they are given.
WITHOUT_GENERATORS = frozenset(
    ("PIL", "feedline", "h5py", "numpy", "pandas", "pyarrow", "scipy", "torch", "torchvision")
).union(sys.stdlib_module_names)


class Path(NamedTuple):
    """How an object is reached."""

    parent: Path | None
    label: Any
    #: A hash of the labels, or None in the second part, where they may differ between processes.
    salt: int | None

    def child(self, label: Any) -> Path:
        if self.salt is None:
            return Path(self, label, None)
        text = ascii(label if isinstance(label, (str, int)) else None)
        return Path(self, label, zlib.crc32(text.encode(), self.salt))

    @property
    def labels(self) -> tuple[Any, ...]:
        return (*(self.parent.labels if self.parent else ()), self.label)

    def __str__(self) -> str:
        before = "" if self.parent is None else str(self.parent)
        if isinstance(self.label, str):
            return f"{before}.{self.label}" if before else self.label
        return f"{before}[{self.label!r}]" if before else ""


@dataclass(eq=False)
class Found:
    """A generator, and the path that reaches it."""

    generator: Any
    path: Path


class Contents(NamedTuple):
    """What a container holds at any depth."""

    container: Any
    length: int
    kinds: set[type]
    #: The generators, code and shared memory among it.
    notable: list[Any]


class SearchCache:
    """What a loader's later searches keep from earlier ones.

    It spares them the walk through large containers, for as long as their length stays.
    """

    def __init__(self) -> None:
        #: By id, the generators that samples have made in this process, each with its first state
        #: and the set-up that made it. Only those of one set-up count as seeded alike.
        self.made: dict[int, tuple[Any, Any]] = {}
        self._known: dict[int, Contents] = {}
        self._earlier: dict[int, Contents] = {}

    def __reduce__(self) -> Any:
        return SearchCache, ()

    def forget_unused(self) -> None:
        self._known, self._earlier = {}, self._known

    def contents(self, container: Any) -> Contents:
        key = id(container)
        known = self._known.get(key) or self._earlier.get(key)
        if known is None or known.length != len(container):
            known, count = _walk_in_bulk(container)
            if count < _REMEMBERED_OBJECTS:
                return known
        self._known[key] = known
        return known


def _referents(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        return value.ravel().tolist() if value.dtype == object else []
    return [value()] if type(value) is weakref.ref else gc.get_referents(value)


def _walk_in_bulk(container: Any) -> tuple[Contents, int]:
    """Level by level and in C, which takes a fifth of the time of a walk by name."""
    contents, count = Contents(container, len(container), set(), []), 0
    level, seen = _referents(container), {id(container)}
    while level:
        count += len(level)
        kinds = set(map(type, level)) - SCALARS
        contents.kinds.update(kinds)
        fresh = {id(item): item for item in level if type(item) in kinds} if kinds else {}
        items = [item for key, item in fresh.items() if key not in seen]
        seen.update(fresh)
        special = {k for k in kinds if issubclass(k, (*_GENERATORS, *_CODE, *_ARRAYS, *_DEAD_ENDS))}
        level = gc.get_referents(*[item for item in items if type(item) not in special])
        for item in items if special else ():
            if type(item) is np.ndarray:
                level += _referents(item)
            elif type(item) in special and (not isinstance(item, _ARRAYS) or _is_shared(item)):
                contents.notable.append(item)
    return contents, count


def _is_own_generator(value: Any) -> bool:
    return issubclass(type(value), _GENERATORS) and not (
        value is torch.default_generator
        or value is np.random.mtrand._rand
        or value is np.random.mtrand._rand._bit_generator
        or value is random.random.__self__  # type: ignore[attr-defined]
    )


def _is_shared(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return bool(value.layout is torch.strided and value.is_shared())
    if issubclass(kind, np.memmap):
        return value.mode in ("r+", "w+")
    return objects.is_multiprocessing_object(value)


@functools.cache
def _module_generators(name: str) -> list[tuple[str, Any]]:
    """The generators among a library module's globals, and in its classes, objects and caches."""
    found = []
    for label, value in list((objects.attributes(sys.modules[name]) or {}).items()):
        inner: Iterable[Any] = ()
        if issubclass(type(value), type):
            inner = vars(value).values()
        elif type(value) not in SCALARS and not issubclass(type(value), _CODE):
            inner = gc.get_referents(value, objects.attributes(value))[:_SHORT_CONTAINER]
        found += [(f"{name}.{label}", one) for one in (value, *inner) if _is_own_generator(one)]
    return found


@functools.lru_cache(maxsize=64)
def _package_generators(package: str, modules_imported: int) -> list[tuple[str, Any]]:
    names = sorted(name for name in list(sys.modules) if name.partition(".")[0] == package)
    return [found for name in names for found in _module_generators(name)]


class Search:
    """All that can be reached from some roots, as far as randomness is concerned."""

    def __init__(
        self, roots: Any, search_cache: SearchCache | None = None, path: Path | None = None
    ) -> None:
        self.found: list[Found] = []
        #: The ids of generators whose methods are held too, as in `self.draw = generator.random`.
        self.bound: set[int] = set()
        #: Whether the training loop can change what a worker's copy of the roots reads.
        self.shares_state = False
        #: The user's functions; and cached ones, each with the attribute that it fills, if any.
        self.functions: list[types.FunctionType] = []
        self.cached: list[tuple[types.FunctionType, str]] = []
        #: The user's modules that those name.
        self.modules: list[types.ModuleType] = []
        #: The instances, classes and functions, which may keep what is made on first use.
        self.holders: list[tuple[Any, Path]] = []
        self._search_cache = search_cache or SearchCache()
        self._seen: dict[int, object] = {}
        self._salts: set[int] = set()
        self._packages: set[str] = set()
        self._left: list[tuple[Any, Path]] = []
        self._visit(roots, path or Path(None, None, 0).child(None), 0)
        for value, path in self._left:  # It grows meanwhile.
            self._finish(value, path)
        for package in sorted(self._packages - WITHOUT_GENERATORS):
            for label, generator in _package_generators(package, len(sys.modules)):
                self._enter(generator, Path(None, label, None))
        #: All that the user's code names.
        self.names = frozenset[str]().union(*(objects.names_in(f.__code__) for f in self.functions))
        if "spawn" in self.names:  # Otherwise a seed sequence is a constant.
            self.found += [Found(*one) for one in self.holders if type(one[0]) is SeedSequence]

    @functools.cached_property
    def _library_objects(self) -> set[tuple[Any, ...]]:
        holders = self.holders
        return {path.labels for one, path in holders if objects.is_library(type(one).__module__)}

    def is_held_by_a_library(self, found: Found) -> bool:
        """Whether the generator is an attribute of an object of an installed package's class."""
        return found.path.labels[:-1] in self._library_objects

    def _enter(self, value: Any, path: Path) -> bool:
        """Take note of an object. Returns whether it is new, and may lead to others."""
        kind = type(value)
        if kind in SCALARS or id(value) in self._seen:
            return False
        self.shares_state = self.shares_state or _is_shared(value)
        if issubclass(kind, _ARRAYS):
            if kind is np.ndarray and value.dtype == object:
                self._left.append((value.reshape(-1) if not value.ndim else value, path))
            return False
        self._seen[id(value)] = value
        if _is_own_generator(value):
            if path.salt is not None:
                free = (salt for salt in itertools.count(path.salt) if salt not in self._salts)
                path = path._replace(salt=next(free))
                self._salts.add(path.salt or 0)
            self.found.append(Found(value, path))
            return False
        if kind in (types.MethodType, types.BuiltinFunctionType):
            self.bound.add(id(value.__self__))
        elif not issubclass(kind, (*CONTAINERS, types.ModuleType)):
            self.holders.append((value, path))
        if kind is not dict and kind is not list and kind is not tuple:
            self._left.append((value, path))
        return not issubclass(kind, (types.ModuleType, *_DEAD_ENDS))

    def _visit(self, value: Any, path: Path, depth: int) -> None:
        """The first part: a depth-first walk by name, within the limits."""
        if not self._enter(value, path):
            return
        is_long = issubclass(type(value), CONTAINERS) and len(value) > _SHORT_CONTAINER
        before = len(self.found)
        for number, (label, member) in enumerate(objects.members(value)):
            # A long container is taken for a table of records, unless its first item says not.
            is_table = is_long and number and len(self.found) == before
            if is_table or depth >= _DEEPEST or max(len(self._seen), number + 1) > _MOST_OBJECTS:
                self._left.append((value, path))
                return
            if type(member) not in SCALARS:
                self._visit(member, path.child(label), depth + 1)

    def _finish(self, value: Any, path: Path) -> None:
        """The second part: scan one object that the walk has left over."""
        path = path._replace(salt=None)
        for label, member in self._other_members(value):
            if self._enter(member, path.child(label)) and type(member) in (dict, list, tuple):
                self._left.append((member, path.child(label)))

    def _other_members(self, value: Any) -> Iterable[tuple[Any, Any]]:
        kind = type(value)
        if issubclass(kind, (type, types.FunctionType, types.ModuleType)):
            return self._code_members(value)
        if issubclass(kind, _DEAD_ENDS):
            return ()
        if issubclass(kind, (*CONTAINERS, set, frozenset, np.ndarray)):
            # Datasets get new transforms between epochs, so a list of them is not remembered.
            if kind is list and value and isinstance(value[0], Dataset):
                return enumerate(value)
            inner = [("item", one) for one in self._search_cache.contents(value).notable]
            return [*inner, *objects.named_members(value), ("class", kind)]
        if hasattr(kind, "cache_info") or kind is functools.cached_property:
            name = value.attrname if kind is functools.cached_property else ""
            own = objects.functions_of(value)[:1]
            self.cached += [(f, name) for f in own if not objects.is_library(f.__module__)]
        namespace = objects.attributes(value)
        hidden = [("item", one) for one in _referents(value) if one is not namespace]
        return [*objects.members(value), *hidden]

    def _code_members(self, value: Any) -> Iterable[tuple[Any, Any]]:
        is_module = isinstance(value, types.ModuleType)
        module = vars(value).get("__name__") if is_module else value.__module__
        bases = list(enumerate(value.__bases__)) if isinstance(value, type) else []
        if type(value) is types.FunctionType:  # A decorator's wrapper gives another's module.
            module = value.__globals__.get("__name__")
        if objects.is_library(str(module)):
            self._packages.add(str(module).partition(".")[0])
            if type(value) is types.FunctionType:  # It may be a closure over the user's objects.
                return [("item", value.__closure__), *vars(value).items()]
            return bases
        if is_module:
            self.modules.append(value)
            return [item for item in vars(value).items() if isinstance(item[1], _GENERATORS)]
        if isinstance(value, type):
            return [*bases, *vars(value).items()]
        self.functions.append(value)
        own = [*(value.__kwdefaults__ or {}).items(), *vars(value).items()]
        return [*objects.members(value), *own, *_named_globals(value)]


def _named_globals(function: types.FunctionType) -> list[tuple[str, Any]]:
    """What a function may mean by its names, in the user's modules that it names too."""
    names = sorted(objects.names_in(function.__code__))
    # A name may be that of a module which the function imports itself.
    found = [(name, function.__globals__.get(name, sys.modules.get(name))) for name in names]
    found += [(name, cell) for name, cell in objects.members(function) if name not in names]
    modules = set()
    for label, value in found:  # It grows meanwhile.
        if isinstance(value, types.ModuleType) and value not in modules:
            modules.add(value)
            inner = vars(value)
            if not objects.is_library(inner.get("__name__")):
                wanted = inner.keys() & names if "getattr" not in names else inner.keys()
                found += [(f"{label}.{n}", inner[n]) for n in sorted(wanted) if n[:2] != "__"]
    return found


def find_holders(*roots: object) -> list[Any]:
    """The instances and classes that can be reached from the roots."""
    return [holder for holder, _ in Search(roots).holders]
