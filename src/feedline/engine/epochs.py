"""`loader.epochs(n)`: one set of workers that loads each epoch while the one before it ends."""

from __future__ import annotations

import weakref
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from feedline.engine.feed import Feed
from feedline.engine.iterator import EpochIterator
from feedline.engine.session import Session
from feedline.plan.schedule import Cursor, Schedule
from feedline.stats import Stats


class _Upcoming:
    """An epoch that is opened as soon as the workers are free, or else when it is due."""

    def __init__(self, loader: DataLoader[Any], session: Session, cursor: Cursor) -> None:
        self._loader, self._session, self.cursor = loader, session, cursor
        self._feed: Feed | None = None

    def load(self) -> Feed:
        if self._feed is None:
            self._feed = self._session.open(self._loader, self.cursor)
        else:
            self._feed.start()
        return self._feed


class Batches(EpochIterator):
    """One epoch of `epochs()`. Its length is the number of batches that it yields."""

    loader: DataLoader[Any]
    keep_alive: object

    def __len__(self) -> int:
        cursor = self._cursor
        if cursor.total is not None:
            return cursor.total
        return len(self.loader) - cursor.start // cursor.step


class _Lifetime:
    """The workers end when the `Epochs` and all of its `Batches` have been dropped."""


class Epochs:
    def __init__(
        self, loader: DataLoader[Any], session: Session, schedule: Schedule, stats: Stats, stop: int
    ) -> None:
        self._loader, self._session, self._schedule = loader, session, schedule
        self._stats, self._stop = stats, stop
        self._batches: Batches | None = None
        self._upcoming: _Upcoming | None = None
        self._lifetime = _Lifetime()
        weakref.finalize(self._lifetime, session.close)
        weakref.finalize(self, setattr, schedule, "fixed", None)
        if schedule.epoch < stop:
            self._upcoming = _Upcoming(loader, session, schedule.upcoming())
            self._upcoming.load()

    def __iter__(self) -> Epochs:
        return self

    def __len__(self) -> int:
        return self._stop - self._upcoming.cursor.epoch if self._upcoming else 0

    def __next__(self) -> tuple[int, Batches]:
        began = perf_counter()
        upcoming, session = self._upcoming, self._session
        if upcoming is None:
            session.close()
            self._batches = self._schedule.fixed = None
            raise StopIteration
        if session.closed:
            raise RuntimeError("the loader's workers were stopped; call epochs() again to go on")
        if self._batches is not None:
            self._batches.abandon()
        cursor, feed = upcoming.cursor, upcoming.load()
        self._schedule.enter(cursor)
        self._schedule.fixed = cursor.epoch
        batches = self._batches = Batches(session, self._stats)
        batches.attach(self._loader, cursor, feed, began)
        batches.loader, batches.keep_alive = self._loader, self._lifetime
        self._upcoming = None
        if cursor.epoch + 1 < self._stop:
            self._upcoming = _Upcoming(self._loader, session, Cursor(cursor.epoch + 1))
            feed.when_loaded(self._upcoming.load)
        else:
            batches.end_session_with_epoch()
        return cursor.epoch, batches
