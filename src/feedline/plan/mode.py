"""The two modes. All that differs between them is decided here, and nothing else asks which it is.

|              | Matching                          | Seeded                                   |
|--------------|-----------------------------------|------------------------------------------|
| The shuffle  | torch's, with its draws           | computed from the seed and the epoch     |
| Seeds        | once for each worker              | for each sample                          |
| Routing      | batch k goes to worker k mod W    | any worker, or several                   |
| A death      | is an error                       | the work is redone                       |
| `set_epoch`  | is the user's to call             | is called for the user                   |
"""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import data

from feedline.options import Config
from feedline.plan import samplers
from feedline.plan.agreement import Agreement
from feedline.plan.orders import ComputedOrder, Layout, Lookup, Order
from feedline.plan.permutation import shuffle
from feedline.plan.progress import Start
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
from feedline.randomness.search import Memory, Search
from feedline.randomness.seeder import Seeder
from feedline.system import ranks

# These draw all that they need when they are first asked, or nothing at all.
_UNREACTIVE = (
    *(data.SubsetRandomSampler, data.WeightedRandomSampler, data.DistributedSampler),
    *(range, tuple),
)


class Routing(enum.Enum):
    """Who loads a batch of a map dataset."""

    ROUND_ROBIN = enum.auto()
    ANY_WORKER = enum.auto()


class Mode:
    """What a loader's arguments, or a loaded state, have chosen."""

    name: str
    routing: Routing
    #: Whether the loader's count is the epoch: we call `set_epoch`, and ranks must agree on it.
    counts_epochs: bool
    #: Whether a task gives the same batches on any worker, so that a dead one's can be redone.
    retries: bool
    #: Whether users' objects are put back when it has read further than the loop has come.
    undoes_reading_ahead: bool

    def __init__(self, config: Config, seeds: Seeds, memory: Memory) -> None:
        self._config, self._seeds, self._memory = config, seeds, memory

    @property
    def in_order(self) -> bool:
        return self._config.in_order

    @property
    def seed(self) -> int | None:
        return None

    def settle_seed(self, agreement: Agreement) -> None:
        """Before an epoch: draw what is missing, and agree with the other ranks."""

    def epoch_keys(self, are_needed: bool) -> list[int]:
        """One for each global generator, for the draws of a `set_epoch`."""
        return self._seeds.keys_of_global_states() if are_needed else []

    def carried_generators(self) -> list[Any]:
        """The user's generators that each epoch's order moves on."""
        return []

    def shuffle(self, sampler: Any, layout: Layout, start: Start) -> Order | None:
        """The order of a plain `RandomSampler`, if there is a quicker way than to run it."""
        raise NotImplementedError

    def sampler_draws(self, sampler: Any, start: Start) -> Draws:
        raise NotImplementedError

    def may_read_ahead(self, sampler: Any) -> bool:
        raise NotImplementedError

    def seeder(self, order: Order, start: Start) -> Seeder:
        """For a new set of workers."""
        raise NotImplementedError

    def saved(self, seeder: Seeder) -> dict[str, Any]:
        """What a state in mid-epoch needs to make the seeder again."""
        return {}

    def _generators_of(self, sampler: Any) -> list[Any]:
        return [found.generator for found in Search((sampler,), self._memory).found]


class _TorchShuffle(ComputedOrder):
    """`RandomSampler`'s order and its draws, without a Python int for every index."""

    def __init__(self, sampler: Any, layout: Layout, saved: Mapping[str, Any]) -> None:
        self._own = own = sampler.generator
        handles = [torch_handle(own or torch.default_generator)]
        draws = RecordedDraws([], handles, saved) if own else RecordedDraws(handles, [], saved)
        length, dtype = len(sampler), torch.int32 if len(sampler) < 1 << 31 else torch.int64

        def permute() -> Lookup:
            generator = own or torch.Generator().manual_seed(draw_seed())
            lookup: Lookup = torch.randperm(length, generator=generator, dtype=dtype).numpy().take
            return lookup

        super().__init__(layout, length, permute, draws)

    def seek(self, state: Mapping[str, Any]) -> None:
        super().seek(state)
        if self._own is not None:
            self.runs_out_after = (self._length - self.start) // (self.layout.batch_size or 1)

    def running_out(self) -> None:
        self._make_lookup()  # Asked for one index too many, it draws a permutation and drops it.


class Matching(Mode):
    """torch's batches, bit for bit."""

    name, routing = "matching", Routing.ROUND_ROBIN
    counts_epochs = retries = undoes_reading_ahead = False

    def carried_generators(self) -> list[Any]:
        sampler = self._config.batching[0]
        is_stock = type(sampler).__module__.startswith(("torch.", "builtins"))
        own = [getattr(sampler, "generator", None)] if is_stock else self._generators_of(sampler)
        return [one for one in (self._config.generator, *own) if one is not None]

    def shuffle(self, sampler: Any, layout: Layout, start: Start) -> Order | None:
        is_torchs = type(sampler) is data.RandomSampler
        return _TorchShuffle(sampler, layout, start.saved) if is_torchs else None

    def sampler_draws(self, sampler: Any, start: Start) -> Draws:
        own = handles_of(self._generators_of(sampler))
        return RecordedDraws(global_handles(), own, start.saved)

    def may_read_ahead(self, sampler: Any) -> bool:
        kind = type(sampler)
        return kind in _UNREACTIVE or (kind is data.RandomSampler and sampler.generator is None)

    def seeder(self, order: Order, start: Start) -> Seeder:
        config, seed = self._config, start.saved.get("base_seed")
        # A resumed epoch leaves the global generator where the checkpoint had it.
        if seed is None or config.generator is not None:
            drawn = draw_seed(config.generator)
            seed = drawn if seed is None else seed
        if start.is_mid_epoch and not config.is_stream:  # A stream is replayed as it first ran.
            seed = mix(seed, start.saved["position"]) >> 2 if "base_seed" in start.saved else seed
        if config.workers:
            order.begin()  # torch asks twice, and an eager sampler draws twice.
        # A stream's replicas may rely on drawing alike. A single kept worker never repeats itself.
        repeats = config.workers > 1 or (config.workers and not config.persistent)
        mends = bool(repeats) and not (config.is_stream or keeps_repeats(config))
        return WorkerSeeder(seed, config.dataset, config.collate_fn, self._memory, mends)

    def saved(self, seeder: Seeder) -> dict[str, Any]:
        return {"base_seed": seeder.seed}


class Seeded(Mode):
    """The same batches for every number of workers, and after every resume."""

    name, routing = "seeded", Routing.ANY_WORKER
    counts_epochs = retries = undoes_reading_ahead = True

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

    def epoch_keys(self, are_needed: bool) -> list[int]:
        if self._is_common or ranks.world_size() == 1:
            return [self._settled_seed] * len(global_handles())
        return super().epoch_keys(are_needed)

    def _among_ranks(self, sampler: Any) -> bool:
        """Whether each rank has a sampler of its own, and those may have to agree."""
        several = ranks.world_size() > 1 or samplers.existing_sharding(sampler)
        return bool(several) and not self._config.options.shard

    def shuffle(self, sampler: Any, layout: Layout, start: Start) -> Order:
        seed = self._settled_seed
        if type(sampler) is data.RandomSampler and sampler.generator is not None:
            by_seed = self._is_common or self._among_ranks(sampler)
            (seed,) = self._seeds.keys_for([sampler.generator], by_seed, by_state=False)
        length = len(sampler)
        return ComputedOrder(layout, length, lambda: shuffle(length, seed, layout.epoch))

    def sampler_draws(self, sampler: Any, start: Start) -> Draws:
        generators, shared = self._generators_of(sampler), global_handles()
        own, among_ranks = handles_of(generators), self._among_ranks(sampler)
        if "draws" in start.saved:
            return RecordedDraws(shared, own, start.saved)
        generators = [one for one in generators if handle_of(one)]
        shared_keys = [self._settled_seed] * len(shared)
        if among_ranks and self._is_common:
            keys = [handle.checksum() for handle in own]
        else:
            shared_keys = self._seeds.keys_of_global_states() if among_ranks else shared_keys
            keys = self._seeds.keys_for(generators, self._is_common, by_state=among_ranks)
        epoch = start.random_epoch
        seeds = [salted(mix(k, epoch), h.salt) for k, h in zip(shared_keys, shared, strict=True)]
        salts = self._salts_alike_if_seeded_alike(generators, own)
        seeds += [mix(key, epoch, salt) for key, salt in zip(keys, salts, strict=True)]
        ours = [s.handle() for s in samplers.chain(sampler) if type(s) is samplers.SeededShuffle]
        return SeededDraws(shared + own + ours, seeds + [epoch] * len(ours))

    def _salts_alike_if_seeded_alike(self, generators: list[Any], handles: list[Any]) -> list[int]:
        looks = [handle.look() for handle in handles]
        if len(set(looks)) < len(looks):  # Those of the sampler's dataset have no part in this.
            others = set(map(id, self._generators_of(self._config.dataset)))
            looks = [n if id(generators[n]) in others else look for n, look in enumerate(looks)]
        first: dict[Any, int] = {}
        return [first.setdefault(look, h.salt) for look, h in zip(looks, handles, strict=True)]

    def may_read_ahead(self, sampler: Any) -> bool:
        return True

    def seeder(self, order: Order, start: Start) -> Seeder:
        config, seed = self._config, self._settled_seed
        splits = config.options.shard or samplers.existing_sharding(config.batching[0])
        if config.worker_init_fn and not splits and ranks.own_rank():
            # Lightning's and transformers' set ranks apart there, and our seeding overrides it.
            seed = mix(seed, ranks.own_rank())
        return SampleSeeder(seed, config.dataset, config.collate_fn, self._memory)


def keeps_repeats(config: Config) -> bool:
    """The variable is for loaders that the user does not build, as under `install()`."""
    return config.options.keep_repeats or os.environ.get("FEEDLINE_KEEP_REPEATS") == "1"


def mode_of(config: Config, seeds: Seeds, memory: Memory) -> Mode:
    seeded = config.options.seeded or seeds.seed is not None
    return (Seeded if seeded else Matching)(config, seeds, memory)
