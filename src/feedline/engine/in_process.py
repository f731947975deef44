"""Loads in the training process, when the loop asks: for `num_workers=0`, and for "auto".

A pass through the fill loop costs more than a small batch does. So after a quick batch, the next
ones are handed over as `Deferred`, and the loop's `next` loads each of them directly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from feedline.batch.result import Cost, Deferred
from feedline.batch.task import Task
from feedline.engine.dispatch import Dispatch, MapDispatch
from feedline.engine.tally import Tally
from feedline.engine.turns import OneReplica
from feedline.fetch.fetcher import RecipeFetcher, Sink
from feedline.fetch.map_fetcher import MapFetcher
from feedline.fetch.stream_fetcher import StreamFetcher
from feedline.plan.stream_order import End
from feedline.transport import codec
from feedline.tuning import pacing

_MOST_DEFERRED = 128
_MOST_LOADED_AHEAD = 64
# Timing each batch that is quicker than this would slow it by several percent.
_TIMED_BATCH_S = 30e-6
# Reading larger batches together saves less than copying them apart costs.
_TINY_BATCH_BYTES = 8 << 10


class InProcess:
    """Loads batches in the training process. A subclass's `_step` takes a task and loads it."""

    def __init__(self, fetcher: RecipeFetcher, tally: Tally) -> None:
        self._fetcher, self._tally = fetcher, tally
        fetcher.count_into(tally.running_cost)
        self._batch_s = self._latest_s = math.inf
        #: When batches were last deferred, the cost until then, and how many are not timed.
        self._deferred: tuple[float, float, int] | None = None
        #: Whether a deferred batch was cut short, and so is lost.
        self.is_interrupted = False

    @property
    def is_idle(self) -> bool:
        """Whether it has handed over all that it has taken."""
        return True

    def load(self, dispatch: Dispatch, may_defer: bool) -> list[Any]:
        """The next outcomes, or none at the end."""
        if self._deferred is not None:
            since, cost_before_s, untimed = self._deferred
            self._tally.record_deferred(since, cost_before_s, untimed * self._batch_s)
        cost = self._tally.running_cost
        self._deferred, before_s = None, cost.busy_s
        outcomes = self._step(dispatch)
        if len(outcomes) == 1:
            # The quicker of two, since the first batch after a pause often finds the caches cold.
            seconds = cost.busy_s - before_s + 1e-9
            self._batch_s, self._latest_s = min(seconds, self._latest_s), seconds
            if may_defer and (count := min(int(pacing.TASK_S / self._batch_s), _MOST_DEFERRED)):
                later, count, untimed = self._later(dispatch, count, outcomes[0])
                self._deferred = (perf_counter(), cost.busy_s, count * untimed)
                outcomes += [Deferred(later)] * count
        return outcomes

    def _step(self, dispatch: Any) -> list[Any]:
        raise NotImplementedError

    def _later(self, dispatch: Any, count: int, example: Any) -> tuple[Iterator[Any], int, bool]:
        """At most `count` more outcomes, lazily; how many to defer; and whether they go untimed."""
        return self._one_by_one(dispatch), count, False

    def _one_by_one(self, dispatch: Dispatch) -> Iterator[Any]:
        try:
            while outcomes := self._step(dispatch):
                yield outcomes[0]
        except (Exception, KeyboardInterrupt):
            self.is_interrupted = True
            raise

    def forget(self) -> None:
        """The epoch has been given up."""

    def close(self) -> None:
        self._fetcher.close()


class _Stream(InProcess):
    """Reads a stream's only replica, a batch at a time."""

    _fetcher: StreamFetcher

    def _step(self, dispatch: OneReplica) -> list[Any]:
        outcome = self._fetcher.answer(dispatch.first_task(self._fetcher.status))
        return dispatch.end() if outcome is End else [outcome]


class _Direct(InProcess):
    """For a map dataset that loads under the trainer's own generators, or draws nothing."""

    _fetcher: MapFetcher
    _reads_together: bool | None = None

    @property
    def _load(self) -> Callable[[Any, int], Any]:
        """It may change from one epoch to the next, with the dataset's transform."""
        fetcher = self._fetcher
        is_as_it_is = fetcher.fast_paths.pure or not fetcher.recipe.seeder.is_per_sample
        return fetcher.load if is_as_it_is else fetcher.load_as_a_worker

    def _step(self, dispatch: MapDispatch) -> list[Any]:
        if (task := dispatch.take_now(1)) is None:
            return []
        dispatch.hand_over(1)
        [keys] = self._fetcher.prepare(task)
        return [self._load(keys, task.positions[0])]

    def _later(self, dispatch: Any, count: int, example: Any) -> tuple[Iterator[Any], int, bool]:
        if (task := dispatch.take_ahead(count)) is None:
            return super()._later(dispatch, count, example)
        fetcher, count = self._fetcher, len(task.numbers)
        dispatch.hand_over(count)
        batches, untimed = fetcher.prepare(task), self._batch_s < _TIMED_BATCH_S
        if not (untimed and fetcher.fast_paths.pure):
            return map(self._load, batches, task.positions), count, False
        if (together := self._read_together(batches, example)) is not None:
            return together, count, False
        return map(fetcher.load_untimed, batches, task.positions), count, True

    def _read_together(self, batches: Any, example: Any) -> Iterator[Any] | None:
        """Tiny batches in one read, where the loop may not edit the data in between."""
        if self._reads_together is None:
            is_tiny = _bytes_in(example) < _TINY_BATCH_BYTES
            self._reads_together = is_tiny and self._fetcher.may_load_ahead
        if not self._reads_together or type(batches) is not np.ndarray:
            return None
        start = perf_counter()
        try:
            packed = codec.pack_joined(self._fetcher.read_raw(batches.reshape(-1)), len(batches))
        except Exception:  # One by one, an error finds its batch.
            self._reads_together = False
            return None
        self._fetcher.cost.add(Cost(len(batches), batches.size, perf_counter() - start))
        return codec.unpack(packed)


def _bytes_in(batch: Any) -> int:
    if isinstance(batch, (dict, list)):
        return sum(map(_bytes_in, batch.values() if isinstance(batch, dict) else batch))
    return getattr(batch, "nbytes", 0)


class _TimedSink(Sink):
    def __init__(self) -> None:
        super().__init__()
        self._deadline = perf_counter() + 2 * pacing.TASK_S

    def add(self, outcome: Any) -> bool:
        self.outcomes.append(outcome)
        return perf_counter() < self._deadline


class _AsAWorker(InProcess):
    """Loads whole tasks as a worker would, for a map dataset that needs seeds, threads or skips.

    Saving and restoring the trainer's generators is costly, so a task is a few milliseconds' worth
    of batches. `estimate` says how many that is, and lasts across epochs.
    """

    _fetcher: MapFetcher

    def __init__(self, fetcher: MapFetcher, tally: Tally, estimate: pacing.Estimate) -> None:
        super().__init__(fetcher, tally)
        self._estimate = estimate
        self._rest: Task | None = None

    @property
    def is_idle(self) -> bool:
        return self._rest is None

    def _step(self, dispatch: MapDispatch) -> list[Any]:
        fetcher, count = self._fetcher, 1
        if fetcher.may_load_ahead:
            count = pacing.batches_per_task(self._estimate, fetcher.recipe.threads)
        if (task := self._rest or dispatch.take_now(min(count, _MOST_LOADED_AHEAD))) is None:
            return []
        sink = _TimedSink()
        fetcher.count_into(Cost())
        fetcher.load_task(task, sink)
        done = len(sink.outcomes)
        self._rest = task.cut(slice(done, None)) if done < len(task.numbers) else None
        dispatch.hand_over(done)
        self._estimate.update(fetcher.cost)
        self._tally.add(fetcher.cost, task.epoch)
        return sink.outcomes

    def _later(self, dispatch: Any, count: int, example: Any) -> tuple[Iterator[Any], int, bool]:
        return self._one_by_one(dispatch), 0 if self._fetcher.may_load_ahead else count, False

    def forget(self) -> None:
        self._rest = None


def in_process(fetcher: RecipeFetcher, tally: Tally, estimate: pacing.Estimate) -> InProcess:
    if not isinstance(fetcher, MapFetcher):
        return _Stream(fetcher, tally)
    return (
        _Direct(fetcher, tally)
        if fetcher.needs_no_seeding
        else _AsAWorker(fetcher, tally, estimate)
    )
