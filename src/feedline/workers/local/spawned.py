"""What a clean process does to become a worker that is like one of torch's spawned ones."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import io
import multiprocessing
import os
import pickle
import sys
from multiprocessing import spawn
from typing import Any, NamedTuple

from feedline.fetch.recipe import Recipe
from feedline.system import torch_private
from feedline.transport import shipping
from feedline.workers.local import libraries, serve
from feedline.workers.local.child import Link
from feedline.workers.local.template import serve_forks


class RecipeSource(NamedTuple):
    """Where a worker gets the user's code and the recipe."""

    #: What `multiprocessing` gives a new process: the main module's name, `sys.path` and so on.
    preparation: dict[str, Any]
    shipment: shipping.Shipment


def wait_for_use(
    environment: dict[str, str], modules: list[str], handles: Any, forks: bool, link: Link
) -> None:
    """A clean process's main function."""
    os.environ.clear()  # A fork server's is as old as that server.
    os.environ.update(environment)
    libraries.preload(modules)
    main = functools.partial(_main, handles, forks)
    if forks:
        serve_forks(main, link)
    else:
        main(link)
    os._exit(0)


def _main(handles: bytes, forked: bool, link: Link) -> None:
    gc.freeze()
    libraries.reseed()
    try:
        serve.serve(link, functools.partial(_load_recipe, handles), forked)
    finally:
        _finalise()


def _load_recipe(handles: bytes, source: RecipeSource) -> Recipe:
    process: Any = multiprocessing.current_process()
    # While this is set, a script that lacks its `__main__` guard gets the usual error.
    process._inheriting = True
    spawn.prepare(source.preparation)
    process._inheriting = False
    recipe: Recipe = shipping.load(source.shipment, pickle.loads(handles))
    return recipe


def _finalise() -> None:
    """The parts of an interpreter's exit that the user's code relies on, without the slow rest."""
    atexit._run_exitfuncs()
    torch_private.clear_worker_info()  # It holds the dataset.
    # This sees only what was made after `gc.freeze()`. The newest first: a wrapper before its file.
    files = [item for item in gc.get_objects() if issubclass(type(item), io.IOBase)]
    for file in reversed(files):
        with contextlib.suppress(Exception):
            file.close()
    gc.collect()
    with contextlib.suppress(AttributeError, ValueError):  # There is none, or it is closed.
        sys.stdout.flush()
