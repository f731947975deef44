"""Puts a `Session` together: which pools it may use, and which `Dispatch` its epochs get."""

from __future__ import annotations

import functools
import multiprocessing
from typing import NamedTuple

from feedline.devices.stages import stage_for
from feedline.engine.dispatch import AnyWorker, Dispatch, RoundRobin
from feedline.engine.in_process import in_process
from feedline.engine.repeats import RepeatCheck, length_if_unsplit
from feedline.engine.resources import Resources
from feedline.engine.session import Backends, Session
from feedline.engine.tally import Tally
from feedline.engine.turns import OneReplica, Turns
from feedline.engine.window import Inbox, Window
from feedline.fetch.fast_paths import FastPaths, fast_paths_of, find_shortcuts
from feedline.fetch.recipe import Recipe
from feedline.fetch.startup import make_fetcher
from feedline.options import Config
from feedline.plan import user_state
from feedline.plan.mode import Mode, keeps_repeats
from feedline.plan.progress import Cursor
from feedline.plan.set_epoch.caller import SetEpochCaller
from feedline.plan.set_epoch.target import SetEpochReplayer
from feedline.reporting.sizes import parse_bytes
from feedline.sources.containers import has_rows_on_a_device
from feedline.stats import ReadPath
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
    fast_paths: FastPaths | None
    #: Whether it serves `epochs()`.
    for_epochs: bool
    keeps_workers: bool

    @property
    def is_tuned(self) -> bool:
        return self.config.options.auto and self.config.workers > 0 and not self.config.is_stream

    @property
    def divides_batches(self) -> bool:
        """Whether several workers may share one batch."""
        options, fast_paths = self.config.options, self.fast_paths
        if fast_paths is None or not self.mode.workers_are_interchangeable:
            return False
        return fast_paths.divisible and options.threads == 1 and not options.cluster


def without_impossible_workers(config: Config) -> Config:
    """For "auto": none in a daemon process, which may have no children, or for data on a GPU."""
    if not config.options.auto or config.options.cluster:
        return config
    if multiprocessing.current_process().daemon or has_rows_on_a_device(config.dataset):
        return config._replace(workers=0, timeout_s=0)
    return config


def read_path(config: Config) -> ReadPath:
    """How the next epoch would read the dataset."""
    if config.needs_torch_iterator:
        return ReadPath("plain", ("the loader runs on torch's own iterator",))
    if config.is_stream:
        return ReadPath("plain", ("a stream gives one sample at a time",))
    threads = config.options.threads
    return find_shortcuts(
        config.dataset, config.collate_fn, config.batched, threads
    ).path.in_practice()


def _recipe(config: Config, mode: Mode, cursor: Cursor, caller: SetEpochCaller) -> Recipe:
    # Kept workers have copies of the dataset, on which later epochs' calls must be repeated.
    replays = cursor.keeps_workers and (cursor.is_resumable or mode.counts_epochs)
    is_stateful = bool(user_state.stateful_parts(config.dataset))
    return Recipe(
        dataset=config.dataset,
        collate_fn=config.collate_fn,
        worker_init_fn=config.worker_init_fn,
        batch_size=config.batch_size,
        batched=config.batched,
        drop_last=config.drop_last,
        seeder=mode.seeder(cursor),
        replayer=SetEpochReplayer(caller.datasets if replays else []),
        epoch=cursor.start.random_epoch,
        worker_states=dict(cursor.worker_states),
        # Where any worker can redo a task, no sample depends on a worker's state.
        reports_state=is_stateful and not mode.workers_are_interchangeable,
        threads=config.options.threads,
        skip_errors=config.options.on_error == "skip",
    )


def assemble_session(
    config: Config, mode: Mode, cursor: Cursor, caller: SetEpochCaller, resources: Resources
) -> Session:
    """A session for the epoch of this cursor, with which its workers start."""
    recipe, for_epochs = _recipe(config, mode, cursor, caller), cursor.is_resumable
    # The types and the words are torch's.
    if not config.workers and config.timeout_s:
        raise AssertionError("timeout needs num_workers > 0")
    if config.workers and config.prefetch_factor == 0:
        raise AssertionError("prefetch_factor must be above 0")
    stage = stage_for(config, resources.pools.arena)
    recipe = recipe if stage is None else stage.prepare(recipe)
    fast_paths = None if config.is_stream else fast_paths_of(recipe)
    parts = _Parts(config, mode, recipe, resources, fast_paths, for_epochs, cursor.keeps_workers)
    tally = Tally(resources.stats, resources.log_once)
    tally.record_mode(mode.name, config.options.auto)
    tally.record_path(read_path(config) if fast_paths is None else fast_paths.path)
    session = Session(
        recipe,
        _backends(parts, tally),
        _window(parts),
        tally,
        functools.partial(_stream_dispatch if config.is_stream else _map_dispatch, parts),
        keeps_workers=cursor.keeps_workers,
        timeout_s=config.timeout_s,
        stage=stage,
    )
    resources.search_cache.forget_unused()
    resources.sessions.add(session)
    return session


def _backends(parts: _Parts, tally: Tally) -> Backends:
    config, resources, fast_paths = parts.config, parts.resources, parts.fast_paths
    needs_workers = config.worker_init_fn or config.timeout_s or not parts.divides_batches
    tries_both = parts.is_tuned and not (
        needs_workers or (fast_paths and fast_paths.runs_user_code)
    )
    here = None
    if tries_both or not config.workers:
        here = in_process(
            make_fetcher(parts.recipe, fast_paths=fast_paths), tally, resources.in_process_batch
        )
    return Backends(
        here,
        functools.partial(_start_workers, parts) if config.workers else None,
        resources.pools.arena.trim,
        resources.monitor if parts.is_tuned else None,
        Trial(resources.placement, resources.stats.cost) if tries_both else None,
    )


def _start_workers(parts: _Parts) -> Pool:
    config, mode, recipe, resources = parts.config, parts.mode, parts.recipe, parts.resources
    is_elastic = mode.workers_are_interchangeable and not config.is_stream
    recipe.replayer.begin()
    recipe.seeder.prepare()
    return resources.pools.start_pool(
        recipe,
        resources.monitor.tuning.workers if parts.is_tuned else config.workers,
        context=config.context,
        cluster=config.options.cluster,
        any_worker=is_elastic or not (config.is_stream or mode.in_order),
        elastic=is_elastic,
        more_pools=not parts.keeps_workers,
    )


def _window(parts: _Parts) -> Window:
    config = parts.config
    if config.options.memory_limit is not None:
        return Window(parse_bytes(config.options.memory_limit, "memory_limit"), initial_batches=1)
    limit = default_memory_limit() if config.workers else 0
    return Window(limit, initial_batches=1 if parts.divides_batches else config.workers)


def _stream_dispatch(parts: _Parts, cursor: Cursor, inbox: Inbox) -> Dispatch:
    config = parts.config
    if not config.workers:
        return OneReplica(cursor, inbox)
    # Replicas that share state with each other may split the stream through it.
    drops_repeats = config.workers > 1 and not (keeps_repeats(config) or parts.recipe.shares_state)
    length = functools.partial(length_if_unsplit, config.dataset, config.worker_init_fn)
    check = RepeatCheck(drops_repeats, length, parts.resources.log_once)
    prefetch = config.prefetch_factor or _TORCH_PREFETCH
    return Turns(cursor, inbox, config.workers, prefetch, parts.mode.in_order, check)


def _map_dispatch(parts: _Parts, cursor: Cursor, inbox: Inbox) -> Dispatch:
    config, mode, recipe, for_epochs = parts.config, parts.mode, parts.recipe, parts.for_epochs
    if mode.workers_are_interchangeable:
        threaded = config.options.threads > 1
        return AnyWorker(cursor, inbox, config.prefetch_factor, parts.divides_batches, threaded)
    assert parts.fast_paths is not None
    shares_state = config.workers > 0 and recipe.shares_state
    # Loading further ahead than torch would show in the dataset's state, or after a `break` in
    # the draws of persistent workers.
    would_show = shares_state or (config.workers > 0 and recipe.reports_state)
    reads_ahead = (parts.fast_paths.pure or for_epochs or not config.persistent) and not would_show
    # The next epoch's `set_epoch` would reach the workers while they load this one.
    ends_first = for_epochs and shares_state and recipe.replayer.has_targets
    prefetch = config.prefetch_factor or _TORCH_PREFETCH
    return RoundRobin(cursor, inbox, prefetch, mode.in_order, reads_ahead, ends_first)
