"""An iterable dataset in the training process."""

from __future__ import annotations

from collections import deque
from typing import Any

from feedline.batch.task import Task
from feedline.engine.feed import Feed
from feedline.engine.seeded_local_feed import as_a_worker
from feedline.engine.tally import Tally
from feedline.fetch.stream_fetcher import End, Start, StreamFetcher
from feedline.plan.sampler_draws import Draws
from feedline.plan.schedule import Cursor


class LocalStreamFeed(Feed):
    def __init__(self, fetcher: StreamFetcher, cursor: Cursor, draws: Draws, tally: Tally) -> None:
        self._fetcher, self._cursor, self._draws = fetcher, cursor, draws
        fetcher.cost = tally.stats.cost
        cursor.replicas = cursor.replicas or [(0, None)]
        self._first = True
        fetcher.enter(Task(cursor.epoch, range(0), (), ()))

    def _under(self, draws: Any) -> Any:
        return as_a_worker(draws) if self._fetcher.recipe.seeded else draws

    def open(self) -> None:
        with self._under(self._draws.starting()):
            self._fetcher.open(Start(*self._cursor.replicas[0]))

    def fill(self, ready: deque[Any]) -> None:
        fetcher, cursor = self._fetcher, self._cursor
        if self._first or self._draws.private:
            self._first = False
            with self._under(self._draws.pulling()):
                outcome = fetcher.load()
        else:
            outcome = fetcher.load()
        state = fetcher.notes.pop().state
        if outcome is End:
            cursor.total = cursor.delivered
            return
        ready.append(outcome)
        batches, earlier = cursor.replicas[0]
        cursor.replicas[0] = (batches + 1, state or earlier)
