"""`feedline.install()`: the engine for loaders that were written against torch."""

from __future__ import annotations

import functools
import multiprocessing
import weakref
from collections.abc import Callable
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset

from feedline import loader as ours
from feedline.engine.engine import Engine
from feedline.engine.iterator import LoaderIterator, epoch_observers
from feedline.integrations import watch_frameworks
from feedline.integrations.patching import inherited_settings
from feedline.options import Config, Options, needs_torch_iterator
from feedline.system import torch_private
from feedline.tuning.monitor import first_guess

Observer = Callable[[DataLoader[Any]], object]

_active: list[Installation] = []
# By id, and outside the loaders, whose attributes frameworks copy and pickle.
_engines: dict[int, Engine] = {}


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
        return install, ("auto" if self.auto else None,)  # In a spawned child.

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


def engine_of(loader: DataLoader[Any]) -> Engine:
    """The engine that drives this loader, or that will under `install()`."""
    loader = vars(loader).get("base_dataloader", loader)  # Accelerate's wrapper.
    if isinstance(loader, ours.DataLoader):
        return loader._engine
    if id(loader) not in _engines:
        _engines[id(loader)] = Engine()
        weakref.finalize(loader, _engines.pop, id(loader))
    return _engines[id(loader)]


def options_of(loader: object) -> Options | None:
    """What the engine will run this loader with, or None if it will not run it."""
    if not isinstance(loader, DataLoader) or needs_torch_iterator(
        loader.dataset, loader.multiprocessing_context
    ):
        return None
    if isinstance(loader, ours.DataLoader):
        return loader._options
    # torchdata's loader is a subclass with an iterator of its own.
    if not _active or type(loader).__module__.startswith("torchdata."):
        return None
    return Options(
        auto=any(installation.auto for installation in _active)
        and not isinstance(loader.dataset, IterableDataset)
        and not multiprocessing.current_process().daemon  # It may not have workers.
    )


def config_of(loader: DataLoader[Any]) -> Config:
    """For a loader that the engine drives."""
    return _config(options_of(loader) or Options(), loader)


def _config(options: Options, loader: DataLoader[Any]) -> Config:
    config = Config.of(loader, options)
    if options.auto and not isinstance(loader, ours.DataLoader):
        return config._replace(workers=first_guess(), prefetch_factor=None)
    return config


def _get_iterator(loader: DataLoader[Any]) -> torch_private.BaseIterator:
    options = options_of(loader)
    if options is None:
        return torch_private.stock_iterator(loader)
    if loader.num_workers and not options.auto:
        loader.check_worker_number_rationality()
    return LoaderIterator(engine_of(loader), loader, functools.partial(_config, options))


_stock_get_iterator = DataLoader._get_iterator


def _update() -> None:
    inherited_settings()["feedline.install"] = tuple(_active)
    DataLoader._get_iterator = _get_iterator if _active else _stock_get_iterator  # type: ignore[method-assign, assignment]
