"""The trainer's handles on Ray actors, and the spare actors that wait for the next pool."""

from __future__ import annotations

import functools
import os
import time
import weakref
from typing import Any

from feedline.workers.ray.worker import FeedlineWorker

try:
    import ray
except ImportError as error:
    raise ImportError('cluster="ray" needs Ray: install Feedline with its "ray" extra') from error


def current_job() -> tuple[int, str, str] | None:
    """Ask before any other call to Ray, which would start a cluster of its own if there is none."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return os.getpid(), context.get_node_id(), context.get_job_id()


def free_cores() -> int:
    return int(ray.available_resources().get("CPU", 0))


@functools.cache
def _actor_class() -> Any:
    return ray.remote(FeedlineWorker)


def _kill(handle: Any, job: object) -> None:
    if job == current_job():
        ray.kill(handle)


class Actor:
    """A worker process on the cluster, which ends when this object is dropped."""

    def __init__(self, cores: int, has_core: bool = False) -> None:
        # Naming a strategy also keeps it out of the trainer's placement group, which is full.
        options = {"num_cpus": cores, "scheduling_strategy": "SPREAD"}
        self.handle = _actor_class().options(**options).remote()
        self.cores, self.job, self.asked_at = cores, current_job(), time.monotonic()
        #: Ready once Ray has found it a place and it has started.
        self.identity = self.handle.identify.remote()
        #: The answer to that call, once it has been read.
        self.name = ""
        #: Whether it has started, or takes the place of one that had.
        self.has_core = has_core
        self._kill = weakref.finalize(self, _kill, self.handle, self.job)
        self._kill.atexit = False

    def stop(self, gently: bool) -> None:
        """A gentle end waits for earlier calls, and flushes the files that the dataset wrote."""
        if gently:
            self._kill.detach()
            self.handle.__ray_terminate__.remote()
        else:
            self._kill()


#: Each loader's unused actors. They hold cores, so any loader of this process may take them.
_spares: weakref.WeakValueDictionary[int, set[Actor]] = weakref.WeakValueDictionary()


def add_spare(actor: Actor, spares: set[Actor]) -> None:
    spares.add(actor)
    _spares[id(spares)] = spares


def _usable() -> list[tuple[Actor, set[Actor]]]:
    job = current_job()
    return [(actor, spares) for spares in _spares.values() for actor in spares if actor.job == job]


def spare_cores() -> int:
    return sum(actor.has_core for actor, _ in _usable())


def take_spare() -> Actor | None:
    if not (usable := _usable()):
        return None
    actor, spares = max(usable, key=lambda pair: pair[0].has_core)
    spares.remove(actor)
    actor.asked_at = time.monotonic()
    return actor
