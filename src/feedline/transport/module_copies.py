"""The user's modules in a clean process, filled with the trainer's values and never imported.

An import would give every setting its default again, and would repeat what the module did the
first time, such as seeding a generator or emptying a log file.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from feedline.system import objects

SCRIPT_NAMES = ("__main__", "__mp_main__")


class LeftBehind(BaseException):
    """A value did not reach a clean process. No `except Exception` may make a sample of this."""


class Outline(NamedTuple):
    """A module without its values."""

    name: str
    file: str
    #: A package's folders.
    folders: list[str] | None
    attributes: frozenset[str]


@functools.cache
def _holds_libraries(folder: Path) -> bool:
    """Whether it is Python's own folder, or one that pip has installed into."""
    return folder == Path(os.__file__).parent or any(folder.glob("*.dist-info"))


def _is_users(name: str, module: Any) -> bool:
    members = objects.attributes(module) or {}
    file = str(members.get("__file__"))
    if members.get("__name__") != name or not file.endswith(".py") or name in SCRIPT_NAMES:
        return False
    depth = name.count(".") + ("__path__" in members)
    roots = Path(file).parents[depth : depth + 1]
    return not (objects.is_library(name) or any(map(_holds_libraries, roots)))


def users_modules() -> dict[str, types.ModuleType]:
    """The loaded modules that are the user's own Python files, apart from the script."""
    return {name: module for name, module in sys.modules.copy().items() if _is_users(name, module)}


def outline_of(module: types.ModuleType) -> Outline:
    members = vars(module)
    folders = list(members["__path__"]) if "__path__" in members else None
    names = frozenset(name for name in members if not name.startswith("__"))
    return Outline(module.__name__, members["__file__"], folders, names)


_outlines: dict[str, Outline] = {}


class _Copy(types.ModuleType):
    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *_outlines[self.__name__].attributes})

    def __getattr__(self, name: str) -> Any:
        if name not in _outlines[self.__name__].attributes:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        raise LeftBehind(
            f"{self.__name__}.{name} did not reach the clean process that took a failed fork's "
            "place. It cannot be pickled, or only a data file or a module that the trainer has "
            "not imported names it. Create it in worker_init_fn, import that module in the "
            'script, or pass multiprocessing_context="spawn".'
        )


def create(outlines: list[Outline]) -> None:
    """Put an empty copy of each module in `sys.modules`."""
    for outline in outlines:
        spec = importlib.util.spec_from_file_location(
            outline.name, outline.file, submodule_search_locations=outline.folders
        )
        assert spec is not None
        module = sys.modules[outline.name] = importlib.util.module_from_spec(spec)
        _outlines[outline.name], module.__class__ = outline, _Copy
    for outline in outlines:
        parent, _, name = outline.name.rpartition(".")
        if parent and parent not in _outlines and importlib.util.find_spec(parent.split(".")[0]):
            setattr(importlib.import_module(parent), name, sys.modules[outline.name])


def module_named(name: str) -> types.ModuleType:
    return sys.modules[name]


def globals_of(name: str) -> dict[str, Any]:
    return vars(sys.modules[name])


_CLASS_HOOKS = ("__init_subclass__",)
_METACLASS_HOOKS = ("__prepare__", "__new__", "__init__", "__setattr__")
_withheld: list[tuple[type, str, Any]] = []


def fill_without_hooks(fill: Callable[[type, Any], Any], kind: type, state: Any) -> None:
    """Set a rebuilt class's attributes, but for those that would run as another is rebuilt.

    They have run in the trainer, and would enter a class into a registry twice.
    """
    attributes, _ = state
    for name in _METACLASS_HOOKS if issubclass(kind, type) else _CLASS_HOOKS:
        if name in attributes:
            _withheld.append((kind, name, attributes.pop(name)))
    fill(kind, state)


def restore_hooks() -> None:
    while _withheld:
        type.__setattr__(*_withheld.pop())
