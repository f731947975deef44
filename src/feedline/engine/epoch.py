"""One pass over the data, and the loop that fills it with batches."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

from feedline.engine.session import LoaderTimeout, Session
from feedline.plan.bookkeeper import Bookkeeper
from feedline.plan.progress import Cursor


class Epoch:
    """Moves batches from an order, through a session's workers, into `ready`.

    It begins to load as soon as it is made. It only borrows the session, which its iterator owns.
    """

    def __init__(self, cursor: Cursor, session: Session, bookkeeper: Bookkeeper) -> None:
        self.cursor, self.session, self.bookkeeper = cursor, session, bookkeeper
        #: The outcomes that the loop gets next. `batch/result.py` lists their kinds.
        self.ready: deque[Any] = deque()
        self.has_ended = self._is_interrupted = False
        try:
            self._epoch_calls = session.missed_calls() or ()
            self.dispatch = session.begin_epoch(cursor)
            self.send()
        except BaseException:
            session.close()
            raise

    def fill(self, may_defer: bool = True) -> None:
        """The fill loop. Makes at least one outcome ready, or none at the end."""
        session, dispatch = self.session, self.dispatch
        if session.is_on_workers:
            session.receive(wait=False)
        while not (outcomes := dispatch.deliver()):
            if not session.is_on_workers:
                outcomes = session.load_here(dispatch, may_defer)
                break
            if dispatch.is_finished:
                break
            self.send(is_waiting=True)
            if not dispatch.is_finished:
                session.receive(wait=True)
                self._tune(0)
        self.ready += outcomes
        self._tune(len(outcomes))
        self.send()

    def send(self, is_waiting: bool = False) -> None:
        """Give the workers as much as they should have."""
        if self.session.is_on_workers:
            assignments = self.dispatch.plan(self.session.capacity(), is_waiting)
            self.session.send(assignments, self._epoch_calls)

    def _tune(self, delivered: int) -> None:
        total, done = self.cursor.order.total, self.cursor.delivered + delivered
        self.session.tune(delivered, math.inf if total is None else total - done)

    def fill_or_close(self) -> None:
        """Run `fill`. If that is interrupted a task may be lost, so the session is closed."""
        if not self._can_go_on():
            return
        session, bookkeeper = self.session, self.bookkeeper
        try:
            if bookkeeper.is_watching:
                reads_originals = not session.is_on_workers or session.recipe.shares_state
                with bookkeeper.watching(reads_originals):
                    self.fill(may_defer=False)
            else:
                self.fill()
            bookkeeper.report_restart()
        except LoaderTimeout:
            raise
        except BaseException:
            self._is_interrupted = True
            session.close()
            raise

    def _can_go_on(self) -> bool:
        session = self.session
        if session.has_workers and session.is_inherited:
            raise RuntimeError("an iterator with workers cannot be used in a forked child")
        if not (self._is_interrupted or session.is_broken):
            return True
        if self.cursor.is_finished:
            return False
        raise RuntimeError(
            "this iterator's workers were stopped, by close(), load_state_dict(), an interruption "
            "or an earlier error. Call iter(loader) for a new epoch, or load its state_dict() to "
            "go on."
        )

    def end(self) -> Exception | None:
        """After its last batch. Returns the sampler's error, if that is what ended it."""
        self.has_ended = True
        if (error := self.dispatch.take_error()) is None:
            self.bookkeeper.check_in(at_the_end=True)
        self.bookkeeper.leave()
        return error

    def abandon(self) -> None:
        """Give up the rest, and leave the workers ready for another epoch."""
        self.ready.clear()
        self.has_ended = True
        if not self.session.is_closed:
            try:
                self.session.drain(self.cursor.order.batching.epoch)
            except BaseException:
                self.session.close()
                raise

    def leave(self) -> None:
        """Its iterator has been dropped."""
        session = self.session
        if session.is_inherited:
            return
        if not session.keeps_workers:
            session.close()
        was_undone = self.bookkeeper.leave()
        if was_undone and session.recipe.has_stateful_stream:
            session.close()  # A peek has moved the workers' replicas on.
