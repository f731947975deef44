"""One set of workers, and the choice of a feed for each epoch that they serve."""

from __future__ import annotations

import dataclasses
import os
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from feedline.devices.stages import stage_for
from feedline.engine.feed import Feed
from feedline.engine.lazy_feed import LazyFeed
from feedline.engine.local_stream_feed import LocalStreamFeed
from feedline.engine.map_feeds import MatchingFeed, SeededFeed
from feedline.engine.resources import Resources
from feedline.engine.seeded_local_feed import SeededLocalFeed
from feedline.engine.staff import Staff
from feedline.engine.stream_feed import StreamFeed
from feedline.engine.tally import Tally
from feedline.engine.trial_feed import TrialFeed
from feedline.fetch.make import make_fetcher
from feedline.fetch.map_fetcher import MapFetcher
from feedline.fetch.recipe import Recipe
from feedline.fetch.stream_fetcher import StreamFetcher
from feedline.options import Options
from feedline.plan import epoch_calls, samplers
from feedline.plan.orders import Order
from feedline.plan.own_state import is_stateful
from feedline.plan.planner import batching, matching_draws, plan_epoch
from feedline.plan.ranks import Share
from feedline.plan.sampler_draws import SeededDraws
from feedline.plan.schedule import Cursor, Schedule
from feedline.randomness.generators import draw_seed, global_handles, mix, twin_salts
from feedline.randomness.search import locate_generators, shares_state
from feedline.sources.containers import epoch_listeners
from feedline.system.ranks import own_rank, world_size


def sampler_listeners(loader: DataLoader[Any]) -> list[Any]:
    """The outermost of the user's samplers that has `set_epoch`; it tells those inside it."""
    chain = samplers.chain(batching(loader)[0])
    listening = [link for link in chain if callable(getattr(type(link), "set_epoch", None))]
    return [link for link in listening[:1] if not isinstance(link, samplers.Scheduled)]


class Session:
    """It refers to no loader, so that an iterator that the loader keeps forms no cycle."""

    def __init__(
        self,
        loader: DataLoader[Any],
        options: Options,
        resources: Resources,
        schedule: Schedule,
        share: Share,
        seed: int | None,
        announces_epochs: bool,
    ) -> None:
        self._options, self._resources, self._schedule = options, resources, schedule
        self._share, self._seed = share, seed
        #: Whether we call `set_epoch`, and need not keep torch's pace: `epochs()` or seeded mode.
        self._announces = announces_epochs or seed is not None
        self._workers = int(loader.num_workers)
        self._prefetch, self._in_order = loader.prefetch_factor, loader.in_order
        self._timeout_s, self._persistent = loader.timeout, loader.persistent_workers
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        if not self._workers and self._timeout_s:
            raise AssertionError("timeout needs num_workers > 0")
        if self._workers and self._prefetch == 0:
            raise AssertionError("prefetch_factor must be above 0")
        self._pid = os.getpid()
        self._recipe: Recipe | None = None
        self._fetcher: Any = None
        self._tally = Tally(resources.stats)
        self.stage = stage_for(loader, options, resources.arena)
        self.staff = Staff(loader, options, resources, self._tally, self.stage)
        self.closed = False
        resources.stats.mode = "matching" if seed is None else "seeded"
        resources.stats.workers, resources.stats.auto = 0, options.auto
        resources.sessions.add(self)

    def _announce(self, loader: DataLoader[Any], cursor: Cursor) -> bool:
        """Call `set_epoch` where we see to that. Returns whether workers cannot do the same."""
        datasets = epoch_listeners(loader.dataset)
        listeners = [*sampler_listeners(loader), *datasets]
        self._schedule.sampler_epoch = cursor.epoch
        if not self._announces:
            cursor.told = list(map(epoch_calls.epoch_attribute, listeners))
            return False
        epoch_calls.watch(listeners, self._schedule)
        # Ranks may have drawn different seeds, and may need their datasets to agree.
        common = world_size() == 1 or self._options.shard or self._options.seed is not None
        seed = self._seed if common else None
        told = [epoch_calls.tell(listener, cursor.epoch, seed) for listener in listeners]
        if datasets and self.staff.line is not None:
            self.staff.told += (told[-1],)
        return sum(map(epoch_calls.drew, datasets)) > 0

    def open(self, loader: DataLoader[Any], cursor: Cursor) -> Feed:
        """Begin an epoch, with the calls to the sampler and the draws in torch's order."""
        copies_are_stale = self._announce(loader, cursor)
        order = None
        if not self._is_stream:
            order = plan_epoch(loader, self._options, cursor, self._share, self._seed)
            order.restart()
            if cursor.total is not None:
                self._tally.epoch_samples = cursor.total * cursor.step // self._share.ranks
        if self._recipe is None:
            self._recipe = self._make_recipe(loader, cursor)
            if order is not None and self._workers and self._seed is None:
                order.restart()  # torch asks twice, and an eager sampler draws twice.
        if self._is_stream and self._seed is None:
            cursor.base_seed = self._recipe.seed
        if self.staff.line is None:
            self._recipe = dataclasses.replace(self._recipe, epoch=cursor.epoch)
        elif copies_are_stale:
            # In matching mode, new workers with the old seed would repeat the old ones' draws.
            seed = self._recipe.seed
            seed = seed if self._recipe.seeded else mix(seed, cursor.epoch) >> 2
            self._recipe = dataclasses.replace(self._recipe, epoch=cursor.epoch, seed=seed)
            self.staff.replace(self._recipe)
        feed = self._stream_feed(cursor) if order is None else self._map_feed(order)
        feed.start()
        return feed

    def has_more(self, loader: DataLoader[Any], cursor: Cursor) -> bool:
        """Whether the epoch has a batch after this place. The cursor is used up."""
        if self._is_stream:
            dataset = loader.dataset
            if not self._workers and isinstance(dataset, Iterator) and not is_stateful(dataset):
                return True  # Trying would consume it.
            ready: deque[Any] = deque()
            self.open(loader, cursor).fill(ready)
            return bool(ready)
        if isinstance(batching(loader)[0], Iterator):
            return True
        self._announce(loader, cursor)
        order = plan_epoch(loader, self._options, cursor, self._share, self._seed)
        order.restart()
        run = order.take(len(cursor.ahead) + 1)
        return run is not None and len(run.numbers) > len(cursor.ahead)

    def _make_recipe(self, loader: DataLoader[Any], cursor: Cursor) -> Recipe:
        seed = self._seed
        if seed is None:
            drawn = draw_seed(loader.generator)
            seed = cursor.base_seed or drawn  # A stream must be replayed as it first ran.
        elif loader.worker_init_fn and not self._splits_by_rank(loader):
            # Lightning's and transformers' set ranks apart there, and our seeding overrides it.
            seed = mix(seed, own_rank()) if own_rank() else seed
        recipe = Recipe(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            batch_size=loader.batch_size,
            batched=loader.batch_sampler is not None,
            drop_last=loader.drop_last,
            seeded=self._seed is not None,
            seed=seed,
            epoch=cursor.epoch,
            threads=self._options.threads,
            skip_errors=self._options.on_error == "skip",
        )
        if recipe.seeded and self._workers:
            owned = locate_generators(loader.dataset, loader.collate_fn)
            recipe = dataclasses.replace(recipe, twins=twin_salts(owned))
        return recipe if self.stage is None else self.stage.prepare(recipe)

    def _splits_by_rank(self, loader: DataLoader[Any]) -> bool:
        return bool(self._options.shard or samplers.existing_sharding(batching(loader)[0]))

    def _stream_feed(self, cursor: Cursor) -> Feed:
        assert self._recipe is not None
        if self._workers:
            line, told = self.staff.hire(self._recipe, self._workers), self.staff.told
            in_order = self._in_order or self._seed is not None
            check = self._resources.repeat_check
            return StreamFeed(line, cursor, told, self._prefetch or 2, in_order, check)
        if self._seed is None:
            draws = matching_draws(cursor, global_handles(), [])
        else:
            draws = SeededDraws(self._seed, cursor.epoch, [], among_ranks=False)
        feed = LocalStreamFeed(StreamFetcher(self._recipe, False), cursor, draws, self._tally)
        feed.open()
        return feed

    def _local_feed(self, fetcher: MapFetcher, order: Order) -> Feed:
        if fetcher.recipe.threads > 1 or (fetcher.recipe.seeded and not fetcher.pure):
            return SeededLocalFeed(fetcher, order, self._tally, self._resources.habits)
        return LazyFeed(fetcher, order, self._tally)

    def _map_feed(self, order: Order) -> Feed:
        recipe, options, staff = self._recipe, self._options, self.staff
        assert recipe is not None
        # With workers, it only tells what kind of dataset this is.
        if self._fetcher is not None:
            self._fetcher.close()
        fetcher = self._fetcher = make_fetcher(recipe)
        assert isinstance(fetcher, MapFetcher)
        if not self._workers:
            return self._local_feed(fetcher, order)
        if not recipe.seeded:
            line, order.told = staff.hire(recipe, self._workers), staff.told
            # After a `break`, kept workers would show how far they had got.
            run_ahead = fetcher.pure or self._announces or not self._persistent
            run_ahead = run_ahead and not shares_state(recipe.dataset, recipe.collate_fn)
            prefetch = self._prefetch or 2
            return MatchingFeed(line, order, recipe.threads, prefetch, self._in_order, run_ahead)
        divisible = fetcher.divisible and recipe.threads == 1 and not options.cluster

        def on_workers() -> SeededFeed:
            line, order.told = staff.hire(recipe, 1 if divisible else self._workers), staff.told
            return SeededFeed(line, order, recipe.threads, self._prefetch, divisible)

        wants_workers = recipe.worker_init_fn or self._timeout_s or fetcher.runs_user_code
        if wants_workers or not (options.auto and divisible):
            return on_workers()
        local = self._local_feed(fetcher, order)
        return TrialFeed(order, local, on_workers, self._resources.placement, self._tally.stats)

    def close(self, completed: bool = False) -> None:
        if self.closed or os.getpid() != self._pid:
            return
        self.closed = True
        self.staff.close(completed)
        for part in (self._fetcher, self.stage):
            if part is not None:
                part.close()
