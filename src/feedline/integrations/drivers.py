"""Finds the engine behind a loader: one of ours, or one of torch's under `install()`."""

from __future__ import annotations

import functools
import multiprocessing
import weakref
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from feedline import loader as ours
from feedline.engine.driver import Driver
from feedline.engine.engine import Engine
from feedline.engine.iterator import LoaderIterator
from feedline.options import Config, Options, needs_torch_iterator
from feedline.system import torch_private
from feedline.tuning.monitor import first_guess

#: What `install()` runs torch's loaders with, or None while it is not in force.
_installed: Options | None = None
#: The engines of torch's loaders, by id. Not in the loaders, which frameworks copy and pickle.
_engines: dict[int, Engine] = {}


def drive_torch_loaders(is_on: bool, auto: bool) -> None:
    global _installed
    if torch_private.LACKING:
        torch_private.warn_of_lacking_names()
        return
    _installed = Options(auto=auto) if is_on else None
    DataLoader._get_iterator = _get_iterator if is_on else torch_private.stock_iterator  # type: ignore[method-assign, assignment]


def options_of(loader: object) -> Options | None:
    """What the engine will run this loader with, or None if it will not run it."""
    if not isinstance(loader, DataLoader) or needs_torch_iterator(
        loader.dataset, loader.multiprocessing_context
    ):
        return None
    if isinstance(loader, ours.DataLoader):
        return ours.own_driver(loader).read().options
    # torchdata's loader is a subclass with an iterator of its own.
    if _installed is None or type(loader).__module__.startswith("torchdata."):
        return None
    # A stream's batches depend on its workers, and a daemon process may not have any.
    is_fixed = (
        isinstance(loader.dataset, IterableDataset) or multiprocessing.current_process().daemon
    )
    return Options() if is_fixed else _installed


def is_adapted(loader: object) -> bool:
    """Whether adapters act on it: one of ours, or one of torch's that `install("auto")` seeds.

    Any other loader must behave in a framework as it would without us.
    """
    if isinstance(loader, ours.DataLoader):
        return options_of(loader) is not None
    options = _installed and options_of(loader)
    return options is not None and options.auto


def driver_of(loader: Any) -> Driver:
    """For a loader that the engine runs, or has run."""
    loader = vars(loader).get("base_dataloader", loader)  # Accelerate's wrapper poses as this.
    if isinstance(loader, ours.DataLoader):
        return ours.own_driver(loader)
    if id(loader) not in _engines:
        _engines[id(loader)] = Engine()
        weakref.finalize(loader, _engines.pop, id(loader))
    return Driver(_engines[id(loader)], lambda: _config(options_of(loader) or Options(), loader))


def _config(options: Options, loader: DataLoader[Any]) -> Config:
    config = Config.of(loader, options)
    return config._replace(workers=first_guess(), prefetch_factor=None) if options.auto else config


def _get_iterator(loader: DataLoader[Any]) -> torch_private.BaseIterator:
    options = options_of(loader)
    if options is None:
        return torch_private.stock_iterator(loader)
    if loader.num_workers and not options.auto:
        loader.check_worker_number_rationality()
    return LoaderIterator(driver_of(loader).engine, loader, functools.partial(_config, options))
