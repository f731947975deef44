"""Puts a `Session` together: which pools it may use, and which `Dispatch` its epochs get."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from feedline.devices.stages import stage_for
from feedline.engine.dispatch import AnyWorker, Dispatch, RoundRobin
from feedline.engine.in_process import in_process
from feedline.engine.repeats import RepeatCheck, length_if_unsplit
from feedline.engine.resources import Resources
from feedline.engine.session import Pools, Session
from feedline.engine.tally import Tally
from feedline.engine.turns import OneReplica, Turns
from feedline.engine.window import Inbox, Window
from feedline.fetch.reading import Reading, reading_of
from feedline.fetch.recipe import Recipe
from feedline.fetch.startup import make_fetcher
from feedline.options import Config
from feedline.plan import own_state
from feedline.plan.listeners import Follower
from feedline.plan.mode import Mode, Routing, keeps_repeats
from feedline.plan.progress import Cursor, Start
from feedline.randomness.seeder import Seeder
from feedline.reporting.sizes import parse_bytes
from feedline.tuning.monitor import default_memory_limit
from feedline.tuning.placement import Trial
from feedline.workers.pool import Pool

_TORCH_PREFETCH = 2


class _Parts(NamedTuple):
    """All that a session is made from."""

    config: Config
    mode: Mode
    recipe: Recipe
    resources: Resources
    #: None for a stream.
    reading: Reading | None
    #: Whether it serves `epochs()`.
    overlaps: bool

    @property
    def is_tuned(self) -> bool:
        return self.config.options.auto and not self.config.is_stream

    @property
    def is_kept(self) -> bool:
        return self.overlaps or self.config.persistent

    @property
    def divides_batches(self) -> bool:
        """Whether several workers may share one batch."""
        options, reading = self.config.options, self.reading
        if reading is None or self.mode.routing is not Routing.ANY_WORKER:
            return False
        return reading.divisible and options.threads == 1 and not options.cluster


def recipe_for(
    config: Config,
    mode: Mode,
    seeder: Seeder,
    follower: Follower,
    start: Start,
    worker_states: dict[int, Any],
) -> Recipe:
    return Recipe(
        dataset=config.dataset,
        collate_fn=config.collate_fn,
        worker_init_fn=config.worker_init_fn,
        batch_size=config.batch_size,
        batched=config.batched,
        drop_last=config.drop_last,
        seeder=seeder,
        follower=follower,
        epoch=start.random_epoch,
        worker_states=worker_states,
        # Where any worker can redo a task, no sample depends on a worker's state.
        reports_state=not mode.retries and bool(own_state.stateful_parts(config.dataset)),
        threads=config.options.threads,
        skip_errors=config.options.on_error == "skip",
    )


def assemble_session(
    config: Config, mode: Mode, recipe: Recipe, resources: Resources, overlaps: bool
) -> Session:
    """Its workers start with its first epoch. `overlaps` is for `epochs()`."""
    # The types and the words are torch's.
    if not config.workers and config.timeout_s:
        raise AssertionError("timeout needs num_workers > 0")
    if config.workers and config.prefetch_factor == 0:
        raise AssertionError("prefetch_factor must be above 0")
    stage = stage_for(config, resources.pools.arena)
    recipe = recipe if stage is None else stage.prepare(recipe)
    reading = None if config.is_stream else reading_of(recipe)
    parts = _Parts(config, mode, recipe, resources, reading, overlaps)
    tally = Tally(resources.stats, resources.remark)
    tally.note_mode(mode.name, config.options.auto)
    session = Session(
        recipe,
        _pools(parts, tally),
        _window(parts),
        tally,
        functools.partial(_stream_dispatch if config.is_stream else _map_dispatch, parts),
        keeps_workers=parts.is_kept and config.workers > 0,
        timeout_s=config.timeout_s,
        stage=stage,
    )
    resources.memory.forget_unused()
    resources.sessions.add(session)
    return session


def _pools(parts: _Parts, tally: Tally) -> Pools:
    config, _, recipe, resources, reading, _ = parts
    needs_workers = config.worker_init_fn or config.timeout_s or not parts.divides_batches
    tries_both = parts.is_tuned and not (needs_workers or (reading and reading.runs_user_code))
    here = None
    if tries_both or not config.workers:
        here = in_process(make_fetcher(recipe, reading=reading), tally, resources.in_process_batch)
    return Pools(
        here,
        functools.partial(_start_workers, parts) if config.workers else None,
        resources.pools.arena.trim,
        resources.monitor if parts.is_tuned else None,
        Trial(resources.placement, resources.stats.cost) if tries_both else None,
    )


def _start_workers(parts: _Parts) -> Pool:
    config, mode, recipe, resources, _, _ = parts
    recipe.follower.begin()
    recipe.seeder.prepare()
    return resources.pools.start_pool(
        recipe,
        resources.monitor.tuning.workers if parts.is_tuned else config.workers,
        context=config.context,
        cluster=config.options.cluster,
        any_worker=not config.is_stream and (mode.retries or not mode.in_order),
        elastic=mode.retries and not config.is_stream,
        more_pools=not parts.is_kept,
    )


def _window(parts: _Parts) -> Window:
    config = parts.config
    if config.options.memory_limit is not None:
        return Window(parse_bytes(config.options.memory_limit, "memory_limit"), blind_batches=1)
    limit = default_memory_limit() if config.workers else 0
    return Window(limit, blind_batches=1 if parts.divides_batches else config.workers)


def _stream_dispatch(parts: _Parts, cursor: Cursor, inbox: Inbox) -> Dispatch:
    config = parts.config
    if not config.workers:
        return OneReplica(cursor, inbox)
    # Replicas that share state with each other may split the stream through it.
    mends = config.workers > 1 and not (keeps_repeats(config) or parts.recipe.shares_state)
    length = functools.partial(length_if_unsplit, config.dataset, config.worker_init_fn)
    check = RepeatCheck(mends, length, parts.resources.remark)
    prefetch = config.prefetch_factor or _TORCH_PREFETCH
    return Turns(cursor, inbox, config.workers, prefetch, parts.mode.in_order, check)


def _map_dispatch(parts: _Parts, cursor: Cursor, inbox: Inbox) -> Dispatch:
    config, mode, recipe, _, reading, overlaps = parts
    if mode.routing is Routing.ANY_WORKER:
        threaded = config.options.threads > 1
        return AnyWorker(cursor, inbox, config.prefetch_factor, parts.divides_batches, threaded)
    assert reading is not None
    shares_state = config.workers > 0 and recipe.shares_state
    # Loading further ahead than torch would show in the dataset's state, or after a `break` in
    # the draws of persistent workers.
    would_show = shares_state or (config.workers > 0 and recipe.reports_state)
    reads_ahead = (reading.pure or overlaps or not config.persistent) and not would_show
    # The next epoch's `set_epoch` would reach the workers while they load this one.
    ends_first = overlaps and shares_state and recipe.follower.has_listeners
    prefetch = config.prefetch_factor or _TORCH_PREFETCH
    return RoundRobin(cursor, inbox, prefetch, mode.in_order, reads_ahead, ends_first)
