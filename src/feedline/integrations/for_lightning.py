"""Lightning's `Trainer`.

It calls `iter()` before it names the epoch, loads no loader's state at the end of an epoch, reads
ahead of the state that it saves, and gives rank 0's state to every rank. So its progress decides
the epoch here, and a saved state gives only the seed and a place in mid-epoch.
"""

from __future__ import annotations

import functools
import importlib
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch.utils.data import DistributedSampler

from feedline.integrations.install import engine_of, options_of
from feedline.integrations.patching import around
from feedline.integrations.skipping import skip_batches
from feedline.loader import DataLoader
from feedline.plan.samplers import existing_sharding
from feedline.randomness.generators import draw_seed
from feedline.system import torch_private

#: Loaders that `setup_data` has begun in the right epoch, which Lightning has yet to name.
_begun: weakref.WeakSet[Any] = weakref.WeakSet()
#: For each fetcher, our loaders' states before its latest batches, by the loaders' ids.
_earlier: weakref.WeakKeyDictionary[Any, deque[dict[int, Any]]] = weakref.WeakKeyDictionary()
# One batch that was read ahead, and one whose step was interrupted.
_MOST_UNTRAINED_BATCHES = 2


def patch(package: ModuleType) -> None:
    fit, evaluation, fetchers, connector = (
        importlib.import_module(f"{package.__name__}.{name}")
        for name in (
            "loops.fit_loop",
            "loops.evaluation_loop",
            "loops.fetchers",
            "trainer.connectors.data_connector",
        )
    )
    if not hasattr(fit._FitLoop, "is_resuming"):
        raise ImportError("it needs version 2.6 or later")
    around(connector._DataConnector, "_prepare_dataloader", _prepare)
    for module in (fit, evaluation, connector):
        around(module, "_set_sampler_epoch", _set_epoch)
    around(fit._FitLoop, "_load_combined_loader_states", functools.partial(_place_loaders, fit))
    around(fit._FitLoop, "on_save_checkpoint", _save)
    around(fetchers._DataFetcher, "__next__", _fetch)


def _is_seeded(loader: object) -> bool:
    options = options_of(loader)
    return options is not None and options.seeded


def _is_ours(loader: object) -> bool:
    """torch's own loaders in matching mode go on as they would without us."""
    return _is_seeded(loader) or (isinstance(loader, DataLoader) and options_of(loader) is not None)


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _splits_one_order(loader: Any) -> bool:
    options = options_of(loader)
    assert options is not None
    return bool(options.shard or existing_sharding(torch_private.index_sampler(loader)))


def _prepare(
    stock: Callable[..., Any], connector: Any, given: Any, shuffle: bool, mode: Any
) -> Any:
    options, trainer = options_of(given), connector.trainer
    if options is None:
        return stock(connector, given, shuffle, mode)
    if options.shard and trainer.world_size > 1:
        if mode == "predict":
            raise ValueError(
                "Lightning cannot tell which samples a loader with shard= has predicted. Drop "
                "shard=, and let Lightning split the data."
            )
        return given
    loader = stock(connector, given, shuffle, mode)
    if isinstance(loader, DataLoader):
        loader._engine = given._engine  # The user's loader shows the stats of a rebuilt one.
    if not options.seeded or trainer.world_size == 1:
        return loader
    if options.seed is None:
        engine = engine_of(loader)
        if _splits_one_order(loader):
            seed = draw_seed(loader.generator) if engine.seed is None else engine.seed
            engine.adopt_seed(trainer.strategy.broadcast(seed), is_common=True)
    elif type(loader.sampler) is DistributedSampler and loader.sampler is not given.sampler:
        loader.sampler.seed = trainer.strategy.broadcast(options.seed) % (1 << 63)
    return loader


def _set_epoch(stock: Callable[..., None], loader: Any, epoch: int) -> None:
    if _is_ours(loader):
        if loader in _begun:
            _begun.remove(loader)
            return
        engine_of(loader).set_epoch(epoch)
    stock(loader, epoch)


def _mend_progress(fit: Any, loop: Any) -> None:
    """Under `max_steps`, Lightning would follow an ended epoch with a stump of the next one."""
    epochs = loop.epoch_progress
    if not (
        loop.restarting and loop.is_resuming and epochs.total.ready == epochs.total.processed > 0
    ):
        return
    if loop.epoch_loop.batch_progress.is_last_batch:
        fit._Loop.restarting.fset(loop, False)  # As it does under `max_epochs`.
        return
    for count in (epochs.total, epochs.current):  # The limit had cut the epoch short.
        count.completed = count.processed = count.processed - 1


def _progress(loop: Any) -> tuple[int, int]:
    """The epoch of the next batch that the loop will train on, and how many come before it."""
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    if not loop.is_resuming or epochs.started <= epochs.processed:
        return epochs.processed, 0
    if batches.is_last_batch and batches.current.ready == batches.current.processed:
        return epochs.processed + 1, 0
    return epochs.processed, batches.current.processed


def _place_loaders(fit: Any, stock: Callable[..., None], loop: Any) -> None:
    """Runs just before the first `iter()` on new training loaders."""
    loaders = loop._combined_loader.flattened
    stateful, saved = list(filter(_is_stateful, loaders)), loop._combined_loader_states_to_load
    if not any(map(_is_ours, loaders)) or (
        loop.restarting and len(saved) not in (0, len(stateful))
    ):
        stock(loop)
        return
    states = dict(zip(map(id, stateful), saved, strict=False))
    loop._combined_loader_states_to_load = []
    for loader in stateful:
        if states and loop.restarting and not _is_ours(loader):
            loader.load_state_dict(states[id(loader)])
    if any(map(_is_seeded, loaders)):
        _mend_progress(fit, loop)
    epoch, trained = _progress(loop)
    for loader in filter(_is_ours, loaders):
        _begun.discard(loader)
        fit._set_sampler_epoch(loader, epoch)
        _resume(loader, states.get(id(loader), {}), trained, loop.trainer.world_size)
        if loop.is_resuming or not epoch:  # Otherwise Lightning calls `iter()` again.
            _begun.add(loader)


def _resume(loader: Any, state: Mapping[str, Any], trained: int, ranks: int) -> None:
    options = options_of(loader)
    assert options is not None
    fits_this_rank = "position" in state and (ranks == 1 or _splits_one_order(loader))
    if fits_this_rank and options.seeded and options.seed is None and state["seed"] is not None:
        engine_of(loader).adopt_seed(state["seed"])
    if not trained:
        return  # Any dataset and batch size may begin an epoch, as with torch's loader.
    # The states of a sampler and of its generators are rank 0's own.
    is_common = options.seeded and "snapshot" not in state.get(
        "sampler", {"snapshot": 0} if isinstance(state.get("sampler"), list) else {}
    )
    if fits_this_rank and (ranks == 1 or is_common):
        loader.load_state_dict(state)
    else:
        skip_batches(loader, trained)


def _fetch(stock: Callable[..., Any], fetcher: Any) -> Any:
    loaders = fetcher.combined_loader.flattened
    states = {id(one): one.state_dict() for one in loaders if isinstance(one, DataLoader)}
    batch = stock(fetcher)
    if states:
        _earlier.setdefault(fetcher, deque(maxlen=_MOST_UNTRAINED_BATCHES)).append(states)
    return batch


def _save(stock: Callable[..., dict[str, Any]], loop: Any) -> dict[str, Any]:
    checkpoint, fetcher = stock(loop), loop._data_fetcher
    # A step that takes the iterator itself may fetch any number of batches.
    if hasattr(fetcher, "prefetch_batches") and fetcher in _earlier:
        untrained = fetcher.fetched - loop.epoch_loop.batch_progress.current.processed
        if 0 < untrained <= len(_earlier[fetcher]):
            states = _earlier[fetcher][-untrained]
            stateful = filter(_is_stateful, loop._combined_loader.flattened)
            checkpoint["combined_loader"] = [
                states.get(id(loader), latest)
                for loader, latest in zip(stateful, checkpoint["combined_loader"], strict=True)
            ]
    return checkpoint
