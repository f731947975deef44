"""The loader under examination, as a recipe from which variants of it are built."""

from __future__ import annotations

import copy
import dataclasses
import multiprocessing
from dataclasses import dataclass
from typing import Any, Literal

import torch.utils.data
from torch.utils.data import Dataset, IterableDataset

from feedline.doctor.errors import DiagnosisError
from feedline.engine.engine import needs_torch_iterator
from feedline.integrations.install import options_of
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

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Setting:
    """What an experiment varies."""

    #: "torch" or "feedline".
    library: str
    workers: int | Literal["auto"]

    def __str__(self) -> str:
        return f"{self.library}, num_workers={self.workers}"


class _StockLoader(torch.utils.data.DataLoader[Any]):
    """torch's own, even under `feedline.install()`."""

    _get_iterator = torch_private.stock_iterator


@dataclass(frozen=True)
class Subject:
    dataset: Any
    setting: Setting
    #: torch's arguments that choose the batches: a sampler, a batch size and so on.
    batching: dict[str, Any]
    #: Those that mean the same with any number of workers, and those that need some.
    common: dict[str, Any]
    for_workers: dict[str, Any]
    options: Options
    #: Whether our engine can run it at all.
    ours_too: bool = True

    @classmethod
    def of(cls, loader: Any, batch_size: int | None = None) -> Subject:
        """From a loader or a dataset. It calls none of the dataset's methods."""
        if not isinstance(loader, torch.utils.data.DataLoader):
            if not is_dataset(loader):
                raise DiagnosisError(f"expected a loader or a dataset, not {type(loader).__name__}")
            shuffle = not isinstance(loader, IterableDataset)
            batching: dict[str, Any] = {"shuffle": shuffle}
            batching["batch_size"] = batch_size or DEFAULT_BATCH_SIZE
            context = {"multiprocessing_context": _default_context()}
            return cls(loader, Setting("feedline", 0), batching, {}, context, Options())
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
        common = ("collate_fn", "worker_init_fn", "pin_memory", "generator", "in_order")
        for_workers = {
            "prefetch_factor": loader.prefetch_factor,
            "persistent_workers": loader.persistent_workers,
            "multiprocessing_context": loader.multiprocessing_context or _default_context(),
        }
        return cls(
            loader.dataset,
            Setting("feedline" if options else "torch", workers),
            batching,
            {name: getattr(loader, name) for name in common},
            for_workers,
            options or Options(),
            not needs_torch_iterator(loader),
        )

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def batched(self) -> bool:
        return self.batching.get("batch_size", 1) is not None

    @property
    def persistent(self) -> bool:
        return bool(self.for_workers.get("persistent_workers"))

    @property
    def prefetch(self) -> int:
        return self.for_workers.get("prefetch_factor") or 2

    def loader(self, setting: Setting, **changes: Any) -> Any:
        arguments = self.batching | self.common | (self.for_workers if setting.workers else {})
        arguments |= {"num_workers": setting.workers} | changes
        if setting.library == "torch":
            return _StockLoader(self.dataset, **arguments)
        # Sharding would wait for the other ranks, and a cluster is not this machine.
        options: dict[str, Any] = vars(self.options) | {"shard": False, "cluster": None}
        del options["auto"]
        if self.options.seeded and self.options.seed is None:
            options["seed"] = draw_seed()
        if setting.workers == "auto" != self.setting.workers:
            arguments["prefetch_factor"] = None
        return DataLoader(self.dataset, **options | arguments)

    def with_batch_size(self, batch_size: int) -> Subject:
        return dataclasses.replace(self, batching=self.batching | {"batch_size": batch_size})

    def for_lab(self) -> Subject:
        """A forked process can use neither CUDA nor its parent's fork server."""
        context = self.for_workers["multiprocessing_context"]
        if isinstance(context, multiprocessing.context.ForkServerContext):
            context = multiprocessing.get_context("spawn")
        return dataclasses.replace(
            self,
            common=self.common | {"pin_memory": False},
            for_workers=self.for_workers | {"multiprocessing_context": context},
            options=dataclasses.replace(self.options, device=None),
        )

    def reshuffle(self, number: int) -> None:
        """In a lab: ask for other samples than the last one did, which are in the page cache."""
        sampler = self.batching.get("sampler", self.batching.get("batch_sampler"))
        links = samplers.chain(sampler)
        own = [getattr(link, "generator", None) for link in links]
        Generators(global_handles() + handles_of(find_generators(own))).seed(number + 1)
        for link in links:
            if callable(getattr(link, "set_epoch", None)):
                link.set_epoch(number)

    def detached(self, keys: list[list[Any]]) -> Subject:
        """With a sampler and a generator that can advance without the user's noticing.

        `keys`, some batches that the sampler gave, stand in for one that cannot be copied.
        """
        links = samplers.chain(self.batching.get("sampler", self.batching.get("batch_sampler")))
        held = [value for link in links for value in getattr(link, "__dict__", {}).values()]
        shared = {id(x): x for x in (self.dataset, *(x for x in held if isinstance(x, Dataset)))}
        common = self.common | {"generator": torch.Generator()}
        try:
            batching = copy.deepcopy(self.batching, shared)
        except Exception:
            unbatched = {"batch_size": None, "sampler": [batch[0] for batch in keys]}
            batching = {"batch_sampler": keys} if self.batched else unbatched
        return dataclasses.replace(self, batching=batching, common=common)


def is_dataset(value: object) -> bool:
    if isinstance(value, (str, bytes, dict, type)):
        return False
    return isinstance(value, Dataset) or (
        hasattr(value, "__getitem__") and hasattr(value, "__len__")
    )


def _default_context() -> Any:
    """Unlike `get_context()`, it leaves the user free to call `set_start_method` later."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context(chosen or multiprocessing.get_all_start_methods()[0])
