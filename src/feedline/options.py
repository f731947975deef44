"""A loader's arguments: those that ours adds to torch's, and all as the engine sees them."""

from __future__ import annotations

import multiprocessing.context
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from feedline.reporting.sizes import parse_bytes
from feedline.system import torch_private


class AutoWorkers(int):
    """`num_workers="auto"` as an attribute: an int, because frameworks compare and copy it."""


@dataclass(frozen=True)
class Options:
    """The arguments that our loader adds to torch's."""

    auto: bool = False
    seed: int | None = None
    threads: int = 1
    memory_limit: int | str | None = None
    device: Any = None
    keep_on_cpu: Collection[str | int] = ()
    on_error: Literal["raise", "skip"] = "raise"
    shard: bool | Literal["exact"] = False
    cluster: Literal["ray"] | None = None
    keep_repeats: bool = False

    def __post_init__(self) -> None:
        if self.seed is not None:
            if isinstance(self.seed, bool) or not hasattr(self.seed, "__index__"):
                raise TypeError(f"seed must be an int or None, not {self.seed!r}")
            object.__setattr__(self, "seed", operator.index(self.seed))
        if type(self.threads) is not int or self.threads < 1:
            raise ValueError(f"threads must be a positive int, not {self.threads!r}")
        if self.memory_limit is not None:
            parse_bytes(self.memory_limit, "memory_limit")
        choices: dict[str, tuple[object, ...]] = {
            "on_error": ("raise", "skip"),
            "shard": (False, True, "exact"),
            "cluster": (None, "ray"),
            "keep_repeats": (False, True),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}")

    @property
    def ask_for_seeded_mode(self) -> bool:
        """For building a loader and checking a state. The engine asks its `Mode` instead, since a
        loaded state that has a seed selects seeded mode too.
        """
        return self.auto or self.seed is not None or bool(self.shard or self.cluster)

    def check_torch_iterator(self) -> None:
        """Refuse what torch's own iterator cannot do."""
        if not torch_private.LACKING:
            if self != Options():
                raise ValueError(
                    "DataPipes and custom multiprocessing contexts run on torch's own iterator, "
                    "which has none of Feedline's options"
                )
        elif replace(self, auto=False, threads=1, memory_limit=None) != Options():
            raise RuntimeError(
                f"torch {torch.__version__} lacks {torch_private.LACKING[0]}, and its own iterator "
                "has no seed=, shard=, device=, on_error= or cluster=. Upgrade Feedline, or use a "
                "torch that its docs name."
            )
        torch_private.warn_of_lacking_names()

    def check_stream(self) -> None:
        """Refuse what only a map dataset can do."""
        for used, reason in (
            (self.threads > 1, "threads= needs a map dataset: a stream yields one at a time"),
            (
                self.on_error == "skip",
                'on_error="skip" needs a map dataset: an error ends a stream',
            ),
            (self.shard, "shard= needs a map dataset: a stream must pick its rank's share itself"),
            (self.cluster, "cluster= needs a map dataset: a stream cannot be rescheduled"),
        ):
            if used:
                raise ValueError(reason)


def needs_torch_iterator(dataset: Any, context: Any) -> bool:
    """For DataPipes, contexts whose processes may be something else, and too new a torch."""
    if torch_private.LACKING:
        return True
    is_standard = context is None or type(context).__module__ == multiprocessing.context.__name__
    return isinstance(dataset, (IterDataPipe, MapDataPipe)) or not is_standard


class Config(NamedTuple):
    """A loader's arguments at one moment. The engine gets this, and never the loader.

    Frameworks assign to a loader's attributes after building it, so each `iter()` reads them anew.
    """

    dataset: Any
    #: The batch sampler, or the sampler if the loader does not batch.
    sampler: Any
    batched: bool
    batch_size: int | None
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    generator: torch.Generator | None
    workers: int
    prefetch_factor: int | None
    in_order: bool
    persistent: bool
    timeout_s: float
    context: Any
    pin_memory: bool
    pin_memory_device: str
    #: What a stream said when `len(loader)` was last called.
    reported_length: int | None
    options: Options

    @classmethod
    def of(cls, loader: DataLoader[Any], options: Options) -> Config:
        return cls(
            loader.dataset,
            torch_private.index_sampler(loader),
            loader.batch_sampler is not None,
            loader.batch_size,
            loader.drop_last,
            loader.collate_fn,
            loader.worker_init_fn,
            loader.generator,
            int(loader.num_workers),
            loader.prefetch_factor,
            loader.in_order,
            loader.persistent_workers,
            loader.timeout,
            loader.multiprocessing_context,
            loader.pin_memory,
            loader.pin_memory_device,
            torch_private.reported_stream_length(loader),
            options,
        )

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def needs_torch_iterator(self) -> bool:
        return needs_torch_iterator(self.dataset, self.context)

    @property
    def _has_stock_batch_sampler(self) -> bool:
        return self.batched and type(self.sampler) is BatchSampler

    @property
    def key_sampler(self) -> Any:
        """The sampler that the engine reads: that inside torch's `BatchSampler`, or `sampler`."""
        return self.sampler.sampler if self._has_stock_batch_sampler else self.sampler

    @property
    def grouping(self) -> tuple[int | None, bool]:
        """The batch size and `drop_last` to apply to `key_sampler`, if it yields single keys."""
        is_stock = self._has_stock_batch_sampler
        return (self.sampler.batch_size, self.sampler.drop_last) if is_stock else (None, False)

    @property
    def iterable(self) -> Any:
        """What an epoch iterates over: a stream, or `key_sampler`."""
        return self.dataset if self.is_stream else self.key_sampler
