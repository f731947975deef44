"""Seeded mode's samplers, and what can be told about any other."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, RandomSampler, Sampler, SequentialSampler

from feedline.plan.permutation import shuffle
from feedline.plan.progress import Progress
from feedline.randomness.generators import Handle, draw_seed

_INDICES_PER_STEP = 16_384
#: Keeps the order of an epoch's further passes apart from those of other epochs.
_PASS = 1 << 48


class LoaderSampler:
    """A sampler that a seeded loader has made. It carries the loader's seed and epoch through a
    framework's rebuilding of the loader.
    """

    progress: Progress

    def set_epoch(self, epoch: int) -> None:
        self.progress.set_epoch(epoch)


class SeededSequence(LoaderSampler, SequentialSampler):
    pass


class SeededShuffle(LoaderSampler, RandomSampler):
    """Frameworks take it for the shuffle that it is, and may wrap it in their own samplers.

    Each further pass within one epoch gives another order, as with torch's.
    """

    def __iter__(self) -> Iterator[int]:
        seeds, length = self.progress.seeds, len(self.data_source)
        if seeds.seed is None:
            seeds.adopt(draw_seed(self.generator))
        assert seeds.seed is not None
        epoch, passes = self.progress.sampler_pass
        self.progress.set_sampler_pass((epoch, passes + 1))
        lookup = shuffle(length, seeds.seed, epoch + passes * _PASS)
        for start in range(0, length, _INDICES_PER_STEP):
            yield from lookup(np.arange(start, min(start + _INDICES_PER_STEP, length))).tolist()

    def handle(self) -> Handle:
        """Its epoch and pass as one more generator, whose seed is an epoch."""
        progress = self.progress
        return Handle(
            lambda epoch: progress.set_sampler_pass((epoch, 0)),
            lambda: progress.sampler_pass,
            progress.set_sampler_pass,
            lambda: None,
        )


def loader_sampler(dataset: Any, shuffled: bool, generator: Any, progress: Progress) -> Any:
    sampler = SeededShuffle(dataset, generator=generator) if shuffled else SeededSequence(dataset)
    sampler.progress = progress
    return sampler


def _inner(sampler: Any) -> Iterator[Any]:
    for name, inner in getattr(sampler, "__dict__", {}).items():
        is_named = name in ("sampler", "batch_sampler") and hasattr(inner, "__iter__")
        if is_named or isinstance(inner, Sampler):
            yield inner


def chain(sampler: Any) -> list[Any]:
    """The sampler and those that it wraps, at any depth."""
    found = [sampler]
    for outer in found:
        found += [inner for inner in _inner(outer) if not any(inner is one for one in found)]
    return found


def wrapped(sampler: Any) -> list[Any]:
    """Those that it wraps directly, and that do not lead back to it."""
    return [inner for inner in _inner(sampler) if not any(one is sampler for one in chain(inner))]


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
