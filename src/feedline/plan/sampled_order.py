"""The order of any sampler that is not known well enough to compute what it would give."""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from feedline.batch.task import Task
from feedline.plan import user_state
from feedline.plan.orders import Batching, Order
from feedline.plan.reader import Mark, Reader
from feedline.plan.share import Share
from feedline.randomness.draws import Draws, checksums_of_globals

_SUBSTITUTES = 64


class SampledOrder(Order):
    """Iterates over the sampler, no further than has been asked for.

    With a `batch_size`, the sampler's items are keys and are grouped here, as `BatchSampler`
    would. Without, each item is a whole batch's keys or, unless `batched`, a single key.
    """

    def __init__(
        self,
        batching: Batching,
        sampler: Any,
        draws: Draws,
        *,
        batched: bool,
        may_read_ahead: bool,
        needs_substitutes: bool,
        sampler_share: Share | None = None,
    ) -> None:
        super().__init__(batching, draws)
        self._sampler, self._position_share = sampler, sampler_share or batching.share
        self._whole_batches = batched and batching.batch_size is None
        self.may_read_ahead, self._needs_substitutes = may_read_ahead, needs_substitutes
        self._reader = Reader(sampler, batching.step, draws, self._with_positions, gives_keys=True)
        #: The first items, which pad the last step and stand in for bad samples.
        self._head: list[Any] = []
        self._substitutes: list[Any] | None = None
        #: With whole batches, how many samples they have held so far.
        self._samples = 0
        #: Batches that have been read and not yet taken, and for whole ones their positions.
        self._buffered: list[Any] = []
        self._starts: list[int] = []
        #: After each batch from `_first_mark` on: its mark, `_samples`, and the last steps.
        self._marks: deque[tuple[Mark, int, Any]] = deque()
        self._first_mark = 0
        self._error: Exception | None = None
        self._is_begun = self._ended = self._has_restarted = False
        self._pass_length = 0
        self._on_pass: Callable[[int], Any] = lambda number: None

    def pause_between_passes(self, length: int, on_pass: Callable[[int], Any]) -> None:
        """For a sampler that repeats an inner one of this length, which has a `set_epoch`.

        Each pass is begun only when the loop asks for it, and so after the user's call.
        """
        self._pass_length, self._on_pass = length, on_pass

    def seek(self, state: Mapping[str, Any]) -> None:
        super().seek(state)
        saved = state.get("sampler", {"items": self.start, "checksum": None if self.start else 0})
        self._saved_samples = saved.get("samples")
        self._marks.append((Mark.loaded(saved), self._saved_samples, None))

    def begin(self) -> None:
        if self.batching.batch_size is None and not self.start:  # `BatchSampler` puts it off.
            self._reader.begin()

    def take(self, count: int, is_due: bool = True) -> Task | None:
        try:
            if not self._is_begun:
                self._find_place()
            if count > 1:
                self._draws.at_once(lambda: self._fill_buffer(count, is_due))
            else:
                self._fill_buffer(count, is_due)
        except Exception as error:
            self._error, self._ended = error, True
        keys, positions = self._buffered[:count], self._starts[:count]
        del self._buffered[:count], self._starts[:count]
        if self._ended and not self._buffered and self._error is None:
            self.total = self.taken + len(keys)
        if not keys:
            failure, self._error = self._error, None
            if failure is not None:
                raise failure
            return None
        if self._whole_batches:
            return self._task(keys, positions, 1, self._substitutes)
        share = self._position_share
        return self._task(keys, self._positions(len(keys), share), share.ranks, self._substitutes)

    @property
    def is_exhausted(self) -> bool:
        return self._ended and not self._buffered and self._error is None

    @property
    def has_restarted(self) -> bool:
        return self._has_restarted

    def _fill_buffer(self, count: int, is_due: bool) -> None:
        while len(self._buffered) < count and not self._ended:
            if self._pass_length and not self._may_step(is_due):
                return
            self._step()

    def _may_step(self, is_due: bool) -> bool:
        items = self._reader.items
        passes = [-(-end // self._pass_length) for end in (items, items + self.batching.step)]
        if passes[0] == passes[1] or (not items and hasattr(self._sampler, "__len__")):
            return True
        if is_due and not self._buffered and items:
            self._on_pass(passes[1] - 1)
        return is_due and not self._buffered

    def _find_place(self) -> None:
        self._is_begun = True
        if self.start and not self._reader.seek(self._marks[0][0]):
            self._has_restarted = True
            self.start, self.skipped, self._head, self._samples = 0, frozenset(), [], 0
            self._marks[0] = (Mark(), 0, None)
        elif self.start:
            self._samples = self._saved_samples or self._samples
            self._marks[0] = (self._marks[0][0], self._samples, None)
        if self._needs_substitutes:
            while (len(self._head) < _SUBSTITUTES or not self._buffered) and not self._ended:
                self._step()
            head = self._head[:_SUBSTITUTES]
            keys = itertools.chain.from_iterable(head) if self._whole_batches else head
            self._substitutes = list(itertools.islice(keys, _SUBSTITUTES))

    def _with_positions(self, items: list[Any]) -> tuple[list[Any], list[int]]:
        """A step's items and, if they are whole batches, their positions."""
        if len(self._head) < (most := _SUBSTITUTES + self.batching.share.ranks):
            self._head += items[:most]
        if not self._whole_batches:
            return items, []
        sizes = (len(item) if hasattr(item, "__len__") else 1 for item in items)
        *positions, self._samples = itertools.accumulate(sizes, initial=self._samples)
        return items, positions

    def _step(self) -> None:
        """Read one step's items for all ranks, and buffer this rank's batch."""
        _, (rank, ranks, exact), batch_size, drop_last = self.batching
        items, positions = self._reader.read()
        if self._reader.ended:
            self._ended = True
            if drop_last and not exact:
                return
            if items and not exact:
                padding = list(itertools.islice(itertools.cycle(self._head), -len(items) % ranks))
                items, positions = items + padding, positions + self._with_positions(padding)[1]
        mine: Any = items[rank::ranks] if ranks > 1 else items
        if not mine:
            return
        if batch_size is None:
            (mine,) = mine
            # The sampler may refill the same list, or reshuffle the array that this is a view of.
            if isinstance(mine, (list, np.ndarray)):
                mine = copy.copy(mine)
            elif isinstance(mine, torch.Tensor):
                mine = mine.clone()
        self._buffered.append(mine)
        self._starts += positions[rank : rank + 1]
        self._marks.append((self._reader.mark(), self._samples, self._reader.last_steps()))

    def state(self, done: int) -> dict[str, Any]:
        mark, samples, _ = self._marks[done - self._first_mark]
        state = super().state(done)
        state["sampler"] = mark.saved() | {"samples": samples}
        if "draws" in state:
            state["read_ahead_to"] = max(self._reader.items, state.get("read_ahead_to", 0))
            state["checksums"] = checksums_of_globals()
        is_last = done - self._first_mark == len(self._marks) - 1
        return state | {"maybe_finished": is_last and self.total is None}

    def forget(self, done: int) -> None:
        while self._first_mark < done:
            self._first_mark += 1
            self._marks.popleft()

    def put_back(self, done: int) -> None:
        if steps := self._marks[done - self._first_mark][2]:
            user_state.take_steps(self._sampler, {"from": steps[0], "items": steps[1]})

    def close(self) -> None:
        self._ended = True
        self._reader.close()

    def opening(self) -> Sequence[int]:
        return self._reader.opening if not self.start else ()
