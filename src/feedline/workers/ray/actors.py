"""The trainer's dealings with a Ray cluster: its actors, and the dataset that is sent to them."""

from __future__ import annotations

import functools
import os
import pickle
import time
import weakref
from typing import Any

import numpy as np
import torch

from feedline.fetch.recipe import Recipe
from feedline.transport import buffers, classes, shipping
from feedline.workers.ray.worker import FeedlineWorker, Shipment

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

    def __init__(self, cores: int) -> None:
        # Naming a strategy also keeps it out of the trainer's placement group, which is full.
        options = {"num_cpus": cores, "scheduling_strategy": "SPREAD"}
        self.handle = _actor_class().options(**options).remote()
        self.cores, self.job, self.asked_at = cores, current_job(), time.monotonic()
        #: Ready once Ray has found it a place and it has started.
        self.greeting = self.handle.identify.remote()
        #: The greeting's answer, once that has been read.
        self.name = ""
        self.kill = weakref.finalize(self, _kill, self.handle, self.job)
        self.kill.atexit = False


#: Each loader's idle actors. They hold cores, so any loader of this process may take them.
_idle: weakref.WeakValueDictionary[int, set[Actor]] = weakref.WeakValueDictionary()


def put_aside(actor: Actor, idle: set[Actor]) -> None:
    idle.add(actor)
    _idle[id(idle)] = idle


def _usable() -> list[tuple[Actor, set[Actor]]]:
    job = current_job()
    return [(actor, idle) for idle in _idle.values() for actor in idle if actor.job == job]


def idle_cores() -> int:
    return sum(actor.cores for actor, _ in _usable() if actor.name)


def take_idle() -> Actor | None:
    if not (usable := _usable()):
        return None
    actor, idle = max(usable, key=lambda pair: (bool(pair[0].name), pair[0].cores))
    idle.remove(actor)
    return actor


class _Pickler(shipping.DatasetPickler):
    @staticmethod
    def can_import(definition: Any) -> bool:
        in_script = definition.__module__ in ("__main__", "__mp_main__")
        return not in_script and classes.is_importable(definition)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.UntypedStorage):  # Shared or not, it must be copied.
            return buffers.reduce_storage(value)
        return super().reducer_override(value)


def ship(recipe: Recipe) -> Any:
    """Put the recipe, as it is now, in the object store."""
    pieces, local = shipping.serialise(recipe, _Pickler)
    if local:
        kind = f"{type(local[0]).__module__}.{type(local[0]).__qualname__}"
        what = f"a tensor on {local[0].device}" if isinstance(local[0], torch.Tensor) else kind
        raise pickle.PicklingError(
            f'cluster="ray" cannot send the dataset: it holds {what}, which exists on this machine '
            "alone. Keep tensors on the CPU, and pass changing values through set_epoch."
        )
    has_folder = ray.get_runtime_context().runtime_env.get("working_dir")
    arrays = [np.frombuffer(piece, np.uint8) for piece in pieces]
    return ray.put(Shipment(arrays, None if has_folder else os.getcwd()))
