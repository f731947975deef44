"""What `iter(loader)` returns."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from feedline.batch.result import Deferred, Failure
from feedline.engine.engine import Engine
from feedline.engine.epoch import Epoch
from feedline.engine.session import Session
from feedline.engine.tally import WaitTimer
from feedline.options import Config
from feedline.plan import planner
from feedline.stats import Stats
from feedline.system import torch_private

_profiler_running = torch_private.profiler_running


class CloseOnDrop:
    """Calls a function when the last reference to this object is dropped, or when asked."""

    def __init__(self, function: Callable[[], object]) -> None:
        self.end = weakref.finalize(self, function)


class EpochIterator(torch_private.BaseIterator):
    """Hands the loop the batches that its `Epoch` has made ready.

    Frameworks check for the base class; nothing of it is used.
    """

    def __init__(self, config: Config, stats: Stats, epoch: Epoch, began: float) -> None:
        self._config, self._stats = config, stats
        self._epoch, self._bookkeeper, self._session = epoch, epoch.bookkeeper, epoch.session
        self._ready, self._cursor, self._stage = epoch.ready, epoch.cursor, epoch.session.stage
        self._reported_length = config.reported_length
        self._timer = WaitTimer(stats, began)
        self._bookkeeper.report_restart()

    def __next__(self) -> Any:
        ready, cursor, bookkeeper = self._ready, self._cursor, self._bookkeeper
        if cursor.delivered >= bookkeeper.next_check or bookkeeper.progress.current is not cursor:
            try:
                if bookkeeper.is_superseded:
                    return self._begin_again()
                self._check_in()
            except KeyboardInterrupt:  # The epoch counts even if Ctrl-C cuts the check short.
                self._check_in()
                raise
        if not ready:
            # `record_function` costs more than a small batch, so it is only for profiling.
            if _profiler_running():
                with torch.profiler.record_function("enumerate(DataLoader)#Feedline.__next__"):
                    self._make_ready()
            else:
                self._make_ready()
            if not ready:
                raise StopIteration
        batch = ready.popleft()
        if type(batch) is Deferred:
            try:
                batch = batch.next()
            except StopIteration:  # There were fewer than had been deferred.
                ready.clear()
                return self.__next__()
        cursor.delivered += 1
        self._stats.batches += 1
        if type(batch) is Failure:
            try:
                batch.throw()
            finally:
                del batch
        if self._reported_length is not None and cursor.delivered > self._reported_length:
            warnings.warn(
                f"Length of IterableDataset was reported to be {self._reported_length}, but "
                f"{cursor.delivered} samples have been fetched. Do all workers yield them?",
                stacklevel=2,
            )
        return batch if self._stage is None else self._stage.finish(batch)

    def _begin_again(self) -> Any:
        """Returns the first batch from the loader's present place."""
        raise NotImplementedError

    def _check_in(self) -> None:
        if not self._epoch.has_ended:
            self._bookkeeper.check_in()

    def _make_ready(self) -> None:
        epoch = self._epoch
        if not (epoch.has_ended or self._ready):
            self._timer.asked()
            if torch.is_inference_mode_enabled() and self._session.loads_ahead:
                # Later batches are made now too, and their steps may need autograd.
                with torch.inference_mode(False), torch.no_grad():
                    epoch.fill_or_close()
            else:
                epoch.fill_or_close()
            if self._session.has_workers and not self._session.is_closed:
                self._after_filling()
            self._timer.answered()
            if not self._ready:
                self._end()

    def _after_filling(self) -> None:
        if not self._session.keeps_workers and self._epoch.dispatch.is_loaded:
            self._session.dismiss()

    def _end(self) -> None:
        error = self._epoch.end()
        if self._is_last():
            self._session.close(completed=True)
        if error is not None:
            try:
                raise error
            finally:
                del error  # The traceback refers to this frame.

    def _is_last(self) -> bool:
        """Whether the workers end with this epoch."""
        return not self._session.keeps_workers

    def __len__(self) -> int:
        config = self._config
        return planner.sharded_length(config) if config.options.shard else len(config.sampler)


class LoaderIterator(EpochIterator):
    """The iterator of `iter(loader)`. It owns its session: with `persistent_workers`, for good.

    `read` gives the configuration of the loader that torch passes to `_reset`.
    """

    def __init__(self, engine: Engine, loader: Any, read: Callable[[Any], Config]) -> None:
        self._engine, self._read = engine, read
        self._alias: weakref.ref[LoaderIterator] | None = None
        self._begin(loader, None)

    def _begin(self, loader: Any, session: Session | None) -> None:
        began, config = perf_counter(), self._read(loader)
        if session is not None:
            config = config._replace(workers=self._config.workers)
        self._open(config, session, began)
        for observer in epoch_observers:
            observer(loader)

    def _begin_again(self) -> Any:
        self._leave()
        self._session.close()
        self._open(self._config, None, perf_counter())
        return next(self)

    def _open(self, config: Config, session: Session | None, began: float) -> None:
        epoch = self._engine.open_next(config, session)
        if epoch.session is not session:
            self._closer = CloseOnDrop(epoch.session.close)
        super().__init__(config, self._engine.stats, epoch, began)
        self._hand_to(self)

    def _hand_to(self, holder: LoaderIterator) -> None:
        """The epoch is left when `holder` is dropped."""
        if (earlier := vars(self).get("_leave")) is not None:
            earlier.detach()
        self._leave = weakref.finalize(holder, self._epoch.leave)
        self._leave.atexit = False

    def for_the_loop(self) -> LoaderIterator:
        """An alias that shares this iterator's attributes.

        With persistent workers, the loader keeps this iterator for ever. The loop gets the alias,
        so that we notice when the loop drops it, as it does after a peek.
        """
        alias = self._alias() if self._alias else None
        if alias is None:
            alias = object.__new__(LoaderIterator)
            alias.__dict__, self._alias = self.__dict__, weakref.ref(alias)
        self._hand_to(alias)
        return alias

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._leave()
        self._epoch.abandon()
        self._begin(loader, self._session)

    def _shutdown_workers(self) -> None:
        """Scripts call this on torch's iterator."""
        self._session.close()


#: Each is called with any loader that begins an epoch.
epoch_observers: list[Callable[[Any], object]] = []
