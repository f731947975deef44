"""The user's loader as a set of arguments, from which the doctor builds variants of it."""

from __future__ import annotations

import copy
import multiprocessing
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch.utils.data
from torch.utils.data import Dataset, IterableDataset

from feedline.doctor.errors import DiagnosisError
from feedline.integrations.drivers import options_of
from feedline.loader import DataLoader
from feedline.options import Options
from feedline.plan import samplers
from feedline.randomness.generators import (
    Generators,
    draw_seed,
    find_generators,
    global_handles,
    handles_of,
)
from feedline.system import torch_private

_DEFAULT_BATCH_SIZE = 32
_DEFAULT_PREFETCH = 2
_NOT_DATASETS = (str, bytes, dict, type)
_COPIED_ARGUMENTS = ("collate_fn", "worker_init_fn", "pin_memory", "generator", "in_order")


@dataclass(frozen=True)
class Setting:
    """What the doctor varies: whose loader, "torch" or "feedline", and its `num_workers`."""

    library: str
    workers: int | Literal["auto"]

    def __str__(self) -> str:
        return f"{self.library}, num_workers={self.workers}"


class _TorchLoader(torch.utils.data.DataLoader[Any]):
    """torch's own, even under `feedline.install()`."""

    _get_iterator = torch_private.stock_iterator


@dataclass(frozen=True)
class LoaderSpec:
    """The dataset and the arguments of the loader under examination."""

    dataset: Any
    #: The user's own.
    setting: Setting
    #: torch's arguments that choose the batches: a sampler, a batch size and so on.
    batching: dict[str, Any]
    #: Its other arguments that mean the same with any number of workers.
    common: dict[str, Any]
    options: Options
    #: These three count only with workers. `prefetch_factor` is for each, in every mode.
    context: Any
    prefetch_factor: int | None = None
    persistent: bool = False

    @classmethod
    def of(cls, loader: Any, batch_size: int | None = None) -> LoaderSpec:
        """From a loader or a dataset. It calls none of the dataset's methods."""
        batching: dict[str, Any]
        if not isinstance(loader, torch.utils.data.DataLoader):
            if not is_dataset(loader):
                raise DiagnosisError(f"expected a loader or a dataset, not {type(loader).__name__}")
            shuffle = not isinstance(loader, IterableDataset)
            batching = {"batch_size": batch_size or _DEFAULT_BATCH_SIZE, "shuffle": shuffle}
            return cls(loader, Setting("feedline", 0), batching, {}, Options(), _default_context())
        if batch_size is not None:
            raise DiagnosisError("a batch size is for a bare dataset; this loader has its own")
        options = options_of(loader)
        workers: Any = "auto" if options and options.auto else int(loader.num_workers)
        if loader.batch_size is None and loader.batch_sampler is not None:
            batching = {"batch_sampler": loader.batch_sampler}
        else:
            batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            if not isinstance(loader.dataset, IterableDataset):
                batching["sampler"] = loader.sampler
        return cls(
            loader.dataset,
            Setting("feedline" if options else "torch", workers),
            batching,
            {name: getattr(loader, name) for name in _COPIED_ARGUMENTS},
            options or Options(),
            loader.multiprocessing_context or _default_context(),
            loader.prefetch_factor,
            loader.persistent_workers,
        )

    @property
    def seeded(self) -> bool:
        """Whether the user's loader is in seeded mode, which our variants of it keep."""
        return self.options.ask_for_seeded_mode

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def batched(self) -> bool:
        return self.batching.get("batch_size", 1) is not None

    @property
    def batches_per_worker(self) -> int:
        return self.prefetch_factor or _DEFAULT_PREFETCH

    def build(self, setting: Setting, **changes: Any) -> Any:
        """A new loader with this setting. `changes` replace other arguments."""
        arguments = self.batching | self.common
        arguments["num_workers"] = setting.workers
        if setting.workers:
            arguments["multiprocessing_context"] = self.context
            arguments["persistent_workers"] = self.persistent
            # torch fills its default in. Passing that on would keep "auto" from choosing.
            if self.seeded or self.prefetch_factor != _DEFAULT_PREFETCH:
                arguments["prefetch_factor"] = self.prefetch_factor
        if setting.library == "torch":
            return _TorchLoader(self.dataset, **arguments | changes)
        # Sharding would wait for the other ranks, and a cluster is not this machine.
        options: dict[str, Any] = vars(self.options) | {"shard": False, "cluster": None}
        del options["auto"]
        if self.seeded and self.options.seed is None:
            options["seed"] = draw_seed()
        return DataLoader(self.dataset, **options | arguments | changes)

    def for_child(self) -> LoaderSpec:
        """Without what a forked process cannot use: CUDA, and its parent's fork server."""
        context = self.context
        if context.get_start_method() == "forkserver":
            context = multiprocessing.get_context("spawn")
        common, options = self.common | {"pin_memory": False}, replace(self.options, device=None)
        return replace(self, common=common, options=options, context=context)

    def _samplers(self) -> list[Any]:
        return samplers.chain(self.batching.get("sampler", self.batching.get("batch_sampler")))

    def reshuffle(self, number: int) -> None:
        """In a child: ask for other samples than earlier trials left in the page cache."""
        own = [getattr(sampler, "generator", None) for sampler in self._samplers()]
        Generators(global_handles() + handles_of(find_generators(own))).seed(number + 1)
        for sampler in self._samplers():
            if callable(getattr(sampler, "set_epoch", None)):
                sampler.set_epoch(number)

    def detached(self, keys: list[list[Any]]) -> LoaderSpec:
        """With a sampler and a generator that can advance without changing the user's.

        `keys`, some batches that the sampler gave, stand in for one that cannot be copied.
        """
        held = [
            x for sampler in self._samplers() for x in getattr(sampler, "__dict__", {}).values()
        ]
        shared = {id(x): x for x in (self.dataset, *(x for x in held if isinstance(x, Dataset)))}
        try:
            batching = copy.deepcopy(self.batching, shared)
        except Exception:
            unbatched = {"batch_size": None, "sampler": [batch[0] for batch in keys]}
            batching = {"batch_sampler": keys} if self.batched else unbatched
        common = self.common | {"generator": torch.Generator()}
        return replace(self, batching=batching, common=common)


def is_dataset(value: object) -> bool:
    indexable = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return (indexable or isinstance(value, Dataset)) and not isinstance(value, _NOT_DATASETS)


def _default_context() -> Any:
    """Unlike `get_context()`, it leaves the user free to call `set_start_method` later."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context(chosen or multiprocessing.get_all_start_methods()[0])
