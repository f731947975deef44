"""Reads a source in the training process or on workers, whichever proves faster."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from feedline.engine.feed import Feed
from feedline.engine.map_feeds import SeededFeed
from feedline.plan.orders import Order
from feedline.stats import Decision, Stats
from feedline.tuning.placement import Placement

_IN_PROCESS_TRIAL_S = 0.02
_WORKERS_TRIAL_S = 0.5


class TrialFeed(Feed):
    """Both feeds take from one order, so the batches are the same whenever it switches."""

    def __init__(
        self,
        order: Order,
        local: Feed,
        hire: Callable[[], SeededFeed],
        placement: Placement,
        stats: Stats,
    ) -> None:
        self._order, self._local, self._hire = order, local, hire
        self._placement, self._stats = placement, stats
        self._workers: SeededFeed | None = None
        self._hired = False
        self._when_loaded: Callable[[], object] = lambda: None
        self._restart()

    def _restart(self) -> None:
        cost = self._stats.cost
        self._batches_before, self._load_before_s = cost.batches, cost.fetch_s + cost.collate_s
        self._waited_s = 0.0

    def _measured(self) -> tuple[float, float]:
        """The batches loaded since `_restart`, and the seconds that they took."""
        cost = self._stats.cost
        return (
            cost.batches - self._batches_before,
            cost.fetch_s + cost.collate_s - self._load_before_s,
        )

    def when_loaded(self, action: Callable[[], object]) -> None:
        self._when_loaded = action
        if self._workers is not None:
            self._workers.when_loaded(action)

    def start(self) -> None:
        began = perf_counter()
        if self._placement.on_workers and not self._hired:
            self._restart()
            self._hired, self._workers = True, self._hire()
            self._workers.when_loaded(self._when_loaded)
        if self._workers is not None:
            self._workers.start()
        self._waited_s += perf_counter() - began

    def fill(self, ready: deque[Any]) -> None:
        if not self._hired and self._local.between_runs:
            self._judge_in_process()
        if self._workers is not None:
            began = perf_counter()
            self._workers.fill(ready)
            self._waited_s += perf_counter() - began
            self._judge_workers(self._workers, ended=not ready)
            if ready:
                return
            self._workers = None
        self._local.fill(ready)

    def _judge_in_process(self) -> None:
        batches, seconds = self._measured()
        if seconds < _IN_PROCESS_TRIAL_S or batches < 3:
            return
        self._restart()
        total = self._order.cursor.total
        left = math.inf if total is None else total - self._order.taken
        if reason := self._placement.note_in_process(seconds / batches, left):
            self.start()
            self._stats.decisions.append(Decision(self._stats.workers, 1, reason))

    def _judge_workers(self, workers: SeededFeed, ended: bool) -> None:
        batches, seconds = self._measured()
        due = self._waited_s > _WORKERS_TRIAL_S or (ended and self._waited_s > _IN_PROCESS_TRIAL_S)
        if not (due and batches >= 3 and self._placement.on_workers):
            return
        waited_s = self._waited_s
        self._restart()
        if reason := self._placement.note_on_workers(waited_s / batches, seconds / batches):
            workers.take_no_more()
            self._stats.workers = 0
            self._stats.decisions.append(Decision(0, 1, reason))

    def abandon(self) -> None:
        if self._workers is not None:
            self._workers.abandon()
