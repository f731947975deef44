"""One epoch's batches of keys, for one rank, from a given place on."""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from feedline.batch.task import Task
from feedline.plan.own_state import load_state, only_advanced, save_state
from feedline.plan.ranks import Share
from feedline.plan.sampler_draws import Draws
from feedline.plan.schedule import Cursor
from feedline.protocol import Indices
from feedline.randomness.seeder import key_number

#: From positions to indices.
Lookup = Callable[[Indices], Indices]
_LOOKED_UP_AT_ONCE = 16_384
_SPARES = 64
_OPENING_ITEMS = 4


class Order:
    #: Whether no one can tell if batches are taken earlier than torch would take them.
    may_run_ahead = False
    #: Whether the loop cannot even tell when a single batch is taken.
    is_fixed = False
    #: Call `run_out` once torch would have asked the sampler for more batches than this.
    runs_out_after = sys.maxsize

    def __init__(
        self, cursor: Cursor, share: Share, batch_size: int | None, drop_last: bool
    ) -> None:
        self.cursor, self._share = cursor, share
        self._batch_size, self._drop_last = batch_size, drop_last and not share.exact
        cursor.step = (batch_size or 1) * share.ranks
        self.taken = 0
        #: Where this rank's samples stand in the global order, for seeding.
        self.seat = share
        self.told: tuple[int, ...] = ()

    def take(self, count: int) -> Task | None:
        """The next batches: at least one and at most `count`, or None at the end."""
        raise NotImplementedError

    def restart(self) -> None:
        """Call `iter` on the sampler, where torch does."""

    def run_out(self) -> None:
        self.runs_out_after = sys.maxsize

    def _run(self, keys: Any, positions: Any = None, spares: Any = None) -> Task:
        numbers = range(self.taken, self.taken + len(keys))
        self.taken = numbers.stop
        stride = 1
        if positions is None:
            stride, scale = self.seat.ranks, self.seat.ranks // self._share.ranks
            step = self.cursor.step * scale
            first = self.cursor.start * scale + self.seat.rank
            positions = range(first + numbers.start * step, first + numbers.stop * step, step)
        return Task(self.cursor.epoch, numbers, keys, positions, stride, spares, self.told)


class ComputedOrder(Order):
    """An order that is a function of the position, so that any part of it is cheap to get."""

    may_run_ahead = is_fixed = True

    def __init__(
        self,
        cursor: Cursor,
        share: Share,
        batch_size: int | None,
        drop_last: bool,
        length: int,
        make_lookup: Callable[[], Lookup],
    ) -> None:
        super().__init__(cursor, share, batch_size, drop_last)
        self._length, self._make_lookup = length, make_lookup
        self._lookup: Lookup | None = None
        size, left = batch_size or 1, max(0, length - cursor.start)
        self._samples = share.items(left, size, drop_last)
        self._total = cursor.total = -(-self._samples // size)
        self._ready = np.empty(0, np.int64)
        self.on_running_out: Callable[[], object] = lambda: None

    def run_out(self) -> None:
        super().run_out()
        self.on_running_out()

    def take(self, count: int) -> Task | None:
        if self._lookup is None:
            self._lookup = self._make_lookup()
        if self.taken >= self._total:
            return None
        size = self._batch_size or 1
        done = self.taken * size
        if not len(self._ready):
            wanted = max(count, _LOOKED_UP_AT_ONCE // size) * size
            rank, ranks, _ = self._share
            first = self.cursor.start + rank + done * ranks
            positions = np.arange(first, first + min(wanted, self._samples - done) * ranks, ranks)
            if positions[-1] >= self._length:
                positions %= self._length  # Padding repeats the order's first samples.
            self._ready = self._lookup(positions).astype(np.int64, copy=False)
        batches = min(count, len(self._ready) // size)
        used = batches * size or len(self._ready)
        indices, self._ready = self._ready[:used], self._ready[used:]
        return self._run(indices.reshape(batches or 1, -1) if self._batch_size else indices)


class SampledOrder(Order):
    """An order that comes from iterating over a sampler, no further than has been asked for.

    With a `batch_size`, the sampler's items are keys and are grouped here, as `BatchSampler`
    would. Without, each item is a whole batch's keys or, unless `batched`, a single key.
    """

    def __init__(
        self,
        cursor: Cursor,
        share: Share,
        batch_size: int | None,
        drop_last: bool,
        sampler: Iterable[Any],
        draws: Draws,
        batched: bool,
    ) -> None:
        super().__init__(cursor, share, batch_size, drop_last)
        self._sampler, self._draws = sampler, draws
        self._whole_batches = batched and batch_size is None
        self._items: Iterator[Any] | None = None
        self._state, self._position = cursor.marks.get(0, (None, 0))
        self._head: list[Any] = []
        self._buffered: deque[Any] = deque()
        self._error: Exception | None = None
        self._stateful = True
        self._pulled = 0
        self._begun = self._ended = False
        self.needs_spares = False
        #: False where the state may be another rank's, whose sampler gives other keys.
        self.checks_replay = True
        self._spares: list[Any] | None = None

    def restart(self) -> None:
        if self._batch_size is None:  # `BatchSampler` puts it off until the first batch.
            with self._draws.starting():
                self._items = load_state(self._sampler, self._state)

    def take(self, count: int) -> Task | None:
        batches: list[Any] = []
        positions: list[int] = []
        guarded = self._draws.private or not self._begun
        with self._draws.pulling() if guarded else contextlib.nullcontext():
            try:
                while len(batches) < count and (self._buffered or not self._ended):
                    if not self._begun:
                        self._begin()
                    elif not self._buffered:
                        self._step()
                    if self._buffered:
                        keys, position = self._buffered.popleft()
                        batches.append(keys)
                        positions.append(position)
            except Exception as error:
                self._error, self._ended = error, True
        if self._ended and not self._buffered and self._error is None:
            self.cursor.total = self.taken + len(batches)
        if batches:
            return self._run(batches, positions if self._whole_batches else None, self._spares)
        if self._error is not None:
            failure, self._error = self._error, None
            raise failure
        return None

    def _begin(self) -> None:
        self._begun = True
        if self._items is None:
            self._items = load_state(self._sampler, self._state)
        if self._state is None and self.cursor.start:
            self._skip_delivered(self._items)
        self._step()
        if self.needs_spares:
            while len(self._head) < _SPARES and not self._ended:
                self._step()
            head = self._head[:_SPARES]
            keys = itertools.chain.from_iterable(head) if self._whole_batches else head
            self._spares = list(itertools.islice(keys, _SPARES))
        if self.checks_replay and not self.cursor.start:
            self.cursor.opening = list(map(key_number, self._head[:_OPENING_ITEMS]))

    def _skip_delivered(self, items: Iterator[Any]) -> None:
        cursor, rest = self.cursor, only_advanced(items)
        head = list(itertools.islice(rest, min(cursor.start, _SPARES)))
        replayed = zip(map(key_number, head), cursor.opening, strict=False)
        if self.checks_replay and any(now != then for now, then in replayed):
            warnings.warn(
                f"The {type(self._sampler).__name__} does not repeat the order that the state was "
                f"saved in, so epoch {cursor.epoch} starts again, to leave no sample out. Let it "
                "shuffle a copy of its list, or give it state_dict and load_state_dict.",
                RuntimeWarning,
                stacklevel=2,
            )
            cursor.start, self._items = 0, itertools.chain(head, rest)
            return
        self._head = head
        skipped = itertools.chain(head, itertools.islice(rest, cursor.start - len(head)))
        if self._whole_batches:
            self._position = sum(map(len, skipped))
        else:
            deque(skipped, maxlen=0)

    def _step(self) -> None:
        """Pull one step's items for all ranks, and buffer this rank's batch."""
        assert self._items is not None
        rank, ranks, exact = self._share
        step = self.cursor.step
        items = list(itertools.islice(only_advanced(self._items), step))
        if len(self._head) < _SPARES + ranks:
            self._head += items
        if len(items) < step:
            self._ended = True
            if self._drop_last:
                return
            if items and not exact:
                items += itertools.islice(itertools.cycle(self._head), -len(items) % ranks)
        mine: Any = items[rank::ranks] if ranks > 1 else items
        if not mine:
            return
        position = self._position
        if self._batch_size is None:
            (mine,) = mine
            # The sampler may refill the same list, or reshuffle the array that this is a view of.
            if isinstance(mine, (list, np.ndarray)):
                mine = copy.copy(mine)
            elif isinstance(mine, torch.Tensor):
                mine = mine.clone()
            if self._whole_batches:
                sizes = [len(item) if hasattr(item, "__len__") else 1 for item in items]
                position += sum(sizes[:rank])
                self._position += sum(sizes)
        self._buffered.append((mine, position))
        self._pulled += 1
        if self._stateful:
            state = save_state(self._sampler, self._items)
            self._stateful = state is not None
            if self._stateful:
                marks = self.cursor.marks
                marks[self._pulled] = (state, self._position)
                while next(iter(marks)) < self.cursor.delivered - len(self.cursor.ahead):
                    del marks[next(iter(marks))]
