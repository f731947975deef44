"""The adapter for Accelerate, and so for transformers' `Trainer`.

`prepare_data_loader` and `skip_first_batches` build a torch loader from a few attributes of the one
that they were given, and most often a wrapper around it. We turn that loader into one of ours.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from feedline.engine.driver import Driver
from feedline.integrations.drivers import driver_of, is_adapted
from feedline.integrations.patching import Call, Patch, require
from feedline.loader import DataLoader, convert
from feedline.system import ranks

_GENERATOR = "accelerate_generator"


def patches(module: ModuleType) -> list[Patch]:
    shard, dispatcher = module.DataLoaderShard, module.DataLoaderDispatcher
    common = ("base_dataloader", "dl_state_dict", "use_stateful_dataloader", "iteration")
    require(shard, *common, "synchronized_generator", "rng_types")
    require(dispatcher, *common)
    require(module.SkipBatchSampler, "batch_sampler", "skip_batches")
    prepare = functools.partial(_prepare, module.PartialState)
    skip = functools.partial(_skip, module.SkipBatchSampler)
    return [
        # In place, since programs import these two by name, perhaps before they import Feedline.
        Patch(module, "prepare_data_loader", prepare, in_place=True),
        Patch(module, "skip_first_batches", skip, in_place=True),
        Patch(module.DataLoaderAdapter, "state_dict", _save_state),
        Patch(module.DataLoaderAdapter, "load_state_dict", _load_state),
        Patch(shard, "set_epoch", _set_epoch),
        Patch(shard, "__iter__", _iterate),
        Patch(dispatcher, "set_epoch", _set_epoch),
        Patch(dispatcher, "__iter__", _dispatch),
        Patch(dispatcher, "_fetch_batches", _fetch_for_all_ranks),
    ]


def concerns_us(value: Any) -> bool:
    return is_adapted(_layers(value)[1])


def _layers(value: Any) -> tuple[Any, Any]:
    """Accelerate's wrapper and the loader inside it, or twice a loader that has no wrapper."""
    if type(value).__name__ == "MpDeviceLoaderWrapper":  # On TPUs, one more wrapper.
        value = value.dataloader
    return value, getattr(value, "__dict__", {}).get("base_dataloader", value)


class SkippingLoader(DataLoader[Any]):
    """A loader that leaves out the first batches of its epoch.

    It replaces Accelerate's `SkipBatchSampler`, under which the other samples would have other
    positions in the epoch, and so other random draws than in an unbroken run.
    """

    skipped = 0

    def __iter__(self) -> Any:
        driver_of(self).skip(self.skipped)
        return super().__iter__()

    def __len__(self) -> int:
        return max(0, super().__len__() - self.skipped)


def _prepare(state: Any, call: Call, dataloader: Any, use_stateful_dataloader: bool) -> Any:
    if driver_of(dataloader).shards and state().num_processes > 1:
        raise ValueError("shard= would shard twice, since Accelerate splits the data. Drop shard=.")
    # The option would build torchdata's loader. Ours has a state of its own for `save_state`.
    prepared = call(use_stateful_dataloader=False)
    _convert(prepared, dataloader)
    _layers(prepared)[0].use_stateful_dataloader = use_stateful_dataloader
    return prepared


def _skip(skipping_sampler: Any, call: Call, dataloader: Any) -> Any:
    rest, skipped = call(), 0
    attributes = vars(_layers(rest)[1])  # torch forbids assigning a sampler.
    for name in ("sampler", "batch_sampler"):
        sampler = attributes[name]
        if type(sampler) is skipping_sampler and driver_of(_layers(dataloader)[1]).counts_epochs:
            attributes[name], skipped = sampler.batch_sampler, sampler.skip_batches
    _convert(rest, dataloader, skipped)
    return rest


def _convert(rebuilt: Any, given: Any, skipped: int = 0) -> None:
    (wrapper, loader), original = _layers(rebuilt), _layers(given)[1]
    skipped += original.skipped if isinstance(original, SkippingLoader) else 0
    convert(loader, SkippingLoader if skipped else DataLoader, driver_of(original))
    if skipped:
        loader.skipped = skipped
    if wrapper is not loader:
        wrapper.dl_state_dict = loader.state_dict()


def _seeding_generator(wrapper: Any) -> Any:
    """The generator that Accelerate keeps equal on all ranks, if a seeded order depends on it."""
    is_seeded = driver_of(wrapper).counts_epochs
    return getattr(wrapper, "synchronized_generator", None) if is_seeded else None


def _save_state(call: Call, self: Any) -> Any:
    """Add the sampler's generator, which Accelerate seeds anew in each run."""
    generator = _seeding_generator(self)
    if generator is None or isinstance(self.dataset, IterableDataset):
        return call()
    return call() | {_GENERATOR: generator.get_state().tolist()}


def _load_state(call: Call, self: Any, state_dict: Any) -> None:
    call(state_dict={name: value for name, value in state_dict.items() if name != _GENERATOR})
    if _GENERATOR in state_dict and (generator := _seeding_generator(self)) is not None:
        generator.set_state(torch.tensor(state_dict[_GENERATOR], dtype=torch.uint8, device="cpu"))
    # What the wrapper's `state_dict` returns. Accelerate would renew it only at the next batch.
    self.dl_state_dict = self.base_dataloader.state_dict()


def _set_epoch(call: Call, self: Any, epoch: int) -> None:
    call()
    driver_of(self).set_epoch(epoch)


def _iterate(call: Call, self: Any) -> Iterator[Any]:
    driver = driver_of(self)
    # Accelerate's own count misses a loaded state, a `break` and a skipping loader's epoch.
    if driver.knows_epoch:
        self.iteration = driver.epoch
    if _seeding_generator(self) is not None:
        _share_seed(driver, self)
    yield from call()


def _share_seed(driver: Driver, wrapper: Any) -> None:
    """Give all ranks rank 0's seed, since each takes its batches from the same shuffle.

    For torch's loader Accelerate does that by copying a generator's state, in a collective call
    that comes right after ours.
    """
    seeds = [driver.propose_seed(wrapper.synchronized_generator)] * ranks.world_size()
    if "generator" in (wrapper.rng_types or ()) and len(seeds) > 1:
        dist.all_gather_object(seeds, seeds[0])
    if driver.given_seed is not None and len(set(seeds)) > 1:
        raise ValueError(
            "Accelerate splits one order among the ranks, so they need the same seed=; "
            f"they have {seeds}"
        )
    driver.adopt_seed(seeds[0])


def _dispatch(call: Call, self: Any) -> Iterator[Any]:
    """Only rank 0 reads the loader here, so the other ranks must be told how far it has got."""
    for batch in _iterate(call, self):
        if ranks.own_rank():
            driver_of(self).set_epoch(self.iteration + 1)
        if self.use_stateful_dataloader and ranks.world_size() > 1:
            states = [self.dl_state_dict]  # In `save_state`, all ranks write it to the same file.
            dist.broadcast_object_list(states)
            self.dl_state_dict = states[0]
        yield batch


def _fetch_for_all_ranks(call: Call, self: Any) -> Any:
    """Rank 0 reads ahead by one batch for each rank. Keep the state from before it does."""
    state = self.base_dataloader.state_dict()
    fetched = call()
    self.dl_state_dict = state
    return fetched
