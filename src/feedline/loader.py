"""The loader: its arguments. The engine does the rest."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, Generic, Literal, TypeVar

import torch.utils.data
from torch.utils.data import Dataset, IterableDataset, Sampler

from feedline.engine.assembly import read_path
from feedline.engine.driver import Driver
from feedline.engine.engine import Engine
from feedline.engine.epochs import Epochs
from feedline.engine.iterator import LoaderIterator, epoch_observers
from feedline.options import AutoWorkers, Config, Options
from feedline.plan import samplers
from feedline.plan.planner import sharded_length
from feedline.plan.progress import Progress
from feedline.stats import Stats
from feedline.system import torch_private
from feedline.tuning.monitor import first_guess

T_co = TypeVar("T_co", covariant=True)
Self = TypeVar("Self", bound="DataLoader[Any]")
V = TypeVar("V")

_OPTION_NAMES = {field.name for field in fields(Options)} - {"auto"}
#: Each is called whenever one of our loaders is built or unpickled.
creation_observers: list[Callable[[], object]] = []


class _Overridable(Generic[V]):
    """A read-only property that gives way to a subclass's attribute of the same name."""

    def __init__(self, getter: Callable[[Any], V]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> V:
        return self if instance is None else self._getter(instance)  # type: ignore[return-value]


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's `DataLoader`, with all of its arguments and the same batches, and these besides.

    Args:
        num_workers: An int as in torch, or "auto" to tune it while loading, in seeded mode.
        seed: Selects seeded mode, where batches are the same for every number of workers.
        threads: Samples that each worker loads at once. Above 1, says that this is safe.
        memory_limit: Bytes, or a size like "2GB", for batches in flight.
        device: Where batches arrive.
        keep_on_cpu: Keys or positions of the fields that `device` leaves where they are.
        on_error: "skip" replaces a sample that raises by another.
        shard: True gives each rank its share of one order; "exact" neither pads nor drops.
        cluster: "ray" runs the workers on the Ray cluster that this process has joined.
        keep_repeats: Lets workers repeat each other's random draws or stream, as torch's do.
    """

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[Any] | Iterable[Any] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        threads: int = 1,
        memory_limit: int | str | None = None,
        device: Any = None,
        keep_on_cpu: Collection[str | int] = (),
        on_error: Literal["raise", "skip"] = "raise",
        shard: bool | Literal["exact"] = False,
        cluster: Literal["ray"] | None = None,
        keep_repeats: bool = False,
    ) -> None:
        given: dict[str, Any] = {
            "seed": seed,
            "threads": threads,
            "memory_limit": memory_limit,
            "device": device,
            "keep_on_cpu": keep_on_cpu,
            "on_error": on_error,
            "shard": shard,
            "cluster": cluster,
            "keep_repeats": keep_repeats,
        }
        self._options = Options(**given)
        # Lightning rebuilds a loader from plain attributes. A subclass may have its own already.
        vars(self).update(given | vars(self))
        self.dataset = dataset
        self.num_workers = num_workers  # type: ignore[assignment]
        options = self._options
        chain = samplers.chain(sampler if batch_sampler is None else batch_sampler)
        inherited = [link.progress for link in chain if isinstance(link, samplers.LoaderSampler)]
        progress = inherited[0] if inherited and options.ask_for_seeded_mode else Progress()
        is_seeded = options.ask_for_seeded_mode and not torch_private.LACKING
        if is_seeded and sampler is batch_sampler is None and not _is_stream(dataset):
            sampler = samplers.loader_sampler(dataset, bool(shuffle), generator, progress)
            shuffle = None
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            self.num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self._engine = Engine(progress)
        if is_seeded:
            self.prefetch_factor = prefetch_factor  # None, not torch's 2, leaves it to us.
        if options.seed is not None:
            progress.seeds.adopt(options.seed)
        self._engine.check(_config_of(self))
        _announce_creation()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "num_workers":
            if isinstance(value, str):
                if value != "auto":
                    raise ValueError(f'num_workers must be an int or "auto", not {value!r}')
                # More workers could repeat a stream's samples.
                value = AutoWorkers(1 if _is_stream(self.dataset) else first_guess())
            if "_options" in vars(self):
                self._options = replace(self._options, auto=isinstance(value, AutoWorkers))
        # A subclass written for torch's loader means something of its own by these names.
        elif type(self) is DataLoader:
            if name == "epoch":
                return self.set_epoch(value)
            if name in _OPTION_NAMES:
                self._options = replace(self._options, **{name: value})
        return super().__setattr__(name, value)

    def __iter__(self) -> Any:
        iterator = super().__iter__()
        is_kept = type(iterator) is LoaderIterator and self.persistent_workers
        return iterator.for_the_loop() if is_kept else iterator  # type: ignore[attr-defined]

    def _get_iterator(self) -> torch_private.BaseIterator:
        # Here and not in `__iter__`, since PyG's loaders wrap this method.
        config = _config_of(self)
        if config.needs_torch_iterator:
            self._engine.check(config)
            return super()._get_iterator()
        if self.num_workers:
            self.check_worker_number_rationality()
        return LoaderIterator(self._engine, self, _config_of)

    def __repr__(self) -> str:
        if "_engine" not in vars(self):  # A subclass may print itself before it is built.
            return super().__repr__()
        config = _config_of(self)
        workers = '"auto"' if config.options.auto else config.workers
        return (
            f"<{type(self).__name__} of {type(self.dataset).__name__}, "
            f"batch_size={self.batch_size}, num_workers={workers}, {read_path(config)}>"
        )

    def __len__(self) -> int:
        return sharded_length(_config_of(self)) if self._options.shard else super().__len__()

    @_Overridable
    def epoch(self) -> int:
        """The epoch that the next `iter()` runs."""
        return self._engine.epoch

    def set_epoch(self, epoch: int) -> None:
        self._engine.set_epoch(epoch)

    def epochs(self, stop: int) -> Epochs:
        """Yield `(epoch, batches)` from `self.epoch` up to `stop`.

        Loading starts with this call and runs on across the ends of epochs, so workers see the
        dataset as it is now, apart from `set_epoch`.
        """
        if (config := _config_of(self)).needs_torch_iterator:
            raise ValueError("epochs() is not available for a loader on torch's own iterator")

        def tell_observers() -> None:
            for observer in epoch_observers:
                observer(self)

        return Epochs(self._engine, config, operator.index(stop), tell_observers)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last delivered batch, as plain values."""
        return self._engine.state_dict(_config_of(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` or `epochs()` go on from a saved place."""
        self._engine.load_state_dict(_config_of(self), state)

    @_Overridable
    def stats(self) -> Stats:
        return self._engine.stats

    def close(self) -> None:
        """Stop all workers and free all memory. The loader can still be used afterwards."""
        torch_private.forget_persistent_iterator(self)
        self._engine.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _announce_creation()


def own_driver(loader: DataLoader[Any]) -> Driver:
    return Driver(loader._engine, lambda: _config_of(loader))


def share_engine(driver: Driver, rebuilt: DataLoader[Any]) -> None:
    """Give a framework's copy of a loader the seed, epoch, tuning and stats of the original."""
    rebuilt._engine = driver.engine


def convert(rebuilt: Any, kind: type[DataLoader[Any]], driver: Driver) -> None:
    """Make torch's loader one of ours, with the options and engine of the loader that it copies."""
    config = driver.read()
    options = config.options
    rebuilt.__class__ = kind
    vars(rebuilt).update({name: getattr(options, name) for name in _OPTION_NAMES}, _options=options)
    rebuilt.num_workers = AutoWorkers(config.workers) if options.auto else config.workers
    rebuilt.prefetch_factor = config.prefetch_factor
    share_engine(driver, rebuilt)


def _announce_creation() -> None:
    for observer in creation_observers:
        observer()


def _config_of(loader: DataLoader[Any]) -> Config:
    return Config.of(loader, loader._options)


def _is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset)
