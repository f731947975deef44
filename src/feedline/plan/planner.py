"""Chooses the order for a loader's sampler. Shortcuts apply to exact types only."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils import data

from feedline.options import Config
from feedline.plan import samplers
from feedline.plan.mode import Mode
from feedline.plan.orders import Batching, ComputedOrder, Lookup, Order
from feedline.plan.progress import Start
from feedline.plan.sampled_order import SampledOrder
from feedline.plan.set_epoch.caller import SetEpochCaller
from feedline.plan.share import Share, share_for
from feedline.plan.stream_order import StreamOrder

#: Makes the order of one kind of sampler, or returns None to have the sampler iterated over.
Shortcut = Callable[[Any, Batching, Start, Mode, Config], Order | None]


def _sequence(sampler: Any, batching: Batching, *_: Any) -> Order:
    return ComputedOrder(batching, len(sampler), lambda: lambda positions: positions)


def _shuffle(sampler: Any, batching: Batching, start: Start, mode: Mode, config: Config) -> Any:
    return mode.shuffle(sampler, batching, start) if samplers.is_plain_shuffle(sampler) else None


def _listed(sampler: Any) -> Callable[[], Lookup]:
    return lambda: np.fromiter(sampler, np.int64, len(sampler)).take


def _distributed(sampler: Any, batching: Batching, start: Start, mode: Mode, config: Config) -> Any:
    # Without a shuffle it never gives another rank's indices, so those are no substitutes.
    if not batching.batch_size or (config.options.on_error == "skip" and not sampler.shuffle):
        return None
    population, share = len(sampler.dataset), _share_of(sampler)
    return ComputedOrder(batching, len(sampler), _listed(sampler), None, population, share)


def _weighted(sampler: Any, batching: Batching, start: Start, mode: Mode, config: Config) -> Any:
    if not batching.batch_size or config.options.on_error == "skip":
        return None
    return ComputedOrder(
        batching, len(sampler), _listed(sampler), mode.sampler_draws(sampler, start)
    )


_SHORTCUTS: dict[type, Shortcut] = {
    data.SequentialSampler: _sequence,
    samplers.SeededSequence: _sequence,
    data.RandomSampler: _shuffle,
    samplers.SeededShuffle: _shuffle,
    data.DistributedSampler: _distributed,
    data.WeightedRandomSampler: _weighted,
}


def _share_of(sampler: Any) -> Share | None:
    is_stock = type(sampler) is data.DistributedSampler
    return Share(sampler.rank, sampler.num_replicas) if is_stock else None


def batching_of(config: Config, epoch: int = 0) -> Batching:
    return Batching(epoch, share_for(config.options.shard), *config.grouping)


def sharded_length(config: Config) -> int:
    _, share, batch_size, drop_last = batching_of(config)
    return -(-share.items(len(config.key_sampler), batch_size or 1, drop_last) // (batch_size or 1))


def plan_order(config: Config, mode: Mode, start: Start, caller: SetEpochCaller) -> Order:
    """Draws nothing: that happens in `begin` and `take`."""
    batching, sampler = batching_of(config, start.random_epoch), config.key_sampler
    order: Order | None = None
    if config.is_stream:
        order = StreamOrder(batching, max(1, config.workers))
    elif type(sampler) in _SHORTCUTS and (batching.batch_size or not config.batched):
        order = _SHORTCUTS[type(sampler)](sampler, batching, start, mode, config)
    if order is None:
        order = sampled = SampledOrder(
            batching,
            sampler,
            mode.sampler_draws(sampler, start),
            batched=config.batched,
            may_read_ahead=mode.may_read_ahead(sampler),
            needs_substitutes=config.options.on_error == "skip",
            sampler_share=_share_of(sampler),
        )
        if mode.counts_epochs and (length := _pass_length(sampler)):
            sampled.pause_between_passes(length, lambda number: caller.next_pass(start, number))
    order.seek(start.saved)
    return order


def _pass_length(sampler: Any) -> int:
    """For a sampler around one that has `set_epoch`: how many items one pass over that gives."""
    chain = samplers.chain(sampler)
    if not any(
        hasattr(s, "set_epoch") and not isinstance(s, samplers.LoaderSampler) for s in chain[1:]
    ):
        return 0
    return next((len(link) for link in chain if hasattr(link, "__len__")), 0)
