"""Objects that a fork inherits but pickle refuses, or sends without what they hold."""

from __future__ import annotations

import contextvars
import functools
import gc
import pickle
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from feedline.system import objects

#: A call's arguments, its keywords and its result.
_Call = tuple[tuple[Any, ...], dict[str, Any], Any]
_SET_UP_OF_THREADS = ("_initializer", "_initargs", "_create_worker_context")


def _new_lock(make: Callable[[], Any]) -> Callable[[Any], Any]:
    """The threads that might hold it stay behind."""
    return lambda lock: (make, ())


def _thread_pool(pool: Any) -> Any:
    set_up = {name: value for name, value in vars(pool).items() if name in _SET_UP_OF_THREADS}
    return ThreadPoolExecutor, (pool._max_workers,), set_up


def _fill(holder: Any, values: dict[str, Any]) -> None:
    vars(holder).update(values)


def _thread_local(local: threading.local) -> Any:
    return threading.local, (), dict(vars(local)), None, None, _fill


def _new_variable(name: str, values: list[Any]) -> contextvars.ContextVar[Any]:
    if values:
        return contextvars.ContextVar(name, default=values[0])
    return contextvars.ContextVar(name)


def _context_variable(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return _new_variable, (variable.name, [variable.get()])
    except LookupError:
        return _new_variable, (variable.name, [])


class _Target:
    """What a cache wraps. The function comes later, since it may refer to its own cache."""

    function: Callable[..., Any]

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def _new_cache(parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(_Target())


def _fill_cache(cache: Any, state: tuple[dict[str, Any], list[_Call]]) -> None:
    (attributes, calls), target = state, cache.__wrapped__
    for arguments, keywords, result in calls:
        target.function = lambda *_, result=result, **__: result
        cache(*arguments, **keywords)
    vars(cache).update(attributes)
    target.function = cache.__wrapped__


def _remembered_calls(cache: Any) -> list[_Call]:
    """CPython shows a cache's keys only to the garbage collector."""
    if not (count := cache.cache_info().currsize):
        return []
    parts = [part for part in gc.get_referents(cache) if part is not vars(cache)]
    keys = next((part for part in reversed(parts) if type(part) is dict), {})
    if len(keys) != count or cache.cache_parameters()["typed"]:
        raise pickle.PicklingError(f"what {cache.__qualname__} has cached cannot be read")
    # A key is the only argument, or a tuple: the arguments, this mark, and names and values.
    mark = next(part for part in reversed(parts) if type(part) is object)
    calls = []
    for key in list(keys):
        items = key if type(key) is tuple else (key,)
        end = next((at for at, item in enumerate(items) if item is mark), len(items))
        keywords = dict(zip(items[end + 1 :: 2], items[end + 2 :: 2], strict=True))
        calls.append((items[:end], keywords, cache(*items[:end], **keywords)))
    return calls


def _cache(cache: Any) -> Any:
    if objects.is_library(cache.__module__):
        return NotImplemented
    attributes = {name: one for name, one in vars(cache).items() if name != "cache_parameters"}
    state = attributes, _remembered_calls(cache)
    return _new_cache, (cache.cache_parameters(),), state, None, None, _fill_cache


def _weak_keys(mapping: weakref.WeakKeyDictionary[Any, Any]) -> Any:
    return weakref.WeakKeyDictionary, (), None, None, iter(list(mapping.items()))


#: By exact type, functions that give what `__reduce__` would.
REDUCERS: dict[type, Callable[[Any], Any]] = {
    **{type(make()): _new_lock(make) for make in (threading.Lock, threading.RLock)},
    ThreadPoolExecutor: _thread_pool,
    threading.local: _thread_local,
    contextvars.ContextVar: _context_variable,
    type(functools.cache(int)): _cache,
    weakref.WeakKeyDictionary: _weak_keys,
}
