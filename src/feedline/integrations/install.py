"""`feedline.install()`: the engine for loaders that were written against torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from torch.utils.data import DataLoader

from feedline.engine.iterator import epoch_observers
from feedline.integrations import drivers
from feedline.integrations.frameworks import watch_frameworks
from feedline.integrations.patching import inherited_settings

Observer = Callable[[DataLoader[Any]], object]

_active: list[Installation] = []


class Installation:
    """In force until `undo()`, or until the end of its `with` block. Installations may nest."""

    def __init__(self, auto: bool, on_iterate: Observer | None) -> None:
        self.auto, self.on_iterate = auto, on_iterate

    def undo(self) -> None:
        """Epochs under way, and persistent workers, stay on the engine until they end."""
        if self in _active:
            _active.remove(self)
            if self.on_iterate is not None:
                epoch_observers.remove(self.on_iterate)
            _update()

    def __reduce__(self) -> Any:
        return install, ("auto" if self.auto else None,)  # A spawned process installs anew.

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def install(
    num_workers: Literal["auto"] | None = None, *, on_iterate: Observer | None = None
) -> Installation:
    """Give every torch `DataLoader` the engine, subclasses included.

    It holds in this process and in those that `multiprocessing` starts from it.

    Args:
        num_workers: By default each loader keeps its own number and gives torch's batches. "auto"
            tunes it for the loaders of map datasets, which puts them in seeded mode.
        on_iterate: Called with each loader, ours too, that has begun an epoch on the engine.
    """
    if num_workers not in (None, "auto"):
        raise ValueError(f'install() takes num_workers="auto" or None, not {num_workers!r}')
    watch_frameworks()
    installation = Installation(num_workers == "auto", on_iterate)
    _active.append(installation)
    if on_iterate is not None:
        epoch_observers.append(on_iterate)
    _update()
    return installation


def _update() -> None:
    inherited_settings()["feedline.install"] = tuple(_active)
    drivers.drive_torch_loaders(bool(_active), auto=any(one.auto for one in _active))
