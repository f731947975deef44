"""The adapter for Lightning's `Trainer`.

Lightning would spoil a resume in four ways. It calls `iter()` before it tells the sampler the
epoch, loads no loader's state at the end of an epoch, reads ahead of the state that it saves, and
gives rank 0's state to every rank. So here Lightning's own count of epochs and batches decides the
place, and a saved state is loaded only where it fits.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import weakref
from collections import deque
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from feedline.integrations.drivers import driver_of, is_adapted
from feedline.integrations.patching import Call, Patch, require
from feedline.loader import DataLoader, share_engine
from feedline.reporting.display import logger
from feedline.system import torch_private

#: The epochs that `_place_loaders` has put loaders in, until Lightning's own count gets there.
_placed: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
#: Loaders to which Lightning has given a `DistributedSampler`, whose seed we save in their states.
_distributed: weakref.WeakSet[Any] = weakref.WeakSet()
_SAMPLER_SEED = "lightning_sampler_seed"
#: For each fetcher, our loaders' states from before its latest batches, by the loaders' ids.
_earlier: weakref.WeakKeyDictionary[Any, deque[dict[int, Any]]] = weakref.WeakKeyDictionary()
#: Fetched but not trained on: one batch that was read ahead, and one whose step was interrupted.
_MOST_UNTRAINED_BATCHES = 2


def patches(package: ModuleType) -> list[Patch]:
    fit, evaluation, fetchers, connector = (
        importlib.import_module(f"{package.__name__}.{name}")
        for name in (
            "loops.fit_loop",
            "loops.evaluation_loop",
            "loops.fetchers",
            "trainer.connectors.data_connector",
        )
    )
    loop, fetcher = fit._FitLoop, fetchers._DataFetcher
    require(loop, "is_resuming", "restarting", "epoch_progress", "epoch_loop", "_data_fetcher")
    require(loop, "_combined_loader", "_combined_loader_states_to_load")
    require(fetcher, "_combined_loader", "fetched")
    require(fetchers._PrefetchDataFetcher, "prefetch_batches")
    require(evaluation._EvaluationLoop, "_combined_loader")
    require(fit.CombinedLoader, "flattened", "_iterator")
    require(fit._Loop, "restarting")
    return [
        Patch(connector._DataConnector, "_prepare_dataloader", _prepare),
        *(Patch(one, "_set_sampler_epoch", _set_epoch) for one in (fit, evaluation, connector)),
        Patch(loop, "_load_combined_loader_states", functools.partial(_place_loaders, fit)),
        Patch(loop, "on_save_checkpoint", _save),
        Patch(evaluation._EvaluationLoop, "on_run_end", _end_evaluation),
        Patch(fetcher, "__iter__", _iterate),
        Patch(fetcher, "__next__", _fetch),
    ]


def concerns_us(value: Any) -> bool:
    """True of an adapted loader, and of a loop or a fetcher that holds one."""
    combined = getattr(value, "__dict__", {}).get("_combined_loader")
    return any(map(is_adapted, getattr(combined, "flattened", [value])))


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _prepare(call: Call, self: Any, dataloader: Any, mode: Any) -> Any:
    """Lightning copies a loader here, to give it a sampler that splits the data among the ranks."""
    trainer, given = self.trainer, driver_of(dataloader)
    if given.shards and trainer.world_size > 1:
        if mode == "predict":
            raise ValueError(
                "Lightning cannot tell which samples a loader with shard= has predicted. Drop "
                "shard=, and let Lightning split the data."
            )
        return dataloader
    loader = call()
    if isinstance(loader, DataLoader):
        share_engine(given, loader)  # The user's loader shows the stats of the copy.
    if type(loader.sampler) is DistributedSampler and loader.sampler is not dataloader.sampler:
        _distributed.add(loader)
    driver = driver_of(loader)
    if driver.counts_epochs and driver.splits_one_order and trainer.world_size > 1:
        if driver.given_seed is None:
            driver.adopt_seed(trainer.strategy.broadcast(driver.propose_seed()))
        elif loader in _distributed:
            loader.sampler.seed = trainer.strategy.broadcast(driver.given_seed) % (1 << 63)
    return loader


def _set_epoch(call: Call, dataloader: Any, epoch: int) -> None:
    """Tell the loader too. One that has been placed has an iterator already, and is left alone."""
    placed = _placed.pop(dataloader, -1)
    if epoch > placed:
        driver_of(dataloader).set_epoch(epoch)
        call()
    elif epoch < placed:  # A resumed run first finishes the validation of the epoch before.
        _placed[dataloader] = placed


def _place_loaders(fit: Any, call: Call, self: Any) -> None:
    """Put new training loaders at Lightning's place, just before their first `iter()`."""
    loaders, saved = self._combined_loader.flattened, self._combined_loader_states_to_load
    stateful, adapted = list(filter(_is_stateful, loaders)), list(filter(is_adapted, loaders))
    if self.restarting and len(saved) not in (0, len(stateful)):
        call()  # It raises Lightning's error about the number of loaders.
        return
    states = dict(zip(map(id, stateful), saved, strict=False))
    self._combined_loader_states_to_load = []
    for loader in stateful:
        if states and self.restarting and not is_adapted(loader):
            loader.load_state_dict(states[id(loader)])
    is_one_of_several = self.trainer.world_size > 1
    for loader in adapted:
        if not is_one_of_several or driver_of(loader).splits_one_order:
            driver_of(loader).adopt_seed_of(states.get(id(loader), {}))
    if any(driver_of(loader).counts_epochs for loader in adapted):
        _mend_progress(fit, self)
    epoch, trained = _progress(self)
    for loader in adapted:
        state = states.get(id(loader), {})
        _placed.pop(loader, None)
        _keep_sampler_seed(loader, state, trained)
        if not trained:
            driver_of(loader).carry_over(state, epoch, is_one_of_several)
        fit._set_sampler_epoch(loader, epoch)
        if trained:
            _resume(loader, state, trained, is_one_of_several)
        _placed[loader] = epoch


def _mend_progress(fit: Any, loop: Any) -> None:
    """Correct Lightning's counts in a checkpoint from `on_train_epoch_end` under `max_steps`.

    Left alone, it would begin the next epoch at the batch number where the last one stopped.
    """
    epochs = loop.epoch_progress
    if not (
        loop.restarting and loop.is_resuming and epochs.total.ready == epochs.total.processed > 0
    ):
        return
    if loop.epoch_loop.batch_progress.is_last_batch:
        fit._Loop.restarting.fset(loop, False)  # Begin a whole epoch, as under `max_epochs`.
        return
    for count in (epochs.total, epochs.current):  # `max_steps` cut the epoch short, so finish it.
        count.completed = count.processed = count.processed - 1


def _progress(loop: Any) -> tuple[int, int]:
    """The epoch of the next batch that the loop will train on, and how many come before it."""
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    if not loop.is_resuming or epochs.started <= epochs.processed:
        return epochs.processed, 0
    if batches.is_last_batch and batches.current.ready == batches.current.processed:
        return epochs.processed + 1, 0
    return epochs.processed, batches.current.processed


def _keep_sampler_seed(loader: Any, state: Mapping[str, Any], trained: int) -> None:
    """The order must stay, though the new run may lack the `seed=` or have another global seed."""
    driver = driver_of(loader)
    if loader in _distributed and driver.given_seed is None and (trained or driver.counts_epochs):
        loader.sampler.seed = state.get(_SAMPLER_SEED, loader.sampler.seed)


def _resume(loader: Any, state: Mapping[str, Any], trained: int, on_all_ranks: bool) -> None:
    """Go on in mid-epoch: from the state if it fits, or else from Lightning's count of batches."""
    driver = driver_of(loader)
    if driver.can_resume(state, on_all_ranks):
        loader.load_state_dict(state)
    elif isinstance(loader.dataset, IterableDataset):
        _read_and_drop(loader, trained)
    else:
        driver.skip(trained)


def _read_and_drop(loader: Any, count: int) -> None:
    """Have a stream's next `iter()` read so many batches and drop them."""

    def get_iterator() -> torch_private.BaseIterator:
        del vars(loader)["_get_iterator"]
        logger.warning("reading %d batches of the stream again, to find this rank's place", count)
        iterator: torch_private.BaseIterator = loader._get_iterator()
        deque(itertools.islice(iterator, count), maxlen=0)
        return iterator

    torch_private.forget_persistent_iterator(loader)
    vars(loader)["_get_iterator"] = get_iterator


def _drop_iterators(holder: Any) -> None:
    """Lightning would keep them until it has made the next, and so their epochs would not end."""
    if holder._combined_loader._iterator is not None:
        holder._combined_loader._iterator.reset()


def _iterate(call: Call, self: Any) -> Any:
    """Lightning may have read a batch from the last iterator and not used it. That is put back."""
    _drop_iterators(self)
    return call()


def _end_evaluation(call: Call, self: Any) -> Any:
    """A dataset that is shared with training is then free to go on to the next epoch."""
    results = call()
    _drop_iterators(self)
    return results


def _fetch(call: Call, self: Any) -> Any:
    """Note the states from before each batch, for `_save`."""
    loaders = self._combined_loader.flattened
    states = {id(one): one.state_dict() for one in loaders if isinstance(one, DataLoader)}
    batch = call()
    _earlier.setdefault(self, deque(maxlen=_MOST_UNTRAINED_BATCHES)).append(states)
    return batch


def _save(call: Call, self: Any) -> Any:
    """Save our loaders' states as they were after the last batch that was trained on."""
    checkpoint, fetcher, earlier = call(), self._data_fetcher, {}
    # The other kind of fetcher hands its iterator to the step, which may take any number.
    if hasattr(fetcher, "prefetch_batches") and fetcher in _earlier:
        untrained = fetcher.fetched - self.epoch_loop.batch_progress.current.processed
        if 0 < untrained <= len(_earlier[fetcher]):
            earlier = _earlier[fetcher][-untrained]
    for number, loader in enumerate(filter(_is_stateful, self._combined_loader.flattened)):
        states = checkpoint["combined_loader"]
        states[number] = earlier.get(id(loader), states[number])
        if is_adapted(loader) and loader in _distributed:
            states[number] = states[number] | {_SAMPLER_SEED: loader.sampler.seed}
    return checkpoint
