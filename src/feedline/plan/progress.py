"""How far a loader has got: the epoch that comes next, and the iterators that are under way.

An iterator counts once it is asked for a second batch. If it is dropped before that, it was a
peek, and the loader is as it was. So it is, too, while the iterator is kept after just one batch.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.plan.orders import Order
from feedline.plan.seeds import Seeds

#: Keeps the randomness of a redrawn epoch apart from that of other epochs.
_REDRAW = 1 << 32
#: After so many peeks in a row it is a loop that trains, and a loaded place is given up.
_PEEKS_AT_A_STATE = 8


class Start(NamedTuple):
    """Where an iterator begins."""

    epoch: int
    #: What a loaded state says beyond the epoch.
    saved: Mapping[str, Any] = {}
    #: From the third peek in a row, each has other randomness, so that a loop of peeks trains.
    redraw: int = 0

    @property
    def random_epoch(self) -> int:
        return self.epoch + self.redraw * _REDRAW

    @property
    def is_mid_epoch(self) -> bool:
        return bool(self.saved.get("position") or self.saved.get("ahead"))

    @property
    def may_restart(self) -> bool:
        """False where other ranks would go on from the state, and so take fewer steps."""
        return "rank" not in self.saved


@dataclass(eq=False)
class Cursor:
    """One iterator's place in its epoch: what `state_dict` is made from."""

    start: Start
    order: Order
    #: The users' objects as they were before the epoch.
    before: dict[str, Any]
    #: Whether the next iterator goes on from here if this one stops, as it does in `epochs()`.
    is_resumable: bool = False
    #: Whether its workers will serve the next epoch too.
    keeps_workers: bool = False
    #: What a state says of the epoch as a whole.
    details: dict[str, Any] = field(default_factory=dict)

    # From the iterator, which counts here directly, since a call for each batch would show.
    delivered: int = 0

    # From the dispatch.
    #: With `in_order=False`: how many batches are done without a gap, and which ones after that.
    out_of_turn: tuple[int, frozenset[int]] | None = None
    #: By worker, the states of its copy of the dataset after its latest delivered batch.
    worker_states: dict[int, Any] = field(init=False)

    # From `Progress`.
    is_counted: bool = False
    #: Whether its iterator is gone, or has moved on to another epoch.
    is_left: bool = False
    #: Whether a state was loaded before it had delivered anything.
    is_outdated: bool = False
    #: The cursor that has counted for the same epoch while this one might have been a peek.
    overtaken_by: Cursor | None = None

    def __post_init__(self) -> None:
        kept = self.before.get("workers", ()) if self.keeps_workers else ()
        self.worker_states = dict(self.start.saved.get("workers") or kept)
        self._first_states = dict(self.worker_states)

    def describe_epoch(self, details: dict[str, Any]) -> None:
        self.details = details

    @property
    def is_finished(self) -> bool:
        total = self.order.total
        return total is not None and self.delivered + len(self.order.skipped) >= total

    def record_worker_state(self, worker: int, states: Any) -> None:
        self.worker_states[worker] = states

    def record_out_of_turn(self, done: int, ahead: frozenset[int]) -> None:
        self.out_of_turn = done, ahead

    def set_resumable(self, is_resumable: bool) -> None:
        self.is_resumable = is_resumable

    def state(self) -> dict[str, Any]:
        done, ahead = self.out_of_turn or (self.delivered, self.order.skipped)
        state = self.details | self.order.state(done)
        workers = self.worker_states
        if "replicas" in state:  # One that has been read has its states in its own place.
            unread = (
                n for n, r in enumerate(state["replicas"]) if not {"snapshot", "origin"} & r.keys()
            )
            workers = {n: self._first_states[n] for n in unread if n in self._first_states}
        later = sorted(number - done for number in ahead)
        return state | {
            "ahead": later,
            "workers": list(map(list, workers.items())),
            "redraw": self.start.redraw,
        }


class Progress:
    """Which epoch is next, and which iterators are open. A framework's rebuilt loader shares it."""

    def __init__(self) -> None:
        self.seeds = Seeds()
        self._next = Start(0)
        #: The counted cursor that delivered last, unless `set_epoch` or a state came after that.
        self.current: Cursor | None = None
        #: The counted cursor that began last, and the one that `epochs()` has opened ahead.
        self.latest: Cursor | None = None
        self.upcoming: Cursor | None = None
        #: Cursors that may yet be peeks, each with how far `current` was when it began.
        self._tentative: list[tuple[Cursor, Any]] = []
        #: The peeks since an epoch last counted, and the `_delivery_stamp` at the latest.
        self._peeks = 0
        self._peeked_at: Any = None
        #: Whether an epoch has counted. Until then, a seed that a peek drew is not in the state.
        self.has_begun = False
        #: The epoch that a live `epochs()` is in, which no call may contradict.
        self.fixed: int | None = None
        #: The epoch and the pass that the loader's own sampler gives to whatever iterates over it.
        self.sampler_pass = (0, 0)

    def __getstate__(self) -> dict[str, Any]:
        live = dict.fromkeys(("current", "latest", "upcoming", "fixed", "_peeked_at"))
        return vars(self) | live | {"_tentative": [], "_next": self.next_start(redraws=False)}

    def set_sampler_pass(self, place: tuple[int, int]) -> None:
        self.sampler_pass = place

    @property
    def epoch(self) -> int:
        """The one that the next `iter()` runs."""
        if (cursor := self._interrupted()) is not None:
            return cursor.start.epoch
        # An iterator keeps its epoch until its first batch, as in `zip(loader, loader)`, and also
        # if that batch was its last.
        live = [one for one, _ in self._tentative] if self.fixed is None else []
        taken = (one.start.epoch for one in live if not one.delivered or one.is_finished)
        return max([self._next.epoch, *(epoch + 1 for epoch in taken)])

    @property
    def _peeks_so_far(self) -> int:
        return self._peeks + sum(
            bool(one.delivered and not one.is_finished) for one, _ in self._tentative
        )

    @property
    def trains_on_peeks(self) -> bool:
        """Whether there have been so many in a row that the state must count them."""
        return self._peeks >= _PEEKS_AT_A_STATE

    def _interrupted(self) -> Cursor | None:
        cursor = self.current
        return cursor if cursor and cursor.is_resumable and not cursor.is_finished else None

    def next_start(self, redraws: bool = True) -> Start:
        """`redraws` is False for `epochs()`, which is never a peek."""
        cursor, epoch = self._interrupted(), self.epoch
        if cursor is not None and (self.fixed is None or not redraws):
            return Start(epoch, cursor.state(), cursor.start.redraw)
        start = self._next if epoch == self._next.epoch else Start(epoch)
        if not redraws or self._peeks_so_far < (_PEEKS_AT_A_STATE if start.is_mid_epoch else 2):
            return start
        return Start(epoch, {} if start.is_mid_epoch else start.saved, self._peeks_so_far - 1)

    def set_epoch(self, epoch: int) -> None:
        epoch = operator.index(epoch)
        if epoch < 0:
            raise ValueError(f"an epoch cannot be negative, got {epoch}")
        if self.fixed is not None:
            check_fixed_epoch(epoch, self.fixed)
            return
        # A framework may name the epoch just after `iter()`, which must not lose the place in it.
        live = self.cursor_to_save()
        keeps = live is not None and live.start.epoch == epoch and not live.delivered
        interrupted = self._interrupted()
        start = self.next_start(redraws=False) if interrupted else self._next
        self.go_to(start if start.epoch == epoch else Start(epoch))
        self.current = live if keeps and not interrupted else None

    def go_to(self, start: Start) -> None:
        self._next, self._tentative, self._peeks = start, [], 0
        self.current = self.upcoming = self.fixed = None
        self.sampler_pass = (start.epoch, 0)

    def load(self, start: Start) -> None:
        for cursor, _ in self._tentative:
            cursor.is_outdated = not cursor.delivered
        peeks = start.redraw + 1 if start.redraw and not start.is_mid_epoch else 0
        self.go_to(start._replace(redraw=0) if peeks else start)
        self.latest, self.has_begun, self._peeks = None, True, peeks

    def forget_peeks(self) -> None:
        """Iterators that have not counted lose their hold on an epoch."""
        self._tentative = []

    def end_with(self, cursor: Cursor) -> None:
        """A loaded state has turned out to be at the end of this cursor's epoch."""
        workers = list(map(list, cursor.worker_states.items())) if cursor.keeps_workers else []
        self.go_to(Start(cursor.start.epoch + 1, {"workers": workers}))
        self.latest = cursor

    def begin(self, cursor: Cursor) -> None:
        """For an iterator that may turn out a peek."""
        self._tentative.append((cursor, self._delivery_stamp()))

    def _delivery_stamp(self) -> Any:
        """Changes whenever a counted iterator delivers."""
        return self.current and (self.current, self.current.delivered)

    def count(self, cursor: Cursor) -> None:
        """The cursor is about to deliver, and is no peek."""
        if self.fixed is not None and not cursor.is_resumable:
            # A further pass inside `epochs()`, as for an evaluation, leaves no trace.
            cursor.is_counted = True
            self._tentative = [entry for entry in self._tentative if entry[0] is not cursor]
            return
        if not cursor.is_counted:
            cursor.is_counted = self.has_begun = True
            for one, _ in self._tentative:
                if one is not cursor and one.start.random_epoch == cursor.start.random_epoch:
                    one.overtaken_by = cursor
            if cursor.is_resumable or any(one is cursor for one, _ in self._tentative):
                self._tentative = [
                    entry for entry in self._tentative if entry[0].start.epoch > cursor.start.epoch
                ]
                if cursor.is_resumable or cursor.start.epoch >= self._next.epoch:
                    self._next, self._peeks = Start(cursor.start.epoch + 1), 0
            self.latest, self.upcoming = cursor, None if self.upcoming is cursor else self.upcoming
        self.current = cursor

    def leave(self, cursor: Cursor) -> bool:
        """Its iterator is gone, or has ended. Returns whether it was a peek to be undone.

        In a loop of peeks only the first is, so that a sampler with a state goes on.
        """
        cursor.is_left = True
        if cursor.is_counted:
            self._peeks = 0
        if not any(one is cursor for one, _ in self._tentative):
            return False
        has_older, has_younger = (self._tentative[end][0] is not cursor for end in (0, -1))
        self._tentative = [entry for entry in self._tentative if entry[0] is not cursor]
        self._peeks += bool(cursor.delivered)
        current = self.current
        is_nested = has_older or (current and not (current.is_left or current.is_finished))
        is_first = self._peeks <= 1 or self._peeked_at != self._delivery_stamp()
        self._peeked_at = self._delivery_stamp()
        # A younger iterator is reading the same objects by now.
        return (is_first or bool(is_nested)) and not has_younger

    def cursor_to_save(self) -> Cursor | None:
        """The cursor that `state_dict` describes: the one that began or delivered last."""
        is_latest = self._tentative and self._tentative[-1][1] == self._delivery_stamp()
        if is_latest and self.fixed is None:
            return self._tentative[-1][0]
        return self.current

    def fix(self, epoch: int | None) -> None:
        self.fixed = epoch

    def open_ahead(self, cursor: Cursor | None) -> None:
        self.upcoming = cursor


def check_fixed_epoch(given: object, fixed: int) -> None:
    if given != fixed:
        raise ValueError(
            f"set_epoch({given}) was called while loader.epochs() is in epoch {fixed}, whose "
            "loading has begun. Remove the call, or loop with `for batch in loader`."
        )
