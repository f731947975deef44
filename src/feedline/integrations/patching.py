"""Changes to other people's modules, made when and if the program imports them."""

from __future__ import annotations

import functools
import multiprocessing
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt


def when_imported(name: str, patch: Callable[[ModuleType], object]) -> None:
    """Patch the module now or as it is imported. One that has changed too much still imports."""

    def attempt(module: ModuleType) -> None:
        try:
            patch(module)
        except (AttributeError, ImportError) as error:
            warnings.warn(
                f"Feedline's adapter does not fit this version of {name.partition('.')[0]} "
                f"({error}), so a loader that it rebuilds or resumes may lose its seed and epoch",
                stacklevel=1,
            )

    wrapt.register_post_import_hook(attempt, name)


def around(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a function or a method by one that takes the original as its first argument."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        return replacement(stock, *arguments, **keywords)

    setattr(owner, name, patched)


def inherited_settings() -> dict[str, Any]:
    """What `multiprocessing` pickles for each process that it spawns. It has no public hook."""
    settings: dict[str, Any] = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    return settings
