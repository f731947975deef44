"""Sends a dataset to a clean process so that it arrives as a fork would have had it.

Such a process never imports the main script, which may have no guard, so the script's code goes by
value. The user's other modules are imported afresh, and then get the trainer's present values.
"""

from __future__ import annotations

import abc
import contextlib
import io
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import SemLock
from typing import Any, TypeVar

import cloudpickle
import torch

from feedline.randomness.search import Search
from feedline.system import objects, torch_private
from feedline.system.interrupts import restoring
from feedline.system.segment import Segment
from feedline.transport import classes, shipping

T = TypeVar("T")

_LOCK_MAKERS = {type(make()): make for make in (threading.Lock, threading.RLock)}
#: Libraries' settings that change samples, as a module and a name.
_LIBRARY_SETTINGS = (("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"), ("PIL.Image", "MAX_IMAGE_PIXELS"))
#: Code that names one of these can reach any global.
_INDIRECT_NAMES = frozenset(("getattr", "globals", "vars", "eval"))

#: An owner, the name of one of its attributes, and the value.
Setting = tuple[Any, str, Any]


def _is_running(module_name: str) -> bool:
    """Whether the module is the script, or is still being imported. Either would train again."""
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    return module_name in ("__main__", "__mp_main__") or getattr(spec, "_initializing", False)


def _has_forks_lock(value: Any) -> bool:
    """Under "fork", `multiprocessing` gives its locks no name by which to open them."""
    if isinstance(value, SemLock):
        return value._semlock.name is None  # type: ignore[attr-defined]
    inner = (one for _, one in objects.named_members(value))
    return any(map(_has_forks_lock, filter(objects.is_multiprocessing_object, inner)))


class _Pickler(shipping.DatasetPickler):
    last_resort = "num_workers=0"

    @staticmethod
    def can_import(definition: Any) -> bool:
        return not _is_running(definition.__module__) and classes.is_importable(definition)

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCK_MAKERS:  # The threads that might hold it stay behind.
            return _LOCK_MAKERS[type(value)], ()
        if objects.is_multiprocessing_object(value) and _has_forks_lock(value):
            raise pickle.PicklingError(
                'only forks can share it, unless multiprocessing.get_context("spawn") has made it'
            )
        return super().reducer_override(value)


def _is_left_to_the_import(value: Any) -> bool:
    """Whether it is a library's object that cannot be sent, such as a client or a thread pool."""
    kind = type(value)
    is_data = issubclass(kind, objects.CONTAINERS) or not objects.is_library(kind.__module__)
    if is_data or objects.is_multiprocessing_object(value):
        return False
    try:
        _Pickler(io.BytesIO(), []).dump(value)
    except Exception:
        return True
    return False


def _users_settings(search: Search) -> Iterator[Setting]:
    """The globals, class attributes and defaults that the user's imported code can read."""
    homes = [sys.modules.get(f.__globals__.get("__name__", "")) for f in search.functions]
    modules = [one for one in dict.fromkeys([*homes, *search.modules]) if one is not None]
    owners: list[Any] = [module for module in modules if not _is_running(module.__name__)]
    owners += [
        holder
        for holder, _ in search.holders
        if type(holder) in (type, abc.ABCMeta)
        and not objects.is_library(holder.__module__)
        and _Pickler.can_import(holder)
    ]
    for owner in owners:
        for name, value in vars(owner).items():
            is_named = name in search.names or search.names & _INDIRECT_NAMES
            is_descriptor = (
                hasattr(type(value), "__get__") and type(value) is not types.FunctionType
            )
            if is_named and not (
                name[:2] == "__" or is_descriptor or _is_left_to_the_import(value)
            ):
                yield owner, name, value
    for function in filter(_Pickler.can_import, search.functions):
        yield function, "__defaults__", function.__defaults__
        yield function, "__kwdefaults__", function.__kwdefaults__


class _WithSettings:
    """Unpickles as the recipe, after making the settings.

    Its `__dict__` has all that is sent, under the names that an error should give.
    """

    __slots__ = ("__dict__", "_reduction")

    def __init__(self, recipe: Any) -> None:
        search = Search((recipe.dataset, recipe.collate_fn, recipe.worker_init_fn))
        settings = list(_users_settings(search))
        for module, name in _LIBRARY_SETTINGS:
            if module in sys.modules:
                settings.append((sys.modules[module], name, getattr(sys.modules[module], name)))
        vars(self).update(vars(recipe), **{f"{o.__name__}.{n}": value for o, n, value in settings})
        of_torch = torch.get_default_dtype(), dict(torch_private.collate_fn_map)
        self._reduction = _arrive, (recipe, settings, *of_torch)

    def __reduce__(self) -> Any:
        return self._reduction


def _arrive(recipe: Any, settings: list[Setting], dtype: torch.dtype, collate_fns: Any) -> Any:
    for setting in settings:
        setattr(*setting)
    torch.set_default_dtype(dtype)
    torch_private.collate_fn_map.update(collate_fns)
    return recipe


def store(recipe: Any) -> tuple[Segment, shipping.Shipment, list[Any]]:
    """As `shipping.store`."""
    with contextlib.ExitStack() as stack:
        others = set(sys.modules) - {"__main__", "__mp_main__"}
        for name in others - cloudpickle.list_registry_pickle_by_value():
            if _is_running(name) and not objects.is_library(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return shipping.store(_WithSettings(recipe), _Pickler)


class Snapshot:
    """The attributes of a dataset's parts at the time of a fork.

    The loop may assign others before it turns out that the fork has failed.
    """

    def __init__(self, search: Search) -> None:
        namespaces = (objects.attributes(holder) for holder, _ in search.holders)
        self._copies = [(live, live.copy()) for live in namespaces if type(live) is dict]

    def within(self, function: Callable[[], T]) -> T:
        """Call the function with the attributes as they were."""
        changed = [(live, old, live.copy()) for live, old in self._copies if _differs(live, old)]

        def call() -> T:
            for live, old, _ in changed:
                _assign(live, old)
            return function()

        def put_back() -> None:
            for live, _, new in changed:
                _assign(live, new)

        return restoring(call, put_back)


def _differs(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one.keys() != other.keys() or any(one[name] is not other[name] for name in one)


def _assign(namespace: dict[str, Any], values: dict[str, Any]) -> None:
    namespace.update(values)
    for name in namespace.keys() - values.keys():
        del namespace[name]
