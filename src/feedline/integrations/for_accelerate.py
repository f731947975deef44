"""Accelerate, and so transformers' `Trainer`.

`prepare` and `skip_first_batches` build a stock loader from a few attributes of the one that they
were given. Here they build ours, with the options and the engine of that one.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch.distributed as dist
import wrapt

from feedline.integrations.install import engine_of, options_of
from feedline.integrations.patching import around
from feedline.integrations.skipping import skip_batches
from feedline.loader import DataLoader

_MODULE = "accelerate.data_loader"
_REBUILDERS = ("prepare_data_loader", "skip_first_batches")


def patch(module: ModuleType) -> None:
    # A proxy, so that `isinstance` and subclassing still work with the module's name.
    module.DataLoader = wrapt.FunctionWrapper(module.DataLoader, _build)  # type: ignore[attr-defined]
    around(module.DataLoaderAdapter, "__init__", _wrap)
    for wrapper in (module.DataLoaderShard, module.DataLoaderDispatcher):
        around(wrapper, "__iter__", _iterate)
        around(wrapper, "set_epoch", _set_epoch)
    around(module.DataLoaderDispatcher, "_fetch_batches", _fetch_for_all_ranks)


class SkippingLoader(DataLoader[Any]):
    """A seeded loader in place of one with a `SkipBatchSampler`, whose positions start at 0."""

    skipped = 0

    def __iter__(self) -> Any:
        skip_batches(self, self.skipped)
        return super().__iter__()

    def __len__(self) -> int:
        return max(0, super().__len__() - self.skipped)


def _original() -> Any:
    """The loader that Accelerate is rebuilding, if any.

    It hands on nothing that leads back there, and programs import both functions by name before
    we can wrap them. That leaves the caller's frame.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in _REBUILDERS and frame.f_globals["__name__"] == _MODULE:
            return frame.f_locals["dataloader"]
        frame = frame.f_back
    return None


def _build(stock: Any, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    original = _original()
    options = options_of(original)
    if options is None or not (isinstance(original, DataLoader) or options.seeded):
        return stock(*arguments, **keywords)
    keywords = keywords | {f.name: getattr(options, f.name) for f in dataclasses.fields(options)}
    if keywords.pop("auto") and not isinstance(original, DataLoader):
        keywords |= {"num_workers": "auto", "prefetch_factor": None}
    skipped = original.skipped if isinstance(original, SkippingLoader) else 0
    if options.seeded:
        skipped += _unwrap_skipping(keywords)
    loader = (SkippingLoader if skipped else DataLoader)(*arguments, **keywords)
    if isinstance(loader, SkippingLoader):
        loader.skipped = skipped
    loader._engine = engine_of(original)  # The seed, the epoch, the tuning and the stats.
    return loader


def _unwrap_skipping(keywords: dict[str, Any]) -> int:
    for name in ("sampler", "batch_sampler"):
        sampler: Any = keywords.get(name)
        if type(sampler) is sys.modules[_MODULE].SkipBatchSampler:
            keywords[name] = sampler.batch_sampler
            return int(sampler.skip_batches)
    return 0


def _wrap(
    stock: Callable[..., None],
    wrapper: Any,
    dataset: Any,
    use_stateful_dataloader: bool = False,
    *arguments: Any,
    **keywords: Any,
) -> None:
    original = _original()
    is_ours = isinstance(original, DataLoader)
    if (
        is_ours
        and original._options.shard
        and sys.modules[_MODULE].PartialState().num_processes > 1
    ):
        raise ValueError("shard= would shard twice, since Accelerate splits the data. Drop shard=.")
    # Ours has a state of its own, for `save_state` to store in place of torchdata's.
    stock(wrapper, dataset, use_stateful_dataloader and not is_ours, *arguments, **keywords)
    wrapper.use_stateful_dataloader = use_stateful_dataloader


def _set_epoch(stock: Callable[..., None], wrapper: Any, epoch: int) -> None:
    stock(wrapper, epoch)
    if options_of(wrapper.base_dataloader) is not None:
        engine_of(wrapper).set_epoch(epoch)


def _iterate(stock: Callable[..., Iterator[Any]], wrapper: Any) -> Iterator[Any]:
    options = options_of(wrapper.base_dataloader)
    if options is not None:
        engine = engine_of(wrapper)
        # Accelerate's own count misses a loaded state, a `break` and a skipping loader's epoch.
        if options.seeded or engine.has_loaded_state:
            wrapper.iteration = engine.epoch
        if options.seeded and getattr(wrapper, "synchronized_generator", None) is not None:
            _share_seed(wrapper, options.seed)
    yield from stock(wrapper)


def _share_seed(wrapper: Any, seed: int | None) -> None:
    """All ranks take their batches from one shuffle, which Accelerate's generator used to fix."""
    if seed is None:
        wrapper.base_dataloader.generator = wrapper.synchronized_generator
        engine_of(wrapper).adopt_seed(engine_of(wrapper).seed, is_common=True)
    elif "generator" in (wrapper.rng_types or ()) and dist.is_available() and dist.is_initialized():
        seeds: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(seeds, seed)  # Accelerate is about to meet all ranks anyway.
        if len(set(seeds)) > 1:
            raise ValueError(
                "Accelerate splits one order among the ranks, so they need the same seed=; "
                f"they have {seeds}"
            )


def _fetch_for_all_ranks(stock: Callable[..., Any], wrapper: Any, iterator: Any) -> Any:
    """The dispatcher reads a batch ahead for each rank, and corrects only torchdata's state."""
    if not isinstance(wrapper.base_dataloader, DataLoader):
        return stock(wrapper, iterator)
    state = wrapper.base_dataloader.state_dict()
    fetched = stock(wrapper, iterator)
    wrapper.dl_state_dict = state
    return fetched
