"""Loads the batches of one replica of an iterable dataset."""

from __future__ import annotations

from time import perf_counter
from typing import Any

from feedline.batch.fingerprint import COMPARED_SAMPLES, fingerprint
from feedline.batch.result import Failure
from feedline.batch.task import Task
from feedline.fetch.fetcher import RecipeFetcher, Sink
from feedline.fetch.recipe import Recipe
from feedline.plan import user_state
from feedline.plan.reader import Reader
from feedline.plan.stream_order import SAME_ORIGIN, End, Place, ReplicaStatus
from feedline.protocol import active_loader

# Of a stream that may be split, so many samples are compared all the same, to warn of repeats.
_SAMPLES_COMPARED_ANYWAY = 16


class StreamFetcher(RecipeFetcher):
    """Reads one replica of a stream, a batch for each task.

    `info_reads` holds the fields of `get_worker_info()` that the user's code has read.
    """

    def __init__(self, recipe: Recipe, worker_id: int | None, info_reads: set[str]) -> None:
        super().__init__(recipe, worker_id)
        self._replica, self._info_reads = worker_id or 0, info_reads
        self._size = recipe.batch_size or 1
        self._reader: Reader | None = None
        self._sent_draws: Any = None
        self._sent_origin: Any = None
        self._seeder, self._has_restarted = recipe.seeder, False
        self._compares = self.in_worker and self._replica < 2

    def load_task(self, task: Task, sink: Sink) -> None:
        self._fingerprints: tuple[int, ...] = ()
        outcome = self.answer(task if task.keys[0] is not None else None)
        self.notes.append(self._status_for_trainer(has_ended=outcome is End))
        self._has_restarted = False
        sink.add(outcome)

    def answer(self, first_task: Task | None) -> Any:
        """The next batch, or `End`. An epoch's `first_task` has the place to begin at."""
        return self._seeder.streaming(lambda: active_loader.call(None, self._answer, first_task))

    def _answer(self, first_task: Task | None) -> Any:
        cost, start = self.cost, perf_counter() - self.cost.collate_s
        try:
            if first_task is not None:
                self._open(first_task, first_task.keys[0])
            if (reader := self._reader) is None or reader.ended:
                return End
            outcome = reader.read()
        except Exception as error:
            if (reader := self._reader) is None:
                return Failure(error, "starting the stream")
            outcome = Failure(error, f"reading batch {self._batch_number} of the stream")
        if reader.is_stateful:
            self._mark = reader.mark()  # Now, since the loop may go on to change its state.
        cost.fetch_s += perf_counter() - start - cost.collate_s
        return outcome

    @property
    def _batch_number(self) -> int:
        return self._latest_reader.items // self._size - 1

    def _open(self, task: Task, place: Place) -> None:
        """Call `iter` on the stream, and go to the place."""
        self._reader, self._samples, self._sent_draws = None, place.mark.items, None
        self._sent_origin = None
        self.follow(task)
        self._draws = self.recipe.seeder.stream_draws(
            task.epoch, self._replica, self._size, place.draws
        )
        reader = Reader(self.recipe.dataset, self._size, self._draws, self._use, gives_keys=False)
        self._latest_reader = reader
        if not place.mark.items:
            reader.begin()
        self._has_restarted = bool(place.mark.items) and not reader.seek(place.mark)
        self._reader, self._mark = reader, place.mark

    def _use(self, samples: list[Any]) -> Any:
        """The batch of these samples. In a replay, a `collate_fn` runs only since it may draw."""
        reader, start = self._latest_reader, perf_counter()
        first = reader.items - self._size
        self._samples = first + len(samples)
        if not samples or (len(samples) < self._size and self.recipe.drop_last):
            return End
        if reader.is_replaying:
            if not self.default_collation:
                self.recipe.collate_fn(samples if self.recipe.batched else samples[0])
            return None
        compared = _SAMPLES_COMPARED_ANYWAY if self._info_reads else COMPARED_SAMPLES
        if self._compares and first < compared:
            self._fingerprints = tuple(map(fingerprint, samples[: compared - first]))
        outcome = self.collate(samples if self.recipe.batched else samples[0], ())
        cost = self.cost
        cost.batches += 1
        cost.samples += len(samples)
        cost.collate_s += perf_counter() - start
        return outcome

    def status(self) -> ReplicaStatus:
        """The place after the last batch."""
        if (reader := self._reader) is None:
            return ReplicaStatus()
        mark = self._mark if reader.is_stateful else reader.mark()
        return ReplicaStatus(
            mark, self._draws.saved(), self._samples, restarted=self._has_restarted
        )

    def _status_for_trainer(self, has_ended: bool) -> ReplicaStatus:
        status, parts = (
            self.status(),
            user_state.stateful_parts(self.recipe.dataset) if has_ended else [],
        )
        is_new, self._sent_draws = status.draws is not self._sent_draws, status.draws
        mark = None if has_ended else status.mark
        if mark is not None and mark.origin is not None:  # It may be large, so it is sent once.
            was_sent, self._sent_origin = mark.origin is self._sent_origin, mark.origin
            mark = mark._replace(origin=SAME_ORIGIN) if was_sent else mark
        return status._replace(
            mark=mark,
            draws=status.draws if is_new else None,
            fingerprints=self._fingerprints,
            may_split=self._reader is None or bool(self._info_reads),
            drew=bool(self._fingerprints) and self._draws.drew,
            own_states=list(map(user_state.as_it_is, parts)),
        )

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()

    def collation_failure(self, error: Exception, keys: Any) -> Failure:
        return Failure(error, f"collating batch {self._batch_number} of the stream")
