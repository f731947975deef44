"""Chooses the order for a loader's sampler. Shortcuts apply to exact types only."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from feedline.options import Options
from feedline.plan import samplers
from feedline.plan.orders import ComputedOrder, Lookup, Order, SampledOrder
from feedline.plan.permutation import shuffle
from feedline.plan.ranks import Share, share_for
from feedline.plan.sampler_draws import Draws, ReplayedDraws, SeededDraws
from feedline.plan.schedule import Cursor
from feedline.randomness.generators import (
    Handle,
    draw_seed,
    find_generators,
    global_handles,
    handles_of,
    torch_handle,
)
from feedline.system import torch_private
from feedline.system.ranks import world_size


def batching(loader: DataLoader[Any]) -> tuple[Any, int | None, bool]:
    """The sampler, with the batch size and `drop_last` to apply to it, if it yields single keys."""
    sampler = torch_private.index_sampler(loader)
    if type(sampler) is BatchSampler and loader.batch_sampler is not None:
        return sampler.sampler, sampler.batch_size, sampler.drop_last
    return sampler, None, False


def sharded_length(loader: DataLoader[Any], shard: bool | str) -> int:
    sampler, batch_size, drop_last = batching(loader)
    size = batch_size or 1
    return -(-share_for(shard).items(len(sampler), size, drop_last) // size)


def matching_draws(cursor: Cursor, shared: list[Handle], own: list[Handle]) -> Draws:
    saved = cursor.draws.saved() if isinstance(cursor.draws, Draws) else cursor.draws
    draws = Draws(shared, own) if saved is None else ReplayedDraws(shared, own, saved)
    cursor.draws = draws
    return draws


def plan_epoch(
    loader: DataLoader[Any], options: Options, cursor: Cursor, share: Share, seed: int | None
) -> Order:
    """Draws nothing: that happens in `restart` and `take`. `seed` is None in matching mode."""
    sampler, batch_size, drop_last = batching(loader)
    batched = loader.batch_sampler is not None
    kind = type(sampler)
    layout = (cursor, share, batch_size, drop_last)
    single_keys = batch_size is not None or not batched

    among_ranks = not options.shard and bool(
        world_size() > 1 or samplers.existing_sharding(sampler)
    )

    def computed(make_lookup: Callable[[], Lookup]) -> ComputedOrder:
        return ComputedOrder(*layout, len(sampler), make_lookup)

    def draws() -> Draws:
        if kind is DistributedSampler:
            return Draws([], [])
        own = handles_of(find_generators(sampler))
        # Ranks may have drawn different seeds, and their samplers may need to agree.
        if seed is None or (among_ranks and options.seed is None):
            return matching_draws(cursor, global_handles(), own)
        return SeededDraws(seed, cursor.epoch, own, among_ranks)

    def listed() -> Callable[[], Lookup]:
        pulling = draws().pulling

        def make_lookup() -> Lookup:
            with pulling():
                return np.fromiter(sampler, np.int64, len(sampler)).take

        return make_lookup

    order: Order
    if single_keys and samplers.is_plain_sequence(sampler):
        order = computed(lambda: lambda positions: positions)
    elif single_keys and samplers.is_plain_shuffle(sampler) and seed is not None:
        order = computed(lambda: shuffle(len(sampler), seed, cursor.epoch))
    elif single_keys and samplers.is_plain_shuffle(sampler) and kind is RandomSampler:
        order = _torch_shuffle(sampler, layout)
    elif batch_size and (
        kind is DistributedSampler
        or (kind is WeightedRandomSampler and options.on_error == "raise")
    ):
        order = computed(listed())  # These make their whole list when first asked.
    else:
        order = SampledOrder(*layout, sampler, draws(), batched)
        order.needs_spares = options.on_error == "skip"
        order.checks_replay = not among_ranks
        order.may_run_ahead = (
            seed is not None
            or kind
            in (SubsetRandomSampler, WeightedRandomSampler, DistributedSampler, range, tuple)
            or (kind is RandomSampler and sampler.generator is None)
        )
    if kind is DistributedSampler:
        order.seat = Share(sampler.rank, sampler.num_replicas)
    return order


def _torch_shuffle(sampler: RandomSampler, layout: tuple[Any, ...]) -> Order:
    """`RandomSampler`'s order and its draws, without a Python int for every index."""
    cursor, _, batch_size, _ = layout
    length, own = len(sampler), sampler.generator
    stream = [torch_handle(own or torch.default_generator)]
    draws = matching_draws(cursor, *(([], stream) if own else (stream, [])))
    dtype = torch.int32 if length < 1 << 31 else torch.int64

    def permute(generator: torch.Generator) -> Any:
        return torch.randperm(length, generator=generator, dtype=dtype).numpy()

    def make_lookup() -> Lookup:
        with draws.pulling():
            lookup: Lookup = permute(own or torch.Generator().manual_seed(draw_seed())).take
        return lookup

    order = ComputedOrder(*layout, length, make_lookup)  # type: ignore[call-arg]
    if own is not None:
        # Asked for one index too many, the sampler draws a second permutation and drops it.
        order.runs_out_after = (length - cursor.start) // (batch_size or 1)
        order.on_running_out = lambda: permute(own)
    return order
