"""The two modes, and all that differs between them. docs/architecture.md compares them.

Other code asks a mode for a part or a property, and never which it is.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import data

from feedline.options import Config
from feedline.plan import samplers
from feedline.plan.agreement import Agreement
from feedline.plan.orders import Batching, ComputedOrder, Lookup, Order
from feedline.plan.permutation import shuffle
from feedline.plan.progress import Cursor, Start
from feedline.plan.seeds import Seeds
from feedline.randomness.draws import Draws, RecordedDraws, SeededDraws
from feedline.randomness.generators import (
    draw_seed,
    global_handles,
    handle_of,
    handles_of,
    mix,
    salted,
    torch_handle,
)
from feedline.randomness.per_sample import SampleSeeder
from feedline.randomness.per_worker import WorkerSeeder
from feedline.randomness.search import Search, SearchCache
from feedline.randomness.seeder import Seeder
from feedline.system import ranks

# These draw all that they need when they are first asked, or nothing at all.
_SAFE_TO_READ_AHEAD = (
    *(data.SubsetRandomSampler, data.WeightedRandomSampler, data.DistributedSampler),
    *(range, tuple),
)


class Mode:
    """What a loader's arguments, or a loaded state, have chosen."""

    name: str
    #: Whether the loader's count is the epoch: we call `set_epoch`, and ranks must agree on it.
    counts_epochs: bool
    #: Whether a map dataset's task gives the same batches on any worker. If so, tasks go to a
    #: shared queue, workers may come and go, and a dead one's tasks are redone.
    workers_are_interchangeable: bool
    #: Whether a sampler with a state is rewound over what was read ahead, after a `break` or peek.
    undoes_reading_ahead: bool

    def __init__(self, config: Config, seeds: Seeds, search_cache: SearchCache) -> None:
        self._config, self._seeds, self._search_cache = config, seeds, search_cache

    @property
    def in_order(self) -> bool:
        return self._config.in_order

    @property
    def seed(self) -> int | None:
        return None

    def settle_seed(self, agreement: Agreement) -> None:
        """Before an epoch: draw what is missing, and agree with the other ranks."""

    def set_epoch_seeds(self, are_needed: bool) -> list[int]:
        """One for each global generator, for the draws of a `set_epoch`."""
        return self._seeds.seeds_of_global_states() if are_needed else []

    def carried_generators(self) -> list[Any]:
        """The user's generators that each epoch's order moves on."""
        return []

    def shuffle(self, sampler: Any, batching: Batching, start: Start) -> Order | None:
        """The order of a plain `RandomSampler`, if there is a quicker way than to run it."""
        raise NotImplementedError

    def sampler_draws(self, sampler: Any, start: Start) -> Draws:
        """The random state under which the sampler runs."""
        raise NotImplementedError

    def may_read_ahead(self, sampler: Any) -> bool:
        """Whether the sampler may be read earlier than torch would read it."""
        raise NotImplementedError

    def seeder(self, cursor: Cursor) -> Seeder:
        """For a new set of workers."""
        raise NotImplementedError

    def saved(self, seeder: Seeder) -> dict[str, Any]:
        """What a state in mid-epoch needs to make the seeder again."""
        return {}

    def _generators_of(self, sampler: Any) -> list[Any]:
        return [found.generator for found in Search((sampler,), self._search_cache).found]


class _TorchShuffle(ComputedOrder):
    """`RandomSampler`'s order and its draws, without a Python int for every index."""

    def __init__(self, sampler: Any, batching: Batching, saved: Mapping[str, Any]) -> None:
        self._own = own = sampler.generator
        handles = [torch_handle(own or torch.default_generator)]
        draws = RecordedDraws([], handles, saved) if own else RecordedDraws(handles, [], saved)
        length, dtype = len(sampler), torch.int32 if len(sampler) < 1 << 31 else torch.int64

        def permute() -> Lookup:
            generator = own or torch.Generator().manual_seed(draw_seed())
            lookup: Lookup = torch.randperm(length, generator=generator, dtype=dtype).numpy().take
            return lookup

        super().__init__(batching, length, permute, draws)

    def seek(self, state: Mapping[str, Any]) -> None:
        super().seek(state)
        if self._own is not None:
            self.exhausts_after = (self._length - self.start) // (self.batching.batch_size or 1)

    def draw_on_exhaustion(self) -> None:
        self._make_lookup()  # Asked for one index too many, it draws a permutation and drops it.


class Matching(Mode):
    """torch's batches, bit for bit."""

    name = "matching"
    counts_epochs = workers_are_interchangeable = undoes_reading_ahead = False

    def carried_generators(self) -> list[Any]:
        sampler = self._config.key_sampler
        is_stock = type(sampler).__module__.startswith(("torch.", "builtins"))
        own = [getattr(sampler, "generator", None)] if is_stock else self._generators_of(sampler)
        return [one for one in (self._config.generator, *own) if one is not None]

    def shuffle(self, sampler: Any, batching: Batching, start: Start) -> Order | None:
        is_on_cpu = sampler.generator is None or sampler.generator.device.type == "cpu"
        is_torchs = type(sampler) is data.RandomSampler and is_on_cpu
        return _TorchShuffle(sampler, batching, start.saved) if is_torchs else None

    def sampler_draws(self, sampler: Any, start: Start) -> Draws:
        own = handles_of(self._generators_of(sampler))
        return RecordedDraws(global_handles(), own, start.saved)

    def may_read_ahead(self, sampler: Any) -> bool:
        kind = type(sampler)
        return kind in _SAFE_TO_READ_AHEAD or (
            kind is data.RandomSampler and sampler.generator is None
        )

    def seeder(self, cursor: Cursor) -> Seeder:
        config, start = self._config, cursor.start
        # torch draws and asks as it starts its workers. In an unbroken run, kept ones would be old.
        are_old = "base_seed" in start.saved and not start.is_mid_epoch and cursor.keeps_workers
        seed: Any = start.saved.get("base_seed") if start.is_mid_epoch or are_old else None
        if are_old:
            seed = mix(seed, start.epoch) >> 2
        # A resumed epoch leaves the global generator where the checkpoint had it.
        elif seed is None or config.generator is not None:
            drawn = draw_seed(config.generator)
            seed = drawn if seed is None else seed
        if start.is_mid_epoch and not config.is_stream:  # A stream is replayed as it first ran.
            seed = mix(seed, start.saved["position"]) >> 2 if "base_seed" in start.saved else seed
        if config.workers and not are_old:
            cursor.order.begin()  # torch asks twice, and an eager sampler draws twice.
        # A stream's replicas may rely on drawing alike. A single kept worker never repeats itself.
        repeats = config.workers > 1 or (config.workers and not config.persistent)
        reseeds_copies = bool(repeats) and not (config.is_stream or keeps_repeats(config))
        return WorkerSeeder(
            seed, config.dataset, config.collate_fn, self._search_cache, reseeds_copies
        )

    def saved(self, seeder: Seeder) -> dict[str, Any]:
        return {"base_seed": seeder.seed}


class Seeded(Mode):
    """The same batches for every number of workers, and after every resume."""

    name = "seeded"
    counts_epochs = workers_are_interchangeable = undoes_reading_ahead = True

    @property
    def in_order(self) -> bool:
        return True

    @property
    def seed(self) -> int | None:
        explicit = self._config.options.seed
        return self._seeds.seed if explicit is None else explicit

    @property
    def _settled_seed(self) -> int:
        assert self._seeds.seed is not None
        return self._seeds.seed

    @property
    def _is_common(self) -> bool:
        """Whether all ranks have this seed, or the user wants them to differ."""
        options = self._config.options
        return options.seed is not None or bool(options.shard) or self._seeds.is_common

    def settle_seed(self, agreement: Agreement) -> None:
        options, seed = self._config.options, self.seed
        seed = draw_seed(self._config.generator) if seed is None else seed
        self._seeds.adopt(agreement.seed(seed, options.seed is not None) if options.shard else seed)

    def set_epoch_seeds(self, are_needed: bool) -> list[int]:
        if self._is_common or ranks.world_size() == 1:
            return [self._settled_seed] * len(global_handles())
        return super().set_epoch_seeds(are_needed)

    def _among_ranks(self, sampler: Any) -> bool:
        """Whether each rank has a sampler of its own, and those may have to agree."""
        several = ranks.world_size() > 1 or samplers.existing_sharding(sampler)
        return bool(several) and not self._config.options.shard

    def shuffle(self, sampler: Any, batching: Batching, start: Start) -> Order:
        seed = self._settled_seed
        if type(sampler) is data.RandomSampler and sampler.generator is not None:
            by_seed = self._is_common or self._among_ranks(sampler)
            (seed,) = self._seeds.seeds_for([sampler.generator], by_seed, by_state=False)
        length = len(sampler)
        return ComputedOrder(batching, length, lambda: shuffle(length, seed, batching.epoch))

    def sampler_draws(self, sampler: Any, start: Start) -> Draws:
        generators, shared = self._generators_of(sampler), global_handles()
        own, among_ranks = handles_of(generators), self._among_ranks(sampler)
        if "draws" in start.saved:
            return RecordedDraws(shared, own, start.saved)
        generators = [one for one in generators if handle_of(one)]
        shared_seeds = [self._settled_seed] * len(shared)
        if among_ranks and self._is_common:
            own_seeds = [handle.checksum() for handle in own]
        else:
            shared_seeds = self._seeds.seeds_of_global_states() if among_ranks else shared_seeds
            own_seeds = self._seeds.seeds_for(generators, self._is_common, by_state=among_ranks)
        epoch = start.random_epoch
        seeds = [salted(mix(k, epoch), h.salt) for k, h in zip(shared_seeds, shared, strict=True)]
        salts = self._salts_alike_if_seeded_alike(generators, own)
        seeds += [mix(one, epoch, salt) for one, salt in zip(own_seeds, salts, strict=True)]
        ours = [s.handle() for s in samplers.chain(sampler) if type(s) is samplers.SeededShuffle]
        return SeededDraws(shared + own + ours, seeds + [epoch] * len(ours))

    def _salts_alike_if_seeded_alike(self, generators: list[Any], handles: list[Any]) -> list[int]:
        fingerprints = [handle.fingerprint() for handle in handles]
        if len(set(fingerprints)) < len(
            fingerprints
        ):  # Those of the sampler's dataset have no part in this.
            others = set(map(id, self._generators_of(self._config.dataset)))
            fingerprints = [
                n if id(generators[n]) in others else fingerprint
                for n, fingerprint in enumerate(fingerprints)
            ]
        first: dict[Any, int] = {}
        return [
            first.setdefault(fingerprint, h.salt)
            for fingerprint, h in zip(fingerprints, handles, strict=True)
        ]

    def may_read_ahead(self, sampler: Any) -> bool:
        return True

    def seeder(self, cursor: Cursor) -> Seeder:
        config, seed = self._config, self._settled_seed
        splits = config.options.shard or samplers.existing_sharding(config.key_sampler)
        if config.worker_init_fn and not splits and ranks.own_rank():
            # Lightning's and transformers' `worker_init_fn` seed by rank. Seeding each sample
            # overrides that, so the rank goes into our seed.
            seed = mix(seed, ranks.own_rank())
        return SampleSeeder(seed, config.dataset, config.collate_fn, self._search_cache)


def keeps_repeats(config: Config) -> bool:
    """The variable is for loaders that the user does not build, as under `install()`."""
    return config.options.keep_repeats or os.environ.get("FEEDLINE_KEEP_REPEATS") == "1"


def mode_of(config: Config, seeds: Seeds, search_cache: SearchCache) -> Mode:
    seeded = config.options.ask_for_seeded_mode or seeds.seed is not None
    return (Seeded if seeded else Matching)(config, seeds, search_cache)
