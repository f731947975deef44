"""Sends a dataset to a clean process so that it arrives as a fork would have had it.

Such a process runs neither the script, which may have no guard, nor the user's other modules. All
their code goes by value, with the trainer's present values of whatever that code names.
"""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import sys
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
from feedline.transport import classes, module_copies, process_state, shipping

T = TypeVar("T")

#: Libraries' settings that change samples, as a module and a name.
_LIBRARY_SETTINGS = (("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"), ("PIL.Image", "MAX_IMAGE_PIXELS"))
#: Code that names one of these can reach any attribute of a module that it has, or any module.
_ANY_ATTRIBUTE = frozenset(("getattr", "globals", "vars", "eval", "__dict__", "dir", "getmembers"))
_ANY_MODULE = frozenset(("import_module", "__import__", "modules"))
#: A module's copy has these already.
_OF_THE_IMPORT = frozenset(("__builtins__", "__loader__", "__spec__", "__path__"))


def _has_forks_lock(value: Any) -> bool:
    """Under "fork", `multiprocessing` gives its locks no name by which to open them."""
    if isinstance(value, SemLock):
        return value._semlock.name is None  # type: ignore[attr-defined]
    inner = (one for _, one in objects.named_members(value))
    return any(map(_has_forks_lock, filter(objects.is_multiprocessing_object, inner)))


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> Any:
        return self._reduction


class _Pickler(shipping.DatasetPickler):
    """It notes what the code that it sends could reach in the user's modules."""

    last_resort = "num_workers=0"

    def __init__(self, file: io.BytesIO, pieces: list[memoryview]) -> None:
        super().__init__(file, pieces)
        self._by_value = cloudpickle.list_registry_pickle_by_value()
        #: The names in that code, and the modules that it is defined in or holds.
        self.names: set[str] = set()
        self.modules: set[str] = set()

    def can_import(self, definition: Any) -> bool:
        home = definition.__module__
        is_users = home in module_copies.SCRIPT_NAMES or home in self._by_value
        return not is_users and classes.is_importable(definition)

    def _is_copied(self, module: Any) -> bool:
        return isinstance(module, types.ModuleType) and module.__name__ in self._by_value

    def reducer_override(self, value: Any) -> Any:
        if reducer := process_state.REDUCERS.get(type(value)):
            return reducer(value)
        if objects.is_multiprocessing_object(value) and _has_forks_lock(value):
            raise pickle.PicklingError(
                'only forks can share it, unless multiprocessing.get_context("spawn") has made it'
            )
        if self._is_copied(value):
            self.modules.add(value.__name__)
            return module_copies.module_named, (value.__name__,)
        if isinstance(value, types.CodeType):
            texts = [*value.co_names, *(one for one in value.co_consts if type(one) is str)]
            self.names.update(part for text in texts for part in text.split("."))
        elif isinstance(value, (type, types.FunctionType)) and not self.can_import(value):
            self._note_definition(value)
        reduction = super().reducer_override(value)
        if isinstance(value, type) and type(reduction) is tuple and len(reduction) == 6:
            *rest, fill = reduction  # The last is what sets the attributes of a class by value.
            return *rest, functools.partial(module_copies.fill_without_hooks, fill)
        return reduction

    def _note_definition(self, definition: Any) -> None:
        self.names.add(definition.__name__)
        self.modules.add(definition.__module__)
        namespace = getattr(definition, "__globals__", {})
        home = sys.modules.get(namespace.get("__name__", ""))
        if self._is_copied(home) and vars(home) is namespace:
            # Or cloudpickle gives the function globals that are not its module's.
            shared = _Call(module_copies.globals_of, namespace["__name__"])
            self.globals_ref.setdefault(id(namespace), shared)


class _Reach:
    """Finds the globals of the user's modules that a recipe's code can read, and that can be sent.

    To use any other in the clean process is an error that names it.
    """

    def __init__(self, recipe: Any, modules: dict[str, types.ModuleType]) -> None:
        self._names, self._held, self._classes = set[str](), set[str](), set[type]()
        self._pickler = _Pickler(io.BytesIO(), [])
        #: By a module or a class, and an attribute's name.
        self.settings: dict[tuple[Any, str], Any] = {}
        tried: set[tuple[Any, str]] = set()
        self._can_send(recipe)
        while wanted := [one for one in self._wanted(modules) if one[:2] not in tried]:
            for owner, name, value in wanted:
                tried.add((owner, name))
                if self._can_send(value) or isinstance(owner, type):
                    self.settings[owner, name] = value

    def _can_send(self, value: Any) -> bool:
        try:
            self._pickler.dump(value)
        except Exception:
            self._pickler = _Pickler(io.BytesIO(), [])  # It took half-sent objects for sent.
            return False
        self._names |= self._pickler.names
        self._held |= self._pickler.modules
        self._classes.update(self._pickler.classes)
        return True

    def _wanted(self, modules: dict[str, types.ModuleType]) -> Iterator[tuple[Any, str, Any]]:
        names = self._names
        if "__subclasses__" in names:  # The clean process would lack some, or have another order.
            for kind in self._classes:
                yield kind, "__subclasses__", type.__subclasses__(kind).copy
        for path, module in modules.items():
            may_be_imported = names & _ANY_MODULE or path.rpartition(".")[2] in names
            is_open = path in self._held and names & _ANY_ATTRIBUTE
            if may_be_imported or any(f"{held}.".startswith(f"{path}.") for held in self._held):
                for name, value in vars(module).items():
                    is_named = name in names or name in ("__getattr__", "__all__")
                    is_own = not (name.startswith("__") or isinstance(value, types.ModuleType))
                    if name not in _OF_THE_IMPORT and (is_named or (is_open and is_own)):
                        yield module, name, value


class _WithSettings:
    """Unpickles as the recipe, after making the modules and the settings.

    Its `__dict__` has all that must be sent, under the names that an error should give.
    """

    __slots__ = ("__dict__", "_calls")

    def __init__(self, recipe: Any, modules: dict[str, types.ModuleType]) -> None:
        vars(self).update(vars(recipe))
        settings = _Reach(recipe, modules).settings
        for module, name in _LIBRARY_SETTINGS:
            if module in sys.modules:
                settings[sys.modules[module], name] = getattr(sys.modules[module], name)
        self._calls = [
            _Call(module_copies.create, list(map(module_copies.outline_of, modules.values()))),
            *(_Call(setattr, *place, value) for place, value in settings.items()),
            _Call(_set_torchs, torch.get_default_dtype(), dict(torch_private.collate_fn_map)),
            recipe,
        ]

    def __reduce__(self) -> Any:
        return _arrive, (self._calls,)


def _arrive(results: list[Any]) -> Any:
    module_copies.restore_hooks()
    return results[-1]


def _set_torchs(dtype: torch.dtype, collate_fns: Any) -> None:
    torch.set_default_dtype(dtype)
    torch_private.collate_fn_map.update(collate_fns)


def store(recipe: Any) -> tuple[Segment, shipping.Shipment, list[Any]]:
    """As `shipping.store`."""
    modules = module_copies.users_modules()
    with contextlib.ExitStack() as stack:
        for name in modules.keys() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, modules[name])
        return shipping.store(_WithSettings(recipe, modules), _Pickler)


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
