"""Loads the batches of a map dataset."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.batch.collate import RowPlacer, to_tensors
from feedline.batch.result import Cost, Failure, Skipped
from feedline.batch.task import Task, describe, name_sample
from feedline.fetch.fast_paths import FastPaths, fast_paths_of
from feedline.fetch.fetcher import BATCH, NO_ROW, ROW, STOP, RecipeFetcher, Sink, Stopped
from feedline.fetch.recipe import Recipe
from feedline.fetch.substitutes import candidates
from feedline.plan import user_state
from feedline.protocol import BatchContext, Indices, active_loader
from feedline.sources.containers import without_subsets
from feedline.sources.indices import checked_indices
from feedline.system import imitations

# For faster samples, timing and placing each one would cost more than a few percent.
_TIMED_SAMPLE_S = 30e-6
# A source may decline so few, as in a last batch, because that is the faster way.
_FEW_SAMPLES = 2
_PLAIN = BatchContext()


class _Context(BatchContext):
    def __init__(self, fetcher: MapFetcher, indices: Indices) -> None:
        self._fetcher, self._indices = fetcher, indices

    @property
    def accepts_scaled(self) -> bool:  # type: ignore[override]
        return self._fetcher.recipe.scales_late and not self._fetcher.batch_transform

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return self._fetcher.allocate(shape, dtype)

    def rows(self, count: int) -> Iterator[int]:
        return self._fetcher.each_row(self._indices.tolist())

    def seeds(self) -> NDArray[np.uint64] | None:
        return self._fetcher.row_seeds(self._indices)


def _declining_on_error(read: Callable[[Indices, BatchContext], Any]) -> Callable[..., Any]:
    def attempt(indices: Indices, context: BatchContext) -> Any:
        with contextlib.suppress(Exception):  # Reading one by one finds the sample to replace.
            return read(indices, context)

    return attempt


class MapFetcher(RecipeFetcher):
    """Reads and collates a map dataset's batches.

    `load_task` does all. If `needs_no_seeding`, the trainer may call `prepare` and `load` instead.
    """

    def __init__(self, recipe: Recipe, worker_id: int | None, fast_paths: FastPaths | None) -> None:
        super().__init__(recipe, worker_id)
        self._adopt(fast_paths or fast_paths_of(recipe))
        self._times_each_sample, self._seeds_samples = True, False
        self._epoch: int | None = None
        self._position = self._calls_followed = 0
        self._stateful_parts = user_state.stateful_parts(recipe.dataset)

    def _adopt(self, fast_paths: FastPaths) -> None:
        self.fast_paths, self._source = fast_paths, fast_paths.source
        self.batch_transform, self.divisible = fast_paths.batch_transform, fast_paths.divisible
        self._read_batch: Callable[[Indices, BatchContext], Any] | None = None
        if self._source is not None and self.default_collation:
            read = self._source.read_batch
            self._read_batch = _declining_on_error(read) if self.recipe.skip_errors else read

    def count_into(self, cost: Cost) -> None:
        self.cost = cost
        if cost.samples:  # Earlier epochs have shown how long a sample takes.
            self._times_each_sample = cost.fetch_s > _TIMED_SAMPLE_S * cost.samples

    @property
    def needs_no_seeding(self) -> bool:
        if self.recipe.threads > 1 or self.recipe.skip_errors:
            return False
        seeder = self.recipe.seeder
        if self.fast_paths.pure or not seeder.is_per_sample:
            return True
        return seeder.draws_nothing and not self.may_load_ahead  # Or whole tasks are quicker.

    @property
    def may_load_ahead(self) -> bool:
        """Whether the training process may load batches before the loop asks for them."""
        # A `collate_fn` may fill one buffer again and again, and a state must not run ahead.
        return self.recipe.seeder.is_per_sample and self.divisible and not self._stateful_parts

    def _enter(self, task: Task) -> None:
        if task.epoch == self._epoch and len(task.epoch_calls) == self._calls_followed:
            return
        changed = self.follow(task) and (self.in_worker or self._epoch is not None)
        self._epoch, self._calls_followed = task.epoch, len(task.epoch_calls)
        if changed:
            self._adopt(fast_paths_of(self.recipe))
        seeder = self.recipe.seeder
        seeder.enter(task.epoch, changed, pure=self._source is not None and self._source.pure)
        self._seeds_samples = seeder.seeds_samples

    def prepare(self, task: Task) -> Any:
        """Each batch's keys, for `load`. If there is a source, an array holds checked indices."""
        self._enter(task)
        self._task, keys = task, task.keys
        if self._source is None:
            return keys.tolist() if type(keys) is np.ndarray else list(keys)
        length = len(self._source)
        if type(keys) is np.ndarray:
            if (indices := checked_indices(keys, length)) is None:
                return keys.tolist()
            self._source.prefetch(indices.reshape(-1))
            return indices
        checked = [checked_indices(batch, length) for batch in keys]
        if usable := [indices.reshape(-1) for indices in checked if indices is not None]:
            self._source.prefetch(np.concatenate(usable))
        return [
            list(batch) if indices is None or indices.ndim != 1 else indices
            for batch, indices in zip(keys, checked, strict=True)
        ]

    def load_task(self, task: Task, sink: Sink) -> None:
        try:
            batches = self.prepare(task)
        except Exception as error:  # The user's `set_epoch` may raise.
            for _ in task.numbers:
                sink.add(Failure(error, "beginning an epoch"))
            return
        self._load_batches(batches, sink)
        self.cost.log_lines += self.recipe.seeder.take_log_lines()
        self.cost.failed_imitations = tuple(imitations.failed)
        if self.in_worker and self.recipe.reports_state:
            states = list(map(user_state.as_it_is, self._stateful_parts))
            self.notes.append((self.worker_id, states))

    def _load_batches(self, batches: Any, sink: Sink) -> None:
        def load_all() -> None:
            for number, batch in enumerate(zip(batches, self._task.positions, strict=True)):
                self.cells[BATCH] = number
                if not sink.add(self._unless_badly_seeded(self.load(*batch))):
                    break

        if self.fast_paths.pure:
            load_all()
        else:
            self.recipe.seeder.loading(load_all)

    def _unless_badly_seeded(self, outcome: Any) -> Any:
        fault = self.recipe.seeder.end_batch()
        return outcome if fault is None else Failure(RuntimeError(fault), "seeding", fetching=True)

    def load_as_a_worker(self, keys: Any, position: int) -> Any:
        """`load`, with a worker's number of threads."""
        outcome = self.recipe.seeder.loading(lambda: self.load(keys, position))
        return self._unless_badly_seeded(outcome)

    def load(self, keys: Any, position: int) -> Any:
        return active_loader.call(self.batch_transform, self._load, keys, position)

    def _load(self, keys: Any, position: int) -> Any:
        self._position = position
        self.cells[ROW] = NO_ROW
        cost = self.cost
        cost.batches += 1
        start = perf_counter()
        try:
            if type(keys) is np.ndarray and (whole := self._read_at_once(keys)) is not None:
                cost.samples += len(keys)
                cost.fetch_s += perf_counter() - start
                return self._finish_raw(whole, keys) if self.default_collation else whole
            cost.unusual_batches += self.fast_paths.path.is_fast and len(keys) > _FEW_SAMPLES
            if self.recipe.batched:
                samples = self._read_samples(keys)
                count = len(keys) if hasattr(keys, "__len__") else 1
            else:
                samples, count = self._read_each([keys])[0], 1
        except Exception as error:
            sample = name_sample(keys, self.cells[ROW], self.recipe.batched)
            return Failure(error, f"loading {sample}", fetching=True)
        fetched = perf_counter()
        cost.samples += count
        cost.fetch_s += fetched - start
        self._times_each_sample = fetched - start > _TIMED_SAMPLE_S * count
        self.cells[ROW] = NO_ROW
        self._seed_batch(keys, "collate")
        outcome = self.collate(samples, keys)
        cost.collate_s += perf_counter() - fetched
        return outcome

    def _read_at_once(self, indices: Indices) -> Any:
        if self._read_batch is not None:
            return self._read_batch(indices, _Context(self, indices))
        read_collated = self.fast_paths.read_collated
        return read_collated and read_collated(indices)

    def read_raw(self, indices: Indices) -> Any:
        """A pure source's raw batch, or None."""
        assert self._read_batch is not None
        return self._read_batch(indices, _PLAIN)

    def load_untimed(self, keys: Any, position: int) -> Any:
        """`load` for a pure source in the training process, cut to the bone."""
        try:
            raw = self._read_batch(keys, _PLAIN) if type(keys) is np.ndarray else None  # type: ignore[misc]
        except Exception:
            raw = None
        if raw is None:
            return self.load(keys, position)
        cost = self.cost
        cost.batches += 1
        cost.samples += len(keys)
        return to_tensors(raw)

    def _seed_batch(self, keys: Any, step: str) -> None:
        if not self.divisible:
            indexable = self.recipe.batched and isinstance(keys, (list, tuple, np.ndarray))
            label = (step, *(keys[:1] if indexable else [keys]))
            self.recipe.seeder.seed_batch(self._position, label)

    def _finish_raw(self, raw: Any, keys: Any) -> Any:
        if not self.batch_transform:
            return self.finish(raw)
        start = perf_counter()
        self._seed_batch(keys, "collate")
        try:
            return self.finish(raw)
        except Exception as error:
            return self.collation_failure(error, keys)
        finally:
            self.cost.collate_s += perf_counter() - start

    def each_row(self, keys: list[Any]) -> Iterator[int]:
        """Make each sample the current one in turn: seeded, timed, and named if it fails."""
        cells, cost = self.cells, self.cost
        for row, key in enumerate(keys):
            if cells[STOP]:
                raise Stopped
            cells[ROW] = row
            self._seed_sample(self._position + row * self._task.stride, key)
            start = perf_counter()
            yield row
            cost.record_sample(perf_counter() - start, key)
        cells[ROW] = NO_ROW

    def row_seeds(self, indices: Indices) -> NDArray[np.uint64] | None:
        positions = self._position + np.arange(len(indices)) * self._task.stride
        return self.recipe.seeder.sample_seeds(positions, indices)

    def _read_samples(self, keys: Any) -> Any:
        recipe = self.recipe
        if self.fast_paths.getitems:
            return self._call_getitems(keys)
        if self._source is not None and type(keys) is np.ndarray:
            samples = None if recipe.skip_errors else self._source.read_samples(keys)
            return self._read_each(keys.tolist(), samples)
        if (
            self._times_each_sample
            or self._seeds_samples
            or recipe.skip_errors
            or type(keys) is not list
        ):
            return self._read_each(list(keys))
        dataset, keys = without_subsets(recipe.dataset, keys)
        cells = self.cells
        if self.in_worker:
            return [dataset[key] for cells[ROW], key in enumerate(keys)]
        remaining = iter(keys)
        try:
            return [dataset[key] for key in remaining]
        except Exception:
            cells[ROW] = len(keys) - operator.length_hint(remaining) - 1
            raise

    def _read_each(self, keys: list[Any], samples: Iterator[Any] | None = None) -> list[Any]:
        read = self.recipe.dataset.__getitem__
        placer = None
        result = []
        for row in self.each_row(keys):
            if samples is not None:
                sample = next(samples)
            else:
                sample = self._read(read, keys, row, self._position)
            if self.default_collation:
                placer = placer or RowPlacer(sample, len(keys), self.allocate)
                sample = placer.place(sample, row)
            result.append(sample)
        return result

    def _call_getitems(self, keys: Any) -> Any:
        getitems = self.recipe.dataset.__getitems__
        self._seed_batch(keys, "fetch")
        try:
            return getitems(keys)
        except Exception:
            if not self.recipe.skip_errors:
                raise

        def try_alone(key: Any) -> Any:
            getitems([key])
            return key

        keys = list(keys)
        good = [self._read(try_alone, keys, row, self._position) for row in self.each_row(keys)]
        self._seed_batch(keys, "fetch")
        return getitems(good)

    def _read(self, read: Callable[[Any], Any], keys: list[Any], row: int, first: int) -> Any:
        """One sample or, if it fails and errors are skipped, its substitute."""
        try:
            return read(keys[row])
        except Exception as error:
            if not self.recipe.skip_errors:
                raise
            position = first + row * self._task.stride
            for key in candidates(self._task, keys, row, position):
                self._seed_sample(position, key)
                try:
                    sample = read(key)
                except Exception:
                    continue
                cause = f"{type(error).__name__}: {error}"
                self.cost.skipped.append(Skipped(keys[row], key, cause, position))
                return sample
            raise RuntimeError(
                f'on_error="skip" found no substitute for index {describe(keys[row])}: '
                f"every sample that it tried failed too. The first error was {error!r}"
            ) from error

    def _seed_sample(self, position: int, key: Any) -> None:
        if self._seeds_samples:
            self.recipe.seeder.seed_sample(position, key)
