"""Finds the set-up that a dataset does on first use, and watches it as each worker comes to it.

It matters twice. A generator that is made there must be seeded before the sample draws from it.
And set-up that draws, such as a random split, must not come out differently in each worker.
`sys.settrace` tells when such lines run. It is on only while some of them may still run.
"""

from __future__ import annotations

import functools
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Sized
from typing import Any, NamedTuple, Protocol, TypeVar

from feedline.randomness.guards import Block, Runs, first_use_blocks, names_cleared, whole_function
from feedline.randomness.search import WITHOUT_GENERATORS, Path, Search, SearchCache
from feedline.system import bytecode, objects
from feedline.system.interrupts import restoring

T = TypeVar("T")
_CACHED_PROPERTY = functools.cached_property.__get__.__code__
#: The function of `importlib` that runs a module which is not yet imported.
_IMPORTING = "_find_and_load_unlocked"
_NOT_LOADING = ("__init__", "__new__", "__setstate__", "__getstate__", "__del__", "set_epoch")


class SetUp(NamedTuple):
    """What a block has just done."""

    block: Block
    #: Such as "split in Crops.__getitem__".
    name: str
    #: The values that it has stored, each with its path, which is None for a global.
    stored: list[tuple[Any, Path | None]]


class Observer(Protocol):
    def set_up_begins(self, block: Block | None) -> None:
        """None stands for an import."""

    def set_up_ends(self, set_up: SetUp | None) -> None: ...


def _blocks_of(functions: list[Any], cached: list[Any]) -> list[tuple[types.CodeType, Block]]:
    by_name = defaultdict(list)
    for function in functions:
        if function.__name__ not in _NOT_LOADING:
            by_name[function.__name__].append(function)

    def lookup(name: str) -> list[types.FunctionType]:
        return by_name.get(name, [])

    codes = {function.__code__ for group in by_name.values() for function in group}
    found = [(code, block) for code in codes for block in first_use_blocks(code, lookup)]
    if found:
        loading = [function for name in objects.LOADING_METHODS for function in lookup(name)]
        cleared = names_cleared(loading, lookup)
        found = [(code, block) for code, block in found if block.name not in cleared]
    return found + [(f.__code__, whole_function(f.__code__, name, lookup)) for f, name in cached]


@functools.lru_cache(maxsize=1024)
def _library_blocks(kind: type) -> list[tuple[types.CodeType, Block]]:
    """The blocks in a class's methods from libraries, as far as they have to do with draws."""
    methods = [
        function
        for base in kind.__mro__
        if objects.is_library(base.__module__)
        and base.__module__.partition(".")[0] not in WITHOUT_GENERATORS
        for member in vars(base).values()
        for function in objects.functions_of(member)
    ]
    # Most of a large class, such as a table's, has nothing to do with loading.
    names: set[str] = set(objects.LOADING_METHODS)
    for _ in range(4):
        names = names.union(*(objects.names_in(f.__code__) for f in methods if f.__name__ in names))
    blocks = _blocks_of([function for function in methods if function.__name__ in names], [])
    return [
        (code, block) for code, block in blocks if block.looks_random and block.runs is Runs.ONCE
    ]


def _size(value: Any) -> int:
    return len(value) if isinstance(value, objects.CONTAINERS) and isinstance(value, Sized) else 0


def _is_blank(value: Any) -> bool:
    return type(value) in (*objects.SCALARS, *objects.CONTAINERS) and not value


def _has_method(kind: type, code: types.CodeType) -> bool:
    members = (vars(base).get(code.co_name) for base in kind.__mro__)
    methods = (objects.functions_of(one) for one in members if type(one) is not staticmethod)
    return any(function.__code__ is code for functions in methods for function in functions)


class Site:
    """A block, and the namespaces in which it may store."""

    def __init__(self, code: types.CodeType, block: Block, search: Search) -> None:
        self.code, self.block = code, block
        self._namespaces: list[tuple[Any, Path | None]] = []
        self._is_method = code.co_varnames[:1] in (("self",), ("cls",))
        self._instances: list[tuple[Any, type]] = []
        has_it: dict[type, bool] = {}
        for holder, path in search.holders if block.name else ():
            namespace = objects.attributes(holder)
            if type(holder) is types.FunctionType:
                if holder.__code__ is code and block.name in holder.__globals__:
                    self._namespaces.append((holder.__globals__, None))
            elif namespace is not None:
                kind = type(holder)
                if kind not in has_it:
                    has_it[kind] = _has_method(kind, code)
                self._is_method |= has_it[kind]
                if has_it[kind] or block.name in namespace:
                    self._namespaces.append((namespace, path))
                    self._instances += [(namespace, kind)] if has_it[kind] else []

    @property
    def is_about_the_sample(self) -> bool:
        """True of `def transform(graph): if graph.mask is None: graph.mask = ...`."""
        return not self._is_method and bytecode.stores_in_first_argument(self.code, self.block.name)

    def values(self) -> list[tuple[Any, int]]:
        values = [namespace.get(self.block.name) for namespace, _ in self._namespaces]
        return list(zip(values, map(_size, values), strict=True))

    def _as_the_code_sees_them(self) -> list[Any]:
        """An instance's attribute hides its class's."""
        name = self.block.name
        own = [space.get(name, getattr(kind, name, None)) for space, kind in self._instances]
        own = [None if type(value) is functools.cached_property else value for value in own]
        return own or [value for value, _ in self.values()]

    @property
    def is_done(self) -> bool:
        """Whether it is sure not to run again."""
        values = self._as_the_code_sees_them()
        return self.block.runs is Runs.ONCE and bool(values) and not any(map(_is_blank, values))

    @property
    def is_worth_watching(self) -> bool:
        """After the first task: whether it may yet draw, or make a generator."""
        values = self._as_the_code_sees_them()
        is_open = not values or any(_is_blank(one) or isinstance(one, dict) for one in values)
        return self.block.looks_random and is_open

    def generators(self, search: Search, cache: SearchCache) -> list[Any]:
        """Those that the block can reach by the names that it uses."""
        names, functions = self.block.names, search.functions
        namespaces = [objects.attributes(holder) or {} for holder, _ in search.holders]
        namespaces += [dict(objects.members(function)) for function in functions]
        namespaces += [function.__globals__ for function in functions]
        roots = [one[name] for one in namespaces for name in names if name in one]
        return [found.generator for found in Search(tuple(roots), cache).found]

    def outcome(self, before: list[tuple[Any, int]], returned: Any) -> SetUp:
        name, function = self.block.name, getattr(self.code, "co_qualname", self.code.co_name)
        if not name:
            return SetUp(self.block, function, [(returned, Path(None, function, None))])
        stored: list[tuple[Any, Path | None]] = []
        for (old, old_size), (new, size), (_, path) in zip(
            before, self.values(), self._namespaces, strict=True
        ):
            if new is not old:
                stored.append((new, path and path.child(name)))
            elif size > old_size:
                key = next(reversed(new)) if isinstance(new, dict) else size - 1
                stored.append((new[key], path and path.child(name).child(key)))
        return SetUp(self.block, f"{name} in {function}", stored)


def find_sites(search: Search) -> list[Site]:
    """The longest first, so that a block comes before those inside it."""
    blocks = _blocks_of(search.functions, search.cached)
    kinds: set[Any] = {type(holder) for holder, _ in search.holders}
    blocks += {found for kind in kinds for found in _library_blocks(kind)}
    blocks.sort(key=lambda found: (-len(found[1].lines), found[1].name))
    sites = [Site(code, block, search) for code, block in blocks]
    return [site for site in sites if not site.is_about_the_sample]


class FirstUse:
    """Tells an observer before and after each block of set-up, and each import."""

    def __init__(self, search: Search, observer: Observer) -> None:
        self._sites: dict[types.CodeType, list[Site]] = {}
        for site in find_sites(search):
            self._sites.setdefault(site.code, []).append(site)
        steps = (one for f in search.functions for one in objects.instructions(f.__code__))
        self._imports = any(
            one.opname == "IMPORT_NAME" and one.argval not in sys.modules for one in steps
        )
        self._observer, self._is_first = observer, True
        self._property: types.FrameType | None = None
        #: The frame that is in set-up, with its blocks and what their namespaces held before.
        self._inside: tuple[Any, list[tuple[Site, Any]]] | None = None

    def watching(self, function: Callable[[], T]) -> T:
        """Call a function that loads. Most set-up is in the first call, so that is watched more."""
        sites = [site for group in self._sites.values() for site in group]
        is_first, self._is_first = self._is_first, False
        if is_first:
            is_needed = self._imports or not all(site.is_done for site in sites)
        else:
            is_needed = any(site.is_worth_watching for site in sites)
        if not is_needed:
            return function()
        self._inside, earlier = None, sys.gettrace()

        def traced() -> T:
            sys.settrace(self._on_call)
            return function()

        return restoring(traced, lambda: sys.settrace(earlier))

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if self._inside is not None:
            return None
        if frame.f_code is _CACHED_PROPERTY:
            self._property = frame
            return self._on_line
        if frame.f_code.co_name == _IMPORTING:
            self._inside = frame, []
            self._observer.set_up_begins(None)
            return self._on_import_line
        return self._on_line if frame.f_code in self._sites else None

    def _on_import_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "return":
            self._inside = None
            self._observer.set_up_ends(None)
        return self._on_import_line

    def _on_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        line = frame.f_lineno
        if self._inside is not None and self._inside[0] is frame and event != "exception":
            entered = self._inside[1]
            if event == "return" or (
                frame is not self._property and line not in entered[0][0].block.lines
            ):
                self._inside = None
                first, *others = (site.outcome(before, argument) for site, before in entered)
                stored = first.stored + [value for other in others for value in other.stored]
                self._observer.set_up_ends(first._replace(stored=stored))
        if frame is self._property and event == "return":
            self._property = None
        if self._inside is None and event == "line":
            sites = self._sites.get(frame.f_code, [])
            if outer := next((site for site in sites if line in site.block.lines), None):
                inner = [site for site in sites if site.block.lines <= outer.block.lines]
                inner.sort(key=lambda site: site is not outer)
                # A cached property's value is stored only after its function has returned.
                stores = self._property and outer.block.name == frame.f_code.co_name
                self._inside = (
                    self._property if stores else frame,
                    [(site, site.values()) for site in inner],
                )
                self._observer.set_up_begins(outer.block)
        return self._on_line
