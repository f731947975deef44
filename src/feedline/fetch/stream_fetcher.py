"""Loads the batches of one replica of an iterable dataset."""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
import zlib
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

import torch

from feedline.batch.result import Failure
from feedline.batch.task import Task
from feedline.fetch.fetcher import Fetcher, Sink
from feedline.fetch.recipe import Recipe
from feedline.plan.own_state import load_state, only_advanced, save_state
from feedline.protocol import reader
from feedline.randomness.generators import (
    Generators,
    global_handles,
    mix,
    states_from_text,
    states_to_text,
)
from feedline.randomness.seeder import seed_rng_only

#: So many samples of each replica are compared, to tell whether the stream ignores the workers.
FINGERPRINTED_SAMPLES = 256
_FINGERPRINT_BUDGET_S = 0.01
# A state that takes longer to copy is taken less often, and a resume replays the batches since.
_CHEAP_STATE_S = 0.0005
_STATE_TIME_SHARE = 0.05


class End:
    """The outcome of asking an exhausted stream. The class itself is the value."""


class Start(NamedTuple):
    """The key of an epoch's first request: where this replica takes up."""

    batches: int = 0
    state: Any = None


class Note(NamedTuple):
    """Goes with each outcome."""

    state: Any
    fingerprints: list[int]


def _fingerprint(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.detach().flatten().double().numpy()  # A tensor's pickle holds an address.
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
        value = [_fingerprint(item) for item in value]
    return zlib.crc32(pickle.dumps(value))


class StreamFetcher(Fetcher):
    def __init__(self, recipe: Recipe, in_worker: bool, replica: int = 0) -> None:
        super().__init__(recipe, in_worker)
        self._replica = replica
        self._samples: Iterator[Any] | None = None
        self._batches = self._replay = 0
        self._generators = Generators(global_handles() if recipe.seeded else [])
        self._fingerprinted = 0 if in_worker else FINGERPRINTED_SAMPLES
        self._fingerprint_s = 0.0
        self.notes: list[Note] = []

    def enter(self, run: Task) -> None:
        self._samples = None
        self.begin(run)
        self._key = mix(self.recipe.seed, run.epoch, self._replica)

    def open(self, start: Start) -> None:
        """Call `iter` on the dataset, after `enter`. Errors propagate."""
        state = start.state or {}
        if self.recipe.seeded:
            # Once, and not the stream's own generators: replicas may rely on shuffling alike,
            # with those or after seeding the global ones themselves.
            self._generators.seed(self._key)
            self._unmoved = self._generators.fingerprint()
            seed_rng_only(self._key)
        self._samples = reader.call(None, load_state, self.recipe.dataset, state)
        if self.recipe.seeded and "draws" in state:
            self._generators.restore(states_from_text(state["draws"]))
        self._batches = state.get("batches", 0)
        self._replay, self._state_due = start.batches - self._batches, 0.0

    def _state(self, iterator: Any) -> dict[str, Any] | None:
        start = perf_counter()
        if start < self._state_due:
            return None
        state = save_state(self.recipe.dataset, iterator)
        if state is None:
            self._state_due = math.inf
            return None
        state["batches"] = self._batches
        if self.recipe.seeded and self._generators.fingerprint() != self._unmoved:
            state["draws"] = states_to_text(self._generators.save())
        if (seconds := perf_counter() - start) > _CHEAP_STATE_S:
            self._state_due = start + seconds / _STATE_TIME_SHARE
        return state

    def load_task(self, run: Task, sink: Sink) -> None:
        for key in run.keys:
            try:
                if key is not None:
                    self.enter(run)
                    self.open(key)
            except Exception as error:
                self.notes.append(Note(None, []))
                sink.add(Failure(error, "starting the stream"))
            else:
                sink.add(self.load())

    def load(self) -> Any:
        """The next outcome, or `End`. Its note is appended to `notes`."""
        self._replay_delivered()
        start, iterator = perf_counter(), self._samples
        try:
            samples = self._read()
        except Exception as error:
            self.notes.append(Note(None, []))
            return Failure(error, f"reading batch {self._batches - 1} of the stream")
        if not samples:
            self.notes.append(Note(None, []))
            return End
        fingerprints, fetched = self._fingerprints(samples), perf_counter()
        outcome = self.collate(samples if self.recipe.batched else samples[0], ())
        self.notes.append(Note(self._state(iterator), fingerprints))
        cost = self.cost
        cost.batches += 1
        cost.samples += len(samples)
        cost.fetch_s += fetched - start
        cost.collate_s += perf_counter() - fetched
        return outcome

    def _replay_delivered(self) -> None:
        while self._replay and self._samples is not None:
            self._replay -= 1
            with contextlib.suppress(Exception):  # It was reported when it first happened.
                if (samples := self._read()) and not self.default_collation:  # It may draw.
                    self.recipe.collate_fn(samples if self.recipe.batched else samples[0])

    def _read(self) -> list[Any]:
        if self._samples is None:
            return []
        self._batches += 1
        if self.recipe.seeded:
            seed_rng_only(mix(self._key, self._batches))
        size = self.recipe.batch_size or 1
        batch = itertools.islice(only_advanced(self._samples), size)
        samples: list[Any] = reader.call(None, list, batch)
        if len(samples) < size:
            self._samples = None
            if self.recipe.drop_last:
                return []
        return samples

    def _fingerprints(self, samples: list[Any]) -> list[int]:
        if self._fingerprinted >= FINGERPRINTED_SAMPLES:
            return []
        start = perf_counter()
        try:
            found = list(map(_fingerprint, samples[: FINGERPRINTED_SAMPLES - self._fingerprinted]))
        except Exception:  # Samples need not be picklable.
            found = []
        self._fingerprint_s += perf_counter() - start
        self._fingerprinted += len(found)
        if not found or (self._fingerprint_s > _FINGERPRINT_BUDGET_S and self._fingerprinted >= 8):
            self._fingerprinted = FINGERPRINTED_SAMPLES
        return found

    def collation_failure(self, error: Exception, keys: Any) -> Failure:
        return Failure(error, f"collating batch {self._batches - 1} of the stream")
