"""Loads the batches of a map dataset."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.batch.collate import RowPlacer, to_tensors
from feedline.batch.result import Failure, Raw, Skipped
from feedline.batch.task import Task, describe, name_sample
from feedline.fetch.fetcher import BATCH, NO_ROW, ROW, STOP, Fetcher, Sink, Stopped
from feedline.fetch.recipe import Recipe
from feedline.fetch.substitutes import candidates
from feedline.protocol import BatchContext, Indices, reader
from feedline.randomness.seeder import Seeder
from feedline.sources.containers import (
    as_source,
    batch_transform_of,
    checked_indices,
    needs_getitems,
    without_subsets,
)

# For faster samples, timing and placing each one would cost more than a few percent.
_CAREFUL_SAMPLE_S = 30e-6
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


class MapFetcher(Fetcher):
    """`load_task` seeds as the mode demands. Without seeding, `prepare` and `load` will do."""

    def __init__(self, recipe: Recipe, in_worker: bool) -> None:
        super().__init__(recipe, in_worker)
        self._look_at_dataset()
        self._careful = True
        #: The seeder, while samples are being seeded.
        self._seeding: Seeder | None = None
        self._position = 0

    def _look_at_dataset(self) -> None:
        recipe, dataset = self.recipe, self.recipe.dataset
        self._source = as_source(dataset) if recipe.batched else None
        self._getitems = (
            recipe.batched and self._source is None and needs_getitems(dataset, recipe.seeded)
        )
        if recipe.batched and not self._getitems:
            self.batch_transform = batch_transform_of(dataset)
        if not recipe.batched and batch_transform_of(dataset):
            raise ValueError("a batch_transform needs batches, but batch_size is None")
        self._read_batch: Callable[[Indices, BatchContext], Any] | None = None
        if self._source is not None and self.default_collation:
            read = self._source.read_batch
            self._read_batch = _declining_on_error(read) if recipe.skip_errors else read
        self.divisible = self.default_collation and not (self._getitems or self.batch_transform)
        self.pure = self.divisible and self._source is not None and self._source.pure
        self.runs_user_code = (
            not self.divisible or self._source is None or self._source.runs_user_code
        )

    def enter(self, run: Task) -> None:
        recipe = self.recipe
        if run.epoch == self.epoch and len(run.told) == self._told:
            return
        if changed := self.begin(run):
            self._look_at_dataset()
        if (recipe.seeded and not self.pure) or recipe.threads > 1:
            self.seeder = self.seeder or Seeder(recipe)
            self.seeder.enter(run.epoch, changed)

    def prepare(self, run: Task) -> Any:
        """Each batch's keys, for `load`. If there is a source, an array holds checked indices."""
        self.enter(run)
        self._run = run
        keys = run.keys
        if self._source is None:
            return keys.tolist() if type(keys) is np.ndarray else list(keys)
        length = len(self._source)
        if type(keys) is np.ndarray:
            indices = checked_indices(keys, length)
            return keys.tolist() if indices is None else indices
        checked = [checked_indices(batch, length) for batch in keys]
        return [
            list(batch) if indices is None or indices.ndim != 1 else indices
            for batch, indices in zip(keys, checked, strict=True)
        ]

    def load_task(self, run: Task, sink: Sink) -> None:
        batches = self.prepare(run)
        seeder = self.seeder
        if seeder is None:
            self._load_rest(batches, sink)
            return
        while not self._load_under_watch(batches, sink, seeder):
            seeder.needed = True
            kept = run.positions[sink.sent :][:1]
            self.cost.skipped = [s for s in self.cost.skipped if all(s.position < p for p in kept)]

    def _load_under_watch(self, batches: Sequence[Any], sink: Sink, seeder: Seeder) -> bool:
        """Returns whether every draw was seeded. If not, the outcomes have been dropped."""
        if seeder.needed is False:
            with seeder.unseeded():
                sink.check = lambda: seeder.untouched() and not seeder.may_have_more()
                self._load_rest(batches, sink)
            sound = seeder.untouched()
        else:
            sink.check, sound = (lambda: not seeder.may_have_more()), True
            self._load_seeded(batches, sink, seeder)
        return sink.settle(lambda: not seeder.found_more() and sound)

    def _load_seeded(self, batches: Sequence[Any], sink: Sink, seeder: Seeder) -> None:
        self._seeding = seeder
        try:
            self._load_rest(batches, sink)
        finally:
            self._seeding = None
            seeder.end_run()

    def _load_rest(self, batches: Sequence[Any], sink: Sink) -> None:
        positions = self._run.positions
        for number in range(sink.sent, len(batches)):
            self.held[BATCH] = number
            if not sink.add(self.load(batches[number], positions[number])):
                break

    def load(self, keys: Any, position: int) -> Any:
        return reader.call(self.batch_transform, self._load, keys, position)

    def _load(self, keys: Any, position: int) -> Any:
        self._position = position
        self.held[ROW] = NO_ROW
        cost = self.cost
        cost.batches += 1
        start = perf_counter()
        try:
            if self._read_batch is not None and type(keys) is np.ndarray:
                raw = self._read_batch(keys, _Context(self, keys))
                if raw is not None:
                    cost.samples += len(keys)
                    cost.fetch_s += perf_counter() - start
                    if self.batch_transform:
                        return self._transform(raw, keys)
                    return Raw(raw) if self.in_worker else to_tensors(raw)
            if self.recipe.batched:
                samples = self._read_samples(keys)
                count = len(keys) if hasattr(keys, "__len__") else 1
            else:
                samples, count = self._read_each([keys])[0], 1
        except Exception as error:
            sample = name_sample(keys, self.held[ROW], self.recipe.batched)
            return Failure(error, f"loading {sample}", fetching=True)
        fetched = perf_counter()
        cost.samples += count
        cost.fetch_s += fetched - start
        self._careful = fetched - start > _CAREFUL_SAMPLE_S * count
        self.held[ROW] = NO_ROW
        if self._seeding is not None:
            self._seed_batch(keys, "collate")
        outcome = self.collate(samples, keys)
        cost.collate_s += perf_counter() - fetched
        return outcome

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
        if self._seeding is not None and not self.divisible:
            indexable = self.recipe.batched and isinstance(keys, (list, tuple, np.ndarray))
            self._seeding.seed_batch(self._position, (step, *(keys[:1] if indexable else [keys])))

    def _transform(self, raw: Any, keys: Any) -> Any:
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
        held, cost, seeder = self.held, self.cost, self._seeding
        for row, key in enumerate(keys):
            if held[STOP]:
                raise Stopped
            held[ROW] = row
            if seeder is not None:
                seeder.seed_sample(self._position + row * self._run.stride, key)
                if seeder.probing:
                    seeder.mark()
            start = perf_counter()
            yield row
            seconds = perf_counter() - start
            cost.note_sample(seconds, key)
            if seeder is not None and seeder.probing:
                seeder.probed(seconds)
        held[ROW] = NO_ROW

    def row_seeds(self, indices: Indices) -> NDArray[np.uint64] | None:
        if self.seeder is None:
            return None
        positions = self._position + np.arange(len(indices)) * self._run.stride
        return self.seeder.sample_keys(positions, indices)

    def _read_samples(self, keys: Any) -> Any:
        recipe = self.recipe
        if self._getitems:
            return self._call_getitems(keys)
        if self._source is not None and type(keys) is np.ndarray:
            samples = None if recipe.skip_errors else self._source.read_samples(keys)
            return self._read_each(keys.tolist(), samples)
        if self._careful or self._seeding or recipe.skip_errors or type(keys) is not list:
            return self._read_each(list(keys))
        dataset, keys = without_subsets(recipe.dataset, keys)
        held = self.held
        if self.in_worker:
            return [dataset[key] for held[ROW], key in enumerate(keys)]
        remaining = iter(keys)
        try:
            return [dataset[key] for key in remaining]
        except Exception:
            held[ROW] = len(keys) - operator.length_hint(remaining) - 1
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
        if self._seeding is not None:
            self._seeding.needed = True  # Once for a batch is cheap.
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
            position = first + row * self._run.stride
            for key in candidates(self.recipe.dataset, self._run, keys, row, position):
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
        if self._seeding is not None:
            self._seeding.seed_sample(position, key)
