"""Reads a user's sampler or stream, and finds the place in it again after a restart.

An iterable with a state of its own is given that state. Any other is replayed from the epoch's
start. Whatever was replayed is checked against a checksum of what was read the first time. If they
differ the epoch starts again, which repeats samples, where skipping would lose some.
"""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
import math
import operator
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any, NamedTuple

from feedline.batch.fingerprint import fingerprint
from feedline.plan import user_state
from feedline.randomness.draws import BEGINNING, Draws
from feedline.randomness.generators import (
    Generators,
    global_handles,
    key_number,
    states_from_text,
    states_to_text,
)

_OPENING_ITEMS = 4
_RECHECKED_ITEMS = 32
_KEYS_REPLAYED_AT_ONCE = 16_384
# A stream's first samples all enter the checksum, and after them about one in so many.
_FIRST_CHECKED_SAMPLES = 64
_CHECKED_SAMPLE_INTERVAL = 16
# A state that takes longer to copy is taken less often, and a resume replays the steps since.
_CHEAP_STATE_S = 0.0005
_STATE_TIME_SHARE = 0.05


class Snapshot(NamedTuple):
    """The iterable's own state after so many items, with the checksum and the generators there."""

    state: Any
    items: int = 0
    checksum: int | None = 0
    generators: Any = None


class Mark(NamedTuple):
    """A place in an iterable, with all that `Reader.seek` needs to find it."""

    items: int = 0
    checksum: int | None = 0
    #: Numbers for the first items, which show at once whether a replay is another.
    opening: tuple[int, ...] = ()
    snapshot: Snapshot | None = None
    #: The iterable as it was before the epoch, unless the snapshot can be trusted.
    origin: Mapping[str, Any] | None = None

    def saved(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"items": self.items, "checksum": self.checksum}
        saved["opening"] = list(self.opening)
        if (snapshot := self.snapshot) is not None:
            text = snapshot.generators and states_to_text(snapshot.generators)
            saved["snapshot"] = snapshot._replace(generators=text)._asdict()
        return saved if self.origin is None else saved | {"origin": self.origin}

    @classmethod
    def loaded(cls, saved: Mapping[str, Any]) -> Mark:
        snapshot = Snapshot(**saved["snapshot"]) if "snapshot" in saved else None
        if snapshot is not None and snapshot.generators:
            snapshot = snapshot._replace(generators=states_from_text(snapshot.generators))
        place = saved["items"], saved.get("checksum"), tuple(saved.get("opening", ()))
        return cls(*place, snapshot, saved.get("origin"))


class Reader:
    """One pass over an iterable, `step` items at a time.

    `use` gets the items of each step under the iterable's generators, in a replay too.
    `gives_keys` says that the items are a sampler's, which are cheap to read and to check.
    """

    def __init__(
        self,
        iterable: Any,
        step: int,
        draws: Draws,
        use: Callable[[list[Any]], Any],
        gives_keys: bool,
    ) -> None:
        self._iterable, self._step, self._draws, self._use = iterable, step, draws, use
        self._gives_keys = gives_keys
        self._iterator: Iterator[Any] | None = None
        self._origin: Mapping[str, Any] | None = None
        #: The opening that a replay must have, and whether one has had another.
        self._expected: tuple[int, ...] = ()
        self._opens_otherwise = self.is_stateful = self.is_replaying = self._was_sought = False
        self._stand_at(None)

    def _stand_at(self, snapshot: Snapshot | None) -> None:
        self.items, self._checksum = (snapshot.items, snapshot.checksum) if snapshot else (0, 0)
        self.opening: tuple[int, ...] = ()
        self.ended, self._state_due = False, 0.0
        #: The latest snapshots, as far back as a resume would check.
        self._snapshots = deque([snapshot] if snapshot else [])
        #: Whether the state changes as items are read, which one that holds only the epoch does
        #: not. None until there are two to compare.
        self._state_moves = True if snapshot else None

    def begin(self, snapshot: Snapshot | None = None) -> None:
        """Call `iter`, after giving the iterable a state if there is one."""
        # torch may call `iter` twice, and a replay only once.
        if self._origin is None or not (self.is_stateful or self._was_sought):
            self._origin = user_state.as_it_is(self._iterable)
        state = snapshot.state if snapshot else None
        iterate = functools.partial(user_state.iterate_from, self._iterable, state)
        self._adopt(self._draws.around(BEGINNING, iterate))
        self.is_stateful = any(map(user_state.is_stateful, (self._iterable, self._iterator)))
        self._stand_at(snapshot)
        if snapshot is not None:
            self._draws.go_to(snapshot.generators)

    def _adopt(self, iterator: Iterator[Any]) -> None:
        self._iterator, self._items = iterator, user_state.only_advanced(iterator)

    def close(self) -> None:
        self._adopt(iter(()))

    def read(self) -> Any:
        """What `use` makes of the next step's items, of which there are fewer only at the end."""
        if self._iterator is None:
            self.begin()
        return self._read(self._step)

    def _read(self, count: int) -> Any:
        position = self.items
        # A step that fails has been taken all the same.
        self.items = position + count
        if self._draws.is_idle:
            return self._pull(position, count)
        return self._draws.around(position, lambda: self._pull(position, count))

    def _pull(self, position: int, count: int) -> Any:
        items = list(itertools.islice(self._items, count))
        if not position and user_state.may_be_spent(self._iterable) and not items:
            self._adopt(user_state.iterate_from(self._iterable, None))
            return self._pull(position, count)
        self.ended = len(items) < count
        self._count(position, items)
        if self.is_stateful and (steps := self.last_steps()):
            user_state.remember_steps(self._iterable, *steps)
        if not position and any(map(operator.ne, self.opening, self._expected)):
            # Reading may have used them up, as it does with a queue.
            self._items, self._opens_otherwise = itertools.chain(items, self._items), True
            return None
        return self._use(items)

    def _count(self, position: int, items: list[Any]) -> None:
        if position < _OPENING_ITEMS:
            number = key_number if self._gives_keys else fingerprint
            self.opening += tuple(map(number, items[: _OPENING_ITEMS - position]))
        if self._checksum is None:
            return
        if self._gives_keys:
            try:
                numbers = array.array("q", items)
            except (TypeError, OverflowError):
                numbers = array.array("q", (n if type(n) is int else fingerprint(n) for n in items))
        elif position < _FIRST_CHECKED_SAMPLES:
            numbers = array.array("q", map(fingerprint, items))
        elif self.is_stateful or position % _CHECKED_SAMPLE_INTERVAL < self._step:
            numbers = array.array("q", map(fingerprint, items[::-_CHECKED_SAMPLE_INTERVAL]))
        else:
            return
        self._checksum = zlib.crc32(numbers, self._checksum)

    def last_steps(self) -> tuple[Any, int | None] | None:
        """A state from before the last step, and how many items follow it, or None for all."""
        if not self.is_stateful:
            return None
        earlier = (one for one in reversed(self._snapshots) if one.items < self.items)
        start = next(earlier, Snapshot((self._origin or {}).get("now")))
        count = None if self.ended else self.items - start.items
        return (start.state, count) if start.state else None

    def mark(self) -> Mark:
        """The place after the last step."""
        place, snapshots = (self.items, self._checksum, self.opening), self._snapshots
        if not self.is_stateful:
            return Mark(*place, origin=self._origin or None)
        # After a short step the iterable has run out, and may have rewound itself.
        if not self.ended and (start := perf_counter()) >= self._state_due:
            self._take_snapshot()
            if (seconds := perf_counter() - start) > _CHEAP_STATE_S:
                self._state_due += start + seconds / _STATE_TIME_SHARE
        if self._state_moves is False:
            return Mark(*place, origin=self._origin)
        if snapshots and not self._draws.drew:
            return Mark(*place, snapshots[-1], None if self._state_moves else self._origin)
        # Its state may leave out what it drew. So a resume reads the last items again, to see.
        is_far = snapshots and snapshots[0].items <= self.items - _RECHECKED_ITEMS
        return Mark(*place, snapshots[0] if is_far else None, self._origin)

    def _take_snapshot(self) -> None:
        state = self._draws.under(lambda: user_state.save_state(self._iterable, self._iterator))
        self._state_due, snapshots = math.inf if state is None else 0.0, self._snapshots
        if state is not None:
            if snapshots and not self._state_moves:
                self._state_moves = fingerprint(state) != fingerprint(snapshots[-1].state)
            generators = self._draws.states() if self._draws.drew else None
            snapshots.append(Snapshot(state, self.items, self._checksum, generators))
        back = _RECHECKED_ITEMS if self._draws.drew else 1
        while len(snapshots) > 1 and snapshots[1].items <= self.items - back:
            snapshots.popleft()

    def seek(self, mark: Mark) -> bool:
        """Go to a mark of an earlier pass. Returns False if the epoch had to start again."""
        self._origin, self._was_sought = mark.origin or {}, True
        # Nothing would check a first snapshot with no items after it, so that is the last resort.
        snapshot, is_trusted = mark.snapshot, mark.origin is None
        comes_first = snapshot and (is_trusted or snapshot.items < mark.items)
        if comes_first and (self._replay(snapshot, mark) or is_trusted):
            return True
        if self._replay(None, mark):
            return True
        if snapshot and not comes_first:
            self._opens_otherwise = False
            return self._replay(snapshot, mark)
        if not self._opens_otherwise:
            self._put_back()
            self._draws.forget()
            self.begin()
        return False

    def _put_back(self) -> None:
        put_back = functools.partial(user_state.put_as_it_was, self._iterable, self._origin or {})
        Generators(global_handles()).preserving(put_back)

    def _replay(self, snapshot: Snapshot | None, mark: Mark) -> bool:
        """Returns whether it gave what was read the first time."""
        if snapshot is None:
            self._put_back()
        self._draws.rewind()
        self.begin(snapshot)
        self._expected = mark.opening if snapshot is None else ()
        self.is_replaying = True
        try:
            while self.items < mark.items and not self.ended:
                count = self._step
                if self._gives_keys:
                    count = min(self._draws.next_record(self.items), mark.items) - self.items
                    count = min(count, _KEYS_REPLAYED_AT_ONCE if self.items else self._step)
                with contextlib.suppress(Exception):  # It was reported when it first happened.
                    self._read(count)
                if self._opens_otherwise:
                    self._stand_at(None)
                    return False
        finally:
            self.is_replaying, self._expected = False, ()
        matches = mark.checksum is None or mark.checksum == self._checksum
        self.items, self._checksum, self.opening = mark.items, mark.checksum, mark.opening
        return matches


def report_restart(iterable: Any, may_restart: bool) -> None:
    """Warn that a resumed epoch starts again, or raise if it may not."""
    cause = f"The {type(iterable).__name__} does not repeat the order that the state was saved in"
    remedy = (
        "Let it shuffle a copy of its list with a seed that follows the epoch, or give it "
        "state_dict and load_state_dict."
    )
    if not may_restart:
        raise RuntimeError(f"{cause}. {remedy} To start the epoch again, call set_epoch().")
    message = f"{cause}, so its epoch starts again, to leave no sample out. {remedy}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
