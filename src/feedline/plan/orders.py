"""An order is one epoch's batches of keys, for one rank. It can be taken, saved and sought."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.task import Task
from feedline.plan.share import Share
from feedline.protocol import Indices
from feedline.randomness.draws import Draws

#: From positions to indices.
Lookup = Callable[[Indices], Indices]
_LOOKED_UP_AT_ONCE = 16_384


class Batching(NamedTuple):
    """How a sequence of keys is cut into this rank's batches."""

    #: The epoch's number, as far as randomness goes.
    epoch: int
    share: Share
    #: None if the sampler's items are whole batches, or the loader does not batch.
    batch_size: int | None
    drop_last: bool

    @property
    def step(self) -> int:
        """How many of the sampler's items all ranks together take for one batch each."""
        return (self.batch_size or 1) * self.share.ranks


class Order:
    """One epoch's sequence of batches of keys, for this rank.

    A new kind implements `take`, in which it makes tasks with `_task` and `_positions`. It sets
    `total` at the latest when it has no more, or the epoch never ends. It extends `state` and
    `seek` if the position alone does not say where it is. All other methods are optional.
    The planner's `_SHORTCUTS` say which sampler gets which order.
    """

    #: Whether no one can tell if batches are taken earlier than torch would take them.
    may_read_ahead = False
    #: `exhaust` is due once torch would have asked the sampler for more batches than this.
    exhausts_after = sys.maxsize

    def __init__(self, batching: Batching, draws: Draws) -> None:
        self.batching, self._draws, self._step_size = batching, draws, batching.step
        #: The position at which this pass began, which is 0 unless it was resumed.
        self.start = 0
        #: How many batches have been taken since, and how many there are, once that is known.
        self.taken = 0
        self.total: int | None = None
        #: The batches after `start` that an earlier pass has delivered out of turn.
        self.skipped: frozenset[int] = frozenset()

    def take(self, count: int, is_due: bool = True) -> Task | None:
        """At most `count` more batches. None at the end, and if the next must wait until due."""
        raise NotImplementedError

    def state(self, done: int) -> dict[str, Any]:
        """The place after so many batches, as plain values."""
        return {"position": self.start + done * self.batching.step} | self._draws.saved()

    def seek(self, state: Mapping[str, Any]) -> None:
        """Begin at a saved place. It comes before any other call."""
        self.start = state.get("position", 0)
        self.skipped = frozenset(state.get("ahead", ()))

    @property
    def is_exhausted(self) -> bool:
        return self.taken == self.total

    @property
    def has_restarted(self) -> bool:
        """Whether a replay has failed, so that the epoch has begun again."""
        return False

    def begin(self) -> None:
        """Call `iter` on the sampler, if torch does so before it asks for a batch."""

    def exhaust(self) -> None:
        """torch would now have asked the sampler for more than it has."""
        self.exhausts_after = sys.maxsize
        self.draw_on_exhaustion()

    def draw_on_exhaustion(self) -> None:
        """Make the draws that the sampler makes then."""

    def forget(self, done: int) -> None:
        """No state will be wanted for fewer batches than this."""

    def put_back(self, done: int) -> None:
        """Bring a sampler that has a state back to where it was after so many batches."""

    def close(self) -> None:
        """Drop the user's iterator, as torch does, so that its clean-up runs now."""

    def opening(self) -> Sequence[int]:
        """Numbers for the first keys, unless seed and epoch alone decide them."""
        return ()

    def _task(self, keys: Any, positions: Any, stride: int, substitutes: Any) -> Task:
        numbers = range(self.taken, self.taken + len(keys))
        self.taken = numbers.stop
        return Task(self.batching.epoch, numbers, keys, positions, stride, substitutes)

    def _positions(self, count: int, share: Share) -> range:
        """Those of the next batches' first samples, among all ranks' samples."""
        scale = share.ranks // self.batching.share.ranks
        step = self._step_size * scale
        first = self.start * scale + share.rank + self.taken * step
        return range(first, first + count * step, step)


class ComputedOrder(Order):
    """An order that is a function of the position, so that any part of it is cheap to get.

    `make_lookup` is called at the first `take`, which is when torch's sampler would draw. A sampler
    that draws passes `mode.sampler_draws(...)` as `draws`. The lookup gets positions in the order
    of all ranks, of which this class takes the rank's share.

    Under `on_error="skip"`, any index below `population` may replace a bad one. A sampler that
    cannot give them all needs a `SampledOrder` then.
    """

    may_read_ahead = True

    def __init__(
        self,
        batching: Batching,
        length: int,
        make_lookup: Callable[[], Lookup],
        draws: Draws | None = None,
        population: int | None = None,
        sampler_share: Share | None = None,
    ) -> None:
        """`sampler_share` is the share that a sampler which splits by rank has taken."""
        super().__init__(batching, draws or Draws())
        self._length, self._make_lookup = length, make_lookup
        self._substitutes = range(length if population is None else population)
        self._position_share = sampler_share or batching.share
        self._lookup: Lookup | None = None
        self._ready = np.empty(0, np.int64)

    def seek(self, state: Mapping[str, Any]) -> None:
        super().seek(state)
        size, left = self.batching.batch_size or 1, max(0, self._length - self.start)
        self._samples = self.batching.share.items(left, size, self.batching.drop_last)
        self.total = -(-self._samples // size)

    @property
    def is_exhausted(self) -> bool:
        return self.taken == self.total and self._lookup is not None

    def take(self, count: int, is_due: bool = True) -> Task | None:
        if self._lookup is None:
            self._lookup = self._draws.around(0, self._make_lookup)
        if self.taken == self.total:
            return None
        size = self.batching.batch_size or 1
        if not len(self._ready):
            done, wanted = self.taken * size, max(count, _LOOKED_UP_AT_ONCE // size) * size
            rank, ranks, _ = self.batching.share
            first = self.start + rank + done * ranks
            positions = np.arange(first, first + min(wanted, self._samples - done) * ranks, ranks)
            if positions[-1] >= self._length:
                positions %= self._length  # Padding repeats the order's first samples.
            self._ready = self._lookup(positions).astype(np.int64, copy=False)
        batches = min(count, len(self._ready) // size)
        used = batches * size or len(self._ready)
        keys, self._ready = self._ready[:used], self._ready[used:]
        keys = keys.reshape(batches or 1, -1) if self.batching.batch_size else keys
        share = self._position_share
        return self._task(keys, self._positions(len(keys), share), share.ranks, self._substitutes)
