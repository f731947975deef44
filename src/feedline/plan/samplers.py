"""Seeded mode's samplers, and what can be told about any other."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from feedline.plan.permutation import shuffle
from feedline.plan.schedule import Schedule
from feedline.randomness.generators import draw_seed

_INDICES_PER_STEP = 16_384


class Scheduled:
    """A sampler that holds the loader's seed and epoch."""

    schedule: Schedule

    def set_epoch(self, epoch: int) -> None:
        self.schedule.set_epoch(epoch)


class SeededSequence(Scheduled, SequentialSampler):
    pass


class SeededShuffle(Scheduled, RandomSampler):
    """Frameworks take it for the shuffle that it is, and may wrap it in their own samplers."""

    def __iter__(self) -> Iterator[int]:
        schedule, length = self.schedule, len(self.data_source)
        if schedule.seed is None:
            schedule.seed = draw_seed(self.generator)
        lookup = shuffle(length, schedule.seed, schedule.sampler_epoch)
        for start in range(0, length, _INDICES_PER_STEP):
            yield from lookup(np.arange(start, min(start + _INDICES_PER_STEP, length))).tolist()


def for_schedule(dataset: Any, shuffled: bool, generator: Any, schedule: Schedule) -> Any:
    sampler = SeededShuffle(dataset, generator=generator) if shuffled else SeededSequence(dataset)
    sampler.schedule = schedule
    return sampler


def chain(sampler: Any) -> list[Any]:
    """The sampler and those that it wraps, under the names that torch and frameworks use."""
    found = [sampler]
    for outer in found:
        for name in ("sampler", "batch_sampler"):
            inner = getattr(outer, "__dict__", {}).get(name)
            if hasattr(inner, "__iter__") and not any(inner is other for other in found):
                found.append(inner)
    return found


def is_plain_shuffle(sampler: Any) -> bool:
    return (
        type(sampler) in (RandomSampler, SeededShuffle)
        and not sampler.replacement
        and sampler.num_samples == len(sampler.data_source)
    )


def is_plain_sequence(sampler: Any) -> bool:
    return type(sampler) in (SequentialSampler, SeededSequence)


def existing_sharding(sampler: Any) -> tuple[str, int] | None:
    """The name of a sampler in the chain that already splits by rank, and among how many."""
    for link in chain(sampler):
        for attribute in ("num_replicas", "num_processes", "world_size"):
            ranks = getattr(link, attribute, None)
            if isinstance(ranks, int) and (ranks > 1 or isinstance(link, DistributedSampler)):
                return type(link).__name__, ranks
    return None
