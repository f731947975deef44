"""The start methods "spawn" and "forkserver": each worker imports the user's code afresh.

What makes a new interpreter slow is importing torch and other libraries. So that part is done
ahead, in clean processes that have never imported the main script or any module of the user's. On
Linux, one clean template forks every worker. Elsewhere, clean spares wait, and each is used once.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import os
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from multiprocessing import reduction, spawn
from typing import Any

import torch

from feedline.fetch.recipe import Recipe
from feedline.system import host
from feedline.transport import as_forked, shipping
from feedline.workers.local import spawned
from feedline.workers.local.child import Child, start_process
from feedline.workers.local.template import Template

_main_module_lock = threading.Lock()


@contextlib.contextmanager
def _main_module_hidden() -> Iterator[None]:
    """`multiprocessing` imports the main module in a new process, unless it has this name."""
    main = sys.modules["__main__"]
    with _main_module_lock:
        spec, main.__spec__ = main.__spec__, ModuleSpec("__main__", None)
        try:
            yield
        finally:
            main.__spec__ = spec


class _Sealed:
    """Arrives as a pickle, since loading it may import the user's code."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(reduction.ForkingPickler.dumps(self._value)),)


def _loads_once(handle: Any) -> bool:
    """Whether torch counts the references to a handle, so that each pickle serves one process."""
    if isinstance(handle, torch.UntypedStorage):
        return bool(torch.multiprocessing.get_sharing_strategy() != "file_descriptor")
    return isinstance(handle, torch.Tensor)


def _stop(children: list[Any]) -> None:
    while children:
        children.pop().close()


class CleanProcesses:
    """A template or some spares. They end when no loader refers to this object any more."""

    def __init__(self, context: Any, handles: list[Any]) -> None:
        self._context, self._handles, self._environment = context, handles, dict(os.environ)
        self.forks = host.CAN_FORK_SAFELY and not any(map(_loads_once, handles))
        self._libraries: list[str] = []
        self._idle: list[Any] = []  # One `Template`, or a `Child` for each spare.
        self._lock = threading.Lock()
        multiprocessing.util.Finalize(self, _stop, (self._idle,), exitpriority=5)

    def _start(self, queue: socket.socket | None = None) -> Child:
        arguments = (self._environment, self._libraries, _Sealed(self._handles), self.forks)
        main = functools.partial(spawned.wait_for_use, *arguments)
        with _main_module_hidden():
            return Child(functools.partial(start_process, self._context, main), queue)

    def start_worker(self, queue: socket.socket | None) -> Child:
        if queue is not None and not self.forks:  # The spares have started without it.
            return self._start(queue)
        with self._lock:
            while self._idle and self._idle[0].gone:
                self._idle.pop(0).close()
            if not self._idle:
                self._idle.append(Template(self._start()) if self.forks else self._start())
            child: Child = self._idle[0].start_worker(queue) if self.forks else self._idle.pop(0)
            return child

    def prepare(self, count: int, libraries: list[str]) -> None:
        """Get ready to start `count` workers that will import these libraries."""
        with self._lock:
            known = set(self._libraries)
            new = [name for name in libraries if name not in known]
            self._libraries = self._libraries + new
            if self.forks and self._idle and new:
                self._idle[0].preload(new)
            elif not self.forks and len(self._idle) < count:
                self._idle.append(self._start())


_shared: weakref.WeakValueDictionary[Any, CleanProcesses] = weakref.WeakValueDictionary()


def _clean_processes(context: Any, handles: list[Any]) -> CleanProcesses:
    """Loaders share them. Libraries read the environment on import, so another needs new ones."""
    key = (os.getpid(), context, frozenset(os.environ.items()), tuple(map(id, handles)))
    return _shared.get(key) or _shared.setdefault(key, CleanProcesses(context, handles))


class Spawner:
    """Starts one pool's workers from clean processes, and holds the recipe for them to load.

    With `replaces_forks` they do not import the main script, and get what forks would have had.
    """

    successor = None

    def __init__(
        self, context: Any, recipe: Recipe, more_pools: bool, replaces_forks: bool = False
    ) -> None:
        with _main_module_lock:
            preparation = spawn.get_preparation_data("DataLoader worker")
        del preparation["authkey"]  # It may be pickled only as a process starts, and was then.
        if replaces_forks:
            preparation = {k: v for k, v in preparation.items() if not k.startswith("init_main")}
        self._segment, shipment, handles = (as_forked if replaces_forks else shipping).store(recipe)
        self.source = spawned.RecipeSource(preparation, shipment)
        self.clean = _clean_processes(context, handles)
        self.shares_queue = self.clean.forks  # A spare has started before its pool.
        self._started, self._more_pools = 0, more_pools

    def start_worker(self, queue: socket.socket | None) -> Child:
        self._started += 1
        return self.clean.start_worker(queue)

    def prepare_next(self, libraries: list[str]) -> None:
        """Call when a worker is ready, with the libraries that it has imported."""
        if self._more_pools:
            self.clean.prepare(self._started, libraries)

    def dismiss(self) -> None:
        """The clean processes stay for the next pool."""

    def close(self) -> None:
        self._segment.close()
        del self.clean
