"""What `iter(loader)` returns."""

from __future__ import annotations

import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader

from feedline.batch.result import Deferred, Failure
from feedline.engine.feed import Feed
from feedline.engine.line import LoaderTimeout
from feedline.engine.session import Session
from feedline.plan.schedule import Cursor
from feedline.stats import TRAINER, Span, Stats
from feedline.system import torch_private

_NOTED_WAIT_S = 0.0005
_CHECKUP_INTERVAL_S = 1.0
_profiler_running = torch_private.profiler_running

#: Each is called with any loader that begins an epoch.
epoch_observers: list[Callable[[DataLoader[Any]], object]] = []


class EpochIterator(torch_private.BaseIterator):
    """One epoch's batches. Frameworks check for the base class; nothing of it is used."""

    def __init__(self, session: Session, stats: Stats) -> None:
        self._session, self._stats, self._stage = session, stats, session.stage
        self._ready: deque[Any] = deque()
        self._pid = os.getpid()
        self._ends_session = False

    def attach(self, loader: DataLoader[Any], cursor: Cursor, feed: Feed, began: float) -> None:
        self._cursor, self._feed = cursor, feed
        self._index_sampler = torch_private.index_sampler(loader)
        self._reported_length = torch_private.reported_stream_length(loader)
        self._ready.clear()
        self._ended = False
        self._began = began
        self._last = perf_counter()
        self._stats.wait_s += self._last - began
        self._stats.loop_s += self._last - began
        self._stats.first_batch_s = None
        self._checkup_due = 0.0
        for observer in epoch_observers:
            observer(loader)

    def own_session(self) -> None:
        weakref.finalize(self, self._session.close)

    def end_session_with_epoch(self) -> None:
        self._ends_session = True
        self._feed.when_loaded(self._session.staff.dismiss)

    def __next__(self) -> Any:
        ready = self._ready
        if not ready:
            # The range costs more than a small batch does.
            if _profiler_running():
                with torch.profiler.record_function("enumerate(DataLoader)#Feedline.__next__"):
                    self.fill()
            else:
                self.fill()
            if not ready:
                raise StopIteration
        batch = ready.popleft()
        if type(batch) is Deferred:
            batch = batch.next()
        self._cursor.delivered += 1
        self._stats.batches += 1
        if type(batch) is Failure:
            try:
                batch.throw()
            finally:
                del batch
        if self._reported_length is not None and self._cursor.delivered > self._reported_length:
            warnings.warn(
                f"Length of IterableDataset was reported to be {self._reported_length}, but "
                f"{self._cursor.delivered} samples have been fetched. Do all workers yield them?",
                stacklevel=2,
            )
        return batch if self._stage is None else self._stage.finish(batch)

    def fill(self) -> bool:
        """Load what comes next without delivering it. Returns whether there is anything."""
        if self._ended or self._ready:
            return bool(self._ready)
        session, stats = self._session, self._stats
        if session.staff.line is not None:
            self._check_workers()
        if stats.observer is not None:
            stats.observer.asked()
        start = perf_counter()
        try:
            self._feed.fill(self._ready)
        except LoaderTimeout:
            raise
        except BaseException:
            if session.staff.line is not None:  # An interruption may have come in mid-step.
                session.close()
            raise
        end = perf_counter()
        stats.wait_s += end - start
        stats.loop_s += end - self._last
        self._last = end
        if end - start > _NOTED_WAIT_S:
            stats.spans.append(Span(TRAINER, start, end))
        if stats.observer is not None:
            stats.observer.answered()
        if end > self._checkup_due:
            self._checkup_due = end + _CHECKUP_INTERVAL_S
            if stats.first_batch_s is None:
                stats.first_batch_s = end - self._began
            stats.checkup()
        if self._ready:
            return True
        self._ended = True
        if self._ends_session:
            session.close(completed=True)
        return False

    def _check_workers(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("an iterator with workers cannot be used in a forked child")
        if self._session.closed and not self._cursor.finished:
            raise RuntimeError(
                "this iterator's workers were stopped, by close(), an interruption or an earlier "
                "error. Call iter(loader) for a new epoch, or load its state_dict() to go on."
            )

    def abandon(self) -> None:
        """Give up the rest of the epoch, and leave the workers ready for another."""
        self._ready.clear()
        self._ended = True
        if not self._session.closed:
            try:
                self._feed.abandon()
            except BaseException:
                self._session.close()
                raise

    def __len__(self) -> int:
        return len(self._index_sampler)
