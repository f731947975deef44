"""Everything that a loader does beyond holding its arguments. It can drive torch's loaders too."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import multiprocessing.context
import operator
import os
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from feedline.devices.stages import check_device
from feedline.engine.epochs import Epochs
from feedline.engine.iterator import EpochIterator
from feedline.engine.resources import Resources
from feedline.engine.session import Session, sampler_listeners
from feedline.options import Options
from feedline.plan import checkpoint, epoch_calls, ranks, samplers
from feedline.plan.schedule import Schedule
from feedline.randomness.generators import Generators, draw_seed, global_handles
from feedline.sources.containers import epoch_listeners
from feedline.stats import logger
from feedline.system import torch_private


def needs_torch_iterator(loader: DataLoader[Any]) -> bool:
    context = loader.multiprocessing_context
    return isinstance(loader.dataset, (IterDataPipe, MapDataPipe)) or not (
        context is None or type(context).__module__ == multiprocessing.context.__name__
    )


def _mention_missed_epochs(schedule: Schedule, stop: int) -> None:
    last = schedule.cursor
    if last is not None and not last.finished and last.delivered <= 1:
        logger.warning(
            "Feedline: epochs() starts at epoch %d, because an earlier iter(loader) began epoch "
            "%d. To run that one too, first call loader.set_epoch(%d), or load the state again.",
            *(schedule.epoch, last.epoch, last.epoch),
        )
    elif last is not None and schedule.epoch >= stop:
        message = "Feedline: epochs(%d) yields nothing, because loader.epoch is already %d."
        logger.warning(message, stop, schedule.epoch)


class LoaderIterator(EpochIterator):
    """An iterator that owns its workers, and with `persistent_workers` serves every epoch."""

    def __init__(self, engine: Engine, loader: DataLoader[Any], options: Options) -> None:
        began = perf_counter()
        super().__init__(engine.session(loader, options), engine.resources.stats)
        self._engine, self._options = engine, options
        self.own_session()
        self._begin(loader, began)

    def _begin(self, loader: DataLoader[Any], began: float) -> None:
        schedule = self._engine.schedule
        cursor = schedule.upcoming()
        try:
            feed = self._session.open(loader, cursor)
        except BaseException:
            self._session.close()
            raise
        schedule.enter(cursor)
        self.attach(loader, cursor, feed, began)
        if not loader.persistent_workers:
            self.end_session_with_epoch()

    def _shutdown_workers(self) -> None:
        """Scripts call this on torch's iterator."""
        self._session.close()

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        began = perf_counter()
        self.abandon()
        self._engine.find_place(loader, self._options)
        if self._session.closed:
            self._session = self._engine.session(loader, self._options)
            self._stage = self._session.stage
            self.own_session()
        self._begin(loader, began)


class Engine:
    def __init__(self, schedule: Schedule | None = None) -> None:
        self.schedule = schedule or Schedule()
        self._resources = Resources()
        self._agreed_seed: int | None = None

    def __reduce__(self) -> Any:
        return Engine, (self.schedule,)

    @property
    def resources(self) -> Resources:
        if self._resources.pid != os.getpid():
            self._resources = Resources()
        return self._resources

    def check(self, loader: DataLoader[Any], options: Options) -> None:
        """Refuse options that this loader cannot honour."""
        if needs_torch_iterator(loader) and options != Options():
            raise ValueError(
                "DataPipes and custom multiprocessing contexts run on torch's own iterator, "
                "which has none of Feedline's options"
            )
        check_device(options)
        if options.cluster and not loader.num_workers:
            raise ValueError(f'cluster={options.cluster!r} needs num_workers above 0, or "auto"')
        if isinstance(loader.dataset, IterableDataset):
            options.check_stream()
        elif options.shard and (
            sharding := samplers.existing_sharding(torch_private.index_sampler(loader))
        ):
            raise ValueError(
                f"shard={options.shard!r} would shard twice, since {sharding[0]} already splits "
                "the data by rank. Drop shard=, or that sampler (in Lightning, pass "
                "use_distributed_sampler=False)."
            )
        if options.seeded:
            listeners = [*sampler_listeners(loader), *epoch_listeners(loader.dataset)]
            epoch_calls.watch(listeners, self.schedule)

    def session(self, loader: DataLoader[Any], options: Options, epochs: bool = False) -> Session:
        self.check(loader, options)
        schedule, share = self.schedule, ranks.share_for(options.shard)
        if options.seed is not None:
            schedule.seed = options.seed
        elif options.seeded and schedule.seed is None:
            schedule.seed = draw_seed(loader.generator)
        if schedule.seed is not None and schedule.seed != self._agreed_seed:
            explicit = options.seed is not None
            self._agreed_seed = schedule.seed = ranks.agree_on_seed(schedule.seed, explicit, share)
        if options.seeded and schedule.seed_is_common:
            options = dataclasses.replace(options, seed=schedule.seed)
        return Session(loader, options, self.resources, schedule, share, schedule.seed, epochs)

    def iterate(self, loader: DataLoader[Any], options: Options) -> torch_private.BaseIterator:
        if needs_torch_iterator(loader):
            self.check(loader, options)
            return torch_private.stock_iterator(loader)
        self.find_place(loader, options)
        return LoaderIterator(self, loader, options)

    def epochs(self, loader: DataLoader[Any], options: Options, stop: int) -> Epochs:
        if needs_torch_iterator(loader):
            raise ValueError("epochs() is not available for DataPipes and custom contexts")
        self.find_place(loader, options)
        self.schedule.fixed = None
        _mention_missed_epochs(self.schedule, stop)
        session = self.session(loader, options, epochs=True)
        return Epochs(loader, session, self.schedule, self.resources.stats, operator.index(stop))

    def find_place(self, loader: DataLoader[Any], options: Options) -> None:
        """If a loaded state may be at its epoch's very end, try, so that no epoch is empty."""
        schedule, pending = self.schedule, self.schedule.pending
        if pending is None or not pending.maybe_finished:
            return
        pending.maybe_finished = False
        session = self.session(loader, options)
        trial = copy.deepcopy(pending)
        with contextlib.closing(session), Generators(global_handles()).preserved():
            more = session.has_more(loader, trial)
        if not more:
            schedule.set_epoch(pending.epoch + 1)

    def state_dict(self, loader: DataLoader[Any], options: Options) -> dict[str, Any]:
        if needs_torch_iterator(loader):
            return {}
        seed = self.schedule.seed if options.seed is None else options.seed
        return checkpoint.save(loader, self.schedule, seed)

    def load_state_dict(
        self, loader: DataLoader[Any], options: Options, state: Mapping[str, Any]
    ) -> None:
        if needs_torch_iterator(loader) and not state:
            return
        cursor = checkpoint.load(loader, state, options.seed, options.seeded)
        schedule = self.schedule
        if state["seed"] is not None or not options.seeded:
            if state["seed"] != schedule.seed:
                self.close(loader)  # Persistent workers hold the old seed.
            schedule.seed = state["seed"]
        schedule.fixed = schedule.cursor = None
        schedule.set_epoch(cursor.epoch)
        schedule.pending = cursor
        listeners = [*sampler_listeners(loader), *epoch_listeners(loader.dataset)]
        for listener, epoch in zip(listeners, cursor.told, strict=False):
            if epoch is not None:
                listener.set_epoch(epoch)

    def close(self, loader: DataLoader[Any]) -> None:
        torch_private.forget_persistent_iterator(loader)
        self.resources.close()
