"""Watches the set-up that a dataset does on first use, as each worker comes to it.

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

from feedline.randomness.guards import Block, first_use_blocks, whole_function
from feedline.randomness.search import WITHOUT_GENERATORS, Path, Search
from feedline.system import objects
from feedline.system.interrupts import restoring

T = TypeVar("T")
_CACHED_PROPERTY = functools.cached_property.__get__.__code__
_NOT_LOADING = ("__init__", "__new__", "__setstate__", "__getstate__", "__del__", "set_epoch")


class SetUp(NamedTuple):
    """What a block has just done."""

    block: Block
    #: Such as "split in Crops.__getitem__".
    name: str
    #: The values that it has stored, each with its path, which is None for a global.
    stored: list[tuple[Any, Path | None]]
    #: Whether one of them took the place of nothing, or the block is a cached function.
    filled: bool


class Observer(Protocol):
    def set_up_begins(self) -> None: ...

    def set_up_ends(self, set_up: SetUp) -> None: ...


def _blocks_of(functions: list[Any], cached: list[Any]) -> list[tuple[types.CodeType, Block]]:
    by_name = defaultdict(list)
    for function in functions:
        if function.__name__ not in _NOT_LOADING:
            by_name[function.__name__].append(function.__code__)
    lookup = dict(by_name).get
    codes = {code for group in by_name.values() for code in group}
    found = [(c, b) for c in codes for b in first_use_blocks(c, lambda name: lookup(name, ()))]
    for function, name in cached:
        whole = whole_function(function.__code__, lambda name: lookup(name, ()))
        found.append((function.__code__, whole._replace(name=name)))
    return found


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
    return [(code, block) for code, block in blocks if block.looks_random]


def _size(value: Any) -> int:
    return len(value) if isinstance(value, objects.CONTAINERS) and isinstance(value, Sized) else 0


def _is_blank(value: Any) -> bool:
    return value is None or value is False or (type(value) in objects.CONTAINERS and not value)


class _Site:
    """A block, and the namespaces in which it may store."""

    def __init__(self, code: types.CodeType, block: Block, search: Search) -> None:
        self.code, self.block = code, block
        self._namespaces: list[tuple[Any, Path | None]] = []
        has_it: dict[type, bool] = {}
        for holder, path in search.holders if block.name else ():
            namespace = objects.attributes(holder)
            if type(holder) is types.FunctionType:
                if holder.__code__ is code and block.name in holder.__globals__:
                    self._namespaces.append((holder.__globals__, None))
            elif namespace is not None:
                kind = type(holder)
                if kind not in has_it:
                    has_it[kind] = any(code.co_name in vars(base) for base in kind.__mro__)
                if has_it[kind] or block.name in namespace:
                    self._namespaces.append((namespace, path))

    def values(self) -> list[tuple[Any, int]]:
        values = [namespace.get(self.block.name) for namespace, _ in self._namespaces]
        return list(zip(values, map(_size, values), strict=True))

    @property
    def may_run(self) -> bool:
        values = [value for value, _ in self.values()]
        return not values or any(_is_blank(value) or isinstance(value, dict) for value in values)

    def outcome(self, before: list[tuple[Any, int]], returned: Any) -> SetUp:
        name, function = self.block.name, getattr(self.code, "co_qualname", self.code.co_name)
        if not name:
            return SetUp(self.block, function, [(returned, Path(None, function, None))], True)
        stored: list[tuple[Any, Path | None]] = []
        filled = False
        for (old, old_size), (new, size), (_, path) in zip(
            before, self.values(), self._namespaces, strict=True
        ):
            if new is not old:
                stored.append((new, path and path.child(name)))
                filled = filled or _is_blank(old)
            elif size > old_size:
                key = next(reversed(new)) if isinstance(new, dict) else size - 1
                stored.append((new[key], path and path.child(name).child(key)))
                filled = True
        return SetUp(self.block, f"{name} in {function}", stored, filled)


class FirstUse:
    """Tells an observer before and after each block of set-up."""

    def __init__(self, search: Search, observer: Observer) -> None:
        blocks = _blocks_of(search.functions, search.cached)
        kinds: set[Any] = {type(holder) for holder, _ in search.holders}
        blocks += {found for kind in kinds for found in _library_blocks(kind)}
        self._sites: dict[types.CodeType, list[_Site]] = {}
        for code, block in sorted(blocks, key=lambda found: (-len(found[1].lines), found[1].name)):
            self._sites.setdefault(code, []).append(_Site(code, block, search))
        self._observer, self._is_first = observer, True
        self._property: types.FrameType | None = None
        #: The frame that is in set-up, with its blocks and what their namespaces held before.
        self._inside: tuple[Any, list[tuple[_Site, Any]]] | None = None

    def watching(self, function: Callable[[], T]) -> T:
        """Call a function that loads. The first call is always watched, as most set-up is there."""
        sites = [site for group in self._sites.values() for site in group]
        if not any(site.may_run for site in sites if self._is_first or site.block.looks_random):
            return function()
        self._is_first, self._inside, earlier = False, None, sys.gettrace()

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
        return self._on_line if frame.f_code in self._sites else None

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
                filled = first.filled or any(other.filled for other in others)
                self._observer.set_up_ends(first._replace(stored=stored, filled=filled))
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
                self._observer.set_up_begins()
        return self._on_line
